"""Slicing a Variable, as `layers.slice` does and as Python's subscripts do."""

from collections.abc import Sequence
from typing import Any

from psfluid.api.integers import integers
from psfluid.api.layer import emit
from psfluid.api.variable import Variable

_FAR = 2**31 - 1  # past the end of any axis, and still one of Fluid's integers


def sliced(
    x: Variable, axes: Sequence[int], starts: Any, ends: Any, strides: Any = None, dropped: Sequence[int] = ()
) -> Variable:
    """A range of each of `axes`. Those in `dropped` are indexed by their start."""
    given = {"starts": starts, "ends": ends} | ({} if strides is None else {"strides": strides})
    bounds = {name: integers(argument) for name, argument in given.items()}
    known: dict[str, Any] = {name: bound.known for name, bound in bounds.items()}
    return emit(
        "slice" if strides is None else "strided_slice",
        x,
        *(bound.tensors for bound in bounds.values()),
        axes=list(axes),
        infer_flags=list(map(min, *(bound.flags for bound in bounds.values()))),
        decrease_axis=list(dropped),
        **known,
    )


def subscript(x: Variable, index: Any) -> Variable:
    """`x[index]`, with integers, slices, one-element Variables, `...` and None."""
    items = _spelled_out(index if isinstance(index, tuple) else (index,), len(x.shape))
    per_axis = [item for item in items if item is not None]
    ranges = {axis: _range(item) for axis, item in enumerate(per_axis) if not _is_whole(item)}
    dropped = [axis for axis, item in enumerate(per_axis) if not isinstance(item, slice)]
    if ranges:
        starts, ends, strides = zip(*ranges.values(), strict=True)
        plain = all(isinstance(step, int) and step == 1 for step in strides)
        x = sliced(x, list(ranges), starts, ends, None if plain else strides, dropped)
    kept = [item for item in items if item is None or isinstance(item, slice)]
    new_axes = [axis for axis, item in enumerate(kept) if item is None]
    if len(dropped) == len(per_axis):  # a lone element already has an axis of length 1
        new_axes = new_axes[1:]
    return emit("unsqueeze", x, axes=new_axes) if new_axes else x


def _spelled_out(items: tuple[Any, ...], rank: int) -> list[Any]:
    """`items` with a whole slice for each axis that they leave out."""
    gaps = [i for i, item in enumerate(items) if item is Ellipsis] or [len(items)]
    missing = rank - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"a tensor of {rank} dimensions takes at most {rank} indices and one `...`")
    return [*items[: gaps[0]], *[slice(None)] * missing, *items[gaps[0] + 1 :]]


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _range(item: Any) -> tuple[Any, Any, Any]:
    if isinstance(item, list | tuple):
        raise TypeError("a Variable cannot be indexed by a list: use layers.gather")
    if not isinstance(item, slice):
        return item, _FAR if isinstance(item, int) and item == -1 else item + 1, 1
    step = 1 if item.step is None else item.step
    if isinstance(step, Variable) and (item.start is None or item.stop is None):
        raise ValueError("a slice whose step is a Variable needs its start and its stop")
    first, last = (-1, -_FAR) if not isinstance(step, Variable) and step < 0 else (0, _FAR)
    return first if item.start is None else item.start, last if item.stop is None else item.stop, step
