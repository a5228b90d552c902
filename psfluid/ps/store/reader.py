"""Opens a stored model, and lets no byte out before its checksum has matched."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from psfluid.ps.store import columns
from psfluid.ps.store.manifest import Chunk, File, StoreError, Variable, read_manifest
from psfluid.tables.mapped import MappedChunk, MappedTable


class Stored:
    """The model saved in `directory`. Any fault in its files raises a StoreError that names the file."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory).resolve()
        manifest = read_manifest(self.directory)
        self.variables: Mapping[str, Variable] = manifest.variables
        self.attachments: Mapping[str, File] = manifest.attachments

    def load(self, name: str) -> np.ndarray | MappedTable:
        """Return a tensor, read into memory, or a table, of which no row is read yet."""
        if name not in self.variables:
            raise KeyError(f"the model in {self.directory} has no variable {name!r}")
        variable = self.variables[name]
        return self._table(variable) if variable.is_table else self._tensor(variable)

    def attachment(self, name: str) -> bytes:
        """Return the bytes that were attached under `name`."""
        if name not in self.attachments:
            raise KeyError(f"the model in {self.directory} has no attachment {name!r}")
        with _MappedFile(self.directory, self.attachments[name]).verified() as data:
            return data.to_pybytes()

    def verify(self) -> None:
        """Check every file, one at a time."""
        for variable in self.variables.values():
            read = _rows if variable.is_table else _values
            for chunk in variable.chunks:
                read(_MappedFile(self.directory, chunk.file), variable, chunk)
        for name in self.attachments:
            self.attachment(name)

    def _tensor(self, variable: Variable) -> np.ndarray:
        # Mapping checks the sizes, so no memory is taken for values that are not there.
        files = [_MappedFile(self.directory, chunk.file) for chunk in reversed(variable.chunks)]
        tensor = np.empty(variable.shape, variable.dtype)
        unfilled = tensor.reshape(-1)
        for chunk in variable.chunks:
            unfilled[: chunk.count] = _values(files.pop(), variable, chunk)
            unfilled = unfilled[chunk.count :]
        return tensor

    def _table(self, variable: Variable) -> MappedTable:
        # Mapping every chunk now reads nothing, and keeps the table whole if the model is later overwritten.
        chunks = [
            MappedChunk(chunk.first_id or 0, partial(_rows, _MappedFile(self.directory, chunk.file), variable, chunk))
            for chunk in variable.chunks
        ]
        height, dim = variable.shape
        return MappedTable(dim, variable.dtype, height, chunks)


class _MappedFile:
    """One file of the right size, mapped into memory. Unlike Python's mmap, Arrow's holds no file descriptor."""

    def __init__(self, directory: Path, file: File) -> None:
        self._path, self._sha256 = directory / file.path, file.sha256
        try:
            if not self._path.is_file():
                raise StoreError(f"{self._path} is missing")
            if not self._path.resolve().is_relative_to(directory):
                raise StoreError(f"{self._path} is a link that leads out of {directory}")
            with pa.memory_map(os.fsencode(self._path)) as source:
                self._data = source.read_buffer()
        except OSError as error:
            raise StoreError(f"{self._path} cannot be read: {error}") from error
        if self._data.size != file.size:
            raise StoreError(f"{self._path} is damaged: it has {self._data.size} bytes and should have {file.size}")

    @contextmanager
    def verified(self) -> Iterator[pa.Buffer]:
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


def _rows(file: _MappedFile, table: Variable, chunk: Chunk) -> tuple[np.ndarray, np.ndarray]:
    with file.verified() as data:
        ids = columns.decode(data, "id", np.dtype(np.int64), (chunk.count,))
        if (ids[0], ids[-1]) != (chunk.first_id, chunk.last_id) or (ids[1:] <= ids[:-1]).any():
            raise ValueError(f"its ids do not ascend from {chunk.first_id} to {chunk.last_id}")
        return ids, columns.decode(data, "row", table.dtype, (chunk.count, table.shape[1]))
