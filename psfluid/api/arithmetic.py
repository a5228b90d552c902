"""Python's operators on Variables."""

from collections.abc import Callable
from numbers import Real
from typing import Any

from psfluid.api.layer import emit
from psfluid.api.subscripts import subscript
from psfluid.api.variable import Variable


def astype(self: Variable, dtype: Any) -> Variable:
    """The Variable in another dtype."""
    return emit("cast", self, out_dtype=dtype)


def _operand(left: Variable, other: Any) -> Variable:
    """The right side takes the dtype of the left."""
    if isinstance(other, Variable):
        return other if other.dtype == left.dtype else astype(other, left.dtype)
    return emit("fill_constant", dtype=left.dtype, value=other)


def _axis(left: tuple[int, ...], right: tuple[int, ...]) -> int:
    """Fluid lines up first axes when the right side's is the batch, so that `steps * mask` masks each example."""
    weighs_features = -1 not in left and left == right[-len(left) :]  # which Fluid can do only as `right * left`
    return 0 if right[:1] == (-1,) and not weighs_features else -1


def binary(type: str, reflected: bool = False, affine: Callable[[Any], dict[str, Any]] | None = None) -> Callable:
    """A method that calls the operator `type`, or for a number and floats, `scale` with the attributes `affine`."""

    def method(self: Variable, other: Any) -> Variable:
        if not isinstance(other, Variable | Real):
            return NotImplemented
        if affine and not isinstance(other, Variable) and self.dtype.kind == "f":
            return emit("scale", self, **affine(float(other)))
        if reflected:  # spread over the variable, so that the result has its LoD
            return emit(type, emit("fill_any_like", self, value=other), self)
        right = _operand(self, other)
        return emit(type, self, right, axis=_axis(self.shape, right.shape))

    return method


_METHODS: dict[str, Callable[..., Variable] | None] = {
    "astype": astype,
    "__neg__": lambda x: emit("scale", x, scale=-1.0),
    "__add__": binary("elementwise_add", affine=lambda n: {"bias": n}),
    "__radd__": binary("elementwise_add", affine=lambda n: {"bias": n}),
    "__sub__": binary("elementwise_sub", affine=lambda n: {"bias": -n}),
    "__rsub__": binary("elementwise_sub", reflected=True, affine=lambda n: {"scale": -1.0, "bias": n}),
    "__mul__": binary("elementwise_mul", affine=lambda n: {"scale": n}),
    "__rmul__": binary("elementwise_mul", affine=lambda n: {"scale": n}),
    "__truediv__": binary("elementwise_div"),
    "__rtruediv__": binary("elementwise_div", reflected=True),
    "__floordiv__": binary("elementwise_floordiv"),
    "__rfloordiv__": binary("elementwise_floordiv", reflected=True),
    "__mod__": binary("elementwise_mod"),
    "__rmod__": binary("elementwise_mod", reflected=True),
    "__pow__": binary("elementwise_pow"),
    "__rpow__": binary("elementwise_pow", reflected=True),
    "__lt__": binary("less_than"),
    "__le__": binary("less_equal"),
    "__gt__": binary("greater_than"),
    "__ge__": binary("greater_equal"),
    "__eq__": binary("equal"),
    "__ne__": binary("not_equal"),
    "__getitem__": subscript,
    "__iter__": None,  # or Python would subscript it for ever
}
for _name, _method in _METHODS.items():
    setattr(Variable, _name, _method)
