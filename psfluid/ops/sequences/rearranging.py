"""Operators that copy rows: each works out from the offsets which rows, and shares the copying and its gradient."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from psfluid.ir.tensors import Array, LoD, LoDTensor, offsets_of
from psfluid.ir.types import VarType
from psfluid.kernels.segments import (
    as_rows,
    interleaved,
    lengths_of,
    owners,
    picked,
    put,
    ranges,
    scattered,
    segment_sum,
)
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.joining import cut
from psfluid.ops.sequences.levels import any_rows, innermost, integers, selected
from psfluid.ops.shapes import integral, same_dtype, same_shape

Plan = tuple[np.ndarray, LoD]
"""The row of X that each row of Out is, and Out's LoD."""


class Rearrangement(Op):
    """Out is rows of X, chosen by `plan`, which takes the operator's inputs."""

    sequences: ClassVar[tuple[str, ...]] = ("X",)
    plan: ClassVar[Callable[..., Plan]]

    def kernel(self, x: LoDTensor, *others: Any) -> LoDTensor:
        rows, lod = self.plan(x, *others)
        return LoDTensor(picked(x.data, rows), lod)

    def send_back(self, d_out: Array, x: LoDTensor, *others: Any) -> Array:
        return scattered(d_out, self.plan(x, *others)[0], x.data.shape)


class Expansion(Rearrangement):
    """A rearrangement that follows the LoD of Y, and ignores its numbers."""

    sequences = ("X", "Y")
    no_grad = ("Y",)

    def backward(self, x: LoDTensor, y: LoDTensor, d_out: Array) -> Array:
        return self.send_back(d_out, x, y)


@operator("sequence_expand", ("X", "Y"))
class SequenceExpand(Expansion):
    """X's i-th sequence (or row), as many times as the i-th length at `ref_level` of Y. Each copy is a sequence."""

    ref_level: int = -1

    def infer(self, x: VarType, y: VarType) -> VarType:
        return any_rows(x, x.lod_level)

    def plan(self, x: LoDTensor, y: LoDTensor) -> Plan:
        innermost(y, "Y")
        require(len(x.lod) <= 1, f"X may have one LoD level at most, not {len(x.lod)}")
        require(-1 <= self.ref_level < len(y.lod), f"ref_level is {self.ref_level}, but Y has {len(y.lod)} levels")
        repeats = y.lod[self.ref_level]
        count, what = (len(x.lod[0]) - 1, "sequences") if x.lod else (len(x.data), "rows")
        require(count == len(repeats) - 1, f"X has {count} {what}, but Y has {len(repeats) - 1} sequences")
        return selected(x.lod, owners(repeats))

    def send_back(self, d_out: Array, x: LoDTensor, *others: Any) -> Array:
        if x.lod:
            return super().send_back(d_out, x, *others)
        return segment_sum(as_rows(d_out), others[0].lod[self.ref_level]).reshape(x.data.shape)


@operator("sequence_expand_as", ("X", "Y"))
class SequenceExpandAs(Expansion):
    """X's i-th row, repeated to fill Y's i-th sequence."""

    def infer(self, x: VarType, y: VarType) -> VarType:
        return any_rows(x, y.lod_level)

    def plan(self, x: LoDTensor, y: LoDTensor) -> Plan:
        offsets = innermost(y, "Y")
        require(len(y.lod) == 1, f"Y must have one LoD level, not {len(y.lod)}: sequence_tile takes any number")
        require(len(x.data) == len(offsets) - 1, f"X has {len(x.data)} rows, but Y has {len(offsets) - 1} sequences")
        return owners(offsets), y.lod


@operator("sequence_tile", ("X", "Y"))
class SequenceTile(Expansion):
    """X's i-th sequence, repeated a whole number of times to fill Y's i-th. Out has Y's LoD.

    If X has no LoD, or has just Y's outer levels, each of its rows stands for a sequence.
    """

    def infer(self, x: VarType, y: VarType) -> VarType:
        return any_rows(x, y.lod_level)

    def plan(self, x: LoDTensor, y: LoDTensor) -> Plan:
        target = innermost(y, "Y")
        by_row = not x.lod or (len(x.lod) == len(y.lod) - 1 and all(map(np.array_equal, x.lod, y.lod)))
        source = np.arange(len(x.data) + 1) if by_row else x.lod[-1]
        have, want = lengths_of(source), lengths_of(target)
        if len(have) != len(want):
            i, (slot, lengths) = min(len(have), len(want)), ("X", have) if len(have) > len(want) else ("Y", want)
            raise ValueError(
                f"sequence {i} of {slot}, of length {lengths[i]}, has no match: "
                f"X has {len(have)} sequences and Y has {len(want)}"
            )
        for i in np.flatnonzero(np.where(have, want % np.maximum(have, 1), want))[:1]:
            raise ValueError(f"sequence {i} of X has length {have[i]}, which cannot fill Y's length {want[i]}")
        owner = owners(target)
        return source[owner] + (np.arange(len(owner)) - target[owner]) % have[owner], y.lod


