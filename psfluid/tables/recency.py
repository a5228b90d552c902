"""When each id was last seen, and which have gone unseen the longest."""

import numpy as np

from psfluid.ir.types import INT64
from psfluid.kernels import queues
from psfluid.tables.buckets import BUCKETS, buckets_of
from psfluid.tables.slab import grown, reserved
from psfluid.tables.slots import Slots


class Recency:
    """The step at which each of `slots` was last seen. Slots must be removed through it.

    If `queued`, each virtual bucket has a queue in order of (step, id). That order owes nothing to the order of
    arrival, nor to which other buckets this process has.
    """

    def __init__(self, slots: Slots, queued: bool) -> None:
        self.slots, self._queued = slots, queued
        slots.noted_bytes = 16 if queued else 8
        self.seen = reserved(0, (), INT64)
        self._known = 0  # later slots have not been stamped yet
        self._links = reserved(BUCKETS, (2,), np.dtype(np.uint32))
        self._links[:BUCKETS] = np.arange(BUCKETS)[:, None]
        self._lengths = np.zeros(BUCKETS, np.int64)
        self._shuffled = np.zeros(BUCKETS, bool)

    def stamp(self, slots: np.ndarray, steps: int | np.ndarray, in_order: bool) -> None:
        """Note when these distinct slots were seen, which include all new ones.

        `in_order` promises that they are in order of id, and were seen later than all others.
        """
        known, self._known = self._known, self.slots.size
        self.seen = grown(self.seen, known, self._known)
        self.seen[slots] = steps
        if self._queued:
            self._links = grown(self._links, BUCKETS + known, BUCKETS + self._known)
            buckets, again = buckets_of(self.slots.keys[slots]), slots < known
            queues.detach(self._links, self._lengths, slots[again], buckets[again])
            queues.append(self._links, self._lengths, slots, buckets)
            if not in_order:
                self._shuffled[buckets] = True

    def oldest(self, until: int, keep: int) -> np.ndarray:
        """The slots last seen at `until` or before, and of the rest, all but the latest `keep` of each bucket."""
        for bucket in np.flatnonzero(self._shuffled).tolist():  # one at a time, so that sorting takes little memory
            slots = queues.members(self._links, self._lengths, bucket)
            slots = slots[np.lexsort((self.slots.keys[slots], self.seen[slots]))]
            self._links[bucket], self._lengths[bucket], self._shuffled[bucket] = bucket, 0, False
            queues.append(self._links, self._lengths, slots, np.full(len(slots), bucket))
        return queues.oldest(self._links, self._lengths, self.seen, until, keep)

    def remove(self, slots: np.ndarray) -> None:
        """Free these distinct slots."""
        if not len(slots):
            return
        if self._queued:
            queues.detach(self._links, self._lengths, slots, buckets_of(self.slots.keys[slots]))
        old, new = self.slots.remove(slots)
        self.seen[new], self._known = self.seen[old], self.slots.size
        if self._queued:
            queues.renumber(self._links, self._lengths, old, new)
