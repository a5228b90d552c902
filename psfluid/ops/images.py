"""Convolution and pooling of images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import Dim, Shape, VarType
from psfluid.kernels.device import filled, to_device
from psfluid.kernels.windows import Axis, Convolution, Windows
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.multilinear import Multilinear
from psfluid.ops.normalization import channel_axis
from psfluid.ops.shapes import agreed, floating, same_dtype, shaped


class Sliding(Op):
    """Slides a window over images. `paddings` is (vertical, horizontal) or (top, bottom, left, right).

    The `padding_algorithm` VALID pads nothing, and SAME enough for `ceil(length / stride)` places, without dilation.
    """

    strides: tuple[int, ...] = (1, 1)
    paddings: tuple[int, ...] = (0, 0)
    padding_algorithm: str = "EXPLICIT"
    data_format: str = "NCHW"

    @property
    def channels_last(self) -> bool:
        return channel_axis(self.data_format) == -1

    def image_shape(self, x: VarType) -> Shape:
        """The shape of `x` as NCHW."""
        require(floating(x, "the images").rank == 4, "the images must have 4 dimensions")
        require(len(self.strides) == 2 and min(self.strides) > 0, "there must be two positive strides")
        require(
            len(self.paddings) in (2, 4) and min(self.paddings) >= 0, "there must be 2 or 4 paddings, none negative"
        )
        require(self.padding_algorithm in ("EXPLICIT", "SAME", "VALID"), "a padding's name is SAME or VALID")
        return (x.shape[0], x.shape[3], *x.shape[1:3]) if self.channels_last else x.shape

    def image_type(self, x: VarType, channels: Dim, size: Sequence[Dim]) -> VarType:
        return shaped(x, (x.shape[0], *size, channels) if self.channels_last else (x.shape[0], channels, *size))

    def as_nchw(self, x: Array) -> Array:
        return x.transpose(0, 3, 1, 2).copy() if self.channels_last else x

    def from_nchw(self, x: Array) -> Array:
        return (x.transpose(0, 2, 3, 1) if self.channels_last else x).astype(x.dtype, order="C", copy=False)

    def margins(self, i: int, length: int, window: int) -> tuple[int, ...]:
        """The padding before and after spatial axis `i`."""
        if self.padding_algorithm == "SAME":
            total = max((length - 1) // self.strides[i] * self.strides[i] + window - length, 0)
            return total // 2, total - total // 2
        if self.padding_algorithm == "VALID":
            return 0, 0
        return self.paddings[2 * i : 2 * i + 2] if len(self.paddings) == 4 else (self.paddings[i],) * 2

    def course(self, i: int, length: int, window: int, dilation: int = 1, round_up: bool = False) -> Axis:
        (before, after), stride = self.margins(i, length, window), self.strides[i]
        span = (window - 1) * dilation + 1
        places = (before + length + after - span + round_up * (stride - 1)) // stride + 1
        require(places > 0, f"a window of {span} does not fit in a padded length of {before + length + after}")
        return Axis(length, window, stride, dilation, before, places)


class Filtering(Sliding, Multilinear):
    """What convolution and its transpose share."""

    dilations: tuple[int, ...] = (1, 1)
    groups: int = 1

    def axis(self, i: int, length: int, window: int) -> Axis:
        """The window's course, given Input's length on spatial axis `i`."""
        raise NotImplementedError

    def dilation(self, i: int) -> int:
        return 1 if self.padding_algorithm == "SAME" else self.dilations[i]

    def check(self, x: VarType, filter: VarType) -> Any:
        """Input's channels, and the window's course on each axis whose length is known."""
        same_dtype(x, filter)
        require(filter.rank == 4 and all(filter.shape), "Filter must have 4 known, positive lengths")
        require(len(self.dilations) == 2 and min(self.dilations) > 0, "there must be two positive dilations")
        require(self.groups > 0 and not (filter.shape[0] or 0) % self.groups, "groups must divide the channels")
        _, channels, *size = self.image_shape(x)
        return channels, [None if n is None else self.axis(i, n, filter.shape[2 + i] or 0) for i, n in enumerate(size)]

    def convolution(self, x: Array, filter: Array) -> Convolution:
        axes = (self.axis(i, x.shape[2 + i], filter.shape[2 + i]) for i in (0, 1))
        return Convolution(Windows(*axes), filter.shape, self.groups)


@operator("conv2d", ("Input", "Filter"))
class Conv2D(Filtering):
    """Filter is [filters, channels / groups, height, width]."""

    def axis(self, i: int, length: int, window: int) -> Axis:
        return self.course(i, length, window, self.dilation(i))

    def infer(self, x: VarType, filter: VarType) -> VarType:
        channels, axes = self.check(x, filter)
        agreed([channels, (filter.shape[1] or 0) * self.groups], "the channels of Input and Filter")
        return self.image_type(x, filter.shape[0], [axis and axis.places for axis in axes])

    def kernel(self, x: Array, filter: Array) -> Array:
        x = self.as_nchw(x)
        return self.from_nchw(self.convolution(x, filter).responses(x, filter))

    def backward(
        self, input: Array, filter: Array, d_out: Array, *, needs: tuple[bool, bool]
    ) -> tuple[Array | None, Array | None]:
        x, d_out = self.as_nchw(input), self.as_nchw(d_out)
        convolution = self.convolution(x, filter)
        d_x = self.from_nchw(convolution.images(d_out, filter)) if needs[0] else None
        return d_x, convolution.filters(x, d_out) if needs[1] else None


@operator("conv2d_transpose", ("Input", "Filter"))
class Conv2DTranspose(Filtering):
    """Filter is [channels, filters / groups, height, width]. `output_size` picks one of the sizes that fit."""

    output_size: tuple[int, ...] = ()

    def axis(self, i: int, length: int, window: int) -> Axis:
        (before, after), stride = self.margins(i, length, window), self.strides[i]
        least = (length - 1) * stride + (window - 1) * self.dilation(i) + 1 - before - after
        size = self.output_size[i] if self.output_size else least
        require(size > 0, "the padding leaves nothing of the output")
        require(least <= size < least + stride, f"output_size must be from {least} to {least + stride - 1}, not {size}")
        return Axis(size, window, stride, self.dilation(i), before, length)

    def infer(self, x: VarType, filter: VarType) -> VarType:
        channels, axes = self.check(x, filter)
        agreed([channels, filter.shape[0]], "the channels of Input and Filter")
        size = list(self.output_size) or [axis and axis.length for axis in axes]
        return self.image_type(x, (filter.shape[1] or 0) * self.groups, size)

    def kernel(self, x: Array, filter: Array) -> Array:
        x = self.as_nchw(x)
        return self.from_nchw(self.convolution(x, filter).images(x, filter))

    def backward(
        self, input: Array, filter: Array, d_out: Array, *, needs: tuple[bool, bool]
    ) -> tuple[Array | None, Array | None]:
        x, d_out = self.as_nchw(input), self.as_nchw(d_out)
        convolution = self.convolution(x, filter)
        d_x = self.from_nchw(convolution.responses(d_out, filter)) if needs[0] else None
        return d_x, convolution.filters(d_out, x) if needs[1] else None


@operator("pool2d")
class Pool2D(Sliding):
    """The "max" or "avg" of each window. An `exclusive` average leaves the padding out of its count."""

    pooling_type: str = "max"
    ksize: tuple[int, ...] = (1, 1)
    global_pooling: bool = False
    ceil_mode: bool = False
    exclusive: bool = True

    def axis(self, i: int, length: int) -> Axis:
        return self.course(i, length, self.ksize[i], round_up=self.ceil_mode)

    def infer(self, x: VarType) -> VarType:
        require(self.pooling_type in ("max", "avg"), f"the pooling type is max or avg, not {self.pooling_type!r}")
        _, channels, *size = self.image_shape(x)
        if self.global_pooling:
            return self.image_type(x, channels, [1, 1])
        require(len(self.ksize) == 2 and min(self.ksize) > 0, "the window needs a positive size, or global pooling")
        return self.image_type(x, channels, [n and self.axis(i, n).places for i, n in enumerate(size)])

    def windows(self, x: Array) -> Windows:
        return Windows(self.axis(0, x.shape[2]), self.axis(1, x.shape[3]))

    def counts(self, windows: Windows, like: Array) -> Array | int:
        """What an average divides by."""
        if not self.exclusive:
            return len(windows.taps)
        pixels = windows.padded(filled(windows.size, 1, like.dtype, like))
        return np.maximum(_combined(np.add, pixels, windows), 1)

    def is_whole(self, x: Array) -> bool:
        """Whether the one window is the whole image."""
        return self.global_pooling or (self.ksize == x.shape[2:] and self.windows(x).padded_size == self.ksize)

    def kernel(self, x: Array) -> Array:
        x = self.as_nchw(x)
        if self.is_whole(x):
            out = x.reshape(-1)[_plane_peaks(x)] if self.pooling_type == "max" else _plane_means(x)
        elif self.pooling_type == "max":
            windows = self.windows(x)
            out = _combined(np.maximum, windows.padded(x, np.finfo(x.dtype).min), windows)
        else:
            windows = self.windows(x)
            out = _combined(np.add, windows.padded(x), windows)
            out /= self.counts(windows, x)
        return self.from_nchw(out)

    def backward(self, x: Array, out: Array, d_out: Array) -> Array:
        x, d_out = self.as_nchw(x), self.as_nchw(d_out)
        return self.from_nchw(self.whole(x, d_out) if self.is_whole(x) else self.windowed(x, self.as_nchw(out), d_out))

    def whole(self, x: Array, d_out: Array) -> Array:
        """The gradient of pooling whole images."""
        if self.pooling_type == "avg":
            area = x.shape[2] * x.shape[3]
            return (d_out / area).repeat(area).reshape(x.shape)
        d_x = np.zeros(x.size, x.dtype, like=x)
        d_x[_plane_peaks(x)] = d_out
        return d_x.reshape(x.shape)

    def windowed(self, x: Array, out: Array, d_out: Array) -> Array:
        """The gradient of pooling by windows."""
        windows = self.windows(x)
        d_x = windows.canvas(x)
        if self.pooling_type == "max":
            peaks = _window_peaks(windows.padded(x, np.finfo(x.dtype).min), out, windows)
            np.add.at(d_x.reshape(-1), peaks, d_out.reshape(-1))
        else:
            share = d_out / self.counts(windows, x)
            for tap in windows.taps:
                visited = d_x[tap]
                visited += share
        return windows.cropped(d_x)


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


def _plane_means(x: Array) -> Array:
    return np.einsum("nchw->nc", x)[..., None, None] / (x.shape[2] * x.shape[3])


def _combined(function: np.ufunc, padded: Array, windows: Windows) -> Array:
    """Each window reduced by `function`: down the image first, where whole rows are contiguous, and then across."""
    for taps in ([(..., tap, slice(None)) for tap in windows.down.taps], [(..., tap) for tap in windows.across.taps]):
        total = padded[taps[0]].copy()
        for tap in taps[1:]:
            function(total, padded[tap], out=total)
        padded = total
    return padded
