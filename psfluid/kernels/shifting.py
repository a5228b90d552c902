"""Convolution on the host without unfolding the images.

A few images are laid end to end, with a gap of zeros after each row and each image that serves as padding on both of
its sides. What one element of a filter sees at every place is then that same run of memory, shifted: so the matrix
product reads it where it lies. With a stride, pixels are first dealt into phases, in each of which the stride is 1.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from psfluid.kernels.index import frozen
from psfluid.kernels.jit import compiled, inlined
from psfluid.kernels.panels import TILE_ROWS, tile, tile_width
from psfluid.kernels.schedule import threads_for
from psfluid.kernels.threads import in_parallel
from psfluid.kernels.windows import Axis, grid

SPAN = 768
"""About how many positions are worked on at a time: enough to repay a pass over the filters, and they stay in cache."""


class Sheet(NamedTuple):
    """How a few images lie in memory, as `[phases, channels, length]` between two margins."""

    slots: np.ndarray  # for each pixel of the first image's first channel, its index
    phases: int
    channels: int
    length: int
    margin: int
    images: int
    pitch: int  # from one image to the next
    lanes: int  # the width of a tile, of which `length` is a multiple


class _Line:
    """One axis of a sheet. The last phase takes any pixels that no window visits."""

    def __init__(self, axis: Axis) -> None:
        self.shifts, residues = np.divmod(np.arange(axis.window) * axis.dilation - axis.before, axis.stride)
        visited, self.tap_phases = np.unique(residues, return_inverse=True)
        self.positions, residues = np.divmod(np.arange(axis.length), axis.stride)
        self.pixel_phases = np.where(np.isin(residues, visited), np.searchsorted(visited, residues), len(visited))
        self.phases = min(len(visited) + 1, axis.stride)
        pixels = -(-axis.length // axis.stride)
        self.pitch = int(max(pixels - min(self.shifts[0], 0), axis.places + max(self.shifts[-1], 0)))


class Shifting:
    """The three products of `convolution.Convolution`, for one shape of images and filters."""

    def __init__(self, down: Axis, across: Axis, filter_shape: tuple[int, ...], groups: int, dtype: np.dtype) -> None:
        self.size, self.places = (down.length, across.length), (down.places, across.places)
        self.filter_shape, self.groups = filter_shape, groups
        rows, columns, (filters, inputs, *_), lanes = _Line(down), _Line(across), filter_shape, tile_width(dtype)
        channels, pitch, phases = inputs * groups, rows.pitch * columns.pitch, rows.phases * columns.phases
        images = max(SPAN // pitch, 1)
        length = (-(-images * pitch // lanes) | 1) * lanes  # odd, so that channels fall in different cache sets
        shifts = grid(rows.shifts, columns.shifts, columns.pitch)
        tap_phases = grid(rows.tap_phases, columns.tap_phases, columns.phases)
        shared = length, int(abs(shifts).max()), images, pitch, lanes

        pixels = grid(rows.positions, columns.positions, columns.pitch)
        pixels += grid(rows.pixel_phases, columns.pixel_phases, columns.phases) * channels * length
        places = grid(np.arange(down.places), np.arange(across.places), columns.pitch)
        self.image_sheet = Sheet(pixels.astype(np.uint64), phases, channels, *shared)
        self.response_sheet = Sheet(places.astype(np.uint64), 1, filters, *shared)

        # For each column of a matrix of weights, where it reads; and the columns that each phase of the result sums.
        self.reads = grid(np.arange(inputs), tap_phases * channels * length + shifts, length)
        self.bounds = np.array([0, len(self.reads)])
        self.by_phase = np.argsort(tap_phases, kind="stable")
        self.back_reads = grid(-shifts[self.by_phase], np.arange(filters // groups) * length, 1)
        self.back_bounds = np.searchsorted(tap_phases[self.by_phase], np.arange(phases + 1)) * (filters // groups)

    def responses(self, images: np.ndarray, filters: np.ndarray) -> np.ndarray:
        out = np.empty((len(images), len(filters), *self.places), images.dtype)
        weights, sheets = frozen(filters).reshape(len(filters), -1), (self.image_sheet, self.response_sheet)
        self._shared(_correlate, frozen(images), out, *sheets, self.groups, weights, self.reads, self.bounds)
        return out

    def images(self, responses: np.ndarray, filters: np.ndarray) -> np.ndarray:
        channels, sheets = self.image_sheet.channels, (self.response_sheet, self.image_sheet)
        out = np.empty((len(responses), channels, *self.size), responses.dtype)
        grouped = frozen(filters).reshape(self.groups, -1, filters.shape[1], len(self.by_phase))
        weights = frozen(_turned(grouped, self.by_phase)).reshape(channels, -1)
        self._shared(
            _correlate, frozen(responses), out, *sheets, self.groups, weights, self.back_reads, self.back_bounds
        )
        return out

    def filters(self, images: np.ndarray, responses: np.ndarray) -> np.ndarray:
        sheets = self.image_sheet, self.response_sheet
        parts = self._shared(_match, frozen(images), frozen(responses), *sheets, self.groups, self.reads)
        return functools.reduce(np.add, parts).reshape(self.filter_shape)

    def _shared(self, loop: Callable[..., Any], first: np.ndarray, second: np.ndarray, *others: Any) -> list[Any]:
        """The results of `loop` on each thread's share of two batches."""
        batch = len(first)
        count = threads_for(batch * self.image_sheet.pitch * self.filter_shape[0] * len(self.reads), batch)
        if count == 1:
            return [loop(first, second, *others)]
        results = [None] * count

        def run(index: int) -> None:
            part = slice(batch * index // count, batch * (index + 1) // count)
            results[index] = loop(first[part], second[part], *others)

        in_parallel(run, count)
        return results


@compiled
def _turned(filters: np.ndarray, taps: np.ndarray) -> np.ndarray:
    """From `[groups, filters, channels, taps]` to `[groups, channels, these taps, filters]`."""
    groups, count, channels, _ = filters.shape
    out = np.empty((groups, channels, len(taps), count), filters.dtype)
    for group, channel, tap in np.ndindex(out.shape[:3]):
        source = np.uint64(taps[tap])
        for i in range(count):
            out[group, channel, tap, i] = filters[group, i, channel, source]
    return out


@compiled
def _blank(sheet: Sheet, like: np.ndarray) -> np.ndarray:
    return np.zeros(sheet.phases * sheet.channels * sheet.length + 2 * sheet.margin, like.dtype)


@compiled
def _lay_out(images: np.ndarray, sheet: Sheet, memory: np.ndarray) -> None:
    pixels, slots = images.reshape(len(images), sheet.channels, len(sheet.slots)), sheet.slots
    for n, channel in np.ndindex(pixels.shape[:2]):
        plane = memory[sheet.margin + channel * sheet.length + n * sheet.pitch :]
        for i in range(len(slots)):
            plane[slots[i]] = pixels[n, channel, i]


@compiled
def _pick_up(images: np.ndarray, sheet: Sheet, memory: np.ndarray) -> None:
    pixels, slots = images.reshape(len(images), sheet.channels, len(sheet.slots)), sheet.slots
    for n, channel in np.ndindex(pixels.shape[:2]):
        plane = memory[channel * sheet.length + n * sheet.pitch :]
        for i in range(len(slots)):
            pixels[n, channel, i] = plane[slots[i]]


@compiled
def _correlate(
    x: np.ndarray,
    out: np.ndarray,
    source: Sheet,
    target: Sheet,
    groups: int,
    weights: np.ndarray,
    reads: np.ndarray,
    bounds: np.ndarray,
) -> None:
    """Each channel of `out` becomes a weighted sum of shifted channels of its group in `x`."""
    memory, sums = _blank(source, x), np.empty((target.phases, target.channels, target.length), x.dtype)
    inputs, outputs = source.channels // groups, target.channels // groups
    for first in range(0, len(x), source.images):
        last = min(first + source.images, len(x))
        _lay_out(x[first:last], source, memory)
        for phase, group in np.ndindex(target.phases, groups):
            origin, end = source.margin + group * inputs * source.length, (group + 1) * outputs
            plane, start, stop = sums[phase], bounds[phase], bounds[phase + 1]
            for at in range(0, (last - first) * source.pitch, source.lanes):
                for row in range(end - outputs, end, TILE_ROWS):
                    tile(plane, weights, memory, reads, row, min(end - row, TILE_ROWS), at, origin + at, start, stop)
        _pick_up(out[first:last], target, sums.reshape(-1))


@compiled
def _match(
    images: np.ndarray, responses: np.ndarray, source: Sheet, target: Sheet, groups: int, reads: np.ndarray
) -> np.ndarray:
    """The dot product of each channel of `responses` with each shifted channel of its group in `images`."""
    x, y = _blank(source, images), _blank(target, images)
    inputs, outputs, depth = source.channels // groups, target.channels // groups, len(reads)
    out, dots = np.zeros((target.channels, depth), x.dtype), np.empty((4, 3), x.dtype)
    for first in range(0, len(images), source.images):
        last = min(first + source.images, len(images))
        _lay_out(images[first:last], source, x)
        if last - first < source.images:
            y[:] = 0  # so that the last tile can run past these images
        _lay_out(responses[first:last], target, y)
        tiles = -(-(last - first) * source.pitch // source.lanes)
        pieces = max(tiles * source.lanes // SPAN, 1)
        for piece, group in np.ndindex(pieces, groups):
            start, stop = tiles * piece // pieces * source.lanes, tiles * (piece + 1) // pieces * source.lanes
            y_at, x_at = target.margin + start, source.margin + group * inputs * source.length + start
            end, length = (group + 1) * outputs, target.length
            for row in range(end - outputs, end, 4):
                # At an edge, a block repeats its last row or column.
                r = row, min(row + 1, end - 1), min(row + 2, end - 1), min(row + 3, end - 1)
                rows = y_at + r[0] * length, y_at + r[1] * length, y_at + r[2] * length, y_at + r[3] * length
                for k in range(0, depth, 3):
                    columns = x_at + reads[k], x_at + reads[min(k + 1, depth - 1)], x_at + reads[min(k + 2, depth - 1)]
                    _dots(y, rows, x, columns, stop - start, dots)
                    for i in range(min(end - row, 4)):
                        for j in range(min(depth - k, 3)):
                            out[row + i, k + j] += dots[i, j]
    return out


@functools.partial(inlined, fastmath={"contract", "reassoc"})
def _dots(y: np.ndarray, rows: tuple, x: np.ndarray, columns: tuple, length: int, out: np.ndarray) -> None:
    """Four runs of `y` by three of `x`, which is as many sums as stay in vector registers."""
    a0 = a1 = a2 = b0 = b1 = b2 = c0 = c1 = c2 = d0 = d1 = d2 = x.dtype.type(0)
    for i in range(length):
        u, v, w = x[np.uint64(columns[0] + i)], x[np.uint64(columns[1] + i)], x[np.uint64(columns[2] + i)]
        a = y[np.uint64(rows[0] + i)]
        a0, a1, a2 = a0 + a * u, a1 + a * v, a2 + a * w
        b = y[np.uint64(rows[1] + i)]
        b0, b1, b2 = b0 + b * u, b1 + b * v, b2 + b * w
        c = y[np.uint64(rows[2] + i)]
        c0, c1, c2 = c0 + c * u, c1 + c * v, c2 + c * w
        d = y[np.uint64(rows[3] + i)]
        d0, d1, d2 = d0 + d * u, d1 + d * v, d2 + d * w
    out[0, 0], out[0, 1], out[0, 2], out[1, 0], out[1, 1], out[1, 2] = a0, a1, a2, b0, b1, b2
    out[2, 0], out[2, 1], out[2, 2], out[3, 0], out[3, 1], out[3, 2] = c0, c1, c2, d0, d1, d2
