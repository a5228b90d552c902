"""What all optimizers share: adding the backward pass, clipping, weight decay, state and updates to a Program."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar

from psfluid.api import unique_name
from psfluid.api.backward import append_backward
from psfluid.api.clip import GradientClipBase, Pairs, clipped
from psfluid.api.initializer import Constant
from psfluid.api.layer import create_state
from psfluid.api.program import (
    Operator,
    Program,
    default_main_program,
    default_startup_program,
    device_guard,
    program_guard,
)
from psfluid.api.regularizer import WeightDecayRegularizer
from psfluid.api.variable import Variable
from psfluid.ir.program import Role
from psfluid.ir.types import Kind
from psfluid.ops.definition import definition

Names = Iterable[Variable | str] | None


class Optimizer:
    """A subclass names its operator, and gives that operator's attributes and the starting values of its state."""

    type: ClassVar[str]
    _suffixes: ClassVar[Mapping[str, str]] = {}  # by input slot, where Fluid does not name the state after it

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
        self._learning_rate, self._name = learning_rate, name
        self._parameter_list = None if parameter_list is None else list(parameter_list)
        self.regularization = _checked(regularization, WeightDecayRegularizer, "regularization")
        self._grad_clip = _checked(grad_clip, GradientClipBase, "grad_clip")
        self._attrs: dict[str, Any] = {}
        self._settings: dict[str, Variable] = {}  # by input slot, the Variables that take the place of attributes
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
        """Clip the gradients, add weight decay and update each parameter, by its own optimizer if it has one."""
        program = default_main_program()
        program.startup = default_startup_program()
        pairs = sorted(((p, g) for p, g in params_grads if g is not None), key=lambda pair: pair[0].name)
        owners = {p.name: _setting(p, "optimizer", Optimizer) or self for p, _ in pairs}
        clips = {
            p.name: owners[p.name]._grad_clip or self._grad_clip or _setting(p, "gradient_clip_attr", GradientClipBase)
            for p, _ in pairs
        }
        updates = []
        with program.role_guard(Role.OPTIMIZE):
            for parameter, gradient in clipped(pairs, clips):
                with device_guard(parameter.desc.device):
                    updates.append(owners[parameter.name]._update(parameter, gradient))
        return updates

    def get_opti_var_name_list(self) -> list[str]:
        """The names of the state that it keeps for the parameters."""
        return [name for key, name in self._state_names.items() if key != "learning_rate"]

    def _update(self, parameter: Variable, gradient: Variable) -> Operator:
        return self._append(self.type, parameter, self._decayed(parameter, gradient), self._rate(parameter))

    def _decayed(self, parameter: Variable, gradient: Variable) -> Variable:
        decay = _setting(parameter, "regularizer", WeightDecayRegularizer) or self.regularization
        return decay.added_to(gradient, parameter, self._attrs.get("lazy_mode", False)) if decay else gradient

    def _rate(self, parameter: Variable) -> Variable:
        factor = parameter.optimize_attr["learning_rate"]
        if isinstance(factor, Variable):  # as in Fluid, this is the rate itself
            return factor
        return self._global_learning_rate() if factor == 1 else self._global_learning_rate() * factor

    def _global_learning_rate(self) -> Variable:
        if isinstance(self._learning_rate, Variable):
            return self._learning_rate
        with device_guard(None):  # it belongs to no one parameter
            return self._state("learning_rate", [1], "float32", float(self._learning_rate))

    def _append(self, type: str, parameter: Variable, gradient: Variable, rate: Variable) -> Operator:
        """Add an `Update`, and its state."""
        op, state = definition(type), self._accumulators(type, parameter)
        inputs = {"Param": parameter, "Grad": gradient, "LearningRate": rate, **state, **self._settings}
        outputs = {slot.name: var for slot, var in zip(op.outputs, [parameter, *state.values()], strict=True)}
        attrs = {name: value for name, value in self._attrs.items() if name in op.attributes}
        return default_main_program().current_block().append_op(type, inputs, outputs, attrs)

    def _accumulators(self, type: str, parameter: Variable) -> dict[str, Variable]:
        """The state that an `Update` keeps for `parameter`, by slot."""
        op, state = definition(type), {}
        for slot in (slot for slot in op.inputs[3:] if not slot.optional):
            large = slot.name in op.consumes
            suffix = self._suffixes.get(slot.name, slot.argument) + ("" if large else "_acc")
            state[slot.name] = self._state(
                "_".join(filter(None, [parameter.name, self._name, suffix])),
                self._shape(slot.name, parameter) if large else [1],
                parameter.dtype,
                self._initial.get(slot.name, 0.0),
                parameter if large and parameter.desc.type.kind is Kind.TABLE else None,
            )
        return state

    def _shape(self, slot: str, parameter: Variable) -> Sequence[int]:
        return parameter.shape

    def _state(
        self, key: str, shape: Sequence[int], dtype: Any, value: float, beside: Variable | None = None
    ) -> Variable:
        if key not in self._state_names:
            self._state_names[key] = unique_name.generate(key)
        return create_state(self._state_names[key], shape, dtype, Constant(value), beside=beside)


def fractions(**rates: Any) -> dict[str, float]:
    """Decay rates, once each is known to be a number from 0 up to but not including 1."""
    for name, rate in rates.items():
        if isinstance(rate, Variable):
            raise NotImplementedError(f"psfluid does not support a Variable as {name}: give a number")
        if not (isinstance(rate, Real) and 0 <= float(rate) < 1):
            raise ValueError(f"{name} must be at least 0 and below 1, not {rate!r}")
    return {name: float(rate) for name, rate in rates.items()}


def _checked(value: Any, kind: type, what: str) -> Any:
    if not (value is None or isinstance(value, kind)):
        raise TypeError(f"{what} must be an instance of {kind.__name__}, not {value!r}")
    return value


def _setting(parameter: Variable, name: str, kind: type) -> Any:
    return _checked(getattr(parameter, name, None), kind, f"the {name} of {parameter.name!r}")
