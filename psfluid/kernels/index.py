"""An open-addressing hash index from 64-bit ids to consecutive slots.

Buckets hold a slot number plus one, and the ids themselves lie in `keys`, so no id is reserved to mean "empty".
"""

import numpy as np

from psfluid.kernels.jit import AHEAD, compiled, mix, prefetch

MAX_SLOTS = 2**32 - 2


def bucket_count(slots: int) -> int:
    """A power of two that `slots` fill to at most a half."""
    return 1 << (2 * slots + 1).bit_length()


@compiled
def probe(buckets: np.ndarray, keys: np.ndarray, size: int, ids: np.ndarray, insert: bool) -> tuple[np.ndarray, int]:
    """The slot of each id, and the new size. An absent id gets the next slot if `insert`, and -1 if not."""
    mask = np.uint64(len(buckets) - 1)
    slots = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        slots[i] = mix(ids[i]) & mask
    for i in range(len(ids)):
        if i + 2 * AHEAD < len(ids):
            prefetch(buckets, slots[i + 2 * AHEAD])
            prefetch(keys, np.int64(buckets[np.uint64(slots[i + AHEAD])]) - 1)
        at = np.uint64(slots[i])
        while buckets[at] and keys[np.uint64(buckets[at] - 1)] != ids[i]:
            at = (at + np.uint64(1)) & mask
        if insert and not buckets[at]:
            keys[size] = ids[i]
            size += 1
            buckets[at] = size
        slots[i] = np.int64(buckets[at]) - 1
    return slots, size


class IdSet:
    """The distinct values of one batch of ids, in order of first appearance."""

    def __init__(self, ids: np.ndarray) -> None:
        self._buckets = np.zeros(bucket_count(len(ids)), np.uint32)
        keys = np.empty(len(ids), np.int64)
        self.inverse, size = probe(self._buckets, keys, 0, flat_ids(ids), True)
        self.ids = keys[:size]  # self.ids[self.inverse] is the batch

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Where each id is in `self.ids`, or -1."""
        return probe(self._buckets, self.ids, len(self.ids), flat_ids(ids), False)[0]


def flat_ids(ids: np.ndarray) -> np.ndarray:
    """Ids in the one form that the loops are compiled for."""
    return frozen(np.ascontiguousarray(ids, np.int64).reshape(-1))


def frozen(array: np.ndarray) -> np.ndarray:
    """A read-only contiguous view. Numba would compile a loop again for each mix of writable and read-only inputs."""
    view = np.ascontiguousarray(array).view()
    view.setflags(write=False)
    return view
