"""A read-only table whose rows stay on disk, in memory-mapped chunks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from psfluid.kernels.index import IdSet
from psfluid.kernels.jit import compiled, intrinsic, numba
from psfluid.kernels.rows import take_rows
from psfluid.tables.table import Table


class MappedChunk(NamedTuple):
    """Rows with ascending ids, from `first_id` to below the next chunk's. `open` checks and returns (ids, rows)."""

    first_id: int
    open: Callable[[], tuple[np.ndarray, np.ndarray]]


class MappedTable(Table):
    """Reads rows from chunks that are opened when first touched. An absent id reads as zeros."""

    def __init__(self, dim: int, dtype: np.dtype, height: int | None, chunks: Sequence[MappedChunk]) -> None:
        self.dim, self.dtype, self.height = dim, np.dtype(dtype), height
        self._chunks = tuple(chunks)
        self._boundaries = np.array([chunk.first_id for chunk in chunks[1:]], np.int64)
        # Per opened chunk: the address of its ids, that of its rows, and their count. Thousands of arrays cannot
        # be handed to a kernel cheaply, but their addresses can; `_opened` keeps them alive.
        self._places = np.zeros((len(chunks), 3), np.int64)
        self._opened: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._is_open = np.zeros(len(chunks), bool)

    def read(self, ids: np.ndarray) -> np.ndarray:
        """Return the rows of `ids` as a new [len(ids), dim] array."""
        distinct = IdSet(ids)
        rows = np.zeros((len(distinct.ids), self.dim), self.dtype)
        if self._chunks:
            owners = self._boundaries.searchsorted(distinct.ids, side="right")
            for index in set(owners[~self._is_open[owners]].tolist()):
                self._open(index)
            _gather(self._places, owners, distinct.ids, rows.view(np.uint8))
        return take_rows(rows, distinct.inverse)

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield every stored (ids, rows), in ascending order of id, as read-only views."""
        return map(self._open, range(len(self._chunks)))

    def verify(self) -> None:
        """Open every chunk now."""
        for index in range(len(self._chunks)):
            self._open(index)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy must not inherit addresses that it does not keep alive.
        return MappedTable, (self.dim, self.dtype, self.height, self._chunks)

    def _open(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        if not self._is_open[index]:
            ids, rows = self._chunks[index].open()
            ids = np.ascontiguousarray(ids, np.int64)
            rows = np.ascontiguousarray(rows, self.dtype).reshape(len(ids), self.dim)
            ids, rows = self._opened.setdefault(index, (ids, rows))  # racing threads agree on the first one's arrays
            self._places[index] = ids.ctypes.data, rows.ctypes.data, len(ids)
            self._is_open[index] = True
        return self._opened[index]


@intrinsic
def _pointer(_typing_context: Any, address: Any) -> Any:
    """Turn an integer address into a pointer, inside a kernel."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(address), emit


@compiled
def _place(ascending: np.ndarray, id: int) -> int:
    """Where `id` belongs. Hashed ids are spread evenly, so guessing touches far less memory than halving does."""
    last = len(ascending) - 1
    if last < 1:
        return 0
    density, at = last / max(1.0, np.float64(ascending[last]) - np.float64(ascending[0])), 0
    for _ in range(4):
        at = int(min(max(at + (np.float64(id) - np.float64(ascending[at])) * density, 0), last))
    low, high, stride = at, at, 1
    while (low > 0 and ascending[low] > id) or (high < last and ascending[high] < id):
        low, high, stride = max(0, at - stride), min(last, at + stride), 4 * stride
    return low + int(np.searchsorted(ascending[low : high + 1], id))


@compiled
def _gather(places: np.ndarray, owners: np.ndarray, ids: np.ndarray, out: np.ndarray) -> None:
    """Look each id up in the open chunk that owns it, and copy the bytes of its row, if it has one, to `out`."""
    width = out.shape[1]
    for i in range(len(ids)):
        ids_address, rows_address, count = places[owners[i]]
        stored_ids = numba.carray(_pointer(ids_address), count, np.int64)
        at = _place(stored_ids, ids[i])
        if at < count and stored_ids[at] == ids[i]:
            row = numba.carray(_pointer(rows_address + at * width), width, np.uint8)
            for byte in range(width):
                out[i, byte] = row[byte]
