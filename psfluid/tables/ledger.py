"""Carrying out a hash table's policy: admission, expiry and eviction."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict

import numpy as np

from psfluid.ir.types import INT64
from psfluid.kernels.index import MAX_SLOTS
from psfluid.tables.buckets import BUCKETS
from psfluid.tables.policy import Policy
from psfluid.tables.recency import Recency
from psfluid.tables.slots import Slots
from psfluid.tables.table import Table, spans

LEDGER = "@LEDGER"
"""Added to the name of a table, the name of its ledger."""
WAITING_PART = 4
"""With admission, ids that wait get one part in this many of `max_bytes`."""


class Drops:
    """The ids that a ledger has dropped since this was made, with or without a row. Some may have come back."""

    def __init__(self) -> None:
        self._ids = Slots(INT64, label="the list of dropped ids")

    def add(self, ids: np.ndarray) -> None:
        self._ids.place(ids)

    def ids(self) -> np.ndarray:
        """Each id once, in any order."""
        return self._ids.keys[: self._ids.size].copy()


class Ledger(Table):
    """What a store knows about its ids, and those that wait for a row.

    As a table it has the record (sightings, last seen) for each. An id that has a row has 0 sightings, and an unknown
    one reads as (0, -1). Records that have changed since the clock read t are those last seen after t.
    """

    dim, dtype, height = 2, INT64, None

    def __init__(self, rows: Slots, create: Callable[[np.ndarray], np.ndarray], policy: Policy) -> None:
        """`create` returns the slots of some ids, after giving those that had none their initial values."""
        self.policy, self.clock = policy, 0
        self._totals = dict.fromkeys(("admitted", "expired", "evicted"), 0)
        self._create = create
        self._drops_ids = bool(policy.expire_after or policy.max_bytes)
        self._rows = Recency(rows, self._drops_ids)
        self._waiting = Recency(Slots(np.dtype(np.int32), 1, f"the waiting list of {rows.label}"), self._drops_ids)
        self._watches: weakref.WeakSet[Drops] = weakref.WeakSet()
        self.welcome(0)

    def __len__(self) -> int:
        return self._rows.slots.size + self._waiting.slots.size

    @property
    def numbers(self) -> dict[str, int]:
        """The policy and the clock, which are the same on every server."""
        return {**asdict(self.policy), "clock": self.clock}

    @property
    def slots(self) -> tuple[Slots, Slots]:
        """The ids that have a row, and those that wait for one."""
        return self._rows.slots, self._waiting.slots

    @property
    def counts(self) -> Mapping[str, int]:
        """How many ids wait now, and how many rows were admitted, expired and evicted here. Servers' counts add up."""
        return {"waiting": self._waiting.slots.size, **self._totals}

    def step(self, ids: np.ndarray) -> np.ndarray:
        """Take a step that sights these distinct ids. Returns the slot of each, or -1 if it has no row after it."""
        rows, quotas, ordered = self._rows.slots, self.quotas(), np.sort(ids)
        self.clock += 1
        if self.policy.admit_after > 1:
            entitled = rows.find(ordered) >= 0
            entitled[~entitled] = self._sight(ordered[~entitled])
            ordered = ordered[entitled]
        before = rows.size
        self._rows.stamp(self._create(ordered), self.clock, in_order=True)
        self._totals["admitted"] += rows.size - before
        if self._drops_ids:
            until = self.clock - self.policy.expire_after if self.policy.expire_after else -1
            stale = self._rows.oldest(until, quotas[0])
            expired = int(np.count_nonzero(self._rows.seen[stale] <= until))
            self._totals["expired"] += expired
            self._totals["evicted"] += len(stale) - expired
            self._drop(self._rows, stale)
            self._drop(self._waiting, self._waiting.oldest(until, quotas[1]))
        return rows.find(ids)

    def quotas(self) -> tuple[int, int]:
        """How many rows, and how many waiting ids, each virtual bucket may have."""
        if not self.policy.max_bytes:
            return MAX_SLOTS, MAX_SLOTS
        budget, admits = self.policy.max_bytes // BUCKETS, self.policy.admit_after > 1
        row, waiter = self._rows.slots.slot_bytes, self._waiting.slots.slot_bytes
        if budget < (least := row + admits * waiter):
            raise ValueError(
                f"max_bytes={self.policy.max_bytes:,} is too small for {self._rows.slots.label}, "
                f"which needs {least * BUCKETS:,} for one row in each of its {BUCKETS:,} buckets"
            )
        waiting = admits * max(1, min(budget // WAITING_PART, budget - row) // waiter)
        return (budget - waiting * waiter) // row, waiting

    def welcome(self, start: int) -> None:
        """Count the rows from slot `start` on, which were written and not learned, as seen now."""
        rows = self._rows.slots
        slots = np.arange(start, rows.size)
        self._rows.stamp(slots, self.clock, in_order=False)
        self._waiting.remove(_slots_of(self._waiting, rows.keys[slots]))

    def watch(self) -> Drops:
        """Start a list of the ids that are dropped from now on. It is kept for as long as the caller keeps it."""
        self._watches.add(drops := Drops())
        return drops

    def forget(self, ids: np.ndarray) -> None:
        """Drop the rows and the records of these distinct ids, if they have any."""
        for group in (self._rows, self._waiting):
            self._drop(group, _slots_of(group, ids))

    def forget_all(self) -> None:
        """Drop every row and record."""
        for group in (self._rows, self._waiting):
            for start, stop in reversed(list(spans(group.slots.size, 32))):
                self._drop(group, np.arange(start, stop))

    def read(self, ids: np.ndarray) -> np.ndarray:
        records = np.tile([0, -1], (len(ids), 1))
        for group in (self._rows, self._waiting):
            slots = group.slots.find(ids)
            records[slots >= 0] = self._records(group, slots[slots >= 0])
        return records

    def write(self, ids: np.ndarray, records: np.ndarray) -> None:
        """Set the records of these distinct ids, once the rows have been written."""
        slots = self._rows.slots.find(ids)
        self._rows.stamp(slots[slots >= 0], records[slots >= 0, 1], in_order=False)
        waits = (slots < 0) & (records[:, 0] > 0) & (self.policy.admit_after > 1)
        slots = self._waiting.slots.place(ids[waits])
        self._waiting.slots.values[slots, 0] = records[waits, 0]
        self._waiting.stamp(slots, records[waits, 1], in_order=False)

    def chunk(self, start: int) -> tuple[np.ndarray, np.ndarray]:
        """Some (ids, records), from the `start`th on. There are none past the end."""
        rows = self._rows.slots.size
        group, start = (self._rows, start) if start < rows else (self._waiting, start - rows)
        _, count = next(spans(group.slots.size - start, self.dim * self.dtype.itemsize), (0, 0))
        slots = np.arange(start, start + count)
        return group.slots.keys[slots], self._records(group, slots)

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        start = 0
        while start < len(self):
            yield (chunk := self.chunk(start))
            start += len(chunk[0])

    def _records(self, group: Recency, slots: np.ndarray) -> np.ndarray:
        sightings = group.slots.values[slots, 0] if group is self._waiting else np.zeros(len(slots), INT64)
        return np.column_stack([sightings, group.seen[slots]])

    def _sight(self, ids: np.ndarray) -> np.ndarray:
        """Count a sighting of ids that have no row, and return whether each has now waited long enough."""
        waiting, before = self._waiting.slots, self._waiting.slots.size
        slots = waiting.place(ids)
        waiting.values[before : waiting.size] = 0
        waiting.values[slots, 0] += 1
        self._waiting.stamp(slots, self.clock, in_order=True)
        ready = waiting.values[slots, 0] >= self.policy.admit_after
        self._waiting.remove(slots[ready])
        return ready

    def _drop(self, group: Recency, slots: np.ndarray) -> None:
        for drops in self._watches:
            drops.add(group.slots.keys[slots])
        group.remove(slots)


def _slots_of(group: Recency, ids: np.ndarray) -> np.ndarray:
    slots = group.slots.find(ids)
    return slots[slots >= 0]
