"""Making, converting and rearranging tensors."""

from collections.abc import Sequence
from typing import Any

from psfluid.api.backward import listed
from psfluid.api.layer import emit
from psfluid.api.variable import Variable

__all__ = ["cast", "concat", "reshape"]


def cast(x: Variable, dtype: Any) -> Variable:
    """`x` in another dtype."""
    return emit("cast", x, out_dtype=dtype)


def concat(input: Sequence[Variable], axis: int = 0, name: str | None = None) -> Variable:
    """Join tensors along an axis."""
    return emit("concat", listed(input), axis=axis, name=name)


def reshape(x: Variable, shape: Sequence[int], *, act: str | None = None, name: str | None = None) -> Variable:
    """The same elements in another shape, where 0 copies a length of `x` and one -1 takes what is left."""
    return emit("reshape", x, shape=shape, act=act, name=name)
