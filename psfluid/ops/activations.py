"""Functions of one tensor. Each is `X -> Out`, so that any layer's `act` can name any of them."""

import math
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import VarType
from psfluid.kernels.axes import extreme
from psfluid.kernels.device import on_host
from psfluid.kernels.special import exp, expm1, normal_cdf, sigmoid, softplus, tanh
from psfluid.kernels.sums import summed
from psfluid.kernels.update import update_all
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import Op, operator
from psfluid.ops.shapes import axis_of, floating

# Hendrycks and Gimpel's approximation of the normal distribution, as the argument of a sigmoid.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR
_SMALL = 4096  # elements


class Activation(Op):
    """A function of each element of a float tensor. Gradients use Out where they can, which frees X early."""

    pointwise = True

    def infer(self, x: VarType) -> VarType:
        return floating(x)


class Curved(Activation):
    """An activation with a second derivative. Its `backward` takes `d_out`, and then either X or Out."""

    def curvature(self, b: Builder, seen: Var) -> Var | None:
        """Emit the derivative of the slope by the value that `backward` takes. None stands for 0."""
        raise NotImplementedError

    def grad_of_backward(self, b: Builder, *values: Any) -> tuple[Var, Var | None]:
        d_out, seen, _, push = values
        sloped = b.temporary(b.gradient_type(d_out.type))
        b.append(self.type, {"DOut": push, self.inputs[1].name: seen}, {"Out": sloped}, self.attrs)
        curvature = self.curvature(b, seen)
        return sloped, curvature and b.emit("elementwise_mul", b.emit("elementwise_mul", push, d_out), curvature)


def log_softmax(x: Array, axis: int) -> Array:
    shifted = x - extreme(x, (axis % x.ndim,))
    return shifted - np.log(summed(exp(shifted), (axis % x.ndim,)))


def softmax_gradient(out: Array, d_out: Array, axis: int) -> Array:
    d_x = d_out - summed(d_out * out, (axis % out.ndim,))
    d_x *= out
    return d_x


def _gated(out: Any, d_out: Any) -> tuple[Any]:
    return (d_out * (out > 0),)


@operator("relu")
class Relu(Curved):
    """max(X, 0)."""

    def kernel(self, x: Array, *, into: Array | None = None) -> Array:
        return x.clip(0, np.inf, out=into)  # twice as fast as `maximum`, which does not vectorize a scalar operand

    def backward(self, d_out: Array, out: Array, *, into: Array | None = None) -> Array:
        if into is not None and on_host(into) and into.size > _SMALL and into.flags.c_contiguous:
            update_all(_gated, [into], out, ())  # one pass, where NumPy makes a mask and widens it
            return into
        return np.multiply(d_out, out > 0, out=into)

    def curvature(self, b: Builder, seen: Var) -> None:
        return None


@operator("sigmoid")
class Sigmoid(Curved):
    """1 / (1 + exp(-X))."""

    def kernel(self, x: Array, *, into: Array | None = None) -> Array:
        return sigmoid(x, out=into)

    def backward(self, d_out: Array, out: Array) -> Array:
        return (1 - out) * out * d_out

    def curvature(self, b: Builder, seen: Var) -> Var:
        return b.emit("scale", seen, scale=-2.0, bias=1.0)


@operator("tanh")
class Tanh(Curved):
    """The hyperbolic tangent."""

    def kernel(self, x: Array, *, into: Array | None = None) -> Array:
        return tanh(x, out=into)

    def backward(self, d_out: Array, out: Array) -> Array:
        return (1 - out * out) * d_out

    def curvature(self, b: Builder, seen: Var) -> Var:
        return b.emit("scale", seen, scale=-2.0)


@operator("square")
class Square(Curved):
    """X * X."""

    def infer(self, x: VarType) -> VarType:
        return x

    def kernel(self, x: Array) -> Array:
        return x * x

    def backward(self, d_out: Array, x: Array) -> Array:
        return 2 * d_out * x

    def curvature(self, b: Builder, seen: Var) -> Var:
        return b.emit("fill_any_like", seen, value=2.0)


@operator("logsigmoid")
class LogSigmoid(Activation):
    """log(sigmoid(X))."""

    def kernel(self, x: Array) -> Array:
        return -softplus(-x)

    def backward(self, d_out: Array, x: Array) -> Array:
        return d_out * sigmoid(-x)


@operator("softplus")
class Softplus(Activation):
    """log(1 + exp(X))."""

    def kernel(self, x: Array) -> Array:
        return softplus(x)

    def backward(self, d_out: Array, x: Array) -> Array:
        return d_out * sigmoid(x)


