"""Arithmetic, comparisons and reductions."""

from collections.abc import Callable, Sequence
from typing import Any

from psfluid.api.backward import listed
from psfluid.api.integers import real
from psfluid.api.layer import emit
from psfluid.api.variable import Variable
from psfluid.ops.definition import definition

__all__ = [
    "clip",
    "cumsum",
    "elementwise_add",
    "elementwise_div",
    "elementwise_floordiv",
    "elementwise_max",
    "elementwise_min",
    "elementwise_mod",
    "elementwise_mul",
    "elementwise_pow",
    "elementwise_sub",
    "equal",
    "greater_equal",
    "greater_than",
    "has_inf",
    "has_nan",
    "increment",
    "is_empty",
    "isfinite",
    "less_equal",
    "less_than",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "matmul",
    "mean",
    "not_equal",
    "pow",
    "reduce_all",
    "reduce_any",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "scale",
    "sum",
    "sums",
]

Function = Callable[..., Variable]


def named(type: str, function: Function) -> Function:
    """Give a layer that is one operator that operator's name and description."""
    function.__name__ = function.__qualname__ = type
    function.__doc__ = next(cls.__doc__ for cls in definition(type).__mro__ if cls.__doc__)
    return function


def unary(type: str) -> Function:
    """The layer of an operator that has one input and no attributes."""
    return named(type, lambda x, name=None: emit(type, x, name=name))


def _elementwise(type: str) -> Function:
    return named(type, lambda x, y, axis=-1, act=None, name=None: emit(type, x, y, axis=axis, act=act, name=name))


def _reduction(type: str) -> Function:
    def reduce(input: Variable, dim: Any = None, keep_dim: bool = False, name: str | None = None) -> Variable:
        axes = [] if dim is None else listed(dim)
        return emit(type, input, dim=axes or [0], keep_dim=keep_dim, reduce_all=not axes, name=name)

    return named(type, reduce)


def _comparison(type: str) -> Function:
    return named(type, lambda x, y, cond=None: emit(type, x, y, out=cond))


def _connective(type: str) -> Function:
    return named(type, lambda x, y, out=None, name=None: emit(type, x, y, out=out, name=name))


mean = unary("mean")
elementwise_add = _elementwise("elementwise_add")
elementwise_sub = _elementwise("elementwise_sub")
elementwise_mul = _elementwise("elementwise_mul")
elementwise_div = _elementwise("elementwise_div")
elementwise_max = _elementwise("elementwise_max")
elementwise_min = _elementwise("elementwise_min")
elementwise_pow = _elementwise("elementwise_pow")
elementwise_mod = _elementwise("elementwise_mod")
elementwise_floordiv = _elementwise("elementwise_floordiv")
reduce_sum = _reduction("reduce_sum")
reduce_mean = _reduction("reduce_mean")
reduce_max = _reduction("reduce_max")
reduce_min = _reduction("reduce_min")
reduce_prod = _reduction("reduce_prod")
reduce_all = _reduction("reduce_all")
reduce_any = _reduction("reduce_any")
less_equal = _comparison("less_equal")
greater_than = _comparison("greater_than")
greater_equal = _comparison("greater_equal")
equal = _comparison("equal")
not_equal = _comparison("not_equal")
logical_and, logical_or, logical_xor = map(_connective, ["logical_and", "logical_or", "logical_xor"])


def less_than(x: Variable, y: Variable, force_cpu: bool | None = None, cond: Variable | None = None) -> Variable:
    """`x < y`, written to `cond` if that is given."""
    return emit("less_than", x, y, out=cond)


def logical_not(x: Variable, out: Variable | None = None, name: str | None = None) -> Variable:
    """The opposite of each boolean."""
    return emit("logical_not", x, out=out, name=name)


def isfinite(x: Variable) -> Variable:
    """Whether no element is infinite or NaN."""
    return emit("isfinite", x)


def has_inf(x: Variable) -> Variable:
    """Whether any element is infinite."""
    return emit("isinf", x)


def has_nan(x: Variable) -> Variable:
    """Whether any element is NaN."""
    return emit("isnan", x)


def is_empty(x: Variable, cond: Variable | None = None) -> Variable:
    """Whether `x` has no elements."""
    return emit("is_empty", x, out=cond)


def increment(x: Variable, value: float = 1.0, in_place: bool = True) -> Variable:
    """Add `value` to a one-element variable."""
    return emit("increment", x, step=float(value), out=x if in_place else None)


def scale(
    x: Variable,
    scale: float | Variable = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """`scale * x + bias`, or `scale * (x + bias)`."""
    factor, tensor = real(scale, 1.0)
    attrs = {"scale": float(factor), "bias": float(bias), "bias_after_scale": bias_after_scale}
    return emit("scale", x, tensor, act=act, name=name, **attrs)


def pow(x: Variable, factor: float | Variable = 1.0, name: str | None = None) -> Variable:
    """`x` to the power `factor`."""
    exponent, tensor = real(factor, 1.0)
    return emit("pow", x, tensor, factor=float(exponent), name=name)


def clip(x: Variable, min: float, max: float, name: str | None = None) -> Variable:
    """`x`, held between `min` and `max`."""
    return emit("clip", x, min=float(min), max=float(max), name=name)


def sums(input: Sequence[Variable], out: Variable | None = None) -> Variable:
    """The sum of tensors of one shape."""
    return emit("sum", listed(input), out=out)


def sum(x: Variable | Sequence[Variable]) -> Variable:
    """The sum of tensors of one shape."""
    return sums(listed(x))


def cumsum(
    x: Variable, axis: int | None = None, exclusive: bool | None = None, reverse: bool | None = None
) -> Variable:
    """Running totals along `axis`, by default the last. An `exclusive` one leaves out its own element."""
    return emit("cumsum", x, axis=-1 if axis is None else axis, exclusive=bool(exclusive), reverse=bool(reverse))


def matmul(
    x: Variable,
    y: Variable,
    transpose_x: bool = False,
    transpose_y: bool = False,
    alpha: float = 1.0,
    name: str | None = None,
) -> Variable:
    """`alpha * x @ y` over the last two axes; the others broadcast."""
    return emit("matmul", x, y, transpose_x=transpose_x, transpose_y=transpose_y, alpha=float(alpha), name=name)
