"""The order in which a recurrence visits the rows of a batch of sequences."""

import numpy as np

from psfluid.ir.tensors import Array, offsets_of
from psfluid.ir.types import Shape, VarType, fits
from psfluid.kernels.cells import ACTIVATIONS
from psfluid.kernels.device import to_device
from psfluid.kernels.segments import gathered, inverse, lengths_of, owners
from psfluid.ops.definition import require


class Schedule:
    """Step by step, longest sequence first: so the sequences that are still running are always the first few."""

    def __init__(self, offsets: np.ndarray, reverse: bool) -> None:
        lengths = lengths_of(offsets)
        self.order = np.argsort(-lengths, kind="stable")
        running = len(lengths) - np.bincount(lengths, minlength=1).cumsum()[:-1]
        bounds = offsets_of(running)
        time = owners(bounds)
        rank = np.arange(len(time)) - bounds[time]
        first, stride = (offsets[1:] - 1, -1) if reverse else (offsets[:-1], 1)
        self.rows = first[self.order][rank] + stride * time
        """Every row, in the order of visiting."""
        self.steps = list(map(slice, bounds[:-1].tolist(), bounds[1:].tolist()))
        """The part of `rows` that each step visits."""
        self.previous = np.arange(len(time)) - stride
        """For each row, the one before it in time, or -1."""
        self.first = self.rows[self.steps[0]] if self.steps else self.rows
        """The rows of the first step."""
        self.previous[self.first] = -1

    def initial(self, state: Array | None, weight: Array, slot: str) -> Array:
        """A copy of the starting state, or zeros, with the longest sequence's first."""
        if state is None:
            return np.zeros((len(self.order), len(weight)), weight.dtype, like=weight)
        require(len(state) == len(self.order), f"{slot} has {len(state)} rows for {len(self.order)} sequences")
        return gathered(state, self.order)

    def places(self) -> np.ndarray:
        """Where each row is in `rows`."""
        return inverse(self.rows)

    def unsorted(self, state: Array) -> Array:
        """One row for each sequence, back in the batch's order."""
        return gathered(state, inverse(self.order))

    def before(self, states: Array, initial: Array | None) -> Array:
        """For each row, the state that its step began with."""
        shifted = gathered(states, self.previous)
        if initial is not None:
            shifted[to_device(self.first, states)] = gathered(initial, self.order[: len(self.first)])
        return shifted


def require_shapes(**slots: tuple[VarType | None, Shape]) -> None:
    """Check the shape of each input that is given."""
    for slot, (type, shape) in slots.items():
        if type and not fits(type.shape, shape):
            raise ValueError(f"{slot} must be {VarType(shape, type.dtype)}")


def activation_code(name: str) -> int:
    """The number by which a cell's formula knows an activation."""
    require(name in ACTIVATIONS, f"the activation {name!r} is not one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS.index(name)
