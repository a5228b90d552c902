"""Sums, means, extremes and products over axes."""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import BOOL, VarType
from psfluid.kernels.axes import extreme, multiplied, running_totals
from psfluid.kernels.device import on_host
from psfluid.kernels.sums import summed
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.multilinear import Multilinear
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


def stretched(like: Array, values: Array) -> Array:
    """A new array shaped as `like`, with `values` broadcast over it."""
    out = np.empty(like.shape, like.dtype, like=like)
    out[...] = values
    return out


@operator("reduce_sum")
class ReduceSum(Reduction, Multilinear):
    """The sum along the axes `dim`, or all of them."""

    total = "sum"

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Array:
        return summed(x, axes)

    def backward(self, x: Array, d_out: Array) -> Array:
        return stretched(x, self.unreduced(d_out, x))


@operator("reduce_mean")
class ReduceMean(Reduction, Multilinear):
    """The mean along the axes `dim`, or all of them."""

    total = "mean"

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Array:
        total = summed(x, axes) if x.dtype.kind == "f" else x.sum(axes, keepdims=True)
        return (total / math.prod(x.shape[axis] for axis in axes)).astype(x.dtype, copy=False)

    def backward(self, x: Array, d_out: Array) -> Array:
        return stretched(x, self.unreduced(d_out, x) * (d_out.size / max(x.size, 1)))


class Extreme(Reduction):
    """The largest or smallest elements. Each of several that tie gets the whole gradient."""

    largest: ClassVar[bool]

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Array:
        require(all(x.shape[axis] for axis in axes), "an empty axis has no largest or smallest element")
        return extreme(x, axes, self.largest)

    def backward(self, x: Array, out: Array, d_out: Array) -> Array:
        return (x == self.unreduced(out, x)) * self.unreduced(d_out, x)


@operator("reduce_max")
class ReduceMax(Extreme):
    largest = True


@operator("reduce_min")
class ReduceMin(Extreme):
    largest = False


@operator("reduce_prod")
class ReduceProduct(Reduction):
    """The product along the axes `dim`, or all of them."""

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Array:
        return multiplied(x, axes)

    def backward(self, x: Array, out: Array, d_out: Array) -> Array:
        # An element's slope is the product of the others, which is 0 if any of those is.
        axes, zero = self.axes(x.ndim), x == 0
        if on_host(x) and not zero.any():
            return self.unreduced(out * d_out, x) / x
        nonzero = x + zero
        others = self.reduce(nonzero, axes) * self.unreduced(d_out, x) / nonzero
        return others * (zero.sum(axes, keepdims=True) == zero)


class Quantifier(Reduction):
    """Whether all, or any, of the booleans along the axes `dim` are true."""

    function: ClassVar[Callable[..., Array]]
    differentiable = False

    def infer(self, x: VarType) -> VarType:
        require(x.dtype == BOOL, f"X must hold booleans, not {x.dtype}")
        return super().infer(x)

    def reduce(self, x: Array, axes: tuple[int, ...]) -> Array:
        return type(self).function(x, axes, keepdims=True)


@operator("reduce_all")
class ReduceAll(Quantifier):
    function = np.all


@operator("reduce_any")
class ReduceAny(Quantifier):
    function = np.any


@operator("cumsum")
class CumulativeSum(Op):
    """Running totals along `axis`. An `exclusive` one leaves out its own element."""

    axis: int = -1
    exclusive: bool = False
    reverse: bool = False

    def infer(self, x: VarType) -> VarType:
        axis_of(self.axis, x.rank)
        return x

    def kernel(self, x: Array) -> Array:
        return running_totals(x, self.axis % x.ndim, self.exclusive, self.reverse)

    def grad(self, b: Builder, x: Var, out: Var, d_out: Var) -> Var:
        return b.emit("cumsum", d_out, axis=self.axis, exclusive=self.exclusive, reverse=not self.reverse)


@operator("mean")
class Mean(Multilinear):
    """The mean of every element."""

    total = "mean"

    def infer(self, x: VarType) -> VarType:
        return VarType((1,), floating(x).dtype)

    def kernel(self, x: Array) -> Array:
        return x.reshape(-1).sum(keepdims=True) / x.size

    def backward(self, x: Array, d_out: Array) -> Array:
        return stretched(x, d_out / max(x.size, 1))
