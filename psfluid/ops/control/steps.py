"""Batching sequences by time step, without padding: longest first, so a step's batch is a prefix of the last."""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from psfluid.ir.arrays import TensorArray
from psfluid.ir.tensors import Array, LoD, LoDTensor, offsets_of
from psfluid.ir.types import FLOAT32, INT64, Kind, VarType
from psfluid.kernels.device import filled, to_device
from psfluid.ops.control import items
from psfluid.ops.control.arrays import element_of, elements
from psfluid.ops.control.blocks import scalar
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import shaped
from psfluid.ops.values import plain, sequence


@dataclass(frozen=True, eq=False)
class RankTable:
    """The schedule for stepping through one level of a LoD."""

    lod: LoD  # down to that level
    order: np.ndarray  # the sequences, longest first
    bounds: list[int]  # where each step's batch starts in `by_step`, and where the last one ends
    by_step: np.ndarray  # the items of the sequences, step by step

    @classmethod
    def of(cls, lod: LoD) -> "RankTable":
        lengths = np.diff(lod[-1])
        order = np.argsort(-lengths, kind="stable")
        sizes = len(lengths) - np.cumsum(np.bincount(lengths))[:-1]
        bounds = offsets_of(sizes)
        step = np.repeat(np.arange(len(sizes)), sizes)
        return cls(lod, order, bounds.tolist(), lod[-1][order[np.arange(bounds[-1]) - bounds[step]]] + step)

    @property
    def steps(self) -> int:
        return len(self.bounds) - 1

    def batch_size(self, step: int) -> int:
        """How many sequences are longer than `step`."""
        return self.bounds[step + 1] - self.bounds[step] if 0 <= step < self.steps else 0

    def within(self, x: LoDTensor) -> LoDTensor:
        """`x` without the levels that are stepped through."""
        depth = len(self.lod)
        same = len(x.lod) >= depth and np.array_equal(x.lod[depth - 1], self.lod[-1])
        require(same, "the step inputs must have sequences of the same lengths")
        return LoDTensor(x.data, x.lod[depth:])


def _any_rows(x: VarType, **changes: Any) -> VarType:
    return shaped(x, (None, *x.shape[1:]), **changes)


@operator("lod_rank_table")
class LoDRankTable(Op):
    """The schedule for the sequences at `level` of X."""

    sequences = ("X",)
    differentiable = False
    level: int = 0

    def infer(self, x: VarType) -> VarType:
        return VarType((), INT64, self.level + 1, Kind.OPAQUE)

    def kernel(self, x: LoDTensor) -> RankTable:
        require(0 <= self.level < len(x.lod), f"X has {len(x.lod)} levels of sequences, and so no level {self.level}")
        return RankTable.of(x.lod[: self.level + 1])


@operator("max_sequence_len", ("RankTable",))
class MaxSequenceLen(Op):
    """The number of steps."""

    raw = ("RankTable",)
    differentiable = False

    def infer(self, rank_table: VarType) -> VarType:
        return VarType((1,), INT64)

    def kernel(self, rank_table: RankTable, *, like: Array) -> Array:
        return filled(1, rank_table.steps, INT64, like)


@operator("rank_table_order", ("RankTable",))
class RankTableOrder(MaxSequenceLen):
    """The numbers of the sequences, longest first."""

    def infer(self, rank_table: VarType) -> VarType:
        return VarType((None,), INT64)

    def kernel(self, rank_table: RankTable, *, like: Array) -> Array:
        return to_device(rank_table.order.copy(), like)


class ByRank(Op):
    """Rearranges X as RankTable says."""

    sequences: ClassVar[tuple[str, ...]] = ("X",)
    raw: ClassVar[tuple[str, ...]] = ("RankTable",)
    no_grad: ClassVar[tuple[str, ...]] = ("RankTable",)


