"""Selecting elements by position, by index and by rank."""

from collections.abc import Sequence
from typing import Any

from psfluid.api.integers import integer
from psfluid.api.layer import emit
from psfluid.api.subscripts import sliced
from psfluid.api.variable import Variable

__all__ = [
    "argmax",
    "argmin",
    "argsort",
    "gather",
    "gather_nd",
    "one_hot",
    "scatter",
    "shard_index",
    "slice",
    "strided_slice",
    "topk",
    "where",
]


def slice(input: Variable, axes: Sequence[int], starts: Any, ends: Any) -> Variable:
    """`input[starts[i]:ends[i]]` along each `axes[i]`. Bounds may be Variables."""
    return sliced(input, axes, starts, ends)


def strided_slice(input: Variable, axes: Sequence[int], starts: Any, ends: Any, strides: Any) -> Variable:
    """`input[starts[i]:ends[i]:strides[i]]` along each `axes[i]`. Bounds and strides may be Variables."""
    return sliced(input, axes, starts, ends, strides)


def gather(input: Variable, index: Variable, overwrite: bool = True) -> Variable:
    """The rows that `index` lists. The gradients of a repeated row add up, whatever `overwrite` says."""
    return emit("gather", input, index)


def gather_nd(input: Variable, index: Variable, name: str | None = None) -> Variable:
    """The parts of `input` whose coordinates lie along the last axis of `index`."""
    return emit("gather_nd", input, index, name=name)


def scatter(
    input: Variable, index: Variable, updates: Variable, name: str | None = None, overwrite: bool = True
) -> Variable:
    """`input` with the rows `index` replaced: each by its last of `updates`, or without `overwrite`, their sum."""
    return emit("scatter", input, index, updates, overwrite=overwrite, name=name)


def where(condition: Variable) -> Variable:
    """One row of coordinates for each true element."""
    return emit("where_index", condition)


def _one_hot(type: str, ids: Variable, depth: int | Variable, allow_out_of_range: bool) -> Variable:
    number, tensor = integer(depth)
    out = emit(type, ids, tensor, depth=number, allow_out_of_range=allow_out_of_range)
    out.stop_gradient = True
    return out


def one_hot(input: Variable, depth: int | Variable, allow_out_of_range: bool = False) -> Variable:
    """`depth` floats that are 1 at each id and 0 elsewhere, in place of the ids' last axis of length 1."""
    return _one_hot("one_hot", input, depth, allow_out_of_range)


def appending_one_hot(input: Variable, depth: int | Variable, allow_out_of_range: bool = False) -> Variable:
    """`depth` floats that are 1 at each id and 0 elsewhere, as a new last axis."""
    return _one_hot("one_hot_v2", input, depth, allow_out_of_range)


def shard_index(input: Variable, index_num: int, nshards: int, shard_id: int, ignore_value: int = -1) -> Variable:
    """Each id's place in part `shard_id` of `nshards` equal ranges of ids, or `ignore_value` if it is in another."""
    return emit(
        "shard_index", input, index_num=index_num, nshards=nshards, shard_id=shard_id, ignore_value=ignore_value
    )


def topk(input: Variable, k: int | Variable, name: str | None = None) -> tuple[Variable, Variable]:
    """The `k` largest elements along the last axis, largest first, and where they are."""
    number, tensor = integer(k)
    return emit("top_k", input, tensor, k=number, name=name)


def argmax(x: Variable, axis: int = 0) -> Variable:
    """Where along `axis` the largest element is."""
    return emit("arg_max", x, axis=axis)


def argmin(x: Variable, axis: int = 0) -> Variable:
    """Where along `axis` the smallest element is."""
    return emit("arg_min", x, axis=axis)


def argsort(
    input: Variable, axis: int = -1, descending: bool = False, name: str | None = None
) -> tuple[Variable, Variable]:
    """`input` sorted along `axis`, and where each element came from."""
    return emit("argsort", input, axis=axis, descending=descending, name=name)
