"""Extremes, products, running totals and rankings along axes.

NumPy pays for each run of contiguous elements, and rows of scores or features are short. So on the host these are loops
over a view with three axes: those before, those that are worked along, and those after. NaN is every extreme.
"""

import math
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.device import on_host
from psfluid.kernels.index import frozen
from psfluid.kernels.jit import compiled, inlined

_LONG = 64  # from this length NumPy's vector instructions, or its sort, win


def _compilable(x: Array) -> bool:
    return on_host(x) and x.dtype.char in "fdil" and x.size > 0


def _folded(x: np.ndarray, first: int, last: int) -> np.ndarray:
    return frozen(x).reshape(math.prod(x.shape[:first]), -1, math.prod(x.shape[last + 1 :]))


def extreme(x: Array, axes: tuple[int, ...], largest: bool = True) -> Array:
    """`x.max(axes, keepdims=True)`, or `min`. `axes` ascend, and count from the front."""
    if _compilable(x) and axes[-1] - axes[0] == len(axes) - 1:
        folded = _folded(x, axes[0], axes[-1])
        if folded[0].size < _LONG or 1 < folded.shape[2] < _LONG:
            return _extreme(folded, largest).reshape([1 if i in axes else n for i, n in enumerate(x.shape)])
    return x.max(axes, keepdims=True) if largest else x.min(axes, keepdims=True)


@compiled
def _extreme(x: np.ndarray, largest: bool) -> np.ndarray:
    before, length, after = x.shape
    out = np.empty((before, after), x.dtype)
    for i in range(before):
        for k in range(after):
            best, unordered = x[i, 0, k], False
            for j in range(length):
                value = x[i, j, k]
                best = max(best, value) if largest else min(best, value)
                unordered |= value != value
            out[i, k] = x[i, :, k].sum() if unordered else best
    return out


def extreme_index(x: Array, axis: int, largest: bool = True) -> Array:
    """`x.argmax(axis, keepdims=True)`, or `argmin`."""
    if _compilable(x) and ((folded := _folded(x, axis, axis)).shape[1] < _LONG or folded.shape[2] > 1):
        return _extreme_index(folded, largest).reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
    return x.argmax(axis, keepdims=True) if largest else x.argmin(axis, keepdims=True)


@inlined
def _beats(value: Any, best: Any, largest: bool) -> Any:
    return (best == best) & ~(value <= best if largest else value >= best)


@compiled
def _extreme_index(x: np.ndarray, largest: bool) -> np.ndarray:
    before, length, after = x.shape
    out, bests = np.zeros((before, after), np.int64), np.empty(after, x.dtype)
    for i in range(before):
        if after == 1:
            best, found, unordered = x[i, 0, 0], 0, False
            for j in range(length):  # with no branch to mispredict
                value = x[i, j, 0]
                found = max(found, j * (value > best if largest else value < best))
                best = max(best, value) if largest else min(best, value)
                unordered |= value != value
            out[i, 0] = found
            if not unordered:
                continue
        for k in range(after):
            out[i, k], bests[k] = 0, x[i, 0, k]
        for j in range(length):
            for k in range(after):
                value, best, found = x[i, j, k], bests[k], out[i, k]
                wins = _beats(value, best, largest)
                bests[k], out[i, k] = value if wins else best, j if wins else found
    return out


def multiplied(x: Array, axes: tuple[int, ...]) -> Array:
    """`x.prod(axes, keepdims=True)` in the dtype of `x`. `axes` ascend, and count from the front."""
    if _compilable(x) and axes[-1] - axes[0] == len(axes) - 1:
        kept = [1 if i in axes else n for i, n in enumerate(x.shape)]
        return _multiplied(_folded(x, axes[0], axes[-1])).reshape(kept)
    return x.prod(axes, x.dtype, keepdims=True)


@compiled
def _multiplied(x: np.ndarray) -> np.ndarray:
    before, length, after = x.shape
    out = np.ones((before, after), x.dtype)
    for i in range(before):
        if after == 1:  # the product stays in a register
            total = out[i, 0]
            for j in range(length):
                total *= x[i, j, 0]
            out[i, 0] = total
            continue
        for j in range(length):
            for k in range(after):
                out[i, k] *= x[i, j, k]
    return out


def running_totals(x: Array, axis: int, exclusive: bool, reverse: bool) -> Array:
    """The sum of the elements up to each along `axis`, with or without it, from the start or from the end."""
    if _compilable(x):
        return _running_totals(_folded(x, axis, axis), int(exclusive), reverse).reshape(x.shape)
    out = np.zeros(x.shape, x.dtype, like=x)
    terms, totals = (array.swapaxes(0, axis)[:: -1 if reverse else 1] for array in (x, out))
    np.cumsum(terms[:-1] if exclusive else terms, 0, x.dtype, out=totals[int(exclusive) :])
    return out


@compiled
def _running_totals(x: np.ndarray, lag: int, reverse: bool) -> np.ndarray:
    before, length, after = x.shape
    out, totals = np.empty(x.shape, x.dtype), np.zeros(after, x.dtype)
    for i in range(before):
        totals[:] = 0
        total = totals[0]
        for step in range(length):
            j = np.uint64(length - 1 - step if reverse else step)
            if after == 1:  # the total stays in a register
                earlier, total = total, total + x[i, j, 0]
                out[i, j, 0] = earlier if lag else total
                continue
            for k in range(after):
                out[i, j, k] = totals[k] if lag else totals[k] + x[i, j, k]
                totals[k] += x[i, j, k]
    return out


def ascending_order(x: Array, axis: int) -> Array:
    """The indices that sort `x`. Of equal elements, the first comes first."""
    if on_host(x):  # only NumPy's unstable sort is vectorized, and it will do if there are no ties
        ordered = np.sort(x, axis).swapaxes(0, axis)
        if (ordered[:-1] < ordered[1:]).all():
            return np.argsort(x, axis)
    return np.argsort(x, axis, kind="stable")


def descending_order(x: Array, axis: int) -> Array:
    """The indices that sort `x` from the largest down. Of equal elements, the first comes first."""
    return x.shape[axis] - 1 - np.flip(ascending_order(np.flip(x, axis), axis), axis)


def top_indices(x: Array, count: int) -> Array:
    """The first `count` of `descending_order` along the last axis."""
    if count == 1:
        return extreme_index(x, x.ndim - 1)
    if _compilable(x) and count < _LONG:
        return _top_indices(frozen(x).reshape(-1, x.shape[-1]), count).reshape(*x.shape[:-1], count)
    return descending_order(x, -1)[..., :count].copy()


@compiled
def _top_indices(x: np.ndarray, count: int) -> np.ndarray:
    indices, kept = np.empty((len(x), count), np.int64), np.empty(count, x.dtype)
    for i in range(len(x)):
        for j in range(x.shape[1]):
            value, place = x[i, j], min(j, count)
            while place and not value <= kept[place - 1] and kept[place - 1] == kept[place - 1]:
                if place < count:
                    kept[place], indices[i, place] = kept[place - 1], indices[i, place - 1]
                place -= 1
            if place < count:
                kept[place], indices[i, place] = value, j
    return indices
