"""Rearranging, joining and cutting tensors. Most lengths and axes may be Variables."""

from collections.abc import Sequence
from typing import Any

from psfluid.api.backward import listed
from psfluid.api.integers import integer, integers
from psfluid.api.layer import emit
from psfluid.api.program import default_main_program
from psfluid.api.variable import Variable
from psfluid.ir.types import Kind

__all__ = [
    "concat",
    "expand",
    "expand_as",
    "flatten",
    "pad",
    "reshape",
    "reverse",
    "split",
    "squeeze",
    "stack",
    "transpose",
    "unsqueeze",
    "unstack",
]


def reshape(
    x: Variable,
    shape: Any,
    actual_shape: Variable | None = None,
    act: str | None = None,
    inplace: bool = False,
    name: str | None = None,
) -> Variable:
    """The same elements in another shape, where 0 copies a length of `x` and one -1 takes what is left.

    `actual_shape` takes the place of `shape` when the Program runs. With `inplace`, `x` itself takes the new shape,
    unless it is data, state or another block's.
    """
    lengths = integers(shape)
    tensors = lengths.tensors or ([actual_shape] if isinstance(actual_shape, Variable) else [])
    own = inplace and x.block is default_main_program().current_block() and not (x.is_data or x.persistable)
    return emit("reshape", x, tensors, shape=lengths.known, act=act, name=name, out=x if own else None)


def flatten(x: Variable, axis: int = 1, name: str | None = None) -> Variable:
    """A matrix whose rows are the axes before `axis`."""
    return emit("flatten", x, axis=axis, name=name)


def squeeze(input: Variable, axes: Sequence[int], name: str | None = None) -> Variable:
    """`input` without `axes`, which have length 1, or if none is named, without every such axis."""
    return emit("squeeze", input, axes=listed(axes), name=name)


def unsqueeze(input: Variable, axes: Any, name: str | None = None) -> Variable:
    """`input` with an axis of length 1 inserted at each of `axes` in turn."""
    places = integers(axes)
    return emit("unsqueeze", input, places.tensors, axes=places.known, name=name)


def transpose(x: Variable, perm: Sequence[int], name: str | None = None) -> Variable:
    """Axis i of the result is axis `perm[i]` of `x`."""
    return emit("transpose", x, axis=list(perm), name=name)


def reverse(x: Variable, axis: int | Sequence[int]) -> Variable:
    """`x`, backwards along one or more axes."""
    return emit("reverse", x, axis=listed(axis))


def expand(x: Variable, expand_times: Any, name: str | None = None) -> Variable:
    """`x`, repeated `expand_times[i]` times along each axis i."""
    times = integers(expand_times)
    return emit("expand", x, times.tensors, expand_times=times.known, name=name)


def expand_as(x: Variable, target_tensor: Variable, name: str | None = None) -> Variable:
    """`x`, repeated to fill the shape of `target_tensor`."""
    return emit("expand_as", x, target_tensor, name=name)


def pad(x: Variable, paddings: Sequence[int], pad_value: float = 0.0, name: str | None = None) -> Variable:
    """`x`, with `paddings[2 * i]` elements before it and `paddings[2 * i + 1]` after it along each axis i."""
    return emit("pad", x, paddings=list(paddings), pad_value=float(pad_value), name=name)


def concat(input: Sequence[Variable] | Variable, axis: int | Variable = 0, name: str | None = None) -> Variable:
    """Join tensors, or the elements of a tensor array, along an axis."""
    parts = listed(input)
    if _is_array(parts):
        if isinstance(axis, Variable):
            raise NotImplementedError("a tensor array is joined along a fixed axis, not along a Variable")
        return emit("tensor_array_to_tensor", parts[0], axis=axis, name=name)[0]
    number, tensor = integer(axis)
    return emit("concat", parts, tensor, axis=number, name=name)


def stack(x: Sequence[Variable] | Variable, axis: int = 0) -> Variable:
    """Join tensors of one shape, or the elements of a tensor array, along a new axis."""
    parts = listed(x)
    if _is_array(parts):
        return emit("tensor_array_to_tensor", parts[0], axis=axis, use_stack=True)[0]
    return emit("stack", parts, axis=axis)


def _is_array(parts: list[Any]) -> bool:
    return len(parts) == 1 and isinstance(parts[0], Variable) and parts[0].desc.type.kind is Kind.ARRAY


def split(input: Variable, num_or_sections: Any, dim: int | Variable = -1, name: str | None = None) -> list[Variable]:
    """Cut `input` into a number of equal parts, or into parts of the given lengths, where one -1 takes what is left."""
    axis, tensor = integer(dim)
    axis += len(input.shape) if axis < 0 and tensor is None and -axis <= len(input.shape) else 0
    if not isinstance(num_or_sections, list | tuple):
        return emit("split", input, tensor, axis=axis, num=num_or_sections, name=name)
    sections = integers(num_or_sections)
    return emit("split", input, tensor, sections.tensors, axis=axis, sections=sections.known, name=name)


def unstack(x: Variable, axis: int = 0, num: int | None = None) -> list[Variable]:
    """The tensors that lie along an axis. `num` is its length, if `x` does not say."""
    if num is None and x.shape[axis] < 0:
        raise ValueError(f"unstack needs `num`, since axis {axis} of {x.name!r} has no known length")
    return emit("unstack", x, axis=axis, num=x.shape[axis] if num is None else num)
