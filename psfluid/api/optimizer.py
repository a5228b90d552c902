"""The optimizers. Each names its update, and gives that its attributes and the starting values of its state.

A sparse gradient gives the result that a dense one would. A hash table's untouched rows stand still.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from psfluid.api.clip import is_sparse
from psfluid.api.layer import emit
from psfluid.api.minimizing import Names, Optimizer, fractions
from psfluid.api.moving_average import ExponentialMovingAverage as ExponentialMovingAverage
from psfluid.api.program import Operator
from psfluid.api.variable import Variable
from psfluid.ir.types import Kind


class SGD(Optimizer):
    """Plain gradient descent."""

    type = "sgd"


class Momentum(Optimizer):
    """Gradient descent with a velocity, Nesterov's if asked."""

    type = "momentum"

    def __init__(
        self,
        learning_rate: float | Variable,
        momentum: float,
        parameter_list: Names = None,
        use_nesterov: bool = False,
        regularization: Any = None,
        grad_clip: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._attrs = {"mu": momentum, "use_nesterov": use_nesterov}


class Adagrad(Optimizer):
    """Steps that shrink with each weight's summed squared gradients."""

    type = "adagrad"

    def __init__(
        self,
        learning_rate: float | Variable,
        epsilon: float = 1e-6,
        parameter_list: Names = None,
        regularization: Any = None,
        grad_clip: Any = None,
        name: str | None = None,
        initial_accumulator_value: float = 0.0,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._attrs = {"epsilon": epsilon}
        self._initial = dict.fromkeys(("Moment", "RowMoment"), initial_accumulator_value)


class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row of a table, which nearly halves the table's memory.

    A table is a parameter with a sparse gradient. Servers cut the others anywhere, so those get plain Adagrad.
    """

    def _update(self, parameter: Variable, gradient: Variable) -> Operator:
        type = "rowwise_adagrad" if is_sparse(gradient) else self.type
        return self._append(type, parameter, self._decayed(parameter, gradient), self._rate(parameter))

    def _shape(self, slot: str, parameter: Variable) -> Sequence[int]:
        return (parameter.shape[0], 1) if slot == "RowMoment" else parameter.shape


class Adam(Optimizer):
    """Steps by running means of the gradient and of its square. With `lazy_mode`, untouched rows stand still.

    As in Fluid, the bias correction of a beta that is a Variable starts from that beta's default.
    """

    type = "adam"

    def __init__(
        self,
        learning_rate: float | Variable = 0.001,
        beta1: float | Variable = 0.9,
        beta2: float | Variable = 0.999,
        epsilon: float = 1e-8,
        parameter_list: Names = None,
        regularization: Any = None,
        grad_clip: Any = None,
        name: str | None = None,
        lazy_mode: bool = False,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        if isinstance(beta1, Variable):
            self._settings["Beta1Tensor"], beta1 = beta1, 0.9
        if isinstance(beta2, Variable):
            self._settings["Beta2Tensor"], beta2 = beta2, 0.999
        self._attrs = {**fractions(beta1=beta1, beta2=beta2), "epsilon": epsilon, "lazy_mode": lazy_mode}
        self._initial = {"Beta1Pow": beta1, "Beta2Pow": beta2}


class Adamax(Optimizer):
    """Adam with a decaying maximum of the gradient in place of its root mean square."""

    type = "adamax"

    def __init__(
        self,
        learning_rate: float | Variable = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        parameter_list: Names = None,
        regularization: Any = None,
        grad_clip: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._attrs = {**fractions(beta1=beta1, beta2=beta2), "epsilon": epsilon}
        self._initial = {"Beta1Pow": beta1}


class DecayedAdagrad(Optimizer):
    """Adagrad that forgets old gradients."""

    type = "decayed_adagrad"

    def __init__(
        self,
        learning_rate: float | Variable,
        decay: float = 0.95,
        epsilon: float = 1e-6,
        parameter_list: Names = None,
        regularization: Any = None,
        grad_clip: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._attrs = {**fractions(decay=decay), "epsilon": epsilon}


class Adadelta(Optimizer):
    """Steps that are scaled by the size of earlier ones. As in Fluid, the learning rate has no effect."""

    type = "adadelta"
    _suffixes: ClassVar[Mapping[str, str]] = {
        "AvgSquaredGrad": "_avg_squared_grad",
        "AvgSquaredUpdate": "_avg_squared_update",
    }

    def __init__(
        self,
        learning_rate: float | Variable,
        epsilon: float = 1e-6,
        rho: float = 0.95,
        parameter_list: Names = None,
        regularization: Any = None,
        grad_clip: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._attrs = {**fractions(rho=rho), "epsilon": epsilon}


class RMSProp(Optimizer):
    """Steps that are divided by the gradient's running root mean square, or if `centered`, its deviation."""

    type = "rmsprop"
    _suffixes: ClassVar[Mapping[str, str]] = {"Moment": "momentum"}

    def __init__(
        self,
        learning_rate: float | Variable,
        rho: float = 0.95,
        epsilon: float = 1e-6,
        momentum: float = 0.0,
        centered: bool = False,
        parameter_list: Names = None,
        regularization: Any = None,
        grad_clip: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._attrs = {
            "decay": fractions(rho=rho)["rho"],
            "epsilon": epsilon,
            "momentum": momentum,
            "centered": centered,
        }


class Ftrl(Optimizer):
    """Follow the regularized leader: `l1` sets the weights that matter little to exactly zero."""

    type = "ftrl"

    def __init__(
        self,
        learning_rate: float | Variable,
        l1: float = 0.0,
        l2: float = 0.0,
        lr_power: float = -0.5,
        parameter_list: Names = None,
        regularization: Any = None,
        grad_clip: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        if min(l1, l2, -lr_power) < 0:
            raise ValueError(f"l1 ({l1}) and l2 ({l2}) cannot be negative, nor lr_power ({lr_power}) positive")
        self._attrs = {"l1": l1, "l2": l2, "lr_power": lr_power}


class Lamb(Adam):
    """Steps in Adam's direction, each as long as the learning rate times the parameter's own norm."""

    type = "lamb"

    def __init__(
        self,
        learning_rate: float | Variable = 0.001,
        lamb_weight_decay: float = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        parameter_list: Names = None,
        regularization: Any = None,
        grad_clip: Any = None,
        exclude_from_weight_decay_fn: Callable[[Variable], bool] | None = None,
        name: str | None = None,
    ) -> None:
        beta1, beta2 = fractions(beta1=beta1, beta2=beta2).values()
        super().__init__(learning_rate, beta1, beta2, epsilon, parameter_list, regularization, grad_clip, name)
        self._weight_decay, self._excluded = lamb_weight_decay, exclude_from_weight_decay_fn

    def _update(self, parameter: Variable, gradient: Variable) -> Operator:
        if parameter.desc.type.kind is Kind.TABLE:
            raise ValueError(
                f"Lamb needs the norm of all of {parameter.name!r}, which a hash table does not have: "
                "give the table a number of rows, or another optimizer with ParamAttr(optimizer=...)"
            )
        state = self._accumulators(Adam.type, parameter)  # Fluid's checkpoints hold the powers too, unused
        mean, square = state["Moment1"], state["Moment2"]
        direction, _, _ = emit(
            "lamb_direction",
            *(parameter, self._decayed(parameter, gradient), mean, square),
            out={"Moment1Out": mean, "Moment2Out": square},
            weight_decay=0.0 if self._excluded and self._excluded(parameter) else self._weight_decay,
            **{name: self._attrs[name] for name in ("beta1", "beta2", "epsilon")},
        )
        trust = emit("trust_ratio", emit("squared_l2_norm", parameter), emit("squared_l2_norm", direction))
        return self._append(SGD.type, parameter, direction, trust * self._rate(parameter))


SGDOptimizer, MomentumOptimizer, AdagradOptimizer, RowwiseAdagradOptimizer = SGD, Momentum, Adagrad, RowwiseAdagrad
AdamOptimizer, AdamaxOptimizer, DecayedAdagradOptimizer, AdadeltaOptimizer = Adam, Adamax, DecayedAdagrad, Adadelta
RMSPropOptimizer, FtrlOptimizer, LambOptimizer = RMSProp, Ftrl, Lamb