@operator("soft_relu")
class SoftRelu(Activation):
    """The softplus of X clipped to ±threshold."""

    threshold: float = 40.0

    def kernel(self, x: Array) -> Array:
        return softplus(x.clip(-self.threshold, self.threshold))

    def backward(self, d_out: Array, x: Array) -> Array:
        return d_out * sigmoid(x) * (np.abs(x) < self.threshold)


@operator("softsign")
class Softsign(Activation):
    """X / (1 + |X|)."""

    def kernel(self, x: Array) -> Array:
        return x / (np.abs(x) + 1)

    def backward(self, d_out: Array, x: Array) -> Array:
        return d_out / np.square(np.abs(x) + 1)


@operator("stanh")
class ScaledTanh(Activation):
    """scale_b * tanh(scale_a * X)."""

    scale_a: float = 0.67
    scale_b: float = 1.7159

    def kernel(self, x: Array) -> Array:
        return tanh(x * self.scale_a) * self.scale_b

    def backward(self, d_out: Array, x: Array) -> Array:
        return (1 - np.square(tanh(x * self.scale_a))) * d_out * (self.scale_a * self.scale_b)


@operator("tanh_shrink")
class TanhShrink(Activation):
    """X - tanh(X)."""

    def kernel(self, x: Array) -> Array:
        return x - tanh(x)

    def backward(self, d_out: Array, x: Array) -> Array:
        return np.square(tanh(x)) * d_out


@operator("elu")
class Elu(Activation):
    """X where it is positive, and alpha * (exp(X) - 1) elsewhere."""

    alpha: float = 1.0

    def kernel(self, x: Array) -> Array:
        return expm1(x.clip(-np.inf, 0)) * self.alpha + x.clip(0, np.inf)

    def backward(self, d_out: Array, x: Array) -> Array:
        return (exp(x.clip(-np.inf, 0)) * self.alpha * (x <= 0) + (x > 0)) * d_out


@operator("selu")
class Selu(Elu):
    """scale * elu(X, alpha): Klambauer and others, 2017."""

    alpha: float = 1.6732632423543772
    scale: float = 1.0507009873554805

    def kernel(self, x: Array) -> Array:
        return super().kernel(x) * self.scale

    def backward(self, d_out: Array, x: Array) -> Array:
        return super().backward(d_out, x) * self.scale


@operator("swish")
class Swish(Activation):
    """X * sigmoid(beta * X)."""

    beta: float = 1.0

    def kernel(self, x: Array) -> Array:
        return sigmoid(x * self.beta) * x

    def backward(self, d_out: Array, x: Array) -> Array:
        scaled = x * self.beta
        gate = sigmoid(scaled)
        return ((1 - gate) * scaled + 1) * gate * d_out


@operator("mish")
class Mish(Activation):
    """X * tanh(softplus(X))."""

    def kernel(self, x: Array) -> Array:
        return tanh(softplus(x)) * x

    def backward(self, d_out: Array, x: Array) -> Array:
        gate = tanh(softplus(x))
        return ((1 - gate * gate) * sigmoid(x) * x + gate) * d_out


@operator("gelu")
class Gelu(Activation):
    """X times the chance that a standard normal number is below it, or with `approximate`, a tanh in its place."""

    approximate: bool = False

    def chance(self, x: Array) -> Array:
        if self.approximate:
            return sigmoid((x * x * _CUBIC + _LINEAR) * x)
        return normal_cdf(x)

    def kernel(self, x: Array) -> Array:
        return self.chance(x) * x

    def backward(self, d_out: Array, x: Array) -> Array:
        chance = self.chance(x)
        if self.approximate:
            density = (x * x * (3 * _CUBIC) + _LINEAR) * chance * (1 - chance)
        else:
            density = exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        return (density * x + chance) * d_out


@operator("softmax")
class Softmax(Op):
    """Probabilities along `axis`."""

    axis: int = -1

    def infer(self, x: VarType) -> VarType:
        axis_of(self.axis, x.rank)
        return floating(x)

    def kernel(self, x: Array) -> Array:
        out = x - extreme(x, (self.axis % x.ndim,))
        exp(out, out=out)
        out /= summed(out, (self.axis % x.ndim,))
        return out

    def backward(self, d_out: Array, out: Array) -> Array:
        return softmax_gradient(out, d_out, self.axis)


@operator("log_softmax")
class LogSoftmax(Softmax):
    """The logarithms of the probabilities along `axis`, which stay finite where those round to 0."""

    def kernel(self, x: Array) -> Array:
        return log_softmax(x, self.axis)

    def backward(self, d_out: Array, out: Array) -> Array:
        return d_out - exp(out) * summed(d_out, (self.axis % out.ndim,))
