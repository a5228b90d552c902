"""The three products among images [n, C, H, W], filters [O, C / groups, h, w] and responses [n, O, *places]."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.products import product
from psfluid.kernels.segments import compilable
from psfluid.kernels.shifting import shifting
from psfluid.kernels.windows import Axis, Windows

CHUNK_BYTES = 1 << 20
"""About how large the unfolded images may be at a time, so that they are still in cache for the product."""

CHUNK_PLACES = 512
"""The fewest places that make a product efficient, whatever their size."""

BLAS_COST, COPY_COST = 0.85, 32
"""What it takes BLAS to multiply a number, and NumPy to unfold one, in multiplications by `shifting`."""


class Convolution(Protocol):
    """A way to compute them."""

    def responses(self, images: Array, filters: Array) -> Array: ...

    def images(self, responses: Array, filters: Array) -> Array:
        """The transpose of `responses` in its images."""

    def filters(self, images: Array, responses: Array) -> Array:
        """The transpose of `responses` in its filters."""


def convolution(down: Axis, across: Axis, filters: Array, groups: int) -> Convolution:
    """The faster way for filters like these."""
    if compilable(filters):
        plan, per_group = shifting(down, across, filters.shape, groups, filters.dtype), len(filters) // groups
        positions = plan.image_sheet.pitch  # places, and the gaps that shifting computes in vain
        if per_group * positions < (per_group * BLAS_COST + COPY_COST) * down.places * across.places:
            return plan
    return Unfolding(Windows(down, across), filters.shape, groups)


class Unfolding:
    """Convolution as a matrix product with a copy of every window, on any device."""

    def __init__(self, windows: Windows, filter_shape: tuple[int, ...], groups: int) -> None:
        self.windows, self.filter_shape, self.groups = windows, filter_shape, groups
        self.channels, self.area = filter_shape[1] * groups, windows.places[0] * windows.places[1]

    def responses(self, images: Array, filters: Array) -> Array:
        out = np.empty((len(images), len(filters), *self.windows.places), images.dtype, like=images)
        for chunk in self._chunks(images):
            sums = product(self._grouped(filters), self._unfolded(images[chunk]))
            out[chunk] = sums.reshape(len(filters), -1, *self.windows.places).swapaxes(0, 1)
        return out

    def images(self, responses: Array, filters: Array) -> Array:
        windows, weights = self.windows, self._grouped(filters).swapaxes(1, 2)
        out = np.empty((len(responses), self.channels, *windows.size), responses.dtype, like=responses)
        for chunk in self._chunks(responses):
            rows = self._grouped(responses[chunk].swapaxes(0, 1))
            patches = product(weights, rows).reshape(self.channels, len(windows.taps), -1, *windows.places)
            canvas = windows.canvas(patches[:, 0])
            for i, tap in enumerate(windows.taps):
                visited = canvas[tap]
                visited += patches[:, i]
            out[chunk] = windows.cropped(canvas).swapaxes(0, 1)
        return out

    def filters(self, images: Array, responses: Array) -> Array:
        out = np.zeros(self.filter_shape, images.dtype, like=images)
        for chunk in self._chunks(images):
            rows = self._grouped(responses[chunk].swapaxes(0, 1))
            out += product(rows, self._unfolded(images[chunk]).swapaxes(1, 2)).reshape(out.shape)
        return out

    def _chunks(self, batch: Array) -> Iterator[slice]:
        per_image = self.channels * len(self.windows.taps) * self.area * batch.itemsize
        step = max(CHUNK_BYTES // per_image, -(-CHUNK_PLACES // self.area))
        return (slice(start, start + step) for start in range(0, len(batch), step))

    def _grouped(self, by_filter: Array) -> Array:
        return by_filter.reshape(self.groups, len(by_filter) // self.groups, -1)

    def _unfolded(self, images: Array) -> Array:
        """For each group, a row per element of a filter and a column per place in each image."""
        windows = self.windows
        padded = windows.padded(images).swapaxes(0, 1)
        patches = np.empty((self.channels, len(windows.taps), len(images), *windows.places), images.dtype, like=images)
        for i, tap in enumerate(windows.taps):
            patches[:, i] = padded[tap]
        return patches.reshape(self.groups, -1, len(images) * self.area)