@operator("sequence_reverse")
class SequenceReverse(Rearrangement):
    """Each sequence, last row first."""

    def infer(self, x: VarType) -> VarType:
        return x

    def plan(self, x: LoDTensor) -> Plan:
        offsets = innermost(x)
        return ranges(offsets[1:] - 1, lengths_of(offsets), -1), x.lod

    def backward(self, x: LoDTensor, d_out: Array) -> Array:
        return picked(d_out, self.plan(x)[0])


@operator("sequence_slice", ("X", "Offset", "Length"))
class SequenceSlice(Rearrangement):
    """Of each sequence, `Length[i]` rows from its row `Offset[i]` on."""

    no_grad = ("Offset", "Length")

    def infer(self, x: VarType, offset: VarType, length: VarType) -> VarType:
        integral(offset, "Offset")
        integral(length, "Length")
        return any_rows(x, x.lod_level)

    def plan(self, x: LoDTensor, offset: Array, length: Array) -> Plan:
        offsets, starts, lengths = innermost(x), integers(offset), integers(length)
        have = lengths_of(offsets)
        require(
            len(have) == len(starts) == len(lengths),
            f"X has {len(have)} sequences, but there are {len(starts)} offsets and {len(lengths)} lengths",
        )
        for i in np.flatnonzero((starts < 0) | (lengths < 0) | (lengths > have - starts))[:1]:
            raise ValueError(f"sequence {i} has {have[i]} rows, so it has no {lengths[i]} from row {starts[i]} on")
        return ranges(offsets[:-1] + starts, lengths, 1), (*x.lod[:-1], offsets_of(lengths))

    def backward(self, x: LoDTensor, offset: Array, length: Array, d_out: Array) -> Array:
        return self.send_back(d_out, x, offset, length)


@operator("sequence_erase")
class SequenceErase(Rearrangement):
    """Each sequence of ids without those in `tokens`."""

    differentiable = False
    tokens: tuple[int, ...] = ()

    def infer(self, x: VarType) -> VarType:
        return any_rows(integral(x, "X"), x.lod_level)

    def plan(self, x: LoDTensor) -> Plan:
        offsets, ids = innermost(x), integers(x.data)
        require(len(ids) == len(x.data), "X must have one id in each row")
        kept = np.flatnonzero(~np.isin(ids, self.tokens))
        return kept, (*x.lod[:-1], np.searchsorted(kept, offsets))


@operator("sequence_concat", ("X*",))
class SequenceConcat(Op):
    """Out's i-th outermost sequence is the i-th of each X, one after another."""

    sequences = ("X",)

    def infer(self, xs: list[VarType]) -> VarType:
        require(xs, "it needs at least one input")
        same_dtype(*xs)
        return replace(xs[0], shape=(None, *same_shape(*(x.shape[1:] for x in xs))))

    def plan(self, xs: list[LoDTensor]) -> tuple[list[np.ndarray], LoD]:
        """The rows of Out that each input's become, and Out's LoD."""
        for x in xs:
            innermost(x)
        counts, depths = [len(x.lod[0]) - 1 for x in xs], [len(x.lod) for x in xs]
        if len(set(depths)) > 1:
            raise ValueError(f"its inputs must have as many LoD levels, not {depths}")
        if len(set(counts)) > 1:
            raise ValueError(f"its inputs must have as many sequences, not {counts}")
        offsets, places = interleaved(np.array([x.lod[0] for x in xs]))
        lod = [offsets]
        for level in range(1, depths[0]):
            lengths = np.empty(len(places), np.int64)
            lengths[places] = np.concatenate([lengths_of(x.lod[level]) for x in xs])
            lod.append(offsets_of(lengths))
            places = ranges(lod[-1][places], lengths[places], 1)
        return cut(places, [len(x.data) for x in xs], 0), tuple(lod)

    def kernel(self, xs: list[LoDTensor]) -> LoDTensor:
        (places, lod), first = self.plan(xs), xs[0].data
        out = np.empty((lod[-1][-1], *first.shape[1:]), first.dtype, like=first)
        for x, rows in zip(xs, places, strict=True):
            put(out, rows, x.data)
        return LoDTensor(out, lod)

    def backward(self, x: list[LoDTensor], d_out: Array) -> list[Array]:
        return [picked(d_out, rows) for rows in self.plan(x)[0]]
