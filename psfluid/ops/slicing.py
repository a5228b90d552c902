"""Ranges of a tensor's axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import VarType
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.integers import resolved
from psfluid.ops.shapes import axis_of, shaped

_BOUNDS = ("StartsTensorList", "EndsTensorList", "StridesTensorList")


class Slicing(Op):
    """`Input[starts[i]:ends[i]:strides[i]]` along each `axes[i]`, as in Python.

    An axis in `decrease_axis` is indexed by its start, and so disappears. Tensors take the place of the attributes;
    `infer_flags` is then -1 for each axis whose range the attributes do not give.
    """

    aliases = True
    axes: tuple[int, ...]
    starts: tuple[int, ...]
    ends: tuple[int, ...]
    strides: tuple[int, ...] = ()  # all 1
    infer_flags: tuple[int, ...] = ()
    decrease_axis: tuple[int, ...] = ()

    def ranges(self, starts: Sequence[Array] = (), ends: Sequence[Array] = (), strides: Sequence[Array] = ()) -> Any:
        steps = resolved(self.strides, strides) or (1,) * len(self.axes)
        return zip(self.axes, map(slice, resolved(self.starts, starts), resolved(self.ends, ends), steps), strict=True)

    def infer(self, input: VarType, *tensors: Sequence[VarType]) -> VarType:
        axes = [axis_of(axis, input.rank) for axis in self.axes]
        require(len(set(axes)) == len(axes), "an axis is named twice")
        counts = {len(self.starts), len(self.ends), len(self.strides or axes)}
        require(counts == {len(axes)}, "it needs one start, end and stride for each axis")
        require(0 not in self.strides, "a stride must not be 0")
        dims = list(input.shape)
        flags = self.infer_flags or [-1 if any(tensors) else 1] * len(axes)
        for (axis, part), flag in zip(self.ranges(), flags, strict=True):
            length = dims[axis]
            dims[axis] = None if length is None or flag == -1 else len(range(length)[part])
            if length is not None and flag != -1 and axis in self.decrease_axis:
                _checked(part.start, axis, length)
        shape = [dim for axis, dim in enumerate(dims) if axis not in self.decrease_axis]
        return shaped(input, shape, lod_level=0 if 0 in axes else input.lod_level)

    def view(self, x: Array, *tensors: Sequence[Array]) -> Array:
        index: list[Any] = [slice(None)] * x.ndim
        for axis, part in self.ranges(*tensors):
            index[axis] = _checked(part.start, axis, x.shape[axis]) if axis in self.decrease_axis else part
        return x[(*index, None) if len(self.decrease_axis) == x.ndim else tuple(index)]

    def kernel(self, input: Array, *tensors: Sequence[Array]) -> Array:
        return self.view(input, *tensors)

    def backward(
        self,
        input: Array,
        starts_tensor_list: Sequence[Array],
        ends_tensor_list: Sequence[Array],
        strides_tensor_list: Sequence[Array],
        d_out: Array,
    ) -> Array:
        d_input = np.zeros(input.shape, input.dtype, like=input)
        self.view(d_input, starts_tensor_list, ends_tensor_list, strides_tensor_list)[...] = d_out
        return d_input


def _checked(index: int, axis: int, length: int) -> int:
    require(-length <= index < length, f"the index {index} is outside axis {axis}, whose length is {length}")
    return index


@operator("slice", ("Input", *(f"{slot}*" for slot in _BOUNDS)))
class Slice(Slicing):
    no_grad = _BOUNDS


@operator("strided_slice", ("Input", *(f"{slot}*" for slot in _BOUNDS)))
class StridedSlice(Slice):
    """The name that Fluid gives to a slice with strides."""
