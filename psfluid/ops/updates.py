"""The optimizers' updates. Each is one formula, which dense tensors, table rows and every device share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from psfluid.ir.tensors import Array, SelectedRows
from psfluid.ir.types import Kind, VarType, fits
from psfluid.kernels.blend import Blend
from psfluid.kernels.cuda_fusion import at_once
from psfluid.kernels.device import number, to_host
from psfluid.kernels.rows import merged, take_rows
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

    @property
    def spares_other_rows(self) -> bool:
        """Whether a sparse gradient changes only its own rows of a sized table."""
        return self.idles_at_zero or getattr(self, "lazy_mode", False)

    def infer(self, param: VarType, grad: VarType, rate: VarType, *state: VarType) -> Any:
        same_dtype(floating(param, "Param"), grad)
        require(fits(param.shape, grad.shape), "Param and Grad must have the same shape")
        require(param.kind is not Kind.TABLE or grad.kind is Kind.ROWS, "a hash table needs a sparse gradient")
        require(rate.size in (1, None), "LearningRate must be one number")
        return (param, *state[: len(self.outputs) - 1]) if state else param

    def apply(self, formula: Formula, grad: Any, state: Sequence[State], *numbers: Any, lazy: bool = False) -> None:
        """Run `formula` in place. A sparse gradient gives the dense result, unless `lazy` or on a hash table."""
        if type(grad) is np.ndarray or type(grad) is Blend:
            update_all(formula, state, grad, numbers)
        elif isinstance(state[0], Table) or (isinstance(grad, SelectedRows) and (lazy or self.idles_at_zero)):
            update_rows(formula, *touched(grad, state), numbers)
        else:
            update_all(formula, state, plain(grad), numbers)


def touched(grad: SelectedRows, state: Sequence[State]) -> tuple[Sequence[Array], np.ndarray, Array]:
    """The matrices that hold `state`, their distinct rows that `grad` has, and its values for those, beside them."""
    grad, param = merged(grad), state[0]
    if not isinstance(param, Table):
        require(grad.height == len(param), "Param and Grad must have the same shape")
        return state, grad.rows, grad.values
    writable = all(isinstance(column, HashTable) and column.store is state[0].store for column in state)
    require(writable, "this table is read-only or has lost its optimizer state: train it with fluid.train")
    slots, values = state[0].learning(
        grad.rows, grad.values if isinstance(grad.values, Blend) else to_host(grad.values)
    )
    return [column.matrix for column in state], slots, values


def update(type: str, *state: str, scalars: tuple[str, ...] = (), settings: tuple[str, ...] = ()) -> Any:
    """Register an `Update` with these slots of state shaped like the parameter, and these of one number.

    `settings` are optional inputs that take the place of attributes.
    """
    written = ("Param", *state, *scalars)

    def register(cls: Any) -> Any:
        cls.consumes, cls.raw = ("Param", *state), ("Param", "Grad", *state)
        cls.blends = vars(cls).get("blends", ("Grad",))
        outputs = [f"{slot}Out" for slot in written] if len(written) > 1 else ["Out"]
        return operator(
            type, ("Param", "Grad", "LearningRate", *written[1:], *(f"{slot}?" for slot in settings)), outputs
        )(cls)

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


def adam_schedule(rate: Array, power1: Array, power2: Array, beta1: Any, beta2: Any) -> tuple[Any, Array, Array]:
    """The corrected rate, and the next powers."""
    return number(rate) * (1 - number(power2)) ** 0.5 / (1 - number(power1)), power1 * beta1, power2 * beta2


@update("adam", "Moment1", "Moment2", scalars=("Beta1Pow", "Beta2Pow"), settings=("Beta1Tensor", "Beta2Tensor"))
class Adam(Update):
    """Kingma and Ba, 2015, with the bias correction folded into the rate as at the end of their section 2."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    lazy_mode: bool = False

    def kernel(
        self,
        param: State,
        grad: Any,
        rate: Array,
        mean: State,
        square: State,
        power1: Array,
        power2: Array,
        given1: Array | None = None,
        given2: Array | None = None,
    ) -> tuple[State, State, State, Array, Array]:
        beta1 = self.beta1 if given1 is None else number(given1)
        beta2 = self.beta2 if given2 is None else number(given2)
        corrected, power1, power2 = at_once(adam_schedule, rate, power1, power2, beta1, beta2)
        numbers = corrected, 1 - beta1, 1 - beta2, self.epsilon
        self.apply(adam, grad, [param, mean, square], *numbers, lazy=self.lazy_mode)
        return param, mean, square, power1, power2


