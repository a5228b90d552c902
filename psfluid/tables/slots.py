"""A growing and shrinking set of ids, packed into consecutive slots, with a row of numbers for each."""

import numpy as np

from psfluid.ir.types import INT64
from psfluid.kernels.index import MAX_SLOTS, erase, flat_ids, lean_bucket_count, probe, relocate
from psfluid.tables.memory import CHECK_BYTES, in_units, require_room
from psfluid.tables.slab import grown, reserved, zeros
from psfluid.tables.table import spans

INDEX_BYTES = 12
"""The most that the index takes for each slot."""
_BUCKET = np.dtype(np.uint32)


class Slots:
    """The first `size` of `keys` and `values` are in use. `label` is what an error calls them."""

    def __init__(self, dtype: np.dtype, width: int = 0, label: str = "a hash table") -> None:
        self.size, self.label = 0, label
        self.keys = reserved(0, (), INT64)
        self.values = reserved(0, (width,), dtype)
        self.noted_bytes = 0  # what others keep for each slot
        self._buckets = zeros(lean_bucket_count(0), (), _BUCKET)
        self._room = 0  # how many slots can be in use before anything has to grow, or memory be checked

    @property
    def slot_bytes(self) -> int:
        """The most that one slot takes, all told."""
        return self.keys.itemsize + self.values.shape[1] * self.values.itemsize + self.noted_bytes + INDEX_BYTES

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The slot of each id, or -1."""
        return probe(self._buckets, self.keys, self.size, flat_ids(ids), False)[0]

    def place(self, ids: np.ndarray) -> np.ndarray:
        """The slot of each id. Those that had none get the next ones, whose values the caller must set."""
        if self.size + len(ids) > self._room:
            self._make_room(self.size + len(ids))
        slots, self.size = probe(self._buckets, self.keys, self.size, flat_ids(ids), True)
        return slots

    def remove(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Free these distinct slots. The last ones fill the gaps: returns where those were, and where they are."""
        erase(self._buckets, self.keys, slots)
        self.size -= len(slots)
        stays = np.ones(len(slots), bool)
        stays[slots[slots >= self.size] - self.size] = False
        old, new = self.size + np.flatnonzero(stays), slots[slots < self.size]
        relocate(self._buckets, self.keys, old, new)
        self.values[new] = self.values[old]
        return old, new

    def clear(self) -> None:
        """Free every slot."""
        self.size, self._room, self._buckets = 0, 0, zeros(lean_bucket_count(0), (), _BUCKET)

    def _make_room(self, rows: int) -> None:
        if rows > MAX_SLOTS:
            raise MemoryError(f"one process holds at most {MAX_SLOTS:,} rows of {self.label}: use more servers")
        buckets, stride = max(lean_bucket_count(rows), len(self._buckets)), CHECK_BYTES // self.slot_bytes
        checked = rows + stride if rows > stride else stride  # a small table is never refused
        if rows > stride:
            each = self.slot_bytes - INDEX_BYTES
            held = self.size * each + self._buckets.nbytes
            more = checked * each + buckets * _BUCKET.itemsize - held
            require_room(more, f"{self.label} has {self.size:,} rows ({in_units(held)}) in this process")
        self.keys = grown(self.keys, self.size, rows)
        self.values = grown(self.values, self.size, rows)
        if buckets > len(self._buckets):
            # Fresh zeros take no memory until written, so the old index is gone before the new one fills.
            self._buckets = zeros(buckets, (), _BUCKET)
            for start, stop in spans(self.size, 8):
                probe(self._buckets, self.keys, start, flat_ids(self.keys[start:stop]), True)
        self._room = min(checked, len(self.keys), len(self.values), (buckets - 1) // 2)
