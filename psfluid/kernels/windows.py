"""A window that slides over images."""

import functools
from dataclasses import dataclass

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.device import filled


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

    @functools.cached_property
    def is_whole(self) -> bool:
        """Whether its one place covers just the image."""
        return self.window == self.length == self.padded

    @functools.cached_property
    def bounds(self) -> np.ndarray:
        """For each place of an undilated window, where the image's own pixels start and stop in it."""
        starts = np.arange(self.places)[:, None] * self.stride - self.before
        return np.add(starts, (0, self.window)).clip(0, self.length).astype(np.uint64)

    @property
    def inside(self) -> slice:
        return slice(self.before, self.before + self.length)

    @property
    def taps(self) -> list[slice]:
        """For each element of the window, the padded pixels that it visits."""
        starts = range(0, self.window * self.dilation, self.dilation)
        return [slice(start, start + (self.places - 1) * self.stride + 1, self.stride) for start in starts]


def grid(down: np.ndarray, across: np.ndarray, pitch: int) -> np.ndarray:
    """The index of each pair of a row and a column, where rows are `pitch` apart."""
    return np.add.outer(down * pitch, across).reshape(-1)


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
