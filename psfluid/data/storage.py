"""Finding and opening files, on this machine or wherever PyArrow's filesystems reach."""

from __future__ import annotations

import glob
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache

import pyarrow as pa
from pyarrow import fs

from psfluid.data.errors import DataError

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_URI = re.compile(r"(\w+://[^/]*)/?(.*?)(\?\w+=.*)?", re.DOTALL)
_NOT_DATA = re.compile(r"(^|/)([._]|README[^/]*$)|\.(proto|crc|md)$")
_OF_A_RUN = re.compile(r"/((psfluid|metrics)\.json$|report\.html$|(data-[0-9a-f]{16}|checkpoints|tensorboard)(?=/))")
_MARKS_OF_A_RUN = ("psfluid.json", "checkpoints/psfluid-run.json")
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd"}


@dataclass(frozen=True)
class Stored:
    """One file. `name` is for messages, and so leaves out a URI's options and credentials."""

    name: str
    root: str
    """The URI of its filesystem, or nothing for this machine's."""
    path: str
    size: int

    @contextmanager
    def open(self) -> Iterator[pa.NativeFile]:
        """The bytes, for random access without the GIL. Failures to read become DataErrors."""
        try:
            opened = (
                _filesystem(self.root)[0].open_input_file(self.path) if self.root else pa.OSFile(os.fsencode(self.path))
            )
            with opened as file:
                if file.size() != self.size:
                    raise DataError(self.name, "the file has changed since it was listed")
                yield file
        except OSError as error:
            problem = os.strerror(error.errno) if error.errno else f"the file is truncated, damaged or gone ({error})"
            raise DataError(self.name, problem) from None

    def head(self) -> bytes:
        """The first few thousand bytes."""
        with self.open() as file:
            return file.read(4096)

    def checksum(self) -> int:
        """The CRC-32 of all the bytes."""
        crc = 0
        with self.open() as file:
            while block := file.read_buffer(1 << 21):
                crc = zlib.crc32(block, crc)
        return crc

    def compression(self) -> str | None:
        """The codec, told by content."""
        head = self.head()
        return next((codec for magic, codec in _COMPRESSIONS.items() if head.startswith(magic)), None)

    def beside(self, name: str) -> bytes | None:
        """The content of a small file in the same folder, if there is one."""
        path = f"{os.path.dirname(self.path)}/{name}"
        filesystem = _filesystem(self.root)[0] if self.root else fs.LocalFileSystem()
        if not path.isprintable() or not filesystem.get_file_info(path).is_file:
            return None
        with filesystem.open_input_file(path) as file:
            return file.read(1 << 24)


def find_files(paths: Paths) -> list[Stored]:
    """The files that some files, folders, globs and URIs stand for, in the order given and then by name.

    Within a folder or a glob, empty files and what `psfluid train` wrote are passed over;
    within a folder, so are hidden files, markers and notes.
    """
    found = []
    for path in (os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)):
        found += _remote(*uri.groups("")) if (uri := _URI.fullmatch(path)) else _local(path)
    if not found:
        raise ValueError("no files were given")
    return found


def _local(path: str) -> list[Stored]:
    if os.path.isfile(path):
        names = [path]
    elif os.path.exists(path) and not os.path.isdir(path):
        raise DataError(path, "this is a pipe or a device, not a file")
    else:
        names = []
        for match in [path] if os.path.isdir(path) else sorted(glob.glob(path, recursive=True)):
            inside = sorted(glob.glob("**", root_dir=match, recursive=True)) if os.path.isdir(match) else None
            names += [match] if inside is None else [os.path.join(match, n) for n in inside if not _NOT_DATA.search(n)]
        names = [name for name in dict.fromkeys(names) if not os.path.isdir(name) and os.path.getsize(name)]
        names = [name for name in names if not _is_of_a_run(os.path.abspath(name))]
        if not names:
            raise DataError(path, "the folder holds no data" if os.path.isdir(path) else "there is no such file")
    return [Stored(name, "", os.path.abspath(name), os.path.getsize(name)) for name in names]


def _is_of_a_run(path: str) -> bool:
    """Whether a file is part of a model or its checkpoints, which may well be kept among the logs."""
    folders = (path[: found.start()] for found in _OF_A_RUN.finditer(path))
    return any(os.path.exists(f"{folder}/{mark}") for folder in folders for mark in _MARKS_OF_A_RUN)


def _remote(origin: str, pattern: str, options: str) -> list[Stored]:
    root, shown = f"{origin}/{options}", re.sub(r"//.*@", "//", origin)
    parts = [part for part in pattern.split("/") if part]
    fixed = next((at for at, part in enumerate(parts) if glob.has_magic(part)), len(parts))
    try:
        filesystem, top = _filesystem(root)
        top = top.rstrip("/")
        base = "/".join([top, *parts[:fixed]])
        infos = [filesystem.get_file_info(base)]
        if not infos[0].is_file:
            listed = filesystem.get_file_info(fs.FileSelector(base, allow_not_found=True, recursive=True))
            infos = [i for i in listed if i.is_file and i.size and _matches(i.path[len(base) + 1 :], parts[fixed:])]
    except (OSError, pa.ArrowException) as error:
        raise DataError(f"{shown}/{pattern}", str(error).replace(root, shown)) from None
    if not infos:
        raise DataError(f"{shown}/{pattern}", "there is no such file")
    return [Stored(shown + i.path[len(top) :], root, i.path, i.size) for i in sorted(infos, key=lambda i: i.path)]


def _matches(path: str, patterns: list[str]) -> bool:
    """Whether a path, or a folder above it, fits a glob that has been cut at its slashes."""
    if not patterns:
        return not _NOT_DATA.search(path)
    first, _, rest = path.partition("/")
    if first.startswith(".") and not patterns[0].startswith("."):
        return False
    if patterns[0] == "**":
        return bool(path) and (_matches(path, patterns[1:]) or _matches(rest, patterns))
    return bool(path) and fnmatchcase(first, patterns[0]) and _matches(rest, patterns[1:])


@lru_cache(16)
def _filesystem(root: str) -> tuple[fs.FileSystem, str]:
    return fs.FileSystem.from_uri(root)
