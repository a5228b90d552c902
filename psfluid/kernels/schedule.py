"""The order in which a recurrence visits the rows of a batch of sequences."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array, offsets_of
from psfluid.kernels.device import to_device
from psfluid.kernels.jit import compiled
from psfluid.kernels.segments import gathered, inverse, lengths_of
from psfluid.kernels.threads import in_parallel, thread_limit

WORK_PER_THREAD = 4_000_000
"""The fewest multiplications that repay waking a thread."""


class Schedule:
    """Step by step, longest sequence first: so the sequences that are still running are always the first few."""

    def __init__(self, offsets: np.ndarray, reverse: bool) -> None:
        lengths = lengths_of(offsets)
        self.order = np.argsort(-lengths, kind="stable")
        self.lengths, self.total, self.stride = lengths[self.order], int(offsets[-1]), -1 if reverse else 1
        self.first = (offsets[1:] - 1 if reverse else offsets[:-1])[self.order]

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
        count = max(1, min(self.total * weights // WORK_PER_THREAD, len(self.order), thread_limit()))

        def deal(hand: int) -> None:
            first, lengths, *own = (array[hand::count].copy() for array in (self.first, self.lengths, *states))
            loop(first, lengths, self.stride, *own, *arguments)
            for state, updated in zip(states, own, strict=True):
                state[hand::count] = updated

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
        present = np.count_nonzero(self.lengths)
        previous = np.arange(self.total) - self.stride
        previous[self.first[:present]] = -1
        shifted = gathered(states, previous)
        if initial is not None:
            shifted[to_device(self.first[:present], states)] = gathered(initial, self.order[:present])
        return shifted


@compiled
def longer_than(lengths: np.ndarray, time: int) -> int:
    """How many sequences, longest first, are still running at this step."""
    count = 0
    while count < len(lengths) and lengths[count] > time:
        count += 1
    return count