@operator("lod_tensor_to_array", ("X", "RankTable"))
class LoDTensorToArray(ByRank):
    """For each step, the item of every sequence that is that long."""

    raw = ("RankTable", "Out")

    def infer(self, x: VarType, rank_table: VarType) -> VarType:
        return _any_rows(x, lod_level=max(x.lod_level - rank_table.lod_level, 0), kind=Kind.ARRAY)

    def kernel(self, x: LoDTensor, rank_table: RankTable) -> TensorArray:
        ordered, steps = items.take(rank_table.within(x), rank_table.by_step), itertools.pairwise(rank_table.bounds)
        return TensorArray.of(items.span(ordered, a, b) if ordered.lod else ordered.data[a:b] for a, b in steps)

    def backward(self, x: LoDTensor, rank_table: RankTable, d_out: TensorArray) -> Array:
        steps = zip(itertools.pairwise(rank_table.bounds), d_out, strict=False)
        return items.put_back(rank_table.within(x), *((rank_table.by_step[a:b], d) for (a, b), d in steps))


@operator("array_to_lod_tensor", ("X", "RankTable"))
class ArrayToLoDTensor(ByRank):
    """The inverse of lod_tensor_to_array. The attributes describe an element, for when there are no steps."""

    sequences = ()
    raw = ("X", "RankTable")
    row_shape: tuple[int, ...] = ()
    dtype: np.dtype = FLOAT32
    lod_level: int = 0

    def infer(self, x: VarType, rank_table: VarType) -> VarType:
        return _any_rows(element_of(x), lod_level=x.lod_level + rank_table.lod_level)

    def kernel(self, x: TensorArray, rank_table: RankTable, *, like: Array) -> LoDTensor:
        parts = list(map(sequence, elements(x)))
        require(len(parts) == rank_table.steps, f"the array has {len(parts)} elements for {rank_table.steps} steps")
        if not parts:
            levels = (offsets_of([]),) * self.lod_level
            return LoDTensor(np.zeros((0, *self.row_shape), self.dtype, like=like), rank_table.lod + levels)
        have, want = np.array(list(map(items.count, parts))), np.diff(rank_table.bounds)
        if (have != want).any():
            step = np.argmax(have != want)
            raise ValueError(f"step {step} gives {have[step]} results for {want[step]} sequences")
        out = items.take(items.join(parts), items.inverse(rank_table.by_step))
        return LoDTensor(out.data, rank_table.lod + out.lod)

    def backward(self, x: TensorArray, rank_table: RankTable, d_out: Array) -> TensorArray:
        return TensorArray.of(items.part_gradients(list(map(sequence, x)), items.inverse(rank_table.by_step), d_out))


@operator("reorder_lod_tensor_by_rank", ("X", "RankTable"))
class ReorderByRank(ByRank):
    """The rows or outermost sequences of X, in the table's order."""

    def infer(self, x: VarType, rank_table: VarType) -> VarType:
        return x

    def kernel(self, x: LoDTensor, rank_table: RankTable) -> LoDTensor | Array:
        have, want = items.count(x), len(rank_table.order)
        require(have == want, f"X has {have} rows or sequences, but the step input has {want} sequences")
        return items.bare(items.take(x, rank_table.order))

    def backward(self, x: LoDTensor, rank_table: RankTable, d_out: Array) -> Array:
        return items.put_back(x, (rank_table.order, d_out))


@operator("shrink_rnn_memory", ("X", "RankTable", "I"))
class ShrinkMemory(ByRank):
    """The rows or outermost sequences of X that belong to sequences longer than I."""

    sequences = ()
    raw = ("X", "RankTable", "I")
    no_grad = ("RankTable", "I")
    aliases = True

    def infer(self, x: VarType, rank_table: VarType, i: VarType) -> VarType:
        return _any_rows(x)

    def kernel(self, x: LoDTensor | Array, rank_table: RankTable, i: Array) -> LoDTensor | Array:
        size = rank_table.batch_size(scalar(i, "the step"))
        have = items.count(x) if isinstance(x, LoDTensor) else len(x)
        if have < size:
            raise ValueError(f"X has {have} rows or sequences, but this step has {size}")
        return x if have == size else items.span(x, 0, size) if isinstance(x, LoDTensor) else x[:size]

    def backward(self, x: LoDTensor | Array, d_out: Array) -> Array:
        if len(d_out) == len(plain(x)):
            return d_out
        d_x = np.zeros(plain(x).shape, d_out.dtype, like=d_out)
        d_x[: len(d_out)] = d_out
        return d_x
