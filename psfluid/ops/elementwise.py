"""Arithmetic on tensors, element by element."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from psfluid.ir.tensors import Array, SelectedRows
from psfluid.ir.types import FLOAT32, Kind, Shape, VarType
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


def sum_to(gradient: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Undo the broadcasting of an operand that had `shape`."""
    if gradient.shape == shape:
        return gradient
    spread = aligned(shape, gradient.ndim, axis)
    return gradient.sum(tuple(i for i, dim in enumerate(spread) if dim != gradient.shape[i])).reshape(shape)


class Broadcasting(Op):
    """`function(X, Y)`. The operand with fewer dimensions starts at `axis` of the other."""

    function: ClassVar[Callable[..., Array]]
    pointwise = True
    axis: int = -1

    def infer(self, x: VarType, y: VarType) -> VarType:
        same_dtype(x, y)
        shape = []
        for m, n in zip(*(aligned(t.shape, max(x.rank, y.rank), self.axis) for t in (x, y)), strict=True):
            require(m == n or {m, n} & {1, None}, f"the shapes do not broadcast: {m} against {n}")
            shape.append(n if m == 1 or (m is None and n != 1) else m)
        return replace(x, shape=tuple(shape))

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
        return type(self).function(x, y, out=into if into is x and x.shape[x.ndim - y.ndim :] == y.shape else None)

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
        return np.abs(x) // np.abs(y) * np.sign(x) * np.sign(y)

    def partials(self, b: Builder, x: Var, y: Var, out: Var, d_out: Var) -> tuple[Var, Var]:
        d_x = b.emit("elementwise_div", d_out, y, axis=self.axis)
        return d_x, b.emit("scale", b.emit("elementwise_mul", d_x, out), scale=-1.0)


@operator("sum_to", ("X", "Like"))
class SumTo(Op):
    """Sum X over the axes along which Like would be broadcast to it."""

    aliases = True
    axis: int = -1

    def infer(self, x: VarType, like: VarType) -> VarType:
        return VarType(like.shape, x.dtype)

    def kernel(self, x: Array, like: Array) -> Array:
        return sum_to(x, like.shape, self.axis)

    def grad(self, b: Builder, x: Var, like: Var, out: Var, d_out: Var) -> tuple[Var, None]:
        return b.emit("elementwise_add", b.emit("fill_any_like", x), d_out, axis=self.axis), None


@operator("scale")
class Scale(Op):
    """`scale * X + bias`, or `scale * (X + bias)`, in X's dtype."""

    pointwise = True
    scale: float = 1.0
    bias: float = 0.0
    bias_after_scale: bool = True

    def infer(self, x: VarType) -> VarType:
        return x

    def kernel(self, x: Array, *, into: Array | None = None) -> Array:
        if x.dtype.kind != "f":  # whole factors stay integers, since a float64 cannot hold every id
            scale, bias = (int(n) if n == int(n) else n for n in (self.scale, self.bias))
            return (x * scale + bias if self.bias_after_scale else (x + bias) * scale).astype(x.dtype)
        out = np.multiply(x, self.scale, out=into)
        if self.bias:
            out += self.bias if self.bias_after_scale else self.bias * self.scale
        return out

    def grad(self, b: Builder, x: Var, out: Var, d_out: Var) -> Var:
        return b.emit("scale", d_out, scale=self.scale)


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
    aliases = True
    pointwise = True

    def infer(self, x: VarType) -> VarType:
        require(x.kind is not Kind.TABLE, "a hash table cannot be copied")
        return x

    def kernel(self, x: Any) -> Any:
        return x

    def grad(self, b: Builder, x: Var, out: Var, d_out: Var) -> Var:
        return d_out
