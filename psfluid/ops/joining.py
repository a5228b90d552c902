"""Joining tensors, and cutting one into several."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor, offsets_of
from psfluid.ir.types import Dim, Kind, VarType, as_shape
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.integers import resolved, resolved_one
from psfluid.ops.shapes import agreed, axis_of, same_dtype, same_shape, shaped
from psfluid.ops.values import plain, sequence


def cut(x: Array, lengths: Iterable[int], axis: int) -> list[Array]:
    """Views of consecutive parts of `x`."""
    before = (slice(None),) * axis_of(axis, x.ndim)
    bounds = itertools.accumulate(lengths, initial=0)
    return [x[(*before, slice(start, stop))] for start, stop in itertools.pairwise(bounds)]


@operator("concat", ("X*", "AxisTensor?"))
class Concat(Op):
    """Join tensors along an axis. Along the first, their sequences are joined too, if all have as many levels."""

    raw = ("X",)
    aliases = True  # the gradients are views
    no_grad = ("AxisTensor",)
    axis: int = 0

    def infer(self, x: list[VarType], axis_tensor: VarType | None = None) -> VarType:
        require(len({part.rank for part in x}) == 1, "X must be one or more tensors with as many dimensions")
        require(all(part.kind in (Kind.TENSOR, Kind.ROWS) for part in x), "X must be tensors")
        same_dtype(*x)
        if axis_tensor:
            return shaped(x[0], [None] * x[0].rank, kind=Kind.TENSOR)
        axis = axis_of(self.axis, x[0].rank)
        shape = [
            (None if None in dims else sum(dims)) if i == axis else agreed(list(dims), f"the lengths of axis {i}")
            for i, dims in enumerate(zip(*(part.shape for part in x), strict=True))
        ]
        keeps_lod = axis or all(part.lod_level == x[0].lod_level for part in x)
        return VarType(tuple(shape), x[0].dtype, x[0].lod_level if keeps_lod else 0)

    def kernel(self, x: list[Any], axis_tensor: Array | None = None) -> Array | LoDTensor:
        axis = resolved_one(self.axis, axis_tensor)
        out = np.concatenate(list(map(plain, x)), axis)
        if axis % out.ndim == 0 and isinstance(x[0], LoDTensor):
            lods = [sequence(part).lod for part in x]
            if all(len(lod) == len(lods[0]) for lod in lods):
                levels = (np.concatenate(list(map(np.diff, level))) for level in zip(*lods, strict=True))
                return LoDTensor(out, tuple(map(offsets_of, levels)))
        return out

    def backward(self, x: list[Any], axis_tensor: Array | None, d_out: Array) -> list[Array]:
        axis = resolved_one(self.axis, axis_tensor)
        return cut(d_out, (plain(part).shape[axis] for part in x), axis)


@operator("split", ("X", "AxisTensor?", "SectionsTensorList*"), ("Out*",))
class Split(Op):
    """Cut X along an axis into `num` equal parts, or into `sections`, where one -1 takes what is left."""

    aliases = True
    axis: int = 0
    num: int = 0
    sections: tuple[int, ...] = ()

    def lengths(self, total: Dim, sections: tuple[int, ...]) -> Sequence[Any]:
        if self.num:
            require(not total or total % self.num == 0, f"a length of {total} has no {self.num} equal parts")
            return [None if total is None else total // self.num] * self.num
        require(sections.count(-1) <= 1 and min(sections) >= -1, "sections may hold one -1, and nothing smaller")
        if total is None:
            return as_shape(sections)
        left = total - sum(n for n in sections if n > 0)
        require(left >= 0 if -1 in sections else left == 0, f"the sections {list(sections)} do not add up to {total}")
        return [left if n == -1 else n for n in sections]

    def infer(self, x: VarType, axis_tensor: VarType | None, sections: Sequence[VarType]) -> list[VarType]:
        require(self.num > 0 or (self.num == 0 and self.sections), "it needs a positive num, or sections")
        if axis_tensor:
            return [shaped(x, [None] * x.rank)] * (self.num or len(self.sections))
        axis = axis_of(self.axis, x.rank)
        lengths = as_shape(self.sections) if sections else self.lengths(x.shape[axis], self.sections)
        lod_level = x.lod_level if axis else 0
        return [shaped(x, (*x.shape[:axis], n, *x.shape[axis + 1 :]), lod_level=lod_level) for n in lengths]

    def kernel(self, x: Array, axis_tensor: Array | None, sections: Sequence[Array]) -> list[Array]:
        axis = axis_of(resolved_one(self.axis, axis_tensor), x.ndim)
        return cut(x, self.lengths(x.shape[axis], resolved(self.sections, sections)), axis)

    def grad(
        self, b: Builder, x: Var, axis_tensor: Var | None, sections: list[Var], out: list[Var], d_out: list[Var]
    ) -> tuple[Var, None, None]:
        return b.emit("concat", d_out, axis_tensor, axis=self.axis), None, None


@operator("stack", ("X*",))
class Stack(Op):
    """Join tensors of one shape along a new axis."""

    aliases = True  # the gradients are views
    axis: int = 0

    def infer(self, x: list[VarType]) -> VarType:
        require(x, "X must be one or more tensors")
        same_dtype(*x)
        shape, axis = same_shape(*(part.shape for part in x)), axis_of(self.axis, x[0].rank + 1)
        return VarType((*shape[:axis], len(x), *shape[axis:]), x[0].dtype, x[0].lod_level if axis else 0)

    def kernel(self, x: list[Array]) -> Array:
        return np.stack(x, self.axis)

    def backward(self, d_out: Array) -> list[Array]:
        return unstacked(d_out, self.axis)


def unstacked(x: Array, axis: int) -> list[Array]:
    """A view of `x` at each index of `axis`."""
    parts = np.moveaxis(x, axis, 0) if x.ndim > 1 else x[:, None]
    return [parts[i] for i in range(len(parts))]


@operator("unstack", ("X",), ("Out*",))
class Unstack(Op):
    """The `num` tensors that lie along an axis of X."""

    aliases = True
    axis: int = 0
    num: int

    def infer(self, x: VarType) -> list[VarType]:
        axis = axis_of(self.axis, x.rank)
        agreed([x.shape[axis], self.num], f"num and the length of axis {axis}")
        return [shaped(x, x.shape[:axis] + x.shape[axis + 1 :], lod_level=0)] * self.num

    def kernel(self, x: Array) -> list[Array]:
        agreed([x.shape[self.axis], self.num], f"num and the length of axis {self.axis}")
        return unstacked(x, self.axis)

    def grad(self, b: Builder, x: Var, out: list[Var], d_out: list[Var]) -> Var:
        return b.emit("stack" if x.type.rank > 1 else "concat", d_out, axis=self.axis)
