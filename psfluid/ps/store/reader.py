"""Opens a stored model, and lets no byte out before its checksum has matched."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from psfluid.ps.store import columns
from psfluid.ps.store.folders import Folder, Location, folder_at
from psfluid.ps.store.manifest import (
    MANIFEST,
    Chunk,
    File,
    Manifest,
    StoreError,
    UnreadableError,
    Variable,
    parse_manifest,
)
from psfluid.tables.mapped import MappedChunk, MappedTable
from psfluid.tables.patched import Patch, PatchedTable

if TYPE_CHECKING:
    import pyarrow as pa


def read_manifest(folder: Folder, path: str = MANIFEST) -> Manifest:
    """Read and validate a manifest."""
    try:
        if not folder.exists(path):
            raise StoreError(f"{folder.name()} holds no saved model: there is no file {folder.name(path)}")
        return parse_manifest(folder.read(path), folder.name(path))
    except OSError as error:
        raise _failed_read(folder.name(path), error) from error


def _failed_read(path: str, error: OSError) -> StoreError:
    if isinstance(error, FileNotFoundError):  # a job that is running has just removed it
        return StoreError(f"{path} is missing")
    return UnreadableError(f"{path} cannot be read: {error.strerror or error}")


class Stored:
    """The model saved in `directory`. Any fault in its files raises a StoreError that names the file."""

    def __init__(self, directory: Location, manifest: str = MANIFEST) -> None:
        self.folder = folder_at(directory)
        self.directory = self.folder.name()
        self.manifest = read_manifest(self.folder, manifest)
        self.variables: Mapping[str, Variable] = self.manifest.variables
        self.attachments: Mapping[str, File] = self.manifest.attachments

    def load(self, name: str) -> np.ndarray | MappedTable | PatchedTable:
        """Return a tensor, read into memory, or a table, of which no row is read yet."""
        if name not in self.variables:
            raise KeyError(f"the model in {self.directory} has no variable {name!r}")
        variable = self.variables[name]
        return self._table(variable) if variable.is_table else self._tensor(variable)

    def attachment(self, name: str) -> bytes:
        """Return the bytes that were attached under `name`."""
        if name not in self.attachments:
            raise KeyError(f"the model in {self.directory} has no attachment {name!r}")
        with _MappedFile(self.folder, self.attachments[name]).verified() as data:
            return data.to_pybytes()

    def verify(self) -> None:
        """Check every file, one at a time."""
        for variable in self.variables.values():
            read = _rows if variable.is_table else _values
            for chunk in variable.chunks + variable.patches:
                read(_MappedFile(self.folder, chunk.file), variable, chunk)
        for name in self.attachments:
            self.attachment(name)

    def _tensor(self, variable: Variable) -> np.ndarray:
        # Mapping checks the sizes, so no memory is taken for values that are not there.
        files = [_MappedFile(self.folder, chunk.file) for chunk in reversed(variable.chunks)]
        tensor = np.empty(variable.shape, variable.dtype)
        unfilled = tensor.reshape(-1)
        for chunk in variable.chunks:
            unfilled[: chunk.count] = _values(files.pop(), variable, chunk)
            unfilled = unfilled[chunk.count :]
        return tensor

    def _table(self, variable: Variable) -> MappedTable | PatchedTable:
        # Mapping every chunk now reads nothing, and keeps the table whole if the model is later overwritten.
        patches: list[Any] = [
            (chunk.first_id, chunk.last_id, partial(_rows, _MappedFile(self.folder, chunk.file), variable, chunk))
            for chunk in variable.chunks + variable.patches
        ]
        height, dim = variable.shape
        if variable.patches:
            return PatchedTable(dim, variable.dtype, height, [Patch(*patch) for patch in patches])
        return MappedTable(dim, variable.dtype, height, [MappedChunk(first, open) for first, _, open in patches])


class _MappedFile:
    """One file of the right size, mapped into memory."""

    def __init__(self, folder: Folder, file: File) -> None:
        self._path, self._sha256 = folder.name(file.path), file.sha256
        try:
            if not folder.exists(file.path):
                raise StoreError(f"{self._path} is missing")
            self._data = folder.map(file.path)
        except OSError as error:
            raise _failed_read(self._path, error) from error
        if self._data.size != file.size:
            raise StoreError(f"{self._path} is damaged: it has {self._data.size} bytes and should have {file.size}")

    @contextmanager
    def verified(self) -> Iterator["pa.Buffer"]:
        """Give the file's bytes if their checksum matches, and blame the file for what is found wrong with them."""
        try:
            if hashlib.sha256(self._data).hexdigest() != self._sha256:
                raise ValueError("its checksum does not match")
            yield self._data
        except (ValueError, TypeError) as error:
            raise StoreError(f"{self._path} is damaged: {error}") from error


def _values(file: _MappedFile, tensor: Variable, chunk: Chunk) -> np.ndarray:
    with file.verified() as data:
        return columns.decode(data, "value", tensor.dtype, (chunk.count,))


def _rows(file: _MappedFile, table: Variable, chunk: Chunk) -> tuple[np.ndarray, np.ndarray | None]:
    with file.verified() as data:
        ids = columns.decode(data, "id", np.dtype(np.int64), (chunk.count,))
        if (ids[0], ids[-1]) != (chunk.first_id, chunk.last_id) or (ids[1:] <= ids[:-1]).any():
            raise ValueError(f"its ids do not ascend from {chunk.first_id} to {chunk.last_id}")
        return ids, None if chunk.drops else columns.decode(data, "row", table.dtype, (chunk.count, table.shape[1]))
