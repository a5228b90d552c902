"""The parts of the updates that reach every weight, and so are not for hash tables: Lamb's, and a moving average."""

from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import VarType
from psfluid.kernels.device import number
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import floating, same_dtype, same_shape
from psfluid.ops.updates import Update


def lamb(
    grad: Any, param: Any, mean: Any, square: Any, rest1: Any, rest2: Any, epsilon: Any, weight_decay: Any
) -> tuple[Any, Any, Any]:
    mean = mean + rest1 * (grad - mean)
    square = square + rest2 * (grad * grad - square)
    return mean / (np.sqrt(square) + epsilon) + weight_decay * param, mean, square


@operator("lamb_direction", ("Param", "Grad", "Moment1", "Moment2"), ("Direction", "Moment1Out", "Moment2Out"))
class LambDirection(Update):
    """The step of You and others, 2019, before it is given its length. There is no bias correction."""

    consumes = ("Moment1", "Moment2")
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-6
    weight_decay: float = 0.01

    def infer(self, param: VarType, *others: VarType) -> Any:
        return (_alike(param, *others),) * 3

    def kernel(self, param: Array, grad: Array, mean: Array, square: Array) -> tuple[Array, Array, Array]:
        state = param.copy(), mean, square  # the formula turns the copy into the direction
        self.apply(lamb, grad, state, 1 - self.beta1, 1 - self.beta2, self.epsilon, self.weight_decay)
        return state


@operator("trust_ratio", ("X", "Y"))
class TrustRatio(Op):
    """The ratio of two norms, given their squares, or 1 if either is zero."""

    differentiable = False
    pointwise = True

    def infer(self, x: VarType, y: VarType) -> VarType:
        return _alike(x, y)

    def kernel(self, x: Array, y: Array) -> Array:
        either_zero = (x == 0) | (y == 0)
        return np.sqrt(np.where(either_zero, 1, x)) / np.sqrt(np.where(either_zero, 1, y))


def moving_average(param: Any, average: Any, rest: Any) -> tuple[Any]:
    return (average + rest * (param - average),)


@operator("moving_average", ("Param", "Decay", "Average"))
class MovingAverage(Update):
    """`Decay * Average + (1 - Decay) * Param`."""

    consumes = ("Average",)

    def infer(self, param: VarType, decay: VarType, *state: VarType) -> VarType:
        require(decay.size in (1, None), "Decay must be one number")
        return _alike(param, *state)

    def kernel(self, param: Array, decay: Array, average: Array) -> Array:
        self.apply(moving_average, param, [average], 1 - number(decay))
        return average


def _alike(*types: VarType) -> VarType:
    same_dtype(*types)
    same_shape(*(type.shape for type in types))
    return floating(types[0], "its inputs")
