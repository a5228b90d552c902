"""Powers, logarithms, trigonometry and rounding, element by element."""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import VarType
from psfluid.kernels.device import to_host
from psfluid.kernels.special import erf, exp
from psfluid.ops.activations import Activation, Curved
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import Op, operator, require


class Ufunc(Activation):
    """One of NumPy's functions, which can write over its input."""

    function: ClassVar[Callable[..., Array]]

    def kernel(self, x: Array, *, into: Array | None = None) -> Array:
        return type(self).function(x, out=into)


@operator("exp")
class Exp(Ufunc):
    """e to the power X."""

    function = exp

    def backward(self, d_out: Array, out: Array, *, into: Array | None = None) -> Array:
        return np.multiply(d_out, out, out=into)


@operator("log")
class Log(Ufunc):
    """The natural logarithm."""

    function = np.log

    def backward(self, d_out: Array, x: Array, *, into: Array | None = None) -> Array:
        return np.divide(d_out, x, out=into)


@operator("sqrt")
class Sqrt(Ufunc, Curved):
    """The square root."""

    function = np.sqrt

    def backward(self, d_out: Array, out: Array) -> Array:
        return d_out / out * 0.5

    def curvature(self, b: Builder, seen: Var) -> Var:
        return b.emit("scale", b.emit("pow", seen, factor=-2.0), scale=-0.5)


@operator("rsqrt")
class ReciprocalSqrt(Activation):
    """1 / sqrt(X)."""

    def kernel(self, x: Array, *, into: Array | None = None) -> Array:
        out = np.sqrt(x, out=into)
        return np.divide(1, out, out=out)

    def backward(self, d_out: Array, out: Array) -> Array:
        return out * out * out * d_out * -0.5


@operator("reciprocal")
class Reciprocal(Ufunc):
    """1 / X."""

    function = np.reciprocal

    def backward(self, d_out: Array, out: Array) -> Array:
        return -(out * out * d_out)


@operator("abs")
class Abs(Ufunc):
    """The absolute value."""

    function = np.abs

    def infer(self, x: VarType) -> VarType:
        return x

    def backward(self, d_out: Array, x: Array) -> Array:
        return sign(x) * d_out


@operator("sin")
class Sin(Ufunc):
    """The sine."""

    function = np.sin

    def backward(self, d_out: Array, x: Array) -> Array:
        return np.cos(x) * d_out


@operator("cos")
class Cos(Ufunc):
    """The cosine."""

    function = np.cos

    def backward(self, d_out: Array, x: Array) -> Array:
        return -np.sin(x) * d_out


@operator("asin")
class Asin(Ufunc):
    """The inverse sine."""

    function = np.arcsin

    def backward(self, d_out: Array, x: Array) -> Array:
        return d_out / np.sqrt(1 - x * x)


@operator("acos")
class Acos(Ufunc):
    """The inverse cosine."""

    function = np.arccos

    def backward(self, d_out: Array, x: Array) -> Array:
        return -d_out / np.sqrt(1 - x * x)


@operator("atan")
class Atan(Ufunc):
    """The inverse tangent."""

    function = np.arctan

    def backward(self, d_out: Array, x: Array) -> Array:
        return d_out / (x * x + 1)


@operator("erf")
class Erf(Activation):
    """The error function."""

    def kernel(self, x: Array) -> Array:
        return erf(x)

    def backward(self, d_out: Array, x: Array) -> Array:
        return exp(-(x * x)) * d_out * (2 / math.sqrt(math.pi))


@operator("pow", ("X", "FactorTensor?"))
class Pow(Op):
    """X to the power `factor`, or FactorTensor."""

    pointwise = True
    factor: float = 1.0

    def infer(self, x: VarType, factor_tensor: VarType | None) -> VarType:
        require(not factor_tensor or factor_tensor.size in (1, None), "FactorTensor must have one element")
        return x

    def exponent(self, factor_tensor: Array | None) -> float:
        return self.factor if factor_tensor is None else to_host(factor_tensor).item()

    def kernel(self, x: Array, factor_tensor: Array | None) -> Array:
        return power(x, self.exponent(factor_tensor)).astype(x.dtype, copy=False)

    def backward(
        self, d_out: Array, x: Array, factor_tensor: Array | None, *, needs: tuple[bool, bool]
    ) -> tuple[Array, Array | None]:
        n = self.exponent(factor_tensor)
        d_x = power(x, n - 1 if n else 0) * n * d_out
        if factor_tensor is None or not needs[1]:
            return d_x, None
        d_factor = (power(x, n) * np.log(x + (x == 0)) * d_out).sum(keepdims=True)
        return d_x, d_factor.astype(factor_tensor.dtype).reshape(factor_tensor.shape)


def power(x: Array, n: float) -> Array:
    """`x ** n`. Small whole powers are products, which are far faster, and exact on integers."""
    if n in (2, 3, 4):
        square = x * x
        return square if n == 2 else square * (x if n == 3 else square)
    return x ** (int(n) if x.dtype.kind != "f" and n >= 0 and n == int(n) else float(n))


def sign(x: Array) -> Array:
    """-1, 0 or 1, without the branches that make `np.sign` slow."""
    return np.subtract(x > 0, x < 0, dtype=x.dtype)


class Steps(Ufunc):
    """A function that is flat between its jumps."""

    def grad(self, b: Builder, x: Var, out: Var, d_out: Var) -> Var:
        return b.emit("fill_any_like", d_out)


@operator("floor")
class Floor(Steps):
    """X, rounded down."""

    function = np.floor


@operator("ceil")
class Ceil(Steps):
    """X, rounded up."""

    function = np.ceil


@operator("round")
class Round(Steps):
    """The nearest whole number; halves go away from zero."""

    @staticmethod
    def function(x: Array, out: Array | None = None) -> Array:
        # Adding a whole half would carry the float just below 0.5 up to 1.
        almost_half = np.nextafter(x.dtype.type(0.5), x.dtype.type(0))
        return np.trunc(np.copysign(almost_half, x) + x, out=out)


@operator("sign")
class Sign(Steps):
    """-1, 0 or 1."""

    def infer(self, x: VarType) -> VarType:
        return x

    @staticmethod
    def function(x: Array, out: Array | None = None) -> Array:
        return sign(x)
