"""Sums and means over axes."""

import math

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import VarType
from psfluid.ops.definition import Op, operator
from psfluid.ops.shapes import axis_of, floating, shaped


class Reduction(Op):
    """Reduces the axes `dim`, or all of them. It keeps the LoD if it keeps the rows."""

    dim: tuple[int, ...] = (0,)
    keep_dim: bool = False
    reduce_all: bool = False

    def axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(rank) if self.reduce_all else sorted({axis_of(axis, rank) for axis in self.dim}))

    def infer(self, x: VarType) -> VarType:
        axes = self.axes(x.rank)
        shape = [1 if i in axes else dim for i, dim in enumerate(x.shape) if self.keep_dim or i not in axes]
        return shaped(x, shape, lod_level=0 if 0 in axes else x.lod_level)

    def kernel(self, x: Array) -> Array:
        axes = self.axes(x.ndim)
        out = self.reduce(x, axes)
        return out if self.keep_dim else out.reshape([n for i, n in enumerate(x.shape) if i not in axes] or [1])

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Array:
        """The result, with every axis kept."""
        raise NotImplementedError

    def unreduced(self, out: Array, x: Array) -> Array:
        """`out`, shaped to broadcast against `x`."""
        axes = self.axes(x.ndim)
        return out.reshape([1 if i in axes else n for i, n in enumerate(x.shape)])


def filled(like: Array, values: Array) -> Array:
    """A new array shaped as `like`, with `values` broadcast over it."""
    out = np.empty(like.shape, like.dtype, like=like)
    out[...] = values
    return out


@operator("reduce_sum")
class ReduceSum(Reduction):
    total = "sum"

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Array:
        return x.sum(axes, x.dtype, keepdims=True)

    def backward(self, x: Array, d_out: Array) -> Array:
        return filled(x, self.unreduced(d_out, x))


@operator("reduce_mean")
class ReduceMean(Reduction):
    total = "mean"

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Array:
        return (x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)).astype(x.dtype, copy=False)

    def backward(self, x: Array, d_out: Array) -> Array:
        return filled(x, self.unreduced(d_out, x) * (d_out.size / max(x.size, 1)))


@operator("mean")
class Mean(Op):
    """The mean of every element."""

    total = "mean"

    def infer(self, x: VarType) -> VarType:
        return VarType((1,), floating(x).dtype)

    def kernel(self, x: Array) -> Array:
        return x.reshape(-1).sum(keepdims=True) / x.size

    def backward(self, x: Array, d_out: Array) -> Array:
        return filled(x, d_out / max(x.size, 1))
