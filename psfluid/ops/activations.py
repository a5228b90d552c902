"""Functions of one tensor. Each is `X -> Out`, so that any layer's `act` can name any of them."""

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import VarType
from psfluid.ops.definition import Op, operator
from psfluid.ops.shapes import axis_of, floating


class Activation(Op):
    """A function of each element of a float tensor. Gradients use Out where they can, which frees X early."""

    pointwise = True

    def infer(self, x: VarType) -> VarType:
        return floating(x)


def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)), without overflow and accurate in both tails."""
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def softmax_gradient(out: Array, d_out: Array, axis: int) -> Array:
    return (d_out - (d_out * out).sum(axis, keepdims=True)) * out


@operator("relu")
class Relu(Activation):
    def kernel(self, x: Array, *, into: Array | None = None) -> Array:
        return np.maximum(x, 0, out=into)

    def backward(self, d_out: Array, out: Array, *, into: Array | None = None) -> Array:
        return np.multiply(d_out, out > 0, out=into)


@operator("sigmoid")
class Sigmoid(Activation):
    def kernel(self, x: Array) -> Array:
        return sigmoid(x)

    def backward(self, d_out: Array, out: Array) -> Array:
        return d_out * out * (1 - out)


@operator("tanh")
class Tanh(Activation):
    def kernel(self, x: Array, *, into: Array | None = None) -> Array:
        return np.tanh(x, out=into)

    def backward(self, d_out: Array, out: Array) -> Array:
        return d_out * (1 - out * out)


@operator("square")
class Square(Activation):
    def infer(self, x: VarType) -> VarType:
        return x

    def kernel(self, x: Array) -> Array:
        return x * x

    def backward(self, d_out: Array, x: Array) -> Array:
        return 2 * d_out * x


@operator("softmax")
class Softmax(Op):
    axis: int = -1

    def infer(self, x: VarType) -> VarType:
        axis_of(self.axis, x.rank)
        return floating(x)

    def kernel(self, x: Array) -> Array:
        out = np.exp(x - x.max(self.axis, keepdims=True))
        out /= out.sum(self.axis, keepdims=True)
        return out

    def backward(self, d_out: Array, out: Array) -> Array:
        return softmax_gradient(out, d_out, self.axis)
