"""Arithmetic, activations and reductions."""

from collections.abc import Callable, Sequence
from typing import Any

from psfluid.api.backward import listed
from psfluid.api.layer import emit
from psfluid.api.variable import Variable
from psfluid.ops.definition import definition

__all__ = [
    "elementwise_add",
    "elementwise_div",
    "elementwise_mul",
    "elementwise_sub",
    "mean",
    "reduce_mean",
    "reduce_sum",
    "relu",
    "scale",
    "sigmoid",
    "softmax",
    "square",
    "sums",
    "tanh",
]

Function = Callable[..., Variable]


def named(type: str, function: Function) -> Function:
    """Give a layer that is one operator that operator's name and description."""
    function.__name__ = function.__qualname__ = type
    function.__doc__ = next(cls.__doc__ for cls in definition(type).__mro__ if cls.__doc__)
    return function


def _unary(type: str) -> Function:
    return named(type, lambda x, name=None: emit(type, x, name=name))


def _elementwise(type: str) -> Function:
    return named(type, lambda x, y, axis=-1, act=None, name=None: emit(type, x, y, axis=axis, act=act, name=name))


def _reduction(type: str) -> Function:
    def reduce(input: Variable, dim: Any = None, keep_dim: bool = False, name: str | None = None) -> Variable:
        axes = [] if dim is None else listed(dim)
        return emit(type, input, dim=axes or [0], keep_dim=keep_dim, reduce_all=not axes, name=name)

    return named(type, reduce)


relu, sigmoid, square, tanh, mean = map(_unary, ["relu", "sigmoid", "square", "tanh", "mean"])
elementwise_add = _elementwise("elementwise_add")
elementwise_sub = _elementwise("elementwise_sub")
elementwise_mul = _elementwise("elementwise_mul")
elementwise_div = _elementwise("elementwise_div")
reduce_sum, reduce_mean = map(_reduction, ["reduce_sum", "reduce_mean"])


def softmax(input: Variable, use_cudnn: bool = False, name: str | None = None, axis: int = -1) -> Variable:
    """Probabilities along `axis`."""
    return emit("softmax", input, axis=axis, name=name)


def scale(
    x: Variable,
    scale: float = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """`scale * x + bias`, or `scale * (x + bias)`."""
    return emit("scale", x, scale=float(scale), bias=float(bias), bias_after_scale=bias_after_scale, act=act, name=name)


def sums(input: Sequence[Variable], out: Variable | None = None) -> Variable:
    """The sum of tensors of one shape."""
    return emit("sum", listed(input), out=out)
