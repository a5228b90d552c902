"""Sorting, and finding the largest and smallest elements. Of equal elements, the first comes first."""

from dataclasses import replace
from typing import ClassVar

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import INT64, VarType
from psfluid.kernels.axes import ascending_order, descending_order, extreme_index, top_indices
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.integers import resolved_one
from psfluid.ops.shapes import axis_of, shaped


def put_back(d_out: Array, indices: Array, x: Array, axis: int) -> Array:
    """The gradient of taking distinct `indices` along an axis of `x`."""
    d_x = np.zeros(x.shape, x.dtype, like=x)
    np.put_along_axis(d_x, indices, d_out, axis)
    return d_x


class ArgExtreme(Op):
    """Where along `axis` the largest, or smallest, element is."""

    largest: ClassVar[bool]
    differentiable = False
    axis: int = 0

    def infer(self, x: VarType) -> VarType:
        axis = axis_of(self.axis, x.rank)
        return VarType(x.shape[:axis] + x.shape[axis + 1 :] or (1,), INT64)

    def kernel(self, x: Array) -> Array:
        out = extreme_index(x, self.axis % x.ndim, self.largest)
        return out.squeeze(self.axis) if x.ndim > 1 else out


@operator("arg_max")
class ArgMax(ArgExtreme):
    largest = True


@operator("arg_min")
class ArgMin(ArgExtreme):
    largest = False


@operator("argsort", ("X",), ("Out", "Indices"))
class ArgSort(Op):
    """X sorted along `axis`, and where each element came from."""

    no_grad = ("Indices",)
    axis: int = -1
    descending: bool = False

    def infer(self, x: VarType) -> tuple[VarType, VarType]:
        axis_of(self.axis, x.rank)
        return x, replace(x, dtype=INT64)

    def kernel(self, x: Array) -> tuple[Array, Array]:
        indices = (descending_order if self.descending else ascending_order)(x, self.axis)
        return np.take_along_axis(x, indices, self.axis), indices

    def backward(self, x: Array, indices: Array, d_out: Array) -> Array:
        return put_back(d_out, indices, x, self.axis)


@operator("top_k", ("X", "K?"), ("Out", "Indices"))
class TopK(Op):
    """The `k` largest elements along the last axis, largest first, and where they are."""

    no_grad = ("K", "Indices")
    k: int = 1

    def infer(self, x: VarType, k: VarType | None) -> tuple[VarType, VarType]:
        if not k:
            self.check(self.k, x.shape[-1] or self.k)
        out = shaped(x, (*x.shape[:-1], None if k else self.k))
        return out, replace(out, dtype=INT64)

    @staticmethod
    def check(count: int, length: int) -> int:
        require(0 < count <= length, f"k must be from 1 to the length of the last axis, {length}, not {count}")
        return count

    def kernel(self, x: Array, k: Array | None) -> tuple[Array, Array]:
        indices = top_indices(x, self.check(resolved_one(self.k, k), x.shape[-1]))
        return np.take_along_axis(x, indices, -1), indices

    def backward(self, x: Array, indices: Array, d_out: Array) -> Array:
        return put_back(d_out, indices, x, -1)
