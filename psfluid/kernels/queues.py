"""Many queues over one array of slots, as doubly linked rings, from which any slot can be taken in constant time.

`links[node]` is (older, newer). The first nodes are the queues' own, and slot s is node `len(lengths) + s`.
"""

import numpy as np

from psfluid.kernels.jit import AHEAD, compiled, prefetch

OLDER, NEWER = 0, 1


@compiled
def append(links: np.ndarray, lengths: np.ndarray, slots: np.ndarray, queues: np.ndarray) -> None:
    """Put each slot, which is in no queue, at the new end of its own."""
    for i in range(len(slots)):
        node, queue = len(lengths) + slots[i], queues[i]
        last = links[queue, OLDER]
        links[node, OLDER], links[node, NEWER] = last, queue
        links[last, NEWER] = links[queue, OLDER] = node
        lengths[queue] += 1


@compiled
def detach(links: np.ndarray, lengths: np.ndarray, slots: np.ndarray, queues: np.ndarray) -> None:
    """Take each slot out of its queue."""
    for i in range(len(slots)):
        if i + AHEAD < len(slots):
            prefetch(links, 2 * (len(lengths) + slots[i + AHEAD]))
        node = len(lengths) + slots[i]
        older, newer = links[node, OLDER], links[node, NEWER]
        links[older, NEWER], links[newer, OLDER] = newer, older
        lengths[queues[i]] -= 1


@compiled
def renumber(links: np.ndarray, lengths: np.ndarray, old: np.ndarray, new: np.ndarray) -> None:
    """Let each slot of `new`, which is in no queue, take the place of that of `old`."""
    for i in range(len(old)):
        node, target = len(lengths) + old[i], len(lengths) + new[i]
        older, newer = links[node, OLDER], links[node, NEWER]
        links[target, OLDER], links[target, NEWER] = older, newer
        links[older, NEWER] = links[newer, OLDER] = target


@compiled
def oldest(links: np.ndarray, lengths: np.ndarray, seen: np.ndarray, until: int, keep: int) -> np.ndarray:
    """From the old end of each queue: the slots last seen at `until` or before, and then all but `keep`."""
    slots = []
    for queue in range(len(lengths)):
        slot, left = np.int64(links[queue, NEWER]) - len(lengths), lengths[queue]
        while left and (left > keep or seen[slot] <= until):
            slots.append(slot)
            slot, left = np.int64(links[len(lengths) + slot, NEWER]) - len(lengths), left - 1
    return np.array(slots, np.int64)


@compiled
def members(links: np.ndarray, lengths: np.ndarray, queue: int) -> np.ndarray:
    """The slots of one queue."""
    slots, node = np.empty(lengths[queue], np.int64), np.int64(queue)
    for i in range(len(slots)):
        node = np.int64(links[node, NEWER])
        slots[i] = node - len(lengths)
    return slots
