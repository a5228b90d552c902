"""Choosing among the items of a tensor: its outermost sequences, or its rows if it has no LoD."""

import itertools
from collections.abc import Sequence

import numpy as np

from psfluid.ir.tensors import Array, LoD, LoDTensor, offsets_of
from psfluid.kernels.device import to_device


def count(x: LoDTensor) -> int:
    """How many items `x` has."""
    return len(x.lod[0]) - 1 if x.lod else len(x.data)


def locate(lod: LoD, items: np.ndarray) -> tuple[np.ndarray, LoD]:
    """The rows of some items, and their LoD once they are laid end to end."""
    levels = []
    for offsets in lod:
        starts = offsets[items]
        lengths = offsets[items + 1] - starts
        levels.append(offsets_of(lengths))
        items = np.repeat(starts - levels[-1][:-1], lengths) + np.arange(levels[-1][-1])
    return items, tuple(levels)


def take(x: LoDTensor, items: np.ndarray) -> LoDTensor:
    """Those items of `x`, in that order."""
    rows, lod = locate(x.lod, items)
    return LoDTensor(np.take(x.data, to_device(rows, x.data), 0), lod)


def put_back(x: LoDTensor, *taken: tuple[np.ndarray, Array | None]) -> Array:
    """The gradient of `x`, given the items and the gradient of each `take` from it. No item was taken twice."""
    d_x = np.zeros(x.data.shape, x.data.dtype, like=x.data)
    for items, gradient in taken:
        if gradient is not None:
            d_x[to_device(locate(x.lod, items)[0], d_x)] = gradient
    return d_x


def span(x: LoDTensor, start: int, stop: int) -> LoDTensor:
    """A view of the items from `start` to `stop`."""
    levels = []
    for offsets in x.lod:
        levels.append(offsets[start : stop + 1] - offsets[start])
        start, stop = offsets[start], offsets[stop]
    return LoDTensor(x.data[start:stop], tuple(levels))


def joined_lod(parts: Sequence[LoDTensor]) -> LoD:
    """The LoD of `parts` laid end to end."""
    levels = zip(*(part.lod for part in parts), strict=True)
    return tuple(offsets_of(np.concatenate([np.diff(offsets) for offsets in level])) for level in levels)


def join(parts: Sequence[LoDTensor]) -> LoDTensor:
    """The items of all `parts`, in order."""
    return LoDTensor(np.concatenate([part.data for part in parts]), joined_lod(parts))


def part_gradients(parts: Sequence[LoDTensor], items: np.ndarray, d_taken: Array) -> list[Array]:
    """The gradient of each part, given that of `take(join(parts), items)`."""
    bounds = offsets_of([len(part.data) for part in parts]).tolist()
    d_all = np.zeros((bounds[-1], *d_taken.shape[1:]), d_taken.dtype, like=d_taken)
    d_all[to_device(locate(joined_lod(parts), items)[0], d_all)] = d_taken
    return [d_all[start:stop] for start, stop in itertools.pairwise(bounds)]


def inverse(permutation: np.ndarray) -> np.ndarray:
    """Where each position went."""
    positions = np.empty_like(permutation)
    positions[permutation] = np.arange(len(permutation))
    return positions


def bare(x: LoDTensor) -> LoDTensor | Array:
    """`x`, or its array if it has no LoD."""
    return x if x.lod else x.data
