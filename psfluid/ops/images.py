"""Convolution and pooling of images."""

import functools
from collections.abc import Sequence
from typing import Any

from psfluid.ir.tensors import Array
from psfluid.ir.types import Dim, Shape, VarType
from psfluid.kernels.convolution import Convolution, convolution
from psfluid.kernels.pooling import pooled, unpooled
from psfluid.kernels.windows import Axis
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

    def axis(self, i: int, length: int, window: int) -> Axis:
        """The window's course, given the input's length on spatial axis `i`."""
        raise NotImplementedError


@functools.lru_cache(maxsize=1024)
def _axes(op: Sliding, size: tuple[int, ...], window: tuple[int, ...]) -> tuple[Axis, Axis]:
    return op.axis(0, size[0], window[0]), op.axis(1, size[1], window[1])


class Filtering(Sliding, Multilinear):
    """What convolution and its transpose share."""

    dilations: tuple[int, ...] = (1, 1)
    groups: int = 1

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
        return convolution(*_axes(self, x.shape[2:], filter.shape[2:]), len(x), filter, self.groups)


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
        require(x.shape[1] == filter.shape[1] * self.groups, "Input must have the channels of Filter")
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
        require(x.shape[1] == len(filter), "Input must have the channels of Filter")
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

    def axis(self, i: int, length: int, window: int) -> Axis:
        if self.global_pooling:
            return Axis(length, length, 1, 1, 0, 1)
        return self.course(i, length, window, round_up=self.ceil_mode)

    def infer(self, x: VarType) -> VarType:
        require(self.pooling_type in ("max", "avg"), f"the pooling type is max or avg, not {self.pooling_type!r}")
        _, channels, *size = self.image_shape(x)
        if self.global_pooling:
            return self.image_type(x, channels, [1, 1])
        require(len(self.ksize) == 2 and min(self.ksize) > 0, "the window needs a positive size, or global pooling")
        return self.image_type(x, channels, [n and self.axis(i, n, self.ksize[i]).places for i, n in enumerate(size)])

    def axes(self, x: Array) -> tuple[Axis, Axis]:
        return _axes(self, x.shape[2:], x.shape[2:] if self.global_pooling else self.ksize)

    def kernel(self, x: Array) -> Array:
        x = self.as_nchw(x)
        return self.from_nchw(pooled(x, *self.axes(x), self.pooling_type == "max", self.exclusive))

    def backward(self, x: Array, out: Array, d_out: Array) -> Array:
        x, largest = self.as_nchw(x), self.as_nchw(out) if self.pooling_type == "max" else None
        return self.from_nchw(unpooled(x, *self.axes(x), largest, self.exclusive, self.as_nchw(d_out)))
