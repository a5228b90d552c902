"""The maximum or the mean of each window of NCHW images: compiled loops on the host, and whole arrays on a device.

An `exclusive` mean leaves the padding out of its count. Of equal maxima, the first gets the gradient.
"""

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.axes import extreme_index
from psfluid.kernels.device import filled, to_device
from psfluid.kernels.index import frozen
from psfluid.kernels.jit import compiled, inlined
from psfluid.kernels.segments import compilable
from psfluid.kernels.sums import is_finite
from psfluid.kernels.windows import Axis, Windows

_ABSENT = 1 << 30
"""A bit that puts a pixel's 32-bit number after all others. Setting it takes no branch, which would be mispredicted."""


def pooled(x: Array, down: Axis, across: Axis, largest: bool, exclusive: bool) -> Array:
    """The maxima if `largest`, and otherwise the means."""
    if down.is_whole and across.is_whole:
        area = down.length * across.length
        return x.reshape(-1)[_plane_peaks(x)] if largest else np.einsum("nchw->nc", x)[..., None, None] / area
    if _loops_take(x, largest):
        out = np.empty((*x.shape[:2], down.places, across.places), x.dtype)
        if largest:
            _maxima(frozen(x), down.bounds, across.bounds, out)
        else:
            _means(frozen(x), down.bounds, across.bounds, 0 if exclusive else down.window * across.window, out)
        return out
    windows = Windows(down, across)
    if largest:
        return _combined(np.maximum, windows.padded(x, np.finfo(x.dtype).min), windows)
    return _combined(np.add, windows.padded(x), windows) / _counts(windows, exclusive, x)


def unpooled(x: Array, down: Axis, across: Axis, maxima: Array | None, exclusive: bool, d_out: Array) -> Array:
    """The gradient of `pooled`: of these maxima, or with None, of the means."""
    if down.is_whole and across.is_whole:
        if maxima is None:
            area = down.length * across.length
            return (d_out / area).repeat(area).reshape(x.shape)
        d_x = np.zeros(x.size, x.dtype, like=x)
        d_x[_plane_peaks(x)] = d_out
        return d_x.reshape(x.shape)
    if _loops_take(x, maxima is not None):
        d_x = np.zeros(x.shape, x.dtype)
        if maxima is None:
            _share(frozen(d_out), down.bounds, across.bounds, 0 if exclusive else down.window * across.window, d_x)
        else:
            _route(frozen(x), frozen(maxima), frozen(d_out), down.bounds, across.bounds, d_x)
        return d_x
    windows = Windows(down, across)
    d_x = windows.canvas(x)
    if maxima is None:
        share = d_out / _counts(windows, exclusive, x)
        for tap in windows.taps:
            visited = d_x[tap]
            visited += share
    else:
        peaks = _window_peaks(windows.padded(x, np.finfo(x.dtype).min), maxima, windows)
        np.add.at(d_x.reshape(-1), peaks, d_out.reshape(-1))
    return windows.cropped(d_x)


def _loops_take(x: Array, largest: bool) -> bool:
    return compilable(x) and (not largest or (x.shape[2] * x.shape[3] < _ABSENT and is_finite(x)))


# The loops below reduce a window's rows to one line first, which vectorizes, and only then go across that line.


@inlined
def _column_maxima(x: np.ndarray, n: int, c: int, top: int, bottom: int, line: np.ndarray) -> None:
    line[:] = np.finfo(x.dtype).min
    for row in range(top, bottom):
        for k in range(len(line)):
            line[k] = np.maximum(line[k], x[n, c, row, k])  # `max` would be compiled to a masked store, which is slow


@compiled
def _maxima(x: np.ndarray, down: np.ndarray, across: np.ndarray, out: np.ndarray) -> None:
    lowest, line = np.finfo(x.dtype).min, np.empty(x.shape[3], x.dtype)
    for n, c, i in np.ndindex(out.shape[:3]):
        _column_maxima(x, n, c, down[i, 0], down[i, 1], line)
        for j in range(len(across)):
            best = lowest
            for k in range(across[j, 0], across[j, 1]):
                best = max(best, line[k])
            out[n, c, i, j] = best


