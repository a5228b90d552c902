"""Arithmetic on tensors, element by element."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from psfluid.ir.tensors import Array, SelectedRows
from psfluid.ir.types import FLOAT32, Kind, Shape, VarType
from psfluid.kernels.device import number, to_host
from psfluid.kernels.division import floor_divide, remainder
from psfluid.kernels.sums import summed
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import same_dtype, same_shape
from psfluid.ops.values import plain


def aligned(shape: Shape, rank: int, axis: int) -> Any:
    """`shape` padded with ones to `rank` dimensions, so that it starts at `axis`, or for -1 ends at the end."""
    if len(shape) == rank:
        return shape
    start = rank - len(shape) if axis == -1 else axis
    require(start >= 0 and all(dim == 1 for dim in shape[rank - start :]), f"the shapes do not align at axis {axis}")
    return ((1,) * start + shape + (1,) * rank)[:rank]


def broadcast(x: Shape, y: Shape, axis: int) -> Shape:
    """The shape of a result, where the operand with fewer dimensions starts at `axis` of the other."""
    dims = []
    for m, n in zip(*(aligned(shape, max(len(x), len(y)), axis) for shape in (x, y)), strict=True):
        require(m == n or {m, n} & {1, None}, f"the shapes do not broadcast: {m} against {n}")
        dims.append(n if m == 1 or (m is None and n != 1) else m)
    return tuple(dims)


def sum_to(gradient: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Undo the broadcasting of an operand that had `shape`."""
    if gradient.shape == shape:
        return gradient
    return summed(gradient, _spread_axes(shape, gradient.shape, axis)).reshape(shape)


