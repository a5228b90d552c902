"""The manifest: what a stored model holds and in which files. docs/stored-format.md describes it."""

import hashlib
import json
import math
import re
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any

import numpy as np

MANIFEST = "psfluid.json"
FORMAT = "psfluid"
VERSION = 1
DTYPES = {name: np.dtype(name) for name in map(str, map(np.dtype, "?bhiqBHIQefd"))}

_FILE_NAME = re.compile(r"(data|state)-[0-9a-f]+/[0-9]+\.(arrow|bin)")
_ID_LIMIT = 2**63


class StoreError(ValueError):
    """A stored file is missing, damaged, foreign or too new. The message names it."""


class UnreadableError(StoreError):
    """What is stored may be sound, so nothing may take its place: reading it failed, or a later psfluid wrote it."""


@dataclass(frozen=True)
class File:
    """A file that never changes once written. `path` is relative to the manifest."""

    path: str
    size: int
    sha256: str

    def __post_init__(self) -> None:
        _require(bool(_FILE_NAME.fullmatch(self.path)), f"{self.path!r} is not the name of a stored file")
        _require(_is_count(self.size), f"{self.path} has the size {self.size!r}")


@dataclass(frozen=True)
class Chunk:
    """`count` consecutive values of a dense tensor, or `count` rows of a table with ids in [first_id, last_id]."""

    file: File
    count: int
    first_id: int | None = None
    last_id: int | None = None
    drops: bool = False  # a patch that has only ids, and takes their rows away

    def __post_init__(self) -> None:
        _require(_is_count(self.count) and 0 < self.count <= self.file.size, f"{self.file.path} has a wrong count")


@dataclass(frozen=True)
class Variable:
    """A stored tensor or table. A table's shape is (height, dim), and a hash table's height is None."""

    dtype: np.dtype
    shape: tuple[Any, ...]
    is_table: bool
    chunks: tuple[Chunk, ...]
    patches: tuple[Chunk, ...] = ()  # of a table: each overrides the chunks, and the patches before it

    def __post_init__(self) -> None:
        _require(not any(chunk.drops for chunk in self.chunks), "only a patch can drop rows")
        if self.is_table:
            height, dim = self.shape
            _require((height is None or _is_count(height)) and _is_count(dim) and dim > 0, f"shape {self.shape}")
            lowest, limit = (-_ID_LIMIT, _ID_LIMIT) if height is None else (0, min(height, _ID_LIMIT))
            ranges: list[Any] = [(chunk.first_id, chunk.last_id) for chunk in self.chunks + self.patches]
            _require(
                all(type(first) is type(last) is int and lowest <= first <= last < limit for first, last in ranges),
                f"a table of shape {self.shape} holds ids outside it",
            )
            in_order = all(left[1] < right[0] for left, right in pairwise(ranges[: len(self.chunks)]))
            _require(in_order, "chunks of a table overlap")
        else:
            _require(all(map(_is_count, self.shape)), f"shape {self.shape}")
            _require(not self.patches, "only a table has patches")
            count = sum(chunk.count for chunk in self.chunks)
            _require(count == math.prod(self.shape), f"{count} values do not fill the shape {self.shape}")


@dataclass(frozen=True)
class Manifest:
    """Everything in one stored model, by name."""

    variables: dict[str, Variable]
    attachments: dict[str, File]

    def files(self) -> list[File]:
        """Return every file that the manifest names."""
        chunks = [chunk for variable in self.variables.values() for chunk in variable.chunks + variable.patches]
        return [*(chunk.file for chunk in chunks), *self.attachments.values()]

    def encode(self) -> bytes:
        """Return the manifest's file, which carries its own checksum."""
        contents = asdict(self)
        for variable in contents["variables"].values():
            variable["dtype"] = variable["dtype"].name
        document = {"format": FORMAT, "version": VERSION, "sha256": _checksum(contents), "contents": contents}
        return json.dumps(document, indent=1).encode()


def parse_manifest(data: bytes, path: str) -> Manifest:
    """Validate the manifest that was read from `path`."""
    try:
        document = json.loads(data)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise StoreError(f"{path} is not a psfluid manifest")
        version = document["version"]
        _require(_is_count(version) and version > 0, f"there is no format version {version!r}")
        if version > VERSION:
            raise UnreadableError(
                f"{path} has format version {version}, and this psfluid reads up to {VERSION}: upgrade it"
            )
        contents = document["contents"]
        _require(document["sha256"] == _checksum(contents), "its checksum does not match")
        return Manifest(
            {name: _variable(**fields) for name, fields in contents["variables"].items()},
            {name: File(**fields) for name, fields in contents["attachments"].items()},
        )
    except StoreError:
        raise
    except KeyError as error:
        raise StoreError(f"{path} is damaged: it lacks {error}") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise StoreError(f"{path} is damaged: {error}") from error


def parse_chunks(chunks: list[dict[str, Any]]) -> tuple[Chunk, ...]:
    """Chunks, from their form in JSON."""
    return tuple(Chunk(**{**chunk, "file": File(**chunk["file"])}) for chunk in chunks)


def _variable(dtype: str, shape: list[Any], is_table: bool, chunks: list[Any], patches: list[Any]) -> Variable:
    _require(dtype in DTYPES, f"unknown dtype {dtype!r}")
    return Variable(DTYPES[dtype], tuple(shape), is_table, parse_chunks(chunks), parse_chunks(patches))


def _checksum(contents: object) -> str:
    return hashlib.sha256(json.dumps(contents, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
