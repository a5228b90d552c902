"""The order in which a recurrence visits the rows of a batch of sequences."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array, offsets_of
from psfluid.kernels.device import to_device
from psfluid.kernels.jit import compiled, inlined, prefetch
from psfluid.kernels.segments import gathered, inverse
from psfluid.kernels.threads import in_parallel, thread_limit

WORK_PER_THREAD = 4_000_000
"""The fewest multiplications that repay waking a thread."""


def threads_for(work: int, parts: int) -> int:
    """How many threads should share this many multiplications, which come in so many independent parts."""
    return 1 if work < 2 * WORK_PER_THREAD else min(work // WORK_PER_THREAD, parts, thread_limit())


class Schedule:
    """Step by step, longest sequence first: so the sequences that are still running are always the first few."""

    def __init__(self, offsets: np.ndarray, reverse: bool) -> None:
        self.order, self.lengths, self.first = _longest_first(offsets, reverse)
        self.total, self.stride = int(offsets[-1]), -1 if reverse else 1

    def steps(self, like: Array) -> tuple[Array, list[slice]]:
        """All rows in the order of their visits, on the device of `like`, and each step's stretch of that order."""
        running = len(self.lengths) - np.bincount(self.lengths, minlength=1).cumsum()[:-1]
        starts = offsets_of(running)
        times = np.repeat(np.arange(len(running)), running)
        rows = self.first[np.arange(self.total) - starts[times]] + self.stride * times
        return to_device(rows, like), list(itertools.starmap(slice, itertools.pairwise(starts.tolist())))

    def run(self, loop: Callable[..., None], weights: int, states: tuple[np.ndarray, ...], *arguments: Any) -> None:
        """Call `loop(first, lengths, stride, *states, *arguments)`, with the sequences dealt out among threads.

        Each of `states` has a row for each sequence, which the loop may update. A step multiplies by `weights` numbers.
        """
        count = threads_for(self.total * weights, len(self.order))
        if count == 1:
            return loop(self.first, self.lengths, self.stride, *states, *arguments)

        turns = np.arange(len(self.order)) % (2 * count)
        hands = np.minimum(turns, 2 * count - 1 - turns)  # there and back, or the first would get every longest

        def deal(hand: int) -> None:
            mine = np.flatnonzero(hands == hand)
            first, lengths, *own = (array.take(mine, 0) for array in (self.first, self.lengths, *states))
            loop(first, lengths, self.stride, *own, *arguments)
            for state, updated in zip(states, own, strict=True):
                state[mine] = updated

        in_parallel(deal, count)

    def initial(self, state: Array | None, weight: Array) -> Array:
        """A copy of the starting state, or zeros, with the longest sequence's first."""
        if state is None:
            return np.zeros((len(self.order), len(weight)), weight.dtype, like=weight)
        if len(state) != len(self.order):
            raise ValueError(f"an initial state has {len(state)} rows, but there are {len(self.order)} sequences")
        return gathered(state, self.order)

    def unsorted(self, state: Array) -> Array:
        """One row for each sequence, back in the batch's order."""
        return gathered(state, inverse(self.order))

    def before(self, states: Array, initial: Array | None) -> Array:
        """For each row, the state that its step began with."""
        shifted = gathered(states, _previous(self.first, self.lengths, self.stride))
        if initial is not None:
            present = np.count_nonzero(self.lengths)
            shifted[to_device(self.first[:present], states)] = gathered(initial, self.order[:present])
        return shifted


@compiled
def _longest_first(offsets: np.ndarray, reverse: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A stable counting sort of the sequences: their numbers, lengths and first rows."""
    count, longest = len(offsets) - 1, 0
    for s in range(count):
        longest = max(longest, offsets[s + 1] - offsets[s])
    cursors = np.zeros(longest + 2, np.int64)
    for s in range(count):
        cursors[longest - (offsets[s + 1] - offsets[s]) + 1] += 1
    for shortfall in range(longest):
        cursors[shortfall + 1] += cursors[shortfall]
    order, lengths, first = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count, np.int64)
    for s in range(count):
        length = offsets[s + 1] - offsets[s]
        at = cursors[longest - length]
        order[at], lengths[at], first[at] = s, length, offsets[s + 1] - 1 if reverse else offsets[s]
        cursors[longest - length] += 1
    return order, lengths, first


@compiled
def _previous(first: np.ndarray, lengths: np.ndarray, stride: int) -> np.ndarray:
    """For each row, the one that is visited before it, or -1."""
    rows = np.full(lengths.sum(), -1)
    for s in range(len(first)):
        for time in range(1, lengths[s]):
            rows[first[s] + stride * time] = first[s] + stride * (time - 1)
    return rows


@compiled
def longer_than(lengths: np.ndarray, time: int) -> int:
    """How many sequences, longest first, are still running at this step."""
    count = 0
    while count < len(lengths) and lengths[count] > time:
        count += 1
    return count


@inlined
def prefetch_whole_row(matrix: np.ndarray, row: np.int64) -> None:
    """Ask for a row that the next step will visit. Any row is safe."""
    width = matrix.shape[1]
    for offset in range(0, width, 16):
        prefetch(matrix, row * width + offset)
