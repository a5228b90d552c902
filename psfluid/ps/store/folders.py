"""Where stored files lie: on a disk, or in S3-compatible storage."""

import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import urlsplit

from psfluid.ps.store.manifest import StoreError

if TYPE_CHECKING:
    import pyarrow as pa

Location = str | os.PathLike[str]
DRAFT = ".draft"
"""Ends the name of a file that is about to replace another."""


class Folder(Protocol):
    """Files by relative path, one folder deep at most."""

    location: str  # what opens it again, in any process

    def name(self, path: str = "") -> str:
        """What a message calls a file, or the folder itself."""

    def listing(self, folders: str = "") -> list[str]:
        """The files at the top, and in the folders whose names start with `folders`, if that is given."""

    def exists(self, path: str) -> bool: ...

    def read(self, path: str) -> bytes: ...

    def map(self, path: str) -> "pa.Buffer":
        """A file's bytes, which take no memory and outlast the file."""

    def write(self, path: str, data: bytes | memoryview) -> None:
        """Make a new file, durably."""

    def publish(self, path: str, data: bytes) -> None:
        """Make a file appear whole, or not at all."""

    def remove(self, paths: list[str]) -> None:
        """Remove what can be removed of these files, and the folders that they leave empty."""


def folder_at(location: Location) -> Folder:
    """The folder at a path or an s3:// address. It need not exist."""
    text = os.fspath(location)
    if text.startswith("s3://"):
        return Bucket(text)
    if "://" in text:
        raise ValueError(f"{text.partition('://')[0]}:// is not supported: give a path, or an s3:// address")
    return Disk(text)


class Disk:
    """A local or shared directory."""

    def __init__(self, directory: Location) -> None:
        self.root = Path(directory).resolve()
        self.location = str(self.root)

    def name(self, path: str = "") -> str:
        return str(self.root / path)

    def listing(self, folders: str = "") -> list[str]:
        top = []
        with suppress(FileNotFoundError):
            top = list(self.root.iterdir())
        inner = [path for path in top if folders and path.name.startswith(folders) and not path.is_symlink()]
        paths = [*top, *(path for folder in inner for path in folder.glob("*"))]
        return [str(path.relative_to(self.root)) for path in paths if _is_file(path)]

    def exists(self, path: str) -> bool:
        return _is_file(self.root / path)

    def read(self, path: str) -> bytes:
        return (self.root / path).read_bytes()

    def map(self, path: str) -> "pa.Buffer":
        if not (self.root / path).resolve().is_relative_to(self.root):
            raise StoreError(f"{self.name(path)} is a link that leads out of {self.root}")
        return _mapped(self.root / path)

    def write(self, path: str, data: bytes | memoryview) -> None:
        file = self.root / path
        file.parent.mkdir(exist_ok=True)
        write_durably(file, data)
        let_go(file)  # filling fresh pages of the cache costs several times as much as reusing these
        sync_directory(file.parent)

    def publish(self, path: str, data: bytes) -> None:
        draft = self.root / (path + DRAFT)
        draft.unlink(missing_ok=True)
        write_durably(draft, data)
        sync_directory(self.root)  # the folders that it names
        os.replace(draft, self.root / path)
        sync_directory(self.root)

    def remove(self, paths: list[str]) -> None:
        inside = [file for path in paths if not (file := self.root / path).parent.is_symlink()]
        for file in inside:
            with suppress(OSError):
                file.unlink()
        for folder in {file.parent for file in inside} - {self.root}:
            with suppress(OSError):
                folder.rmdir()


class Bucket:
    """A prefix in S3-compatible storage, where every upload appears whole or not at all."""

    def __init__(self, address: str) -> None:
        from pyarrow import fs

        self._files, root = fs.FileSystem.from_uri(address)
        self.location, self._root = address, root.rstrip("/")
        self._selector, self._is_file = fs.FileSelector(self._root, True, recursive=True), fs.FileType.File
        if urlsplit(address).password:
            raise ValueError(f"give the keys of {self.name()} in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead")

    def name(self, path: str = "") -> str:
        return f"s3://{self._root}/{path}".rstrip("/")

    def listing(self, folders: str = "") -> list[str]:
        return [path for path in self._all() if "/" not in path or (folders and path.startswith(folders))]

    def exists(self, path: str) -> bool:
        return bool(self._files.get_file_info(f"{self._root}/{path}").type == self._is_file)

    def read(self, path: str) -> bytes:
        with self._files.open_input_file(f"{self._root}/{path}") as source:
            return bytes(source.read())

    def map(self, path: str) -> "pa.Buffer":
        with tempfile.NamedTemporaryFile() as copy, self._files.open_input_file(f"{self._root}/{path}") as source:
            shutil.copyfileobj(source, copy, 64 << 20)
            copy.flush()
            return _mapped(Path(copy.name))

    def write(self, path: str, data: bytes | memoryview) -> None:
        with self._files.open_output_stream(f"{self._root}/{path}", compression=None) as sink:
            sink.write(data)

    def publish(self, path: str, data: bytes) -> None:
        self.write(path, data)

    def remove(self, paths: list[str]) -> None:
        for path in paths:
            with suppress(OSError):
                self._files.delete_file(f"{self._root}/{path}")
        # Arrow leaves a marker for each folder that it deletes from.
        if folders := {path.partition("/")[0] for path in paths if "/" in path}:
            with suppress(OSError):
                in_use = {path.partition("/")[0] for path in self._all()}
                for folder in folders - in_use:
                    self._files.delete_dir(f"{self._root}/{folder}")

    def _all(self) -> list[str]:
        return [info.path[len(self._root) + 1 :] for info in self._files.get_file_info(self._selector) if info.is_file]


def write_durably(path: Path, data: bytes | memoryview) -> None:
    """Make a new file, and wait until the disk has it."""
    with path.open("xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def let_go(path: Path) -> None:
    """Have the system start to write a file's pages out, and free those that it has written."""
    with suppress(AttributeError, OSError), path.open("rb") as file:  # it is Linux's, and only an optimization
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync_directory(path: Path) -> None:
    """Wait until the disk has a directory's names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_file(path: Path) -> bool:
    """From Python 3.14, `Path.is_file` takes a file that cannot be looked at for one that is not there."""
    try:
        return stat.S_ISREG(path.stat().st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _mapped(path: Path) -> "pa.Buffer":
    """Unlike Python's mmap, Arrow's holds no file descriptor."""
    import pyarrow as pa

    with pa.memory_map(os.fsencode(path)) as source:
        return source.read_buffer()
