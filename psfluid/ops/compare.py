"""Operators that give booleans: comparisons, logic, and tests of a whole tensor."""

from dataclasses import replace

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import BOOL, VarType
from psfluid.kernels.device import filled
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.elementwise import Broadcasting


def boolean(x: VarType) -> VarType:
    require(x.dtype == BOOL, f"its inputs must hold booleans, not {x.dtype}")
    return x


class Comparison(Broadcasting):
    """Compare X with Y, element by element."""

    differentiable = False

    def infer(self, x: VarType, y: VarType) -> VarType:
        return replace(super().infer(x, y), dtype=BOOL)


class Connective(Comparison):
    """Combine the booleans X and Y, element by element."""

    def infer(self, x: VarType, y: VarType) -> VarType:
        return super().infer(boolean(x), boolean(y))


for _type, _base, _function in (
    ("less_than", Comparison, np.less),
    ("less_equal", Comparison, np.less_equal),
    ("greater_than", Comparison, np.greater),
    ("greater_equal", Comparison, np.greater_equal),
    ("equal", Comparison, np.equal),
    ("not_equal", Comparison, np.not_equal),
    ("logical_and", Connective, np.logical_and),
    ("logical_or", Connective, np.logical_or),
    ("logical_xor", Connective, np.logical_xor),
):
    operator(_type, ("X", "Y"))(type(_type, (_base,), {"function": _function, "__module__": __name__}))


@operator("logical_not")
class LogicalNot(Op):
    """The opposite of each boolean."""

    differentiable = False
    pointwise = True

    def infer(self, x: VarType) -> VarType:
        return boolean(x)

    def kernel(self, x: Array) -> Array:
        return ~x


class Predicate(Op):
    """One boolean about a whole tensor."""

    differentiable = False

    def infer(self, x: VarType) -> VarType:
        return VarType((1,), BOOL)


@operator("isfinite")
class IsFinite(Predicate):
    """Whether no element is infinite or NaN."""

    def kernel(self, x: Array) -> Array:
        return np.isfinite(x).reshape(-1).all(keepdims=True)


@operator("isinf")
class HasInf(Predicate):
    """Whether any element is infinite."""

    def kernel(self, x: Array) -> Array:
        return np.isinf(x).reshape(-1).any(keepdims=True)


@operator("isnan")
class HasNan(Predicate):
    """Whether any element is NaN."""

    def kernel(self, x: Array) -> Array:
        return np.isnan(x).reshape(-1).any(keepdims=True)


@operator("is_empty")
class IsEmpty(Predicate):
    """Whether X has no elements."""

    def kernel(self, x: Array) -> Array:
        return filled(1, x.size == 0, bool, x)
