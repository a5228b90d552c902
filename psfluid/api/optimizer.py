"""Optimizers: each adds the backward pass, its state and one update per parameter to a Program."""

from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, ClassVar

from psfluid.api import unique_name
from psfluid.api.backward import append_backward
from psfluid.api.initializer import Constant
from psfluid.api.layer import create_state
from psfluid.api.program import Operator, Program, default_main_program, default_startup_program, program_guard
from psfluid.api.variable import Variable
from psfluid.ir.program import Role
from psfluid.ir.types import Kind
from psfluid.ops.definition import definition

Pairs = list[tuple[Variable, Variable]]
Names = Iterable[Variable | str] | None


class Optimizer:
    """A subclass names its operator, and gives that operator's attributes and the starting values of its state."""

    type: ClassVar[str]

    def __init__(
        self,
        learning_rate: float | Variable,
        parameter_list: Names = None,
        regularization: Any = None,
        grad_clip: Any = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(learning_rate, Real | Variable):
            raise TypeError(f"the learning rate must be a number or a Variable, not {learning_rate!r}")
        self._learning_rate, self._parameter_list, self._name = learning_rate, parameter_list, name
        self.regularization, self._grad_clip = regularization, grad_clip
        self._attrs: dict[str, Any] = {}
        self._initial: dict[str, float] = {}  # by input slot; state that is not listed starts at zero
        self._state_names: dict[str, str] = {}  # the same in every Program that this optimizer is added to

    def minimize(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Names = None,
        no_grad_set: Names = None,
    ) -> tuple[list[Operator], Pairs]:
        """Make each run of the loss's Program one training step. Returns the updates, and (parameter, gradient)s."""
        pairs = self.backward(loss, startup_program, parameter_list, no_grad_set)
        return self.apply_optimize(loss, startup_program, pairs), pairs

    def backward(
        self,
        loss: Variable,
        startup_program: Program | None = None,
        parameter_list: Names = None,
        no_grad_set: Names = None,
        callbacks: Any = None,
    ) -> Pairs:
        """The first half of `minimize`."""
        return append_backward(loss, parameter_list or self._parameter_list, no_grad_set, callbacks)

    def apply_optimize(self, loss: Variable, startup_program: Program | None, params_grads: Pairs) -> list[Operator]:
        """The second half of `minimize`."""
        with program_guard(loss.block.program, startup_program):
            return self.apply_gradients(params_grads)

    def apply_gradients(self, params_grads: Sequence[tuple[Variable, Variable | None]]) -> list[Operator]:
        """Add the update of each parameter to the default Programs."""
        if self.regularization or self._grad_clip:
            raise NotImplementedError("psfluid does not support regularization and grad_clip")
        program = default_main_program()
        program.startup = default_startup_program()
        pairs = sorted(((p, g) for p, g in params_grads if g is not None), key=lambda pair: pair[0].name)
        with program.role_guard(Role.OPTIMIZE):
            return [self._update(parameter, gradient) for parameter, gradient in pairs]

    def _global_learning_rate(self) -> Variable:
        if isinstance(self._learning_rate, Variable):
            return self._learning_rate
        return self._state("learning_rate", [1], "float32", float(self._learning_rate))

    def _state(
        self, key: str, shape: Sequence[int], dtype: Any, value: float, beside: Variable | None = None
    ) -> Variable:
        if key not in self._state_names:
            self._state_names[key] = unique_name.generate(key)
        return create_state(self._state_names[key], shape, dtype, Constant(value), beside=beside)

    def _update(self, parameter: Variable, gradient: Variable) -> Operator:
        op = definition(self.type)
        rate, factor = self._global_learning_rate(), parameter.optimize_attr["learning_rate"]
        state = {"Param": parameter}
        for slot in op.inputs[3:]:
            elementwise = slot.name in op.consumes
            key = "_".join(filter(None, [self._name, parameter.name, slot.argument, None if elementwise else "acc"]))
            beside = parameter if elementwise and parameter.desc.type.kind is Kind.TABLE else None
            shape = parameter.shape if elementwise else [1]
            state[slot.name] = self._state(key, shape, parameter.dtype, self._initial.get(slot.name, 0.0), beside)
        inputs = {**state, "Grad": gradient, "LearningRate": rate if factor == 1 else rate * factor}
        outputs = {slot.name: var for slot, var in zip(op.outputs, state.values(), strict=True)}
        return default_main_program().current_block().append_op(self.type, inputs, outputs, self._attrs)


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
        self._attrs, self._initial = {"epsilon": epsilon}, {"Moment": initial_accumulator_value}


class Adam(Optimizer):
    """Steps by running means of the gradient and of its square. With `lazy_mode`, untouched rows stand still."""

    type = "adam"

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
        lazy_mode: bool = False,
    ) -> None:
        super().__init__(learning_rate, parameter_list, regularization, grad_clip, name)
        self._attrs = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon, "lazy_mode": lazy_mode}
        self._initial = {"Beta1Pow": beta1, "Beta2Pow": beta2}


SGDOptimizer, MomentumOptimizer, AdagradOptimizer, AdamOptimizer = SGD, Momentum, Adagrad, Adam
