"""Gathering and summing rows of a matrix. Indices are on the host, and their bounds are the caller's to check."""

import itertools
from collections.abc import Sequence

import numpy as np

from psfluid.ir.tensors import Array, SelectedRows, offsets_of
from psfluid.kernels import cuda
from psfluid.kernels.aligned import aligned_empty
from psfluid.kernels.device import on_host, select, to_device
from psfluid.kernels.index import IdSet, flat_ids, frozen
from psfluid.kernels.jit import AHEAD, compiled, prefetch_row
from psfluid.kernels.threads import in_slices

_CACHED_BYTES = 8 << 20  # in a smaller matrix, prefetching costs more than it saves


def _compilable(array: Array) -> bool:
    return on_host(array) and array.dtype != np.float16


def has_flat_view(matrix: Array) -> bool:
    """Whether a compiled loop can reach a matrix through its `flat_view`."""
    return _compilable(matrix) and matrix.strides[1] == matrix.itemsize and matrix.strides[0] > 0


def flat_view(matrix: np.ndarray) -> tuple[np.ndarray, int]:
    """The memory under a matrix with contiguous rows, such as some columns of a wider one, and its row stride."""
    if matrix.flags.c_contiguous:
        return matrix.reshape(-1), matrix.shape[1]
    stride = matrix.strides[0] // matrix.itemsize
    span = (len(matrix) - 1) * stride + matrix.shape[1]
    return np.lib.stride_tricks.as_strided(matrix, (span,), (matrix.itemsize,)), stride


def take_rows(matrix: Array, rows: np.ndarray, out: np.ndarray | None = None) -> Array:
    """`matrix[rows]` in a new array, or in the contiguous `out`, with zeros where a row is -1."""
    if not has_flat_view(matrix):
        if out is None:
            return _indexed(matrix, rows)
        out[...] = _indexed(matrix, rows)
        return out
    taken = aligned_empty((len(rows), matrix.shape[1]), matrix.dtype) if out is None else out
    (flat, stride), rows = flat_view(matrix), flat_ids(rows)
    in_slices(lambda part: _take_rows(frozen(flat), stride, rows[part], taken[part]), len(taken), 2 * taken.nbytes)
    return taken


def _indexed(matrix: Array, rows: np.ndarray) -> Array:
    if cuda.takes(matrix):
        return cuda.gather(matrix, to_device(flat_ids(rows), matrix))
    if not len(rows) or rows.min() >= 0:
        return matrix[to_device(rows, matrix)]
    out = np.zeros((len(rows), matrix.shape[1]), matrix.dtype, like=matrix)
    present = np.flatnonzero(rows >= 0)
    out[to_device(present, matrix)] = matrix[to_device(rows[present], matrix)]
    return out


@compiled
def _take_rows(flat: np.ndarray, stride: int, rows: np.ndarray, out: np.ndarray) -> None:
    dim = out.shape[1]
    for i in range(len(rows)):
        if i + AHEAD < len(rows):
            prefetch_row(flat, rows[i + AHEAD] * stride, dim)
        start = rows[i] * stride
        if rows[i] < 0:
            out[i] = 0
            continue
        for j in range(dim):
            out[i, j] = flat[np.uint64(start + j)]


def add_rows(total: Array, rows: np.ndarray, values: Array, weight: float = 1.0) -> Array:
    """Add `weight * values[i]` to `total[rows[i]]` for each i in order, in place. `total` is contiguous."""
    if _compilable(total):
        _add_rows(total, flat_ids(rows), frozen(values), total.dtype.type(weight), 0, len(total))
    elif cuda.takes(total):
        distinct = IdSet(rows)
        starts = offsets_of(np.bincount(distinct.inverse))
        plan = to_device(np.concatenate([distinct.ids, starts, _grouped(distinct.inverse, starts.copy())]), total)
        cuda.scatter_add(total, len(distinct.ids), plan, values.astype(total.dtype, "C", copy=False), weight)
    else:
        np.add.at(total, to_device(rows, total), values * weight)
    return total


@compiled
def _grouped(groups: np.ndarray, cursors: np.ndarray) -> np.ndarray:
    """A stable argsort of `groups`, given where each starts."""
    order = np.empty(len(groups), np.int64)
    for i in range(len(groups)):
        order[cursors[groups[i]]] = i
        cursors[groups[i]] += 1
    return order


@compiled
def _add_rows(total: np.ndarray, rows: np.ndarray, values: np.ndarray, weight: float, start: int, stop: int) -> None:
    """Add to those rows of `total` that lie from `start` to `stop`."""
    dim, is_far = total.shape[1], total.nbytes > _CACHED_BYTES
    for i in range(len(rows)):
        if is_far and i + AHEAD < len(rows):
            prefetch_row(total, rows[i + AHEAD] * dim, dim)
        if start <= rows[i] < stop:
            row = np.uint64(rows[i])
            for j in range(dim):
                total[row, j] += weight * values[i, j]


def weighted_sum(terms: Sequence[tuple[SelectedRows, float]]) -> SelectedRows:
    """The sum of each matrix times its weight, taken in order, with each row listed once."""
    first = terms[0][0]
    rows = IdSet.of(np.concatenate([term.rows for term, _ in terms]) if len(terms) > 1 else first.rows)
    shape, dtype = (len(rows.ids), first.values.shape[1]), first.values.dtype
    bounds = itertools.pairwise(itertools.accumulate((len(term.rows) for term, _ in terms), initial=0))
    placed = [(rows.inverse[a:b], term.values, weight) for (a, b), (term, weight) in zip(bounds, terms, strict=True)]
    if _compilable(first.values):
        total = aligned_empty(shape, dtype)
        prepared = [(frozen(places), frozen(values), dtype.type(weight)) for places, values, weight in placed]

        def add(part: slice) -> None:
            total[part] = 0
            for term in prepared:
                _add_rows(total, *term, *part.indices(len(total))[:2])

        in_slices(add, len(total), 2 * total.nbytes)
    else:
        total = np.zeros(shape, dtype, like=first.values)
        for term in placed:
            add_rows(total, *term)
    return SelectedRows(rows.ids, total, first.height, distinct=True)


def merged(selected: SelectedRows) -> SelectedRows:
    """The same matrix, with each row listed once."""
    return selected if selected.distinct else weighted_sum([(selected, 1.0)])


def densified(selected: SelectedRows) -> Array:
    """The same matrix, with its zeros written out."""
    if selected.height is None:
        raise ValueError("the gradient of a hash table has no dense form")
    values = select(selected.values)
    return add_rows(np.zeros((selected.height, values.shape[1]), values.dtype, like=values), selected.rows, values)
