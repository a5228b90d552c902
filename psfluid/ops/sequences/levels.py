"""Reading and checking LoDs."""

import numpy as np

from psfluid.ir.tensors import Array, LoD, LoDTensor, offsets_of
from psfluid.ir.types import VarType
from psfluid.kernels.device import to_host
from psfluid.kernels.segments import first_outside, lengths_of, picked, put, ranges
from psfluid.ops.definition import require


def innermost(x: LoDTensor, slot: str = "X") -> np.ndarray:
    """The row offsets of the sequences in `x`."""
    if not x.lod:
        raise ValueError(f"{slot} must hold sequences, but it has no LoD: feed it a LoDTensor (see create_lod_tensor)")
    return x.lod[-1]


def any_rows(x: VarType, lod_level: int) -> VarType:
    """The type of some number of rows like those of `x`."""
    return VarType((None, *x.shape[1:]), x.dtype, lod_level)


def integers(x: Array) -> np.ndarray:
    """A tensor of lengths or offsets, flat and on the host."""
    return to_host(x).astype(np.int64, copy=False).reshape(-1)


def selected(lod: LoD, sequences: np.ndarray) -> tuple[np.ndarray, LoD]:
    """The rows and the LoD of these outermost sequences, in this order. With no levels, a sequence is a row."""
    levels = []
    for offsets in lod:
        lengths = lengths_of(offsets)[sequences]
        levels.append(offsets_of(lengths))
        sequences = ranges(offsets[sequences], lengths, 1)
    return sequences, tuple(levels)


def unpadded(shape: tuple[int, ...], length: Array) -> np.ndarray:
    """For a `[sequences, steps, ...]` tensor: which of its steps, counted end to end, are real."""
    lengths = integers(length)
    require(len(shape) >= 2, "a padded tensor must be [sequences, steps, ...]")
    require(len(lengths) == shape[0], f"there are {shape[0]} padded sequences but {len(lengths)} lengths")
    if (i := first_outside(lengths, shape[1] + 1)) >= 0:
        raise ValueError(f"sequence {i} cannot have the length {lengths[i]}: it is padded to {shape[1]}")
    return ranges(np.arange(shape[0]) * shape[1], lengths, 1)


def steps_as_rows(padded: Array) -> Array:
    """A `[sequences, steps, ...]` tensor with its first two axes joined."""
    return padded.reshape(padded.shape[0] * padded.shape[1], *padded.shape[2:])


def packed(x: LoDTensor, length: Array | None, slot: str) -> tuple[Array, np.ndarray]:
    """The rows and offsets of sequences that are given by a LoD, or else padded and with a `length` for each."""
    if length is None:
        return x.data, innermost(x, slot)
    lengths = integers(length)
    rows = unpadded(x.data.shape, lengths)
    return picked(steps_as_rows(x.data), rows), offsets_of(lengths)


def repadded(values: Array, shape: tuple[int, ...], length: Array) -> Array:
    """The inverse of `packed` for a padded tensor of this shape, with zeros for padding."""
    padded, rows = np.zeros(shape, values.dtype, like=values), unpadded(shape, length)
    put(steps_as_rows(padded), rows, values.reshape(len(rows), *shape[2:]))
    return padded


def ids_of(x: LoDTensor, length: Array | None, slot: str, below: int | None = None) -> np.ndarray:
    """The one integer of each step, flat and on the host. If `below` is given, they are checked to be in range."""
    rows = x.data if length is None else packed(x, length, slot)[0]
    ids = integers(rows)
    require(len(ids) == len(rows), f"{slot} must have one id for each step")
    if below is not None and (i := first_outside(ids, below)) >= 0:
        raise ValueError(f"{slot} holds {ids[i]}, but tags go from 0 to {below - 1}")
    return ids
