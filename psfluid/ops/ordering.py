"""Sorting, and finding the largest and smallest elements. Of equal elements, the first comes first."""

from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import INT64, VarType
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.integers import resolved_one
from psfluid.ops.shapes import axis_of, shaped


def descending(x: Array) -> Array:
    """Keys that sort in the opposite order to `x`. Negation would overflow at an integer's extreme."""
    return -x if x.dtype.kind == "f" else ~x


def put_back(d_out: Array, indices: Array, x: Array, axis: int) -> Array:
    """The gradient of taking distinct `indices` along an axis of `x`."""
    d_x = np.zeros(x.shape, x.dtype, like=x)
    np.put_along_axis(d_x, indices, d_out, axis)
    return d_x


class ArgExtreme(Op):
    """Where along `axis` the largest, or smallest, element is."""

    function: ClassVar[Callable[..., Array]]
    differentiable = False
    axis: int = 0

    def infer(self, x: VarType) -> VarType:
        axis = axis_of(self.axis, x.rank)
        return VarType(x.shape[:axis] + x.shape[axis + 1 :] or (1,), INT64)

    def kernel(self, x: Array) -> Array:
        return type(self).function(x, self.axis, keepdims=x.ndim == 1)


@operator("arg_max")
class ArgMax(ArgExtreme):
    function = np.argmax


@operator("arg_min")
class ArgMin(ArgExtreme):
    function = np.argmin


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
        indices = np.argsort(descending(x) if self.descending else x, self.axis, kind="stable")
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
        count = self.check(resolved_one(self.k, k), x.shape[-1])
        if count == 1:
            indices = x.argmax(-1, keepdims=True)
        else:
            indices = np.argsort(descending(x), -1, kind="stable")[..., :count].copy()
        return np.take_along_axis(x, indices, -1), indices

    def backward(self, x: Array, indices: Array, d_out: Array) -> Array:
        return put_back(d_out, indices, x, -1)