@compiled
def _route(
    x: np.ndarray, maxima: np.ndarray, d_out: np.ndarray, down: np.ndarray, across: np.ndarray, d_x: np.ndarray
) -> None:
    _, channels, height, width = x.shape
    d_pixels = d_x.reshape(-1)
    line, peaks = np.empty(width, x.dtype), np.empty(width, np.int32)  # each column's maximum, and where it first is
    for n, c, i in np.ndindex(d_out.shape[:3]):
        _column_maxima(x, n, c, down[i, 0], down[i, 1], line)
        peaks[:] = _ABSENT
        for row in range(down[i, 0], down[i, 1]):
            start = np.int64(row) * width
            for k in range(width):
                peaks[k] = min(peaks[k], np.int32((start + k) | _ABSENT * (x[n, c, row, k] != line[k])))
        for j in range(len(across)):
            first, wanted = np.int32(_ABSENT), maxima[n, c, i, j]
            for k in range(across[j, 0], across[j, 1]):
                first = min(first, np.int32(peaks[k] | np.int32(_ABSENT * (line[k] != wanted))))
            if first < _ABSENT:
                d_pixels[np.uint64((n * channels + c) * height * width + first)] += d_out[n, c, i, j]


@inlined
def _count(down: np.ndarray, across: np.ndarray, i: int, j: int) -> int:
    return max(int(np.int64((down[i, 1] - down[i, 0]) * (across[j, 1] - across[j, 0]))), 1)


@compiled
def _means(x: np.ndarray, down: np.ndarray, across: np.ndarray, divisor: int, out: np.ndarray) -> None:
    line = np.empty(x.shape[3], x.dtype)
    for n, c, i in np.ndindex(out.shape[:3]):
        line[:] = 0
        for row in range(down[i, 0], down[i, 1]):
            for k in range(len(line)):
                line[k] += x[n, c, row, k]
        for j in range(len(across)):
            total = x.dtype.type(0)
            for k in range(across[j, 0], across[j, 1]):
                total += line[k]
            out[n, c, i, j] = total / x.dtype.type(divisor or _count(down, across, i, j))


@compiled
def _share(d_out: np.ndarray, down: np.ndarray, across: np.ndarray, divisor: int, d_x: np.ndarray) -> None:
    line = np.empty(d_x.shape[3], d_x.dtype)
    for n, c, i in np.ndindex(d_out.shape[:3]):
        line[:] = 0
        for j in range(len(across)):
            share = d_out[n, c, i, j] / d_x.dtype.type(divisor or _count(down, across, i, j))
            for k in range(across[j, 0], across[j, 1]):
                line[k] += share
        for row in range(down[i, 0], down[i, 1]):
            for k in range(len(line)):
                d_x[n, c, row, k] += line[k]


def _counts(windows: Windows, exclusive: bool, like: Array) -> Array | int:
    """What a mean divides by."""
    if not exclusive:
        return len(windows.taps)
    return np.maximum(_combined(np.add, windows.padded(filled(windows.size, 1, like.dtype, like)), windows), 1)


def _plane_peaks(x: Array) -> Array:
    """The flat index of each plane's first maximum."""
    area = x.shape[2] * x.shape[3]
    return (extreme_index(x.reshape(-1, area), 1)[:, 0] + np.arange(0, x.size, area, like=x)).reshape(
        *x.shape[:2], 1, 1
    )


def _window_peaks(padded: Array, maxima: Array, windows: Windows) -> Array:
    """The flat index of each window's first maximum."""
    pixels, maxima, area = padded.reshape(-1), maxima.reshape(-1), padded.shape[2] * padded.shape[3]
    plane = np.arange(area).reshape(padded.shape[2:])
    offsets = np.array([plane[tap][0, 0] for tap in windows.taps])
    corners = to_device(plane[windows.taps[0]].reshape(-1), padded)
    corners = (np.arange(0, padded.size, area, like=padded)[:, None] + corners).reshape(-1)
    searching = filled(len(corners), 1, bool, padded)
    misses = np.zeros(len(corners), np.min_scalar_type(len(offsets)), like=padded)
    for offset in offsets[:-1].tolist():
        searching &= pixels[offset:].take(corners) != maxima
        misses += searching
    corners += to_device(offsets, padded).take(misses)
    return corners


def _combined(function: np.ufunc, padded: Array, windows: Windows) -> Array:
    """Each window reduced by `function`: down the image first, where whole rows are contiguous, and then across."""
    for taps in ([(..., tap, slice(None)) for tap in windows.down.taps], [(..., tap) for tap in windows.across.taps]):
        total = padded[taps[0]].copy()
        for tap in taps[1:]:
            function(total, padded[tap], out=total)
        padded = total
    return padded
