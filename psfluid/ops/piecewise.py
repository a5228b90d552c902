"""Activations that are made of straight or quadratic pieces."""

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import VarType
from psfluid.ops.activations import Activation, Curved
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import operator, require


class Clamp(Activation):
    """X, held between two bounds. No gradient passes at either."""

    def bounds(self) -> tuple[float, float]:
        raise NotImplementedError

    def infer(self, x: VarType) -> VarType:
        low, high = self.bounds()
        require(low <= high, f"its lower bound, {low}, is above its upper bound, {high}")
        return x

    def kernel(self, x: Array, *, into: Array | None = None) -> Array:
        if x.dtype.kind != "f":
            limits = np.iinfo(x.dtype)
            low, high = (int(min(max(n, limits.min), limits.max)) for n in self.bounds())
            return x.clip(low, high)
        return x.clip(*self.bounds(), out=into)

    def backward(self, d_out: Array, out: Array, *, into: Array | None = None) -> Array:
        low, high = self.bounds()
        return np.multiply(d_out, (out > low) & (out < high), out=into)


@operator("clip")
class Clip(Clamp):
    min: float
    max: float

    def bounds(self) -> tuple[float, float]:
        return self.min, self.max


@operator("brelu")
class BoundedRelu(Clamp):
    t_min: float = 0.0
    t_max: float = 24.0

    def bounds(self) -> tuple[float, float]:
        return self.t_min, self.t_max


@operator("relu6")
class Relu6(Clamp):
    threshold: float = 6.0

    def bounds(self) -> tuple[float, float]:
        return 0.0, self.threshold


@operator("leaky_relu")
class LeakyRelu(Curved):
    """max(X, alpha * X)."""

    alpha: float = 0.02

    def kernel(self, x: Array) -> Array:
        out = x * self.alpha
        return np.maximum(x, out, out=out)

    def backward(self, d_out: Array, x: Array) -> Array:
        whole = x > 0 if self.alpha <= 1 else x < 0
        return (~whole * x.dtype.type(self.alpha) + whole) * d_out

    def curvature(self, b: Builder, seen: Var) -> None:
        return None


@operator("hard_sigmoid")
class HardSigmoid(Activation):
    """slope * X + offset, held between 0 and 1."""

    slope: float = 0.2
    offset: float = 0.5

    def kernel(self, x: Array) -> Array:
        out = x * self.slope + self.offset
        return out.clip(0, 1, out=out)

    def backward(self, d_out: Array, out: Array) -> Array:
        return d_out * ((out > 0) & (out < 1)) * self.slope


@operator("hard_swish")
class HardSwish(Activation):
    """X * clip(X + offset, 0, threshold) / scale."""

    threshold: float = 6.0
    scale: float = 6.0
    offset: float = 3.0

    def gate(self, x: Array) -> Array:
        return (x + self.offset).clip(0, self.threshold)

    def kernel(self, x: Array) -> Array:
        return self.gate(x) * x / self.scale

    def backward(self, d_out: Array, x: Array) -> Array:
        gate = self.gate(x)
        return (x * ((gate > 0) & (gate < self.threshold)) + gate) * d_out / self.scale


@operator("thresholded_relu")
class ThresholdedRelu(Activation):
    """X where it is above `threshold`, and 0 elsewhere."""

    threshold: float = 1.0

    def kernel(self, x: Array) -> Array:
        return np.maximum(x, self.threshold) * (x > self.threshold)

    def backward(self, d_out: Array, x: Array) -> Array:
        return d_out * (x > self.threshold)


@operator("hard_shrink")
class HardShrink(Activation):
    """X where |X| is above `threshold`, and 0 elsewhere."""

    threshold: float = 0.5

    def kernel(self, x: Array) -> Array:
        return x * (np.abs(x) > self.threshold)

    def backward(self, d_out: Array, x: Array) -> Array:
        return d_out * (np.abs(x) > self.threshold)


@operator("softshrink")
class SoftShrink(HardShrink):
    """X, moved towards 0 by `threshold` but never past it."""

    def kernel(self, x: Array) -> Array:
        return x - x.clip(-self.threshold, self.threshold)
