"""The optimizers' updates. Each is one formula, which dense tensors, table rows and every device share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from psfluid.ir.tensors import Array, SelectedRows
from psfluid.ir.types import Kind, VarType, fits
from psfluid.kernels.device import number, to_host
from psfluid.kernels.rows import merged
from psfluid.kernels.update import Formula, update_all, update_rows
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import floating, same_dtype
from psfluid.ops.values import plain
from psfluid.tables.hashed import HashTable
from psfluid.tables.table import Table

State = Any
"""A parameter, or optimizer state of the same shape: an array or a column of a hash table."""


class Update(Op):
    """Takes Param, Grad, LearningRate and then its state, and returns Param and that state after one step."""

    differentiable = False
    pointwise = True
    idles_at_zero: ClassVar[bool] = False  # whether a zero gradient changes nothing

    def infer(self, param: VarType, grad: VarType, rate: VarType, *state: VarType) -> Any:
        same_dtype(floating(param, "Param"), grad)
        require(fits(param.shape, grad.shape), "Param and Grad must have the same shape")
        require(param.kind is not Kind.TABLE or grad.kind is Kind.ROWS, "a hash table needs a sparse gradient")
        require(rate.size in (1, None), "LearningRate must be one number")
        return (param, *state) if state else param

    def apply(self, formula: Formula, grad: Any, state: Sequence[State], *numbers: Any, lazy: bool = False) -> None:
        """Run `formula` in place. A sparse gradient gives the dense result, unless `lazy` or on a hash table."""
        param = state[0]
        if isinstance(param, Table):
            writable = all(isinstance(column, HashTable) and column.store is state[0].store for column in state)
            require(writable, "this table is read-only or has lost its optimizer state: train it with fluid.train")
            grad = merged(grad)
            slots = state[0].store.insert(grad.rows)
            matrices = [column.matrix for column in state]
            update_rows(formula, matrices, slots, to_host(grad.values), [_host_number(n) for n in numbers])
        elif isinstance(grad, SelectedRows) and (lazy or self.idles_at_zero):
            require(grad.height == len(param), "Param and Grad must have the same shape")
            grad = merged(grad)
            update_rows(formula, state, grad.rows, grad.values, numbers)
        else:
            update_all(formula, state, plain(grad), numbers)


def _host_number(value: Any) -> float:
    return value if isinstance(value, int | float) else to_host(value).item()


def update(type: str, *state: str, scalars: tuple[str, ...] = ()) -> Any:
    """Register an `Update` with these slots of state shaped like the parameter, and these of one number."""
    written = ("Param", *state, *scalars)

    def register(cls: Any) -> Any:
        cls.consumes, cls.raw = ("Param", *state), ("Param", "Grad", *state)
        outputs = [f"{slot}Out" for slot in written] if len(written) > 1 else ["Out"]
        return operator(type, ("Param", "Grad", "LearningRate", *written[1:]), outputs)(cls)

    return register


def sgd(grad: Any, param: Any, rate: Any) -> tuple[Any]:
    return (param - rate * grad,)


@update("sgd")
class Sgd(Update):
    idles_at_zero = True

    def kernel(self, param: State, grad: Any, rate: Array) -> State:
        self.apply(sgd, grad, [param], number(rate))
        return param


def momentum(grad: Any, param: Any, velocity: Any, rate: Any, mu: Any) -> tuple[Any, Any]:
    velocity = mu * velocity + grad
    return param - rate * velocity, velocity


def nesterov(grad: Any, param: Any, velocity: Any, rate: Any, mu: Any) -> tuple[Any, Any]:
    velocity = mu * velocity + grad
    return param - rate * (grad + mu * velocity), velocity


@update("momentum", "Velocity")
class Momentum(Update):
    """Sutskever and others, 2013."""

    mu: float = 0.9
    use_nesterov: bool = False

    def kernel(self, param: State, grad: Any, rate: Array, velocity: State) -> tuple[State, State]:
        self.apply(nesterov if self.use_nesterov else momentum, grad, [param, velocity], number(rate), self.mu)
        return param, velocity


def adagrad(grad: Any, param: Any, moment: Any, rate: Any, epsilon: Any) -> tuple[Any, Any]:
    moment = moment + grad * grad
    return param - rate * grad / (np.sqrt(moment) + epsilon), moment


@update("adagrad", "Moment")
class Adagrad(Update):
    """Duchi, Hazan and Singer, 2011."""

    idles_at_zero = True
    epsilon: float = 1e-6

    def kernel(self, param: State, grad: Any, rate: Array, moment: State) -> tuple[State, State]:
        self.apply(adagrad, grad, [param, moment], number(rate), self.epsilon)
        return param, moment


def adam(
    grad: Any, param: Any, mean: Any, square: Any, rate: Any, rest1: Any, rest2: Any, epsilon: Any
) -> tuple[Any, Any, Any]:
    """`rest1` and `rest2` are 1 - beta1 and 1 - beta2."""
    mean = mean + rest1 * (grad - mean)
    square = square + rest2 * (grad * grad - square)
    return param - rate * mean / (np.sqrt(square) + epsilon), mean, square


@update("adam", "Moment1", "Moment2", scalars=("Beta1Pow", "Beta2Pow"))
class Adam(Update):
    """Kingma and Ba, 2015, with the bias correction folded into the rate as at the end of their section 2."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    lazy_mode: bool = False

    def kernel(
        self, param: State, grad: Any, rate: Array, mean: State, square: State, power1: Array, power2: Array
    ) -> tuple[State, State, State, Array, Array]:
        corrected = number(rate) * (1 - number(power2)) ** 0.5 / (1 - number(power1))
        numbers = corrected, 1 - self.beta1, 1 - self.beta2, self.epsilon
        self.apply(adam, grad, [param, mean, square], *numbers, lazy=self.lazy_mode)
        return param, mean, square, power1 * self.beta1, power2 * self.beta2
