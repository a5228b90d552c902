"""The maximum or the mean of each window of NCHW images: compiled loops on the host, and whole arrays on a device.

An `exclusive` mean leaves the padding out of its count. Of equal maxima, the first gets the gradient.
"""

from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.device import filled, to_device
from psfluid.kernels.index import frozen
from psfluid.kernels.jit import compiled, inlined
from psfluid.kernels.segments import compilable
from psfluid.kernels.windows import Axis, Windows


def pooled(x: Array, down: Axis, across: Axis, largest: bool, exclusive: bool) -> Array:
    """The maxima if `largest`, and otherwise the means."""
    if down.is_whole and across.is_whole:
        area = down.length * across.length
        return x.reshape(-1)[_plane_peaks(x)] if largest else np.einsum("nchw->nc", x)[..., None, None] / area
    if compilable(x):
        out = np.empty((*x.shape[:2], down.places, across.places), x.dtype)
        if largest:
            _maxima(frozen(x), down.bounds, across.bounds, down.window * across.window, out)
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
    if compilable(x):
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


@inlined
def _window(down: np.ndarray, across: np.ndarray, i: int, j: int) -> tuple:
    """Top, bottom, left, right and area, without the padding."""
    top, bottom, left, right = down[i, 0], down[i, 1], across[j, 0], across[j, 1]
    return top, bottom, left, right, np.int64((bottom - top) * (right - left))


@compiled
def _maxima(x: np.ndarray, down: np.ndarray, across: np.ndarray, area: int, out: np.ndarray) -> None:
    padding, nothing = np.finfo(x.dtype).min, x.dtype.type(-np.inf)
    for n, c, i in np.ndindex(out.shape[:3]):
        for j in range(len(across)):
            top, bottom, left, right, count = _window(down, across, i, j)
            best, unordered = padding if count < area else nothing, False
            for row in range(top, bottom):
                for column in range(left, right):
                    value = x[n, c, row, column]
                    best = value if value > best else best
                    unordered |= value != value
            out[n, c, i, j] = np.nan if unordered else best


@compiled
def _route(
    x: np.ndarray, maxima: np.ndarray, d_out: np.ndarray, down: np.ndarray, across: np.ndarray, d_x: np.ndarray
) -> None:
    pixels, d_pixels, (_, channels, height, width) = x.reshape(-1), d_x.reshape(-1), x.shape
    for n, c, i in np.ndindex(d_out.shape[:3]):
        plane = np.uint64((n * channels + c) * height)
        for j in range(len(across)):
            top, bottom, left, right, _ = _window(down, across, i, j)
            absent: Any = np.uint64(x.size)
            first = absent
            for row in range(plane + top, plane + bottom):
                for at in range(row * np.uint64(width) + left, row * np.uint64(width) + right):
                    first = min(first, at if pixels[at] == maxima[n, c, i, j] else absent)  # no branch to mispredict
            if first != absent:
                d_pixels[first] += d_out[n, c, i, j]


@compiled
def _means(x: np.ndarray, down: np.ndarray, across: np.ndarray, divisor: int, out: np.ndarray) -> None:
    for n, c, i in np.ndindex(out.shape[:3]):
        for j in range(len(across)):
            top, bottom, left, right, count = _window(down, across, i, j)
            total = x.dtype.type(0)
            for row in range(top, bottom):
                for column in range(left, right):
                    total += x[n, c, row, column]
            out[n, c, i, j] = total / x.dtype.type(divisor or max(count, 1))


@compiled
def _share(d_out: np.ndarray, down: np.ndarray, across: np.ndarray, divisor: int, d_x: np.ndarray) -> None:
    for n, c, i in np.ndindex(d_out.shape[:3]):
        for j in range(len(across)):
            top, bottom, left, right, count = _window(down, across, i, j)
            share = d_out[n, c, i, j] / d_x.dtype.type(divisor or max(count, 1))
            for row in range(top, bottom):
                for column in range(left, right):
                    d_x[n, c, row, column] += share


def _counts(windows: Windows, exclusive: bool, like: Array) -> Array | int:
    """What a mean divides by."""
    if not exclusive:
        return len(windows.taps)
    return np.maximum(_combined(np.add, windows.padded(filled(windows.size, 1, like.dtype, like)), windows), 1)


def _plane_peaks(x: Array) -> Array:
    """The flat index of each plane's first maximum."""
    area = x.shape[2] * x.shape[3]
    return (x.reshape(-1, area).argmax(1) + np.arange(0, x.size, area, like=x)).reshape(*x.shape[:2], 1, 1)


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
