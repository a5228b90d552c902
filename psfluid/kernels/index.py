"""An open-addressing hash index from 64-bit ids to consecutive slots.

Buckets hold a slot number plus one, and the ids themselves lie in `keys`, so no id is reserved to mean "empty".
"""

from typing import ClassVar
from weakref import WeakValueDictionary

import numpy as np

from psfluid.kernels.jit import AHEAD, compiled, mix, prefetch

MAX_SLOTS = 2**31 - 1


def bucket_count(slots: int) -> int:
    """A power of two that `slots` fill to at most a half."""
    return 1 << (2 * slots + 1).bit_length()


def lean_bucket_count(slots: int) -> int:
    """For an index that lasts: `slots` fill from a third to a half of these, so each costs 8 to 12 bytes."""
    between = bucket_count(slots) * 3 // 4
    return between if between > 2 * slots else bucket_count(slots)


@compiled
def _home(buckets: np.ndarray, id: int) -> np.uint64:
    """Where the search for an id starts: the low half of its hash, scaled to the number of buckets."""
    return ((mix(id) & np.uint64(0xFFFFFFFF)) * np.uint64(len(buckets))) >> np.uint64(32)


@compiled
def _after(buckets: np.ndarray, at: np.uint64) -> np.uint64:
    return at + np.uint64(1) if at + np.uint64(1) < np.uint64(len(buckets)) else np.uint64(0)


@compiled
def probe(buckets: np.ndarray, keys: np.ndarray, size: int, ids: np.ndarray, insert: bool) -> tuple[np.ndarray, int]:
    """The slot of each id, and the new size. An absent id gets the next slot if `insert`, and -1 if not."""
    slots = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        slots[i] = _home(buckets, ids[i])
    for i in range(len(ids)):
        if i + 2 * AHEAD < len(ids):
            prefetch(buckets, slots[i + 2 * AHEAD])
            soon = np.uint64(slots[i + AHEAD])
            prefetch(keys, np.int64(buckets[soon]) - 1)
            prefetch(keys, np.int64(buckets[_after(buckets, soon)]) - 1)  # where most displaced ids are
        at = np.uint64(slots[i])
        while buckets[at] and keys[np.uint64(buckets[at] - 1)] != ids[i]:
            at = _after(buckets, at)
        if insert and not buckets[at]:
            keys[size] = ids[i]
            size += 1
            buckets[at] = size
        slots[i] = np.int64(buckets[at]) - 1
    return slots, size


@compiled
def _bucket_of(buckets: np.ndarray, keys: np.ndarray, slot: int) -> np.uint64:
    at = _home(buckets, keys[slot])
    while buckets[at] != slot + 1:
        at = _after(buckets, at)
    return at


@compiled
def erase(buckets: np.ndarray, keys: np.ndarray, slots: np.ndarray) -> None:
    """Take these distinct slots out of the index. Later entries close each gap, so searches never get longer."""
    for slot in slots:
        gap = _bucket_of(buckets, keys, slot)
        at = _after(buckets, gap)
        while buckets[at]:
            home = _home(buckets, keys[np.uint64(buckets[at] - 1)])
            if at - home >= at - gap:  # unsigned, so these compare as distances around the ring do
                buckets[gap], gap = buckets[at], at
            at = _after(buckets, at)
        buckets[gap] = 0


@compiled
def relocate(buckets: np.ndarray, keys: np.ndarray, old: np.ndarray, new: np.ndarray) -> None:
    """Move the ids in the slots `old` to the free slots `new`."""
    for i in range(len(old)):
        buckets[_bucket_of(buckets, keys, old[i])] = new[i] + 1
        keys[new[i]] = keys[old[i]]


@compiled
def _spells(keys: np.ndarray, slots: np.ndarray, ids: np.ndarray) -> bool:
    """Whether `keys[slots]` is `ids`."""
    for i in range(len(ids)):  # noqa: SIM110
        if keys[np.uint64(slots[i])] != ids[i]:
            return False
    return True


class IdSet:
    """The distinct values of one batch of ids, in order of first appearance."""

    _living: ClassVar[WeakValueDictionary[tuple[int, bytes], "IdSet"]] = WeakValueDictionary()

    def __init__(self, ids: np.ndarray) -> None:
        self._buckets = np.zeros(bucket_count(len(ids)), np.uint32)
        keys = np.empty(len(ids), np.int64)
        self.inverse, size = probe(self._buckets, keys, 0, flat_ids(ids), True)
        self.ids = keys[:size]  # self.ids[self.inverse] is the batch

    @classmethod
    def of(cls, ids: np.ndarray) -> "IdSet":
        """One that `of` has made of the same ids, if that is still in use: a step meets its ids several times."""
        ids = flat_ids(ids)
        known = cls._living.get(hint := (len(ids), ids[:8].tobytes()))
        if known is None or not _spells(known.ids, known.inverse, ids):
            known = cls._living[hint] = cls(ids)
        return known

    def find(self, ids: np.ndarray) -> np.ndarray:
        """Where each id is in `self.ids`, or -1."""
        if len(ids) == len(self.inverse) and _spells(self.ids, self.inverse, flat_ids(ids)):
            return self.inverse
        return probe(self._buckets, self.ids, len(self.ids), flat_ids(ids), False)[0]


def flat_ids(ids: np.ndarray) -> np.ndarray:
    """Ids in the one form that the loops are compiled for."""
    return frozen(np.ascontiguousarray(ids, np.int64).reshape(-1))


def frozen(array: np.ndarray) -> np.ndarray:
    """A read-only contiguous view. Numba would compile a loop again for each mix of writable and read-only inputs."""
    view = np.ascontiguousarray(array).view()
    view.setflags(write=False)
    return view
