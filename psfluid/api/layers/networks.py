"""Convolution, pooling, and other layers that make features."""

import math
from collections.abc import Sequence
from typing import Any

from psfluid.api.initializer import Constant, Normal
from psfluid.api.layer import Layer, emit
from psfluid.api.variable import Variable
from psfluid.ops.normalization import channel_axis

__all__ = [
    "add_position_encoding",
    "bilinear_tensor_product",
    "continuous_value_model",
    "conv2d",
    "conv2d_transpose",
    "cos_sim",
    "pool2d",
    "prelu",
]

Pair = int | Sequence[int]
"""(vertical, horizontal), or one number for both."""


def _pair(value: Pair, what: str) -> list[int]:
    pair = list(value) if isinstance(value, Sequence) else [value, value]
    if len(pair) != 2:
        raise ValueError(f"{what} must be one number or two, not {value}")
    return pair


def _sliding(stride: Pair, padding: Any, data_format: str) -> dict[str, Any]:
    """The attributes that say where a window goes, from any of the ways to write a padding."""
    attrs = {"strides": _pair(stride, "stride"), "data_format": data_format}
    if isinstance(padding, str):
        return attrs | {"padding_algorithm": padding.upper(), "paddings": [0, 0]}
    if not isinstance(padding, Sequence) or len(padding) != 4:
        return attrs | {"paddings": _pair(padding, "padding")}
    if isinstance(padding[0], Sequence):
        by_axis = list(padding)
        if any(by_axis.pop(channel_axis(data_format))) or any(by_axis.pop(0)):
            raise ValueError(f"only the height and the width can be padded, but padding is {padding}")
        padding = [margin for margins in by_axis for margin in margins]
    return attrs | {"paddings": padding}


def _channels(input: Variable, data_format: str, groups: int, num_filters: int) -> int:
    channels = input.shape[channel_axis(data_format)]
    if len(input.shape) != 4 or channels < 0:
        raise ValueError(f"{input.name!r} must be {data_format} images of known channels, but it is {input.desc.type}")
    if channels % groups or num_filters % groups:
        raise ValueError(f"{groups} groups do not divide both {channels} channels and {num_filters} filters")
    return channels


def _biased(layer: Layer, images: Variable, data_format: str, bias_attr: Any, act: str | None) -> Variable:
    axis = channel_axis(data_format) % 4
    return layer.activate(layer.add_bias(images, bias_attr, axis, axis + 1), act)


