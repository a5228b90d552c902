"""Activations, and other functions of each element."""

from typing import Any

from psfluid.api.layer import emit
from psfluid.api.layers.math import unary
from psfluid.api.variable import Variable

__all__ = [
    "abs",
    "acos",
    "asin",
    "atan",
    "brelu",
    "ceil",
    "cos",
    "elu",
    "erf",
    "exp",
    "floor",
    "gelu",
    "hard_shrink",
    "hard_sigmoid",
    "hard_swish",
    "leaky_relu",
    "log",
    "log_softmax",
    "logsigmoid",
    "mish",
    "reciprocal",
    "relu",
    "relu6",
    "round",
    "rsqrt",
    "selu",
    "sigmoid",
    "sign",
    "sin",
    "soft_relu",
    "softmax",
    "softplus",
    "softshrink",
    "softsign",
    "sqrt",
    "square",
    "stanh",
    "swish",
    "tanh",
    "tanh_shrink",
    "thresholded_relu",
]

relu, sigmoid, logsigmoid, tanh, tanh_shrink = map(unary, ["relu", "sigmoid", "logsigmoid", "tanh", "tanh_shrink"])
softplus, softsign, square, sqrt, rsqrt, reciprocal = map(
    unary, ["softplus", "softsign", "square", "sqrt", "rsqrt", "reciprocal"]
)
exp, log, erf, abs, sign = map(unary, ["exp", "log", "erf", "abs", "sign"])
floor, ceil, round = map(unary, ["floor", "ceil", "round"])
sin, cos, asin, acos, atan = map(unary, ["sin", "cos", "asin", "acos", "atan"])


def _activation(type: str, x: Variable, name: str | None = None, **numbers: float | None) -> Variable:
    """A number that is None has the operator's default."""
    attrs: dict[str, Any] = {key: float(number) for key, number in numbers.items() if number is not None}
    return emit(type, x, name=name, **attrs)


def leaky_relu(x: Variable, alpha: float = 0.02, name: str | None = None) -> Variable:
    """`max(x, alpha * x)`."""
    return _activation("leaky_relu", x, name, alpha=alpha)


def elu(x: Variable, alpha: float = 1.0, name: str | None = None) -> Variable:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _activation("elu", x, name, alpha=alpha)


def relu6(x: Variable, threshold: float = 6.0, name: str | None = None) -> Variable:
    """`x`, held between 0 and `threshold`."""
    return _activation("relu6", x, name, threshold=threshold)


def brelu(x: Variable, t_min: float = 0.0, t_max: float = 24.0, name: str | None = None) -> Variable:
    """`x`, held between `t_min` and `t_max`."""
    return _activation("brelu", x, name, t_min=t_min, t_max=t_max)


def soft_relu(x: Variable, threshold: float = 40.0, name: str | None = None) -> Variable:
    """`log(1 + exp(clip(x, -threshold, threshold)))`."""
    return _activation("soft_relu", x, name, threshold=threshold)


def hard_sigmoid(x: Variable, slope: float = 0.2, offset: float = 0.5, name: str | None = None) -> Variable:
    """`clip(slope * x + offset, 0, 1)`."""
    return _activation("hard_sigmoid", x, name, slope=slope, offset=offset)


def stanh(x: Variable, scale_a: float = 0.67, scale_b: float = 1.7159, name: str | None = None) -> Variable:
    """`scale_b * tanh(scale_a * x)`."""
    return _activation("stanh", x, name, scale_a=scale_a, scale_b=scale_b)


def swish(x: Variable, beta: float = 1.0, name: str | None = None) -> Variable:
    """`x * sigmoid(beta * x)`."""
    return _activation("swish", x, name, beta=beta)


def hard_swish(
    x: Variable, threshold: float = 6.0, scale: float = 6.0, offset: float = 3.0, name: str | None = None
) -> Variable:
    """`x * clip(x + offset, 0, threshold) / scale`."""
    return _activation("hard_swish", x, name, threshold=threshold, scale=scale, offset=offset)


def selu(x: Variable, scale: float | None = None, alpha: float | None = None, name: str | None = None) -> Variable:
    """`scale * elu(x, alpha)`, by default with the constants that keep the variance at 1."""
    return _activation("selu", x, name, scale=scale, alpha=alpha)


def mish(x: Variable, threshold: float = 20, name: str | None = None) -> Variable:
    """`x * tanh(softplus(x))`. The softplus is exact, so no `threshold` is needed to keep it from overflowing."""
    return emit("mish", x, name=name)


def gelu(x: Variable, approximate: bool = False) -> Variable:
    """`x` times the chance that a standard normal number is below it."""
    return emit("gelu", x, approximate=approximate)


def softshrink(x: Variable, alpha: float | None = None) -> Variable:
    """`x`, moved towards 0 by `alpha` (0.5) but never past it."""
    return _activation("softshrink", x, threshold=alpha)


def hard_shrink(x: Variable, threshold: float | None = None) -> Variable:
    """`x` where its size is above `threshold` (0.5), and 0 elsewhere."""
    return _activation("hard_shrink", x, threshold=threshold)


def thresholded_relu(x: Variable, threshold: float | None = None) -> Variable:
    """`x` where it is above `threshold` (1), and 0 elsewhere."""
    return _activation("thresholded_relu", x, threshold=threshold)


def softmax(input: Variable, use_cudnn: bool = False, name: str | None = None, axis: int = -1) -> Variable:
    """Probabilities along `axis`."""
    return emit("softmax", input, axis=axis, name=name)


def log_softmax(input: Variable, axis: int | None = None, dtype: Any = None, name: str | None = None) -> Variable:
    """The logarithms of the probabilities along `axis`, by default the last, computed in `dtype`."""
    logits = input if dtype is None else input.astype(dtype)
    return emit("log_softmax", logits, axis=-1 if axis is None else axis, name=name)
