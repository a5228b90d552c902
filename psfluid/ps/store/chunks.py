"""Writing the chunks of tensors and tables."""

import hashlib
from collections.abc import Callable, Iterator
from itertools import count

import numpy as np

from psfluid.ps.store import columns
from psfluid.ps.store.manifest import DTYPES, Chunk, File

# Small enough to verify in a blink when first touched, and large enough that Linux can map 2 TB of them at once.
CHUNK_BYTES = 32 << 20


class ChunkWriter:
    """Gives `write` numbered files, whose paths start with `prefix`."""

    def __init__(self, write: Callable[[str, memoryview], None], prefix: str, chunk_bytes: int = CHUNK_BYTES) -> None:
        self._write, self._prefix, self.chunk_bytes = write, prefix, chunk_bytes
        self._numbers = count()

    def file(self, data: bytes | memoryview, suffix: str = "bin") -> File:
        """Write these bytes as they are."""
        path, view = f"{self._prefix}{next(self._numbers):06}.{suffix}", memoryview(data)
        self._write(path, view)
        return File(path, view.nbytes, hashlib.sha256(view).hexdigest())

    def tensor(self, tensor: np.ndarray) -> Iterator[Chunk]:
        """Write a tensor's values, one chunk at each step."""
        values = tensor.reshape(-1) if tensor.flags.c_contiguous else tensor.flat  # neither copies the whole
        dtype = DTYPES[tensor.dtype.name]
        length = max(1, self.chunk_bytes // dtype.itemsize)
        for start in range(0, tensor.size, length):
            piece = values[start : start + length].astype(dtype, copy=False)
            yield Chunk(self._columns(value=piece), len(piece))

    def rows(self, ids: np.ndarray, rows: np.ndarray | None) -> Chunk:
        """Write the rows of some ascending ids, or with None, that they have none."""
        file = self._columns(id=ids) if rows is None else self._columns(id=ids, row=rows)
        return Chunk(file, len(ids), int(ids[0]), int(ids[-1]), drops=rows is None)

    def _columns(self, **arrays: np.ndarray) -> File:
        return self.file(memoryview(columns.encode(arrays)), "arrow")
