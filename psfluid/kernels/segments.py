"""Work on segments: runs of consecutive rows, given by offsets on the host."""

import math

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels import cuda
from psfluid.kernels.device import filled, on_host, to_device
from psfluid.kernels.index import flat_ids, frozen
from psfluid.kernels.jit import compiled
from psfluid.kernels.rows import add_rows, take_rows
from psfluid.kernels.threads import is_one_slice


def lengths_of(offsets: np.ndarray) -> np.ndarray:
    """The length of each segment."""
    return offsets[1:] - offsets[:-1]


@compiled
def owners(offsets: np.ndarray) -> np.ndarray:
    """The segment that each row is in."""
    out = np.empty(offsets[-1] - offsets[0], np.int64)
    for s in range(len(offsets) - 1):
        out[offsets[s] - offsets[0] : offsets[s + 1] - offsets[0]] = s
    return out


@compiled
def ranges(starts: np.ndarray, lengths: np.ndarray, step: int) -> np.ndarray:
    """`length` numbers from `start` on and `step` apart, for each pair, end to end."""
    out, at = np.empty(lengths.sum(), np.int64), 0
    for s in range(len(starts)):
        for i in range(lengths[s]):
            out[np.uint64(at + i)] = starts[s] + i * step
        at += lengths[s]
    return out


