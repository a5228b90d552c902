"""The three products among images [n, C, H, W], filters [O, C / groups, h, w] and responses [n, O, *places]."""

import functools
import operator
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.device import on_host
from psfluid.kernels.index import frozen
from psfluid.kernels.jit import compiled
from psfluid.kernels.products import product
from psfluid.kernels.segments import compilable
from psfluid.kernels.shifting import Shifting
from psfluid.kernels.windows import Axis, Windows, grid

CHUNK_SIZE = 1 << 18
"""About how many numbers may be unfolded at a time, so that they are still in cache for the product."""

DEVICE_CHUNKS = 256
"""How many times as many a device unfolds. It pays for each launch, and only its memory sets a limit."""

CHUNK_PLACES = 512
"""The fewest places that make a product efficient, whatever their size."""

BLAS_COST, COPY_COST, WEIGHT_COST = 0.9, 20, 100
"""In multiplications by `Shifting`: one by BLAS, unfolding a number, and what `Shifting` spends besides on a weight."""


class Convolution(Protocol):
    """A way to compute them."""

    def responses(self, images: Array, filters: Array) -> Array: ...

    def images(self, responses: Array, filters: Array) -> Array:
        """The transpose of `responses` in its images."""

    def filters(self, images: Array, responses: Array) -> Array:
        """The transpose of `responses` in its filters."""


def convolution(down: Axis, across: Axis, batch: int, filters: Array, groups: int) -> Convolution:
    """The faster way for so many images and filters like these."""
    if not compilable(filters):
        return Unfolding(down, across, filters.shape, groups)
    return _on_host(down, across, batch, filters.shape, groups, filters.dtype)


@functools.lru_cache(maxsize=64)
def _on_host(
    down: Axis, across: Axis, batch: int, filter_shape: tuple[int, ...], groups: int, dtype: np.dtype
) -> Convolution:
    shifting = Shifting(down, across, filter_shape, groups, dtype)
    positions = batch * shifting.image_sheet.pitch  # the places, and the gaps that it computes in vain
    unfolding = batch * down.places * across.places * (BLAS_COST + COPY_COST * groups / filter_shape[0])
    return shifting if positions + WEIGHT_COST < unfolding else CompiledUnfolding(down, across, filter_shape, groups)


class Unfolding:
    """Convolution as a matrix product with a copy of every window, on any device."""

    def __init__(self, down: Axis, across: Axis, filter_shape: tuple[int, ...], groups: int) -> None:
        self.windows, self.filter_shape, self.groups = Windows(down, across), filter_shape, groups
        self.channels, self.area = filter_shape[1] * groups, down.places * across.places
        self.leading = (groups,) if groups > 1 else ()  # plain matrices are quicker to multiply
        per_image = self.channels * len(self.windows.taps) * self.area
        self.chunk = max(CHUNK_SIZE // per_image, -(-CHUNK_PLACES // self.area))
        self.device_chunk = max(CHUNK_SIZE * DEVICE_CHUNKS // per_image, self.chunk)

    def responses(self, images: Array, filters: Array) -> Array:
        out = np.empty((len(images), len(filters), *self.windows.places), images.dtype, like=images)
        for chunk in self._chunks(images):
            sums = product(self._grouped(filters), self._unfolded(images[chunk]))
            out[chunk] = sums.reshape(len(filters), -1, *self.windows.places).swapaxes(0, 1)
        return out

    def images(self, responses: Array, filters: Array) -> Array:
        windows, weights = self.windows, self._grouped(filters).swapaxes(-1, -2)
        out = np.empty((len(responses), self.channels, *windows.size), responses.dtype, like=responses)
        for chunk in self._chunks(responses):
            rows = self._grouped(responses[chunk].swapaxes(0, 1))
            out[chunk] = windows.cropped(self._folded(product(weights, rows)))
        return out

    def filters(self, images: Array, responses: Array) -> Array:
        terms = (
            product(self._grouped(responses[chunk].swapaxes(0, 1)), self._unfolded(images[chunk]).swapaxes(-1, -2))
            for chunk in self._chunks(images)
        )
        if not len(images):
            return np.zeros(self.filter_shape, images.dtype, like=images)
        return functools.reduce(operator.iadd, terms).reshape(self.filter_shape)

    def _chunks(self, batch: Array) -> Iterator[slice]:
        step = self.chunk if on_host(batch) else self.device_chunk
        return (slice(start, start + step) for start in range(0, len(batch), step))

    def _grouped(self, by_filter: Array) -> Array:
        return by_filter.reshape(*self.leading, len(by_filter) // self.groups, -1)

    def _unfolded(self, images: Array) -> Array:
        """For each group, a row per element of a filter and a column per place in each image."""
        windows = self.windows
        padded = windows.padded(images).swapaxes(0, 1)
        patches = np.empty((self.channels, len(windows.taps), len(images), *windows.places), images.dtype, like=images)
        for i, tap in enumerate(windows.taps):
            patches[:, i] = padded[tap]
        return patches.reshape(*self.leading, -1, len(images) * self.area)

    def _folded(self, patches: Array) -> Array:
        """The transpose of `_unfolded`, as padded images."""
        patches = patches.reshape(self.channels, len(self.windows.taps), -1, *self.windows.places)
        canvas = self.windows.canvas(patches[:, 0])
        for i, tap in enumerate(self.windows.taps):
            visited = canvas[tap]
            visited += patches[:, i]
        return canvas.swapaxes(0, 1)


class CompiledUnfolding(Unfolding):
    """The same on the host, where a number's index in the padded images is its row's offset plus its column's."""

    def __init__(self, down: Axis, across: Axis, filter_shape: tuple[int, ...], groups: int) -> None:
        super().__init__(down, across, filter_shape, groups)
        pitch, plane = across.padded, down.padded * across.padded
        taps = grid(np.arange(down.window) * down.dilation, np.arange(across.window) * across.dilation, pitch)
        places = grid(np.arange(down.places) * down.stride, np.arange(across.places) * across.stride, pitch)
        self.rows = grid(np.arange(self.channels), taps, plane).astype(np.uint64)
        self.columns = grid(np.arange(self.chunk), places, self.channels * plane).astype(np.uint64)

    def _unfolded(self, images: Array) -> Array:
        columns = self.columns[: len(images) * self.area]
        patches = _gather(frozen(self.windows.padded(images)).reshape(-1), self.rows, columns)
        return patches.reshape(*self.leading, -1, len(columns))

    def _folded(self, patches: Array) -> Array:
        count = patches.shape[-1]
        canvas = np.zeros((count // self.area, self.channels, *self.windows.padded_size), patches.dtype)
        _scatter(canvas.reshape(-1), self.rows, self.columns[:count], frozen(patches).reshape(-1, count))
        return canvas


@compiled
def _gather(pixels: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    patches = np.empty((len(rows), len(columns)), pixels.dtype)
    for i in range(len(rows)):
        row = rows[i]
        for j in range(len(columns)):
            patches[i, j] = pixels[row + columns[j]]
    return patches


@compiled
def _scatter(pixels: np.ndarray, rows: np.ndarray, columns: np.ndarray, patches: np.ndarray) -> None:
    for i in range(len(rows)):
        row = rows[i]
        for j in range(len(columns)):
            pixels[row + columns[j]] += patches[i, j]
