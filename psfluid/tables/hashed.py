"""A table over all 64-bit ids, in memory, that stores only the rows that have been written."""

from collections.abc import Iterator

import numpy as np

from psfluid.ir.types import INT64
from psfluid.kernels.index import MAX_SLOTS, bucket_count, flat_ids, probe
from psfluid.kernels.random import Distribution
from psfluid.kernels.rows import take_rows
from psfluid.tables.slab import grown, reserved
from psfluid.tables.table import Table, spans


class RowStore:
    """Rows in order of arrival. Each holds its weights and, next to them, their optimizer state."""

    def __init__(self, dtype: np.dtype) -> None:
        self.size = 0
        self.columns: list[HashTable] = []
        self.keys = reserved(0, (), INT64)
        self.values = reserved(0, (0,), dtype)
        self._buckets = np.zeros(bucket_count(0), np.uint32)

    def add_column(self, dim: int, initial: Distribution) -> "HashTable":
        """Widen every row by `dim` numbers."""
        width = self.values.shape[1]
        wider = reserved(self.size, (width + dim,), self.values.dtype)
        wider[: self.size, :width] = self.values[: self.size]
        if self.size:
            wider[: self.size, width:] = initial.rows(self.keys[: self.size], dim, wider.dtype)
        self.values = wider
        self.columns.append(HashTable(self, width, dim, initial))
        return self.columns[-1]

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The slot of each id, or -1."""
        return probe(self._buckets, self.keys, self.size, flat_ids(ids), False)[0]

    def insert(self, ids: np.ndarray) -> np.ndarray:
        """The slot of each id, after giving those that had none a row of initial values."""
        old = self.size
        self._make_room(old + len(ids))
        slots, self.size = probe(self._buckets, self.keys, old, flat_ids(ids), True)
        if self.size > old:
            for column in self.columns:
                column.matrix[old:] = column.initial.rows(self.keys[old : self.size], column.dim, column.dtype)
        return slots

    def clear(self) -> None:
        """Forget every row."""
        self.size, self._buckets = 0, np.zeros(bucket_count(0), np.uint32)

    def _make_room(self, rows: int) -> None:
        if rows > MAX_SLOTS:
            raise MemoryError(f"one process holds at most {MAX_SLOTS:,} rows of a table: use more servers")
        self.keys = grown(self.keys, self.size, rows)
        self.values = grown(self.values, self.size, rows)
        if len(self._buckets) < bucket_count(rows):
            # Fresh zeros take no memory until written, so the old index is gone before the new one fills.
            self._buckets = np.zeros(bucket_count(rows), np.uint32)
            for start, stop in spans(self.size, 8):
                probe(self._buckets, self.keys, start, flat_ids(self.keys[start:stop]), True)


class HashTable(Table):
    """One variable's columns of a row store. An id that has no row reads as its initial value."""

    height: int | None = None

    def __init__(self, store: RowStore, offset: int, dim: int, initial: Distribution) -> None:
        self.store, self.offset, self.dim, self.initial = store, offset, dim, initial
        self.dtype = store.values.dtype

    def __len__(self) -> int:
        return self.store.size

    @property
    def matrix(self) -> np.ndarray:
        """A view of the stored rows, by slot. It is good until the next insertion."""
        return self.store.values[: self.store.size, self.offset : self.offset + self.dim]

    def read(self, ids: np.ndarray) -> np.ndarray:
        slots = self.store.find(ids)
        rows = take_rows(self.matrix, slots)
        absent = np.flatnonzero(slots < 0)
        if len(absent):
            rows[absent] = self.initial.rows(ids[absent], self.dim, self.dtype)
        return rows

    def write(self, ids: np.ndarray, rows: np.ndarray) -> None:
        """Set the rows of these ids."""
        slots = self.store.insert(ids)
        self.matrix[slots] = rows

    def reset(self) -> None:
        """Give every stored row its initial value in these columns."""
        for start, stop in spans(len(self), self.dim * self.dtype.itemsize):
            self.matrix[start:stop] = self.initial.rows(self.store.keys[start:stop], self.dim, self.dtype)

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start, stop in spans(len(self), self.dim * self.dtype.itemsize):
            yield self.store.keys[start:stop].copy(), self.matrix[start:stop].copy()