def adamax(
    grad: Any, param: Any, mean: Any, peak: Any, rate: Any, rest1: Any, beta2: Any, epsilon: Any
) -> tuple[Any, Any, Any]:
    mean = mean + rest1 * (grad - mean)
    peak = np.maximum(np.abs(grad), beta2 * peak + epsilon)
    return param - rate * mean / peak, mean, peak


def adamax_schedule(rate: Array, power: Array, beta1: float) -> tuple[Any, Array]:
    """The corrected rate, and the next power."""
    return number(rate) / (1 - number(power)), power * beta1


@update("adamax", "Moment", "InfNorm", scalars=("Beta1Pow",))
class Adamax(Update):
    """Section 7 of Kingma and Ba, 2015."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def kernel(
        self, param: State, grad: Any, rate: Array, mean: State, peak: State, power: Array
    ) -> tuple[State, State, State, Array]:
        corrected, power = at_once(adamax_schedule, rate, power, self.beta1)
        self.apply(adamax, grad, [param, mean, peak], corrected, 1 - self.beta1, self.beta2, self.epsilon)
        return param, mean, peak, power


def decayed_adagrad(grad: Any, param: Any, square: Any, rate: Any, rest: Any, epsilon: Any) -> tuple[Any, Any]:
    square = square + rest * (grad * grad - square)
    return param - rate * grad / (np.sqrt(square) + epsilon), square


@update("decayed_adagrad", "Moment")
class DecayedAdagrad(Update):
    """Adagrad with a running mean in place of the sum."""

    decay: float = 0.95
    epsilon: float = 1e-6

    def kernel(self, param: State, grad: Any, rate: Array, square: State) -> tuple[State, State]:
        self.apply(decayed_adagrad, grad, [param, square], number(rate), 1 - self.decay, self.epsilon)
        return param, square


def adadelta(grad: Any, param: Any, square: Any, step_square: Any, rest: Any, epsilon: Any) -> tuple[Any, Any, Any]:
    square = square + rest * (grad * grad - square)
    step_square = step_square + rest * (grad * grad * (step_square + epsilon) / (square + epsilon) - step_square)
    return param - grad * np.sqrt((step_square + epsilon) / (square + epsilon)), square, step_square


@update("adadelta", "AvgSquaredGrad", "AvgSquaredUpdate")
class Adadelta(Update):
    """Zeiler, 2012, but as in Fluid the step reads AvgSquaredUpdate after its update. It has no use for the rate."""

    rho: float = 0.95
    epsilon: float = 1e-6

    def kernel(self, param: State, grad: Any, rate: Array, *squares: State) -> tuple[State, ...]:
        self.apply(adadelta, grad, [param, *squares], 1 - self.rho, self.epsilon)
        return param, *squares


def rmsprop(
    grad: Any, param: Any, step: Any, square: Any, mean: Any, rate: Any, rest: Any, centre: Any, mu: Any, epsilon: Any
) -> tuple[Any, Any, Any, Any]:
    """`centre` is `rest`, or 0 to keep the mean at zero."""
    square = square + rest * (grad * grad - square)
    mean = mean + centre * (grad - mean)
    variance = np.maximum(square - mean * mean + epsilon, epsilon)  # rounding can take the difference below zero
    step = mu * step + rate * grad / np.sqrt(variance)
    return param - step, step, square, mean


@update("rmsprop", "Moment", "MeanSquare", "MeanGrad")
class RmsProp(Update):
    """Tieleman and Hinton, 2012, or `centered` as in Graves, 2013."""

    decay: float = 0.95
    epsilon: float = 1e-6
    momentum: float = 0.0
    centered: bool = False

    def kernel(self, param: State, grad: Any, rate: Array, *state: State) -> tuple[State, ...]:
        rest = 1 - self.decay
        numbers = number(rate), rest, rest * self.centered, self.momentum, self.epsilon
        self.apply(rmsprop, grad, [param, *state], *numbers)
        return param, *state


def leader(
    grad: Any, param: Any, linear: Any, old: Any, new: Any, rate: Any, l1: Any, l2: Any, least: Any
) -> tuple[Any, Any]:
    """Ftrl's weight and linear term, as the divisor of the rate goes from `old` to `new`.

    `least` spares a weight that has had no gradient the division of zero by zero.
    """
    linear = linear + grad - (new - old) / rate * param
    shrunk = np.minimum(np.maximum(linear, -l1), l1) - linear
    return shrunk / np.maximum(new / rate + l2 + l2, least), linear


def ftrl(
    grad: Any, param: Any, square: Any, linear: Any, rate: Any, l1: Any, l2: Any, least: Any, power: Any
) -> tuple[Any, Any, Any]:
    total = square + grad * grad
    param, linear = leader(grad, param, linear, square**power, total**power, rate, l1, l2, least)
    return param, total, linear


def ftrl_by_roots(
    grad: Any, param: Any, square: Any, linear: Any, rate: Any, l1: Any, l2: Any, least: Any, power: Any
) -> tuple[Any, Any, Any]:
    """The usual power of 0.5: square roots vectorize, and powers do not."""
    total = square + grad * grad
    param, linear = leader(grad, param, linear, np.sqrt(square), np.sqrt(total), rate, l1, l2, least)
    return param, total, linear


@update("ftrl", "Squared", "Linear")
class Ftrl(Update):
    """McMahan and others, 2013, with the penalty `l1 * |w| + l2 * w**2`. At a rate of 0 it learns nothing."""

    l1: float = 0.0
    l2: float = 0.0
    lr_power: float = -0.5

    def kernel(self, param: State, grad: Any, rate: Array, square: State, linear: State) -> tuple[State, State, State]:
        if not to_host(rate).item():  # the formula divides by it
            return param, square, linear
        formula = ftrl_by_roots if self.lr_power == -0.5 else ftrl
        self.apply(formula, grad, [param, square, linear], number(rate), self.l1, self.l2, 1e-12, -self.lr_power)
        return param, square, linear


def accumulate(amount: Any, total: Any) -> tuple[Any]:
    return (total + amount,)


@update("rowwise_adagrad", "RowMoment")
class RowwiseAdagrad(Update):
    """Adagrad on a table, summing for each row the mean of its squared gradients. A slice must be of whole rows."""

    idles_at_zero = True
    blends = ()
    epsilon: float = 1e-6

    def infer(self, param: VarType, grad: VarType, rate: VarType, *state: VarType) -> Any:
        require(param.rank == 2 and fits(state[0].shape, (param.shape[0], 1)), "RowMoment must be one number per row")
        return super().infer(param, grad, rate, *state)

    def kernel(self, param: State, grad: Any, rate: Array, moment: State) -> tuple[State, State]:
        if not isinstance(grad, SelectedRows):
            grad = SelectedRows(np.arange(len(param)), plain(grad), len(param), distinct=True)
        (weights, sums), rows, values = touched(grad, [param, moment])
        update_rows(accumulate, [sums], rows, np.einsum("ij,ij->i", values, values)[:, None] / values.shape[1], ())
        update_rows(sgd, [weights], rows, values / (np.sqrt(take_rows(sums, rows)) + self.epsilon), [number(rate)])
        return param, moment
