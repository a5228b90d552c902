"""Reading and writing tensor arrays. A write gives a new array, and leaves the old one as it was."""

import functools
import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from psfluid.ir.arrays import TensorArray
from psfluid.ir.tensors import Array
from psfluid.ir.types import INT32, INT64, Kind, VarType
from psfluid.kernels.device import filled, to_device
from psfluid.ops.builder import joined
from psfluid.ops.control.blocks import FinalGradient, scalar
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import agreed, axis_of, integral, shaped
from psfluid.ops.values import plain


def element_of(array: VarType) -> VarType:
    """The type of an array's elements. Those of one that has never been written count as vectors."""
    require(array.kind is Kind.ARRAY, f"it takes a tensor array, not a {array.kind.value}")
    return replace(array, shape=array.shape or (None,), kind=Kind.TENSOR)


def elements(array: TensorArray) -> list[Any]:
    """Every element of an array that has no gaps."""
    found = list(array)
    if gaps := [index for index, element in enumerate(found) if element is None]:
        raise ValueError(f"element {gaps[0]} of the array has not been written")
    return found


def _index(i: Array) -> int:
    index = scalar(i, "the index")
    if index < 0:
        raise ValueError(f"the index {index} is negative")
    return index


@operator("create_array", ())
class CreateArray(Op):
    """An empty array, of the type that the Program declares."""

    def infer(self) -> None:
        return None

    def kernel(self) -> TensorArray:
        return TensorArray()


@operator("write_to_array", ("X", "I", "Array"))
class WriteToArray(Op):
    """Array with X at position I. It grows as far as it must."""

    raw = ("X", "I", "Array", "Out")
    no_grad = ("I",)
    aliases = True

    def infer(self, x: VarType, i: VarType, array: VarType) -> VarType:
        integral(i, "I")
        element_of(array)
        require(x.kind is Kind.TENSOR, f"an array holds tensors, not a {x.kind.value}")
        return joined(replace(x, kind=Kind.ARRAY), array)

    def kernel(self, x: Any, i: Array, array: TensorArray) -> TensorArray:
        return array.written(_index(i), x)

    def backward(self, x: Any, i: Array, d_out: TensorArray) -> tuple[Array, TensorArray]:
        index = _index(i)
        d_x = d_out.get(index)
        return (np.zeros_like(plain(x)), d_out) if d_x is None else (d_x, d_out.written(index, None))


@operator("read_from_array", ("X", "I"))
class ReadFromArray(Op):
    """The element of X at position I."""

    raw = ("X", "I")
    no_grad = ("I",)
    aliases = True

    def infer(self, x: VarType, i: VarType) -> VarType:
        integral(i, "I")
        return element_of(x)

    def kernel(self, x: TensorArray, i: Array) -> Any:
        element = x.get(index := _index(i))
        if element is None:
            raise ValueError(f"element {index} of the array has not been written; its length is {len(x)}")
        return element

    def backward(self, i: Array, d_out: Array) -> TensorArray:
        return TensorArray().written(_index(i), d_out)


@operator("array_sum_grad", ("X*",))
class ArraySumGrad(FinalGradient):
    """The sum of several gradients of one array."""

    raw = ("X",)
    aliases = True

    def infer(self, x: list[VarType]) -> VarType:
        return functools.reduce(joined, x)

    def kernel(self, x: list[TensorArray]) -> TensorArray:
        return functools.reduce(lambda total, term: total.merged(term, np.add), x)


@operator("lod_array_length", ("X*",))
class ArrayLength(Op):
    """One more than the last position of X that has been written. Several arrays must agree on it."""

    raw = ("X",)
    differentiable = False

    def infer(self, x: list[VarType]) -> VarType:
        require(list(map(element_of, x)), "its input X is missing")
        return VarType((1,), INT64)

    def kernel(self, x: list[TensorArray], *, like: Array) -> Array:
        return filled(1, agreed(list(map(len, x)), "the numbers of steps"), INT64, like)


@operator("tensor_to_array")
class TensorToArray(Op):
    """The slices of X along its first axis."""

    raw = ("Out",)
    aliases = True

    def infer(self, x: VarType) -> VarType:
        return shaped(x, x.shape[1:], lod_level=0, kind=Kind.ARRAY)

    def kernel(self, x: Array) -> TensorArray:
        return TensorArray.of(x[t] if x.ndim > 1 else x[t : t + 1] for t in range(len(x)))

    def backward(self, x: Array, d_out: TensorArray) -> Array:
        d_x = np.zeros(x.shape, x.dtype, like=x)
        for t, d_slice in enumerate(d_out):
            if d_slice is not None:
                d_x[t : t + 1] = d_slice
        return d_x


@operator("tensor_array_to_tensor", ("X",), ("Out", "OutIndex"))
class TensorArrayToTensor(Op):
    """The elements of X, concatenated or stacked along `axis`, and the length of each on that axis.

    `length` is that of X, where it is known.
    """

    raw = ("X",)
    no_grad = ("OutIndex",)
    aliases = True  # the gradients are views
    axis: int = 0
    use_stack: bool = False
    length: int = -1

    def infer(self, x: VarType) -> tuple[VarType, VarType]:
        element, length = element_of(x), None if self.length < 0 else self.length
        axis = axis_of(self.axis, element.rank + self.use_stack)
        middle = (length, *element.shape[axis:]) if self.use_stack else (None, *element.shape[axis + 1 :])
        return shaped(element, element.shape[:axis] + middle, lod_level=0), VarType((length,), INT32)

    def kernel(self, x: TensorArray) -> tuple[Array, Array]:
        require(len(x), "the array is empty")
        parts = list(map(plain, elements(x)))
        out = np.stack(parts, self.axis) if self.use_stack else np.concatenate(parts, self.axis)
        lengths = [part.shape[self.axis] if -part.ndim <= self.axis < part.ndim else 1 for part in parts]
        return out, to_device(np.array(lengths, INT32), out)

    def backward(self, x: TensorArray, d_out: Array) -> TensorArray:
        before: Any = (slice(None),) * (self.axis % d_out.ndim)
        if self.use_stack:
            return TensorArray.of(d_out[(*before, t)] for t in range(len(x)))
        bounds = itertools.accumulate((plain(part).shape[self.axis] for part in x), initial=0)
        return TensorArray.of(d_out[(*before, slice(start, stop))] for start, stop in itertools.pairwise(bounds))
