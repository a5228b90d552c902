"""Lists of tensors that a Program builds as it runs."""

from typing import Any

from psfluid.api import unique_name
from psfluid.api.layer import emit
from psfluid.api.sub_blocks import current_block
from psfluid.api.variable import Variable
from psfluid.ir.program import VarDesc
from psfluid.ir.types import Kind, VarType, as_dtype

__all__ = ["array_length", "array_read", "array_write", "create_array", "tensor_array_to_tensor"]


def create_array(dtype: Any) -> Variable:
    """An empty array."""
    desc = VarDesc(f"{unique_name.generate('array')}.out", VarType((), as_dtype(dtype), kind=Kind.ARRAY))
    return emit("create_array", out=current_block().declare(desc))


def array_write(x: Variable, i: Variable, array: Variable | None = None) -> Variable:
    """Put `x` at position `i` of `array`, or of a new one, and return the array."""
    array = create_array(getattr(x, "dtype", "float32")) if array is None else array
    return emit("write_to_array", x, i, array, out=array)


def array_read(array: Variable, i: Variable) -> Variable:
    """The element at position `i`."""
    return emit("read_from_array", array, i, name=unique_name.generate("array_read"))


def array_length(array: Variable) -> Variable:
    """One more than the last position that has been written, as an int64."""
    return emit("lod_array_length", array)


def tensor_array_to_tensor(
    input: Variable, axis: int = 1, name: str | None = None, use_stack: bool = False
) -> tuple[Variable, Variable]:
    """The elements concatenated, or stacked, along `axis`, and the length of each on that axis."""
    return emit("tensor_array_to_tensor", input, axis=axis, use_stack=bool(use_stack), name=name)