@compiled
def interleaved(parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join the i-th segments of several parts, given a row of offsets for each. The new offsets, and where rows go."""
    offsets, places, at = np.zeros(parts.shape[1], np.int64), np.empty(parts[:, -1].sum(), np.int64), 0
    for s in range(parts.shape[1] - 1):
        before = 0
        for part in range(len(parts)):
            for row in range(parts[part, s], parts[part, s + 1]):
                places[before + row] = at
                at += 1
            before += parts[part, -1]
        offsets[s + 1] = at
    return offsets, places


@compiled
def end_rows(offsets: np.ndarray, last: bool) -> np.ndarray:
    """The first or last row of each segment, or -1 if it has none."""
    rows = np.empty(len(offsets) - 1, np.int64)
    for s in range(len(rows)):
        rows[s] = -1 if offsets[s] == offsets[s + 1] else offsets[s + 1] - 1 if last else offsets[s]
    return rows


@compiled
def window_rows(offsets: np.ndarray, start: int, length: int) -> np.ndarray:
    """For each row in turn, the `length` rows from `start` after it; -1 for those outside its segment."""
    rows, at = np.empty(offsets[-1] * length, np.int64), np.uint64(0)
    for s in range(len(offsets) - 1):
        first, stop = offsets[s], offsets[s + 1]
        for centre in range(first, stop):
            for row in range(centre + start, centre + start + length):
                rows[at] = row if first <= row < stop else -1
                at += np.uint64(1)
    return rows


def windows_of(ids: Array, offsets: np.ndarray, length: int, padding: int) -> Array:
    """For each of a vector's numbers, the `length` from it on, with `padding` beyond the end of its segment."""
    if compilable(ids):
        return _windows_of(frozen(ids), offsets, length, padding)
    padded = np.concatenate([ids, filled(1, padding, ids.dtype, ids)])
    return padded[to_device(window_rows(offsets, 0, length), ids)].reshape(len(ids), length)  # -1 reads the padding


@compiled
def _windows_of(ids: np.ndarray, offsets: np.ndarray, length: int, padding: int) -> np.ndarray:
    out = np.full((len(ids), length), padding, ids.dtype)
    for s in range(len(offsets) - 1):
        for k in range(min(length, offsets[s + 1] - offsets[s])):
            for row in range(offsets[s], offsets[s + 1] - k):
                out[np.uint64(row), k] = ids[np.uint64(row + k)]
    return out


@compiled
def first_outside(numbers: np.ndarray, stop: int) -> int:
    """The index of the first number that is not in `range(stop)`, or -1."""
    for i in range(len(numbers)):
        if not 0 <= numbers[i] < stop:
            return i
    return -1


def inverse(permutation: np.ndarray) -> np.ndarray:
    """Where each number is in a permutation."""
    places = np.empty_like(permutation)
    places[permutation] = np.arange(len(permutation))
    return places


def as_rows(x: Array) -> Array:
    """`x` as a matrix with as many rows."""
    return x if x.ndim == 2 else x.reshape(len(x), math.prod(x.shape[1:]))


def gathered(x: Array, rows: np.ndarray) -> Array:
    """`x[rows]`, with zeros where a row is -1."""
    return take_rows(x, rows) if x.ndim == 2 else take_rows(as_rows(x), rows).reshape(len(rows), *x.shape[1:])


def picked(x: Array, rows: np.ndarray) -> Array:
    """`x[rows]`, where none is -1."""
    return x.take(rows, 0) if on_host(x) and is_one_slice(x.nbytes) else gathered(x, rows)


def put(x: Array, rows: np.ndarray, values: Array) -> Array:
    """`x`, which is contiguous, after `x[rows] = values`. A row that is -1 is skipped."""
    if values.shape != (len(rows), *x.shape[1:]):
        raise ValueError(f"{len(rows)} rows of the shape {list(x.shape[1:])} cannot come from {list(values.shape)}")
    if compilable(x):
        _put(as_rows(x), rows, frozen(as_rows(values)))
    else:
        present = np.flatnonzero(rows >= 0)
        x[to_device(rows[present], x)] = values if len(present) == len(rows) else gathered(values, present)
    return x


@compiled
def _put(x: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(rows)):
        row = np.uint64(rows[i])
        for j in range(x.shape[1] if rows[i] >= 0 else 0):
            x[row, j] = values[i, j]


def scattered(values: Array, rows: np.ndarray, shape: tuple[int, ...]) -> Array:
    """The transpose of `gathered`: for each row of a tensor of this shape, the sum of the values taken from it."""
    total = np.zeros((shape[0] + 1, math.prod(shape[1:])), values.dtype, like=values)  # the extra row takes each -1
    return add_rows(total, rows + 1, values.reshape(len(rows), total.shape[1]))[1:].reshape(shape)


def compilable(array: Array) -> bool:
    """Whether a compiled loop can take `array`."""
    return on_host(array) and array.dtype != np.float16


def segment_sum(x: Array, offsets: np.ndarray, power: float = 0.0, empty: float = 0.0) -> Array:
    """The sum of each segment of a matrix over its length to this `power`; `empty` for a segment with no rows."""
    if compilable(x):
        return _segment_sum(frozen(x), offsets, power, empty)
    total = np.zeros((len(offsets) - 1, x.shape[1]), x.dtype, like=x)
    return _fill_empty(_scaled(add_rows(total, owners(offsets), x), offsets, power), offsets, empty)


def spread(x: Array, offsets: np.ndarray, power: float = 0.0) -> Array:
    """The transpose of `segment_sum`: each row of a matrix, scaled likewise and repeated to fill its segment."""
    if compilable(x):
        return _spread(frozen(x), offsets, power, np.empty((offsets[-1], x.shape[1]), x.dtype))
    return take_rows(_scaled(x, offsets, power), owners(offsets))


def segment_max(x: Array, offsets: np.ndarray, empty: float = 0.0) -> Array:
    """The largest value in each column of each segment; `empty` for a segment with no rows."""
    if compilable(x):
        return _segment_max(frozen(x), offsets, empty)
    if x.dtype == np.float16:  # which no loop takes, nor CuPy's `maximum.at`
        return segment_max(x.astype(np.float32), offsets, empty).astype(x.dtype)
    if cuda.takes(x := x.astype(x.dtype, "C", copy=False)):
        return cuda.segment_max(x, to_device(flat_ids(offsets), x), empty)
    largest = gathered(x, end_rows(offsets, False))
    np.maximum.at(largest, to_device(owners(offsets), x), x)
    return _fill_empty(largest, offsets, empty)


def segment_wide(column: Array, offsets: np.ndarray, largest: bool = False) -> Array:
    """For each row of a column, the sum of its segment, or the `largest` number in it."""
    if compilable(column):
        return _segment_wide(frozen(column), offsets, largest)
    return spread((segment_max if largest else segment_sum)(column, offsets), offsets)


def to_first_match(x: Array, wanted: Array, values: Array, offsets: np.ndarray) -> Array:
    """Zeros like `x`, with each segment's `values` where its columns first equal `wanted`."""
    if compilable(x):
        return _to_first_match(frozen(x), frozen(wanted), frozen(values), offsets, np.empty(x.shape, values.dtype))
    remaining = np.arange(len(x), 0, -1, like=x)[:, None] * (x == spread(wanted, offsets))
    return spread(values, offsets) * ((remaining > 0) & (remaining == spread(segment_max(remaining, offsets), offsets)))


def _scaled(x: Array, offsets: np.ndarray, power: float) -> Array:
    return x * to_device((np.maximum(lengths_of(offsets), 1)[:, None] ** -power).astype(x.dtype), x) if power else x


def _fill_empty(x: Array, offsets: np.ndarray, value: float) -> Array:
    x[to_device(np.flatnonzero(lengths_of(offsets) == 0), x)] = value
    return x


@compiled
def _scale(length: int, power: float) -> float:
    return 1.0 if power == 0 or length <= 1 else 1 / length if power == 1 else length**-power


@compiled
def _segment_sum(x: np.ndarray, offsets: np.ndarray, power: float, empty: float) -> np.ndarray:
    width = x.shape[1]
    out = np.empty((len(offsets) - 1, width), x.dtype)
    for s in range(len(out)):
        start, stop = np.uint64(offsets[s]), np.uint64(offsets[s + 1])
        if start == stop:
            out[s] = empty
            continue
        for j in range(width):
            out[s, j] = x[start, j]
        for row in range(start + np.uint64(1), stop):
            for j in range(width):
                out[s, j] += x[row, j]
        if power:
            scale = x.dtype.type(_scale(offsets[s + 1] - offsets[s], power))
            for j in range(width):
                out[s, j] *= scale
    return out


@compiled
def _spread(x: np.ndarray, offsets: np.ndarray, power: float, out: np.ndarray) -> np.ndarray:
    for s in range(len(x)):
        scale = x.dtype.type(_scale(offsets[s + 1] - offsets[s], power))
        for row in range(np.uint64(offsets[s]), np.uint64(offsets[s + 1])):
            for j in range(x.shape[1]):
                out[row, j] = x[s, j] * scale
    return out


@compiled
def _segment_max(x: np.ndarray, offsets: np.ndarray, empty: float) -> np.ndarray:
    out = np.empty((len(offsets) - 1, x.shape[1]), x.dtype)
    for s in range(len(out)):
        start, stop = np.uint64(offsets[s]), np.uint64(offsets[s + 1])
        if start == stop:
            out[s] = empty
            continue
        for j in range(x.shape[1]):
            out[s, j] = x[start, j]
        for row in range(start + np.uint64(1), stop):
            for j in range(x.shape[1]):
                out[s, j] = np.maximum(out[s, j], x[row, j])
    return out


@compiled
def _segment_wide(column: np.ndarray, offsets: np.ndarray, largest: bool) -> np.ndarray:
    out = np.empty(column.shape, column.dtype)
    for s in range(len(offsets) - 1):
        start, stop = np.uint64(offsets[s]), np.uint64(offsets[s + 1])
        result = column.dtype.type(-np.inf if largest else 0)
        for row in range(start, stop):
            result = np.maximum(result, column[row, 0]) if largest else result + column[row, 0]
        for row in range(start, stop):
            out[row, 0] = result
    return out


@compiled
def _to_first_match(
    x: np.ndarray, wanted: np.ndarray, values: np.ndarray, offsets: np.ndarray, out: np.ndarray
) -> np.ndarray:
    zero, pending = values.dtype.type(0), values.copy()
    for s in range(len(values)):
        for row in range(np.uint64(offsets[s]), np.uint64(offsets[s + 1])):
            for j in range(x.shape[1]):
                found, value = x[row, j] == wanted[s, j], pending[s, j]
                out[row, j] = value if found else zero
                pending[s, j] = zero if found else value
    return out
