"""Numeric arguments, any of which may be a Variable: shapes, axes, bounds and factors."""

import operator
from typing import Any, NamedTuple

from psfluid.api.layer import emit
from psfluid.api.variable import Variable
from psfluid.ir.types import INT32


class Integers(NamedTuple):
    """An argument as an operator takes it."""

    known: list[int]  # with -1 for each that only the running Program knows
    tensors: list[Variable]  # all of them, end to end; none if all are known
    flags: list[int]  # -1 for each that is unknown, and otherwise 1


def integers(argument: Any) -> Integers:
    """Read an integer, a vector Variable, or a list of integers and one-element Variables."""
    if isinstance(argument, Variable):
        count = _integral(argument).desc.type.size
        if count is None:
            raise ValueError(f"the length of {argument.name!r} must be known, but it is {argument.desc.type}")
        return Integers([-1] * count, [argument], [-1] * count)
    items = list(argument) if hasattr(argument, "__len__") else [argument]
    known, tensors = zip(*map(integer, items), strict=True) if items else ((), ())
    flags = [1 if tensor is None else -1 for tensor in tensors]
    if -1 not in flags:
        return Integers(list(known), [], flags)
    filled = [
        emit("fill_constant", dtype=INT32, value=n) if t is None else t for n, t in zip(known, tensors, strict=True)
    ]
    return Integers(list(known), filled, flags)


def integer(argument: Any) -> tuple[int, Variable | None]:
    """Read an integer or a one-element Variable, as an attribute and an optional input."""
    if not isinstance(argument, Variable):
        return operator.index(argument), None
    if _integral(argument).desc.type.size not in (1, None):
        raise ValueError(f"{argument.name!r} must have one element, but it is {argument.desc.type}")
    return -1, argument


def real(argument: Any, default: float) -> tuple[Any, Variable | None]:
    """Read any number or a Variable, as an attribute and an optional input."""
    return (default, argument) if isinstance(argument, Variable) else (argument, None)


def _integral(variable: Variable) -> Variable:
    if variable.dtype.kind not in "iu":
        raise TypeError(f"{variable.name!r} must hold integers, not {variable.dtype}")
    return variable