@functools.lru_cache(maxsize=4096)
def _spread_axes(shape: tuple[int, ...], result: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return tuple(i for i, dim in enumerate(aligned(shape, len(result), axis)) if dim != result[i])


def divisor(y: Array) -> Array:
    """`y`, unless it has an integer zero, by which NumPy would divide to give zero."""
    require(y.dtype.kind == "f" or to_host(y.all()), "an integer is divided by zero")
    return y


class Broadcasting(Op):
    """`function(X, Y)`. The operand with fewer dimensions starts at `axis` of the other."""

    function: ClassVar[Callable[..., Array]]
    pointwise = True
    axis: int = -1

    def infer(self, x: VarType, y: VarType) -> VarType:
        same_dtype(x, y)
        return replace(x, shape=broadcast(x.shape, y.shape, self.axis))

    def operands(self, x: Array, y: Array) -> tuple[Array, Array]:
        """X and Y, shaped for NumPy's broadcasting."""
        if self.axis == -1 or self.axis == x.ndim - y.ndim:
            return x, y
        rank = max(x.ndim, y.ndim)
        return x.reshape(aligned(x.shape, rank, self.axis)), y.reshape(aligned(y.shape, rank, self.axis))

    def kernel(self, x: Array, y: Array) -> Array:
        return type(self).function(*self.operands(x, y))


class Arithmetic(Broadcasting):
    """A broadcasting ufunc whose result has its operands' dtype, and so can take X's place in memory."""

    def kernel(self, x: Array, y: Array, *, into: Array | None = None) -> Array:
        x, y = self.operands(x, y)
        # Only where Y is a suffix of X is the result sure to have X's shape.
        if into is x and x.shape[x.ndim - y.ndim :] == y.shape:
            return type(self).function(x, y, out=into)
        return type(self).function(x, y)

    def unbroadcast(self, b: Builder, gradient: Var, operand: Var, other: Var) -> Var:
        """Emit the sum that gives `gradient` the shape of `operand`, unless the types show that it has it."""
        rank = operand.type.rank
        if rank >= other.type.rank:
            dims = zip(operand.type.shape, aligned(other.type.shape, rank, self.axis), strict=True)
            if all(theirs == 1 or ours not in (1, None) for ours, theirs in dims):
                return gradient
        return b.emit("sum_to", gradient, operand, axis=self.axis)

    def grad(self, b: Builder, x: Var, y: Var, out: Var, d_out: Var) -> tuple[Var, Var]:
        d_x, d_y = self.partials(b, x, y, out, d_out)
        return self.unbroadcast(b, d_x, x, y), self.unbroadcast(b, d_y, y, x)

    def partials(self, b: Builder, x: Var, y: Var, out: Var, d_out: Var) -> tuple[Var, Var]:
        """The gradients of X and Y, with the shape of Out."""
        raise NotImplementedError


@operator("elementwise_add", ("X", "Y"))
class Add(Arithmetic):
    function = np.add

    def partials(self, b: Builder, x: Var, y: Var, out: Var, d_out: Var) -> tuple[Var, Var]:
        return d_out, d_out


@operator("elementwise_sub", ("X", "Y"))
class Subtract(Arithmetic):
    function = np.subtract

    def partials(self, b: Builder, x: Var, y: Var, out: Var, d_out: Var) -> tuple[Var, Var]:
        return d_out, b.emit("scale", d_out, scale=-1.0)


@operator("elementwise_mul", ("X", "Y"))
class Multiply(Arithmetic):
    function = np.multiply

    def partials(self, b: Builder, x: Var, y: Var, out: Var, d_out: Var) -> tuple[Var, Var]:
        return b.emit("elementwise_mul", d_out, y, axis=self.axis), b.emit("elementwise_mul", d_out, x, axis=self.axis)


@operator("elementwise_div", ("X", "Y"))
class Divide(Arithmetic):
    """Integers divide to an integer, rounded towards zero."""

    @staticmethod
    def function(x: Array, y: Array, out: Array | None = None) -> Array:
        if x.dtype.kind == "f":
            return np.divide(x, y, out=out)
        return np.abs(x) // np.abs(divisor(y)) * np.sign(x) * np.sign(y)

    def partials(self, b: Builder, x: Var, y: Var, out: Var, d_out: Var) -> tuple[Var, Var]:
        d_x = b.emit("elementwise_div", d_out, y, axis=self.axis)
        return d_x, b.emit("scale", b.emit("elementwise_mul", d_x, out), scale=-1.0)


@operator("elementwise_floordiv", ("X", "Y"))
class FloorDivide(Arithmetic):
    """The quotient, rounded down as in Python."""

    differentiable = False

    @staticmethod
    def function(x: Array, y: Array, out: Array | None = None) -> Array:
        return floor_divide(x, divisor(y), out)


@operator("elementwise_mod", ("X", "Y"))
class Modulo(Arithmetic):
    """The remainder, which has the sign of Y as in Python."""

    @staticmethod
    def function(x: Array, y: Array, out: Array | None = None) -> Array:
        return remainder(x, divisor(y), out)

    def partials(self, b: Builder, x: Var, y: Var, out: Var, d_out: Var) -> tuple[Var, Var]:
        quotient = b.emit("elementwise_floordiv", x, y, axis=self.axis)
        return d_out, b.emit("scale", b.emit("elementwise_mul", quotient, d_out), scale=-1.0)


@operator("elementwise_pow", ("X", "Y"))
class Power(Arithmetic):
    """X to the power Y."""

    function = np.power

    def partials(self, b: Builder, x: Var, y: Var, out: Var, d_out: Var) -> tuple[Var, Var]:
        def times(first: Var, second: Var) -> Var:
            return b.emit("elementwise_mul", b.emit("elementwise_mul", first, second, axis=self.axis), d_out)

        def one_if_zero(value: Var) -> Var:
            zero = b.emit("equal", value, b.emit("fill_constant", dtype=value.type.dtype))
            return b.emit("elementwise_add", b.emit("cast", zero, out_dtype=value.type.dtype), value)

        # The slopes of x ** 0 and 0 ** y are 0, where the bare formulas give 0 * inf.
        lower = b.emit("elementwise_pow", x, b.emit("scale", one_if_zero(y), bias=-1.0), axis=self.axis)
        return times(lower, y), times(b.emit("log", one_if_zero(x)), out)


class Choice(Arithmetic):
    """X where the comparison `prefers_x` holds, and Y elsewhere. So Y has the gradient of a tie."""

    prefers_x: ClassVar[str]

    def partials(self, b: Builder, x: Var, y: Var, out: Var, d_out: Var) -> tuple[Var, Var]:
        chosen = b.emit("cast", b.emit(self.prefers_x, x, y, axis=self.axis), out_dtype=x.type.dtype)
        d_x = b.emit("elementwise_mul", chosen, d_out)
        return d_x, b.emit("elementwise_sub", d_out, d_x)


@operator("elementwise_max", ("X", "Y"))
class Maximum(Choice):
    """The larger of X and Y."""

    function = np.maximum
    prefers_x = "greater_than"


@operator("elementwise_min", ("X", "Y"))
class Minimum(Choice):
    """The smaller of X and Y."""

    function = np.minimum
    prefers_x = "less_than"


@operator("increment")
class Increment(Op):
    """X, which has one element, plus `step`."""

    pointwise = True
    step: float = 1.0

    def infer(self, x: VarType) -> VarType:
        require(x.size in (1, None), "X must have one element")
        return x

    def kernel(self, x: Array) -> Array:
        return x + x.dtype.type(self.step)

    def grad(self, b: Builder, x: Var, out: Var, d_out: Var) -> Var:
        return d_out


@operator("sum_to", ("X", "Like"))
class SumTo(Op):
    """Sum X over the axes along which Like would be broadcast to it."""

    aliases = ("X",)
    axis: int = -1

    def infer(self, x: VarType, like: VarType) -> VarType:
        return VarType(like.shape, x.dtype)

    def kernel(self, x: Array, like: Array) -> Array:
        return sum_to(x, like.shape, self.axis)

    def grad(self, b: Builder, x: Var, like: Var, out: Var, d_out: Var) -> tuple[Var, None]:
        return b.emit("elementwise_add", b.emit("fill_any_like", x), d_out, axis=self.axis), None


@operator("scale", ("X", "ScaleTensor?"))
class Scale(Op):
    """`scale * X + bias`, or `scale * (X + bias)`, in X's dtype. ScaleTensor takes the place of `scale`."""

    pointwise = True
    scale: float = 1.0
    bias: float = 0.0
    bias_after_scale: bool = True

    def infer(self, x: VarType, scale_tensor: VarType | None = None) -> VarType:
        require(not scale_tensor or scale_tensor.size in (1, None), "ScaleTensor must have one element")
        return x

    def kernel(self, x: Array, scale_tensor: Array | None = None, *, into: Array | None = None) -> Array:
        if x.dtype.kind != "f":  # whole factors stay integers, since a float64 cannot hold every id
            factor = self.scale if scale_tensor is None else to_host(scale_tensor).item()
            scale, bias = (int(n) if n == int(n) else n for n in (factor, self.bias))
            return (x * scale + bias if self.bias_after_scale else (x + bias) * scale).astype(x.dtype)
        factor = self.scale if scale_tensor is None else number(scale_tensor.astype(x.dtype).reshape(1))
        out = np.multiply(x, factor, out=into)
        if self.bias:
            out += self.bias if self.bias_after_scale else self.bias * factor
        return out

    def grad(self, b: Builder, x: Var, scale_tensor: Var | None, out: Var, d_out: Var) -> tuple[Var, Var | None]:
        d_x = b.emit("scale", d_out, scale_tensor, scale=self.scale)
        if scale_tensor is None:
            return d_x, None
        scaled = x if self.bias_after_scale else b.emit("scale", x, bias=self.bias)
        total = b.emit("reduce_sum", b.emit("elementwise_mul", d_out, scaled), reduce_all=True)
        return d_x, b.emit("reshape_like", b.emit("cast", total, out_dtype=scale_tensor.type.dtype), scale_tensor)


@operator("sum", ("X*",))
class Sum(Op):
    """Add tensors of one shape. The sum stays sparse if every term is."""

    raw = ("X",)
    pointwise = True

    def infer(self, x: list[VarType]) -> VarType:
        require(x and all(term.kind in (Kind.TENSOR, Kind.ROWS) for term in x), "X must be one or more tensors")
        same_dtype(*x)
        kind = Kind.ROWS if all(term.kind is Kind.ROWS for term in x) else Kind.TENSOR
        return replace(x[0], shape=same_shape(*(term.shape for term in x)), kind=kind)

    def kernel(self, x: list[Any]) -> Array | SelectedRows:
        if all(isinstance(term, SelectedRows) for term in x):
            rows, values = np.concatenate([term.rows for term in x]), np.concatenate([term.values for term in x])
            return SelectedRows(rows, values, x[0].height)
        first, *others = map(plain, x)
        require(all(term.shape == first.shape for term in others), "its inputs must have the same shape")
        total = first + others[0] if others else first.copy()
        for term in others[1:]:
            total += term
        return total

    def grad(self, b: Builder, x: list[Var], out: Var, d_out: Var) -> list[Var]:
        return [d_out] * len(x)


@operator("cast")
class Cast(Op):
    """X in another dtype. Floats become integers by rounding towards zero."""

    pointwise = True
    out_dtype: np.dtype = FLOAT32

    def infer(self, x: VarType) -> VarType:
        return replace(x, dtype=self.out_dtype)

    def kernel(self, x: Array) -> Array:
        return x.astype(self.out_dtype)

    def grad(self, b: Builder, x: Var, out: Var, d_out: Var) -> Var:
        return b.emit("cast", d_out, out_dtype=x.type.dtype)


@operator("assign")
class Assign(Op):
    """X itself. Values are never changed, so nothing needs copying."""

    raw = ("X",)
    relays = True
    aliases = True
    pointwise = True

    def infer(self, x: VarType) -> VarType:
        require(x.kind is not Kind.TABLE, "a hash table cannot be copied")
        return x

    def kernel(self, x: Any) -> Any:
        return x

    def grad(self, b: Builder, x: Var, out: Var, d_out: Var) -> Var:
        return d_out