def conv2d(
    input: Variable,
    num_filters: int,
    filter_size: Pair,
    stride: Pair = 1,
    padding: Any = 0,
    dilation: Pair = 1,
    groups: int | None = None,
    param_attr: Any = None,
    bias_attr: Any = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    """Each filter's response at each place in the images.

    `padding` is "SAME", "VALID", one or two numbers, [top, bottom, left, right], or a pair for each of the four axes.
    """
    channels, window = _channels(input, data_format, groups or 1, num_filters), _pair(filter_size, "filter_size")
    layer = Layer("depthwise_conv2d" if channels == groups and not use_cudnn else "conv2d", name)
    start = Normal(0, math.sqrt(2 / (channels * math.prod(window))))
    filters = layer.parameter(param_attr, [num_filters, channels // (groups or 1), *window], input.dtype, start)
    attrs = _sliding(stride, padding, data_format) | {"dilations": _pair(dilation, "dilation"), "groups": groups or 1}
    return _biased(layer, layer.emit("conv2d", input, filters, **attrs), data_format, bias_attr, act)


def conv2d_transpose(
    input: Variable,
    num_filters: int,
    output_size: Pair | None = None,
    filter_size: Pair | None = None,
    padding: Any = 0,
    stride: Pair = 1,
    dilation: Pair = 1,
    groups: int | None = None,
    param_attr: Any = None,
    bias_attr: Any = None,
    use_cudnn: bool = True,
    act: str | None = None,
    name: str | None = None,
    data_format: str = "NCHW",
) -> Variable:
    """The transpose of `conv2d`, which enlarges images. Give `filter_size`, `output_size` or both."""
    channels = _channels(input, data_format, groups or 1, num_filters)
    depthwise = channels == groups == num_filters and not use_cudnn
    layer = Layer("depthwise_conv2d_transpose" if depthwise else "conv2d_transpose", name)
    attrs = _sliding(stride, padding, data_format) | {"dilations": _pair(dilation, "dilation"), "groups": groups or 1}
    attrs["output_size"] = [] if output_size is None else _pair(output_size, "output_size")
    size = input.shape[2:] if data_format == "NCHW" else input.shape[1:3]
    window = _window_for(size, attrs) if filter_size is None else _pair(filter_size, "filter_size")
    filters = layer.parameter(param_attr, [channels, num_filters // (groups or 1), *window], input.dtype)
    return _biased(layer, layer.emit("conv2d_transpose", input, filters, **attrs), data_format, bias_attr, act)


def _window_for(size: tuple[int, ...], attrs: dict[str, Any]) -> list[int]:
    """The size of the filter that enlarges images of `size` to the output size."""
    if not attrs["output_size"] or -1 in size:
        raise ValueError("without filter_size, conv2d_transpose needs output_size and images of a known size")
    margins = attrs["paddings"]
    padded = [sum(margins[:2]), sum(margins[2:])] if len(margins) == 4 else [2 * margin for margin in margins]
    axes = zip(size, attrs["output_size"], padded, attrs["strides"], attrs["dilations"], strict=True)
    return [
        (out + margin - (length - 1) * stride - 1) // dilation + 1 for length, out, margin, stride, dilation in axes
    ]


def pool2d(
    input: Variable,
    pool_size: Pair = -1,
    pool_type: str = "max",
    pool_stride: Pair = 1,
    pool_padding: Any = 0,
    global_pooling: bool = False,
    use_cudnn: bool = True,
    ceil_mode: bool = False,
    name: str | None = None,
    exclusive: bool = True,
    data_format: str = "NCHW",
) -> Variable:
    """The "max" or "avg" of each window, or of each whole image. `pool_padding` is written as `conv2d`'s padding."""
    attrs = _sliding(pool_stride, pool_padding, data_format)
    if ceil_mode and attrs.get("padding_algorithm") == "VALID":
        raise ValueError("ceil_mode pads, so it cannot go with VALID")
    attrs |= {"pooling_type": pool_type, "ksize": _pair(pool_size, "pool_size"), "global_pooling": global_pooling}
    return emit("pool2d", input, ceil_mode=ceil_mode, exclusive=exclusive, name=name, **attrs)


def prelu(x: Variable, mode: str, param_attr: Any = None, name: str | None = None) -> Variable:
    """A ReLU that learns its slope below 0: one for "all", or one for each "channel" or each "element"."""
    shapes = {"all": [1], "channel": [1, *x.shape[1:2], 1, 1], "element": [1, *x.shape[1:]]}
    if mode not in shapes:
        raise ValueError(f"mode is all, channel or element, not {mode!r}")
    layer = Layer("prelu", name)
    return layer.emit("prelu", x, layer.parameter(param_attr, shapes[mode], x.dtype, Constant(0.25)), mode=mode)


def bilinear_tensor_product(
    x: Variable,
    y: Variable,
    size: int,
    act: str | None = None,
    name: str | None = None,
    param_attr: Any = None,
    bias_attr: Any = None,
) -> Variable:
    """`x @ w[k] @ y + b[k]` for each example, and each k below `size`."""
    layer = Layer("bilinear_tensor_product", name)
    weight = layer.parameter(param_attr, [size, x.shape[-1], y.shape[-1]], x.dtype)
    bias = None if bias_attr is False else layer.parameter(bias_attr, [1, size], x.dtype, is_bias=True)
    return layer.activate(layer.emit("bilinear_tensor_product", x, y, weight, bias), act)


def cos_sim(X: Variable, Y: Variable) -> Variable:
    """The cosine between each row of `X` and the matching or only row of `Y`."""
    return emit("cos_sim", X, Y)


def add_position_encoding(input: Variable, alpha: float, beta: float, name: str | None = None) -> Variable:
    """`alpha * input + beta * sinusoids of the position`: Vaswani and others, 2017."""
    return emit("add_position_encoding", input, alpha=float(alpha), beta=float(beta), name=name)


def continuous_value_model(input: Variable, cvm: Variable, use_cvm: bool = True) -> Variable:
    """Turn the first two columns, shows and clicks, into log(shows) and log(click rate), or drop them."""
    return emit("cvm", input, cvm, use_cvm=use_cvm)
