"""Normalization and dropout."""

import math
from typing import Any

from psfluid.api.initializer import Constant
from psfluid.api.layer import Layer
from psfluid.api.param_attr import ParamAttr
from psfluid.api.variable import Variable
from psfluid.ops.normalization import channel_axis

__all__ = ["batch_norm", "data_norm", "dropout", "l2_normalize", "layer_norm"]


def dropout(
    x: Variable,
    dropout_prob: float,
    is_test: bool = False,
    seed: int | None = None,
    name: str | None = None,
    dropout_implementation: str = "downgrade_in_infer",
) -> Variable:
    """Zero elements at random in training. By default a test scales down; "upscale_in_train" scales training up."""
    attrs = {"dropout_prob": float(dropout_prob), "dropout_implementation": dropout_implementation}
    return Layer("dropout", name).emit("dropout", x, is_test=is_test, seed=seed or 0, **attrs)[0]


def _statistic(layer: Layer, name: str | None, value: float, like: Variable, axis: int, averaged: bool) -> Variable:
    """A parameter for each channel that its operator keeps up, and no optimizer touches."""
    attr = ParamAttr(name, Constant(value), trainable=False, do_model_average=averaged)
    statistic = layer.parameter(attr, [like.shape[axis]], like.dtype)
    statistic.stop_gradient = True
    return statistic


def batch_norm(
    input: Variable,
    act: str | None = None,
    is_test: bool = False,
    momentum: float | Variable = 0.9,
    epsilon: float = 1e-5,
    param_attr: Any = None,
    bias_attr: Any = None,
    data_layout: str = "NCHW",
    in_place: bool = False,
    name: str | None = None,
    moving_mean_name: str | None = None,
    moving_variance_name: str | None = None,
    do_model_average_for_mean_and_var: bool = True,
    use_global_stats: bool = False,
) -> Variable:
    """Standardize each channel over the batch, then scale and shift it. A test uses the moving mean and variance.

    Each trainer standardizes its own batch, and their moving statistics are averaged.
    """
    layer, axis = Layer("batch_norm", name), channel_axis(data_layout)
    scale = layer.parameter(param_attr, [input.shape[axis]], input.dtype, Constant(1.0))
    bias = layer.parameter(bias_attr, [input.shape[axis]], input.dtype, is_bias=True)
    mean = _statistic(layer, moving_mean_name, 0.0, input, axis, do_model_average_for_mean_and_var)
    variance = _statistic(layer, moving_variance_name, 1.0, input, axis, do_model_average_for_mean_and_var)
    out = {} if is_test or use_global_stats else {"MeanOut": mean, "VarianceOut": variance}
    tensor, attrs = (momentum, {}) if isinstance(momentum, Variable) else (None, {"momentum": float(momentum)})
    y, *_ = layer.emit(
        "batch_norm",
        *(input, scale, bias, mean, variance, tensor),
        out=out | {"Y": input} if in_place else out,
        epsilon=epsilon,
        is_test=is_test,
        use_global_stats=use_global_stats,
        data_layout=data_layout,
        **attrs,
    )
    return layer.activate(y, act)


def layer_norm(
    input: Variable,
    scale: bool = True,
    shift: bool = True,
    begin_norm_axis: int = 1,
    epsilon: float = 1e-5,
    param_attr: Any = None,
    bias_attr: Any = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """Standardize over the axes from `begin_norm_axis` on, then scale and shift each of those elements."""
    layer, features = Layer("layer_norm", name), input.shape[begin_norm_axis:]
    shape = [-1 if -1 in features else math.prod(features)]
    gain = layer.parameter(param_attr, shape, input.dtype, Constant(1.0)) if scale else None
    bias = layer.parameter(bias_attr, shape, input.dtype, is_bias=True) if shift else None
    y, _, _ = layer.emit("layer_norm", input, gain, bias, epsilon=epsilon, begin_norm_axis=begin_norm_axis)
    return layer.activate(y, act)


def data_norm(
    input: Variable,
    act: str | None = None,
    epsilon: float = 1e-5,
    param_attr: Any = None,
    data_layout: str = "NCHW",
    in_place: bool = False,
    name: str | None = None,
    moving_mean_name: str | None = None,
    moving_variance_name: str | None = None,
    do_model_average_for_mean_and_var: bool = True,
    slot_dim: int = -1,
    sync_stats: bool = False,
    summary_decay_rate: float = 0.9999999,
    enable_scale_and_shift: bool = False,
) -> Variable:
    """Standardize each column by totals over all the batches that have been trained on, by every trainer.

    `param_attr` may be a dict of starting values: batch_size, batch_sum, batch_square, scale_w and bias. Layers with
    the same `name`, which is "dn" by default, share their totals.
    """
    layer, axis, prefix = Layer("data_norm", name), channel_axis(data_layout), name or "dn"
    start = {"batch_size": 1e4, "batch_sum": 0.0, "batch_square": 1e4, "scale_w": 1.0, "bias": 0.0}
    start |= param_attr if isinstance(param_attr, dict) else {}
    affine = [
        layer.parameter(f"{prefix}.{part}", [input.shape[axis]], input.dtype, Constant(float(start[part])))
        for part in (("scale_w", "bias") if enable_scale_and_shift else ())
    ]
    totals = {
        slot: _statistic(layer, f"{prefix}.{part}", float(value), input, axis, do_model_average_for_mean_and_var)
        for slot, part, value in [
            ("BatchSizeOut", "batch_size", start["batch_size"]),
            ("BatchSumOut", "batch_sum", start["batch_sum"]),
            ("BatchSquareSumOut", "batch_square_sum", start["batch_square"]),
        ]
    }
    y, *_ = layer.emit(
        "data_norm",
        *(input, *totals.values(), *affine),
        out=totals | {"Y": input} if in_place else totals,
        epsilon=epsilon,
        slot_dim=slot_dim,
        summary_decay_rate=summary_decay_rate,
    )
    return layer.activate(y, act)


def l2_normalize(x: Variable, axis: int | None, epsilon: float = 1e-12, name: str | None = None) -> Variable:
    """`x / sqrt(sum(x ** 2) + epsilon)`, summing along `axis`."""
    axis = 0 if len(x.shape) == 1 else 1 if axis is None else axis
    return Layer("l2_normalize", name).emit("norm", x, axis=axis, epsilon=epsilon)[0]
