"""A window that slides over images, and convolution as a matrix product over its places. Images are NCHW."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.device import filled

CHUNK_BYTES = 1 << 20
"""About how large the unfolded images may be at a time, so that they are still in cache for the product."""

CHUNK_PLACES = 512
"""The fewest places that make a product efficient, whatever their size."""


@dataclass(frozen=True)
class Axis:
    """A window's course along one axis of an image that has `before` pixels of padding in front."""

    length: int
    window: int
    stride: int
    dilation: int
    before: int
    places: int

    @property
    def padded(self) -> int:
        """The length with as much padding as the last place reaches."""
        return max(self.before + self.length, (self.places - 1) * self.stride + (self.window - 1) * self.dilation + 1)

    @property
    def inside(self) -> slice:
        return slice(self.before, self.before + self.length)

    @property
    def taps(self) -> list[slice]:
        """For each element of the window, the padded pixels that it visits."""
        starts = range(0, self.window * self.dilation, self.dilation)
        return [slice(start, start + (self.places - 1) * self.stride + 1, self.stride) for start in starts]


class Windows:
    """A window's places over the last two axes of an array."""

    def __init__(self, down: Axis, across: Axis) -> None:
        self.down, self.across = down, across
        self.size, self.places = (down.length, across.length), (down.places, across.places)
        self.padded_size = down.padded, across.padded
        self.taps = [(..., rows, columns) for rows in down.taps for columns in across.taps]

    def canvas(self, like: Array, fill: float = 0) -> Array:
        """Padded images of `fill`, with the leading axes of `like`."""
        return filled((*like.shape[:-2], *self.padded_size), fill, like.dtype, like)

    def cropped(self, canvas: Array) -> Array:
        return canvas[..., self.down.inside, self.across.inside]

    def padded(self, images: Array, fill: float = 0) -> Array:
        if self.padded_size == self.size:
            return images
        canvas = self.canvas(images, fill)
        self.cropped(canvas)[...] = images
        return canvas


class Convolution:
    """The three products among images [n, C, H, W], filters [O, C / groups, h, w] and responses [n, O, *places]."""

    def __init__(self, windows: Windows, filter_shape: tuple[int, ...], groups: int) -> None:
        self.windows, self.filter_shape, self.groups = windows, filter_shape, groups
        self.channels, self.area = filter_shape[1] * groups, windows.places[0] * windows.places[1]

    def responses(self, images: Array, filters: Array) -> Array:
        out = np.empty((len(images), len(filters), *self.windows.places), images.dtype, like=images)
        for chunk in self._chunks(images):
            product = self._grouped(filters) @ self._unfolded(images[chunk])
            out[chunk] = product.reshape(len(filters), -1, *self.windows.places).swapaxes(0, 1)
        return out

    def images(self, responses: Array, filters: Array) -> Array:
        """The transpose of `responses` in its images."""
        windows, weights = self.windows, self._grouped(filters).swapaxes(1, 2)
        out = np.empty((len(responses), self.channels, *windows.size), responses.dtype, like=responses)
        for chunk in self._chunks(responses):
            rows = self._grouped(responses[chunk].swapaxes(0, 1))
            product = weights * rows if rows.shape[1] == 1 else weights @ rows  # BLAS is not used for outer products
            patches = product.reshape(self.channels, len(windows.taps), -1, *windows.places)
            canvas = windows.canvas(patches[:, 0])
            for i, tap in enumerate(windows.taps):
                visited = canvas[tap]
                visited += patches[:, i]
            out[chunk] = windows.cropped(canvas).swapaxes(0, 1)
        return out

    def filters(self, images: Array, responses: Array) -> Array:
        """The transpose of `responses` in its filters."""
        out = np.zeros(self.filter_shape, images.dtype, like=images)
        for chunk in self._chunks(images):
            rows = self._grouped(responses[chunk].swapaxes(0, 1))
            out += (rows @ self._unfolded(images[chunk]).swapaxes(1, 2)).reshape(out.shape)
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
