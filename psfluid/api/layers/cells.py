"""Recurrent cells, and running one over a padded batch."""

import copy
import itertools
from collections.abc import Callable
from typing import Any

from psfluid.api import nested, unique_name
from psfluid.api.layer import Layer, emit
from psfluid.api.layers.step_blocks import StaticRNN
from psfluid.api.param_attr import ParamAttr
from psfluid.api.sub_blocks import variable
from psfluid.api.variable import Variable

__all__ = ["GRUCell", "LSTMCell", "RNNCell", "rnn"]

Activation = Callable[[Variable], Variable]


class RNNCell:
    """One step of a recurrence. A subclass defines `call`, and `state_shape` unless it is always given states."""

    def call(self, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, Any]:
        """This step's outputs, and the next step's states."""
        raise NotImplementedError(f"{type(self).__name__} must define call")

    def __call__(self, inputs: Any, states: Any, **kwargs: Any) -> tuple[Any, Any]:
        return self.call(inputs, states, **kwargs)

    def get_initial_states(
        self, batch_ref: Any, shape: Any = None, dtype: Any = "float32", init_value: float = 0, batch_dim_idx: int = 0
    ) -> Any:
        """Constant states for as many examples as `batch_ref` has. `shape` and `dtype` may be nested as states are."""
        like = nested.flatten(batch_ref)[0]
        dtypes = itertools.cycle(nested.flatten(self.state_dtype if dtype is None else dtype))

        def filled(shape: Any) -> Any:
            if isinstance(shape, dict):
                return {key: filled(shape[key]) for key in sorted(shape)}
            dims = [shape] if isinstance(shape, int) else list(shape)
            if not all(isinstance(dim, int) for dim in dims):
                return getattr(shape, "_make", type(shape))(map(filled, shape))
            attrs = {"dtype": next(dtypes), "value": init_value, "input_dim_idx": batch_dim_idx}
            return emit("fill_constant_batch_size_like", like, shape=dims if dims[0] == -1 else [-1, *dims], **attrs)

        return filled(self.state_shape if shape is None else shape)

    @property
    def state_shape(self) -> Any:
        """The shape of each state, with or without a leading -1 for the batch."""
        raise NotImplementedError(f"{type(self).__name__} must define state_shape, or be given initial states")

    @property
    def state_dtype(self) -> Any:
        """The dtype of all states, or of each."""
        return "float32"


class _GatedCell(RNNCell):
    """Its parameters are made at the first call, and shared by the later ones."""

    def __init__(
        self,
        kind: str,
        hidden_size: int,
        param_attr: Any,
        bias_attr: Any,
        gate_activation: Activation | None,
        activation: Activation | None,
        dtype: Any,
    ) -> None:
        self.hidden_size, self._dtype, self._attrs = hidden_size, dtype, (param_attr, bias_attr)
        self._layer = Layer(kind, unique_name.generate(kind))
        self._gate = gate_activation or (lambda x: emit("sigmoid", x))
        self._activation = activation or (lambda x: emit("tanh", x))
        self._parameters: dict[str, list[Variable]] = {}

    @property
    def state_dtype(self) -> Any:
        return self._dtype

    def _project(self, inputs: Variable, hidden: Variable, parts: int, suffix: str = "") -> Variable:
        """An affine function of both, `parts` times as wide as the state. `suffix` tells several of them apart."""
        if suffix not in self._parameters:
            weight, bias = (copy.copy(ParamAttr.of(attr)) for attr in self._attrs)
            for attr in (weight, bias):
                attr.name = attr.name and attr.name + suffix
            rows, columns = variable(inputs, "inputs").shape[-1] + self.hidden_size, parts * self.hidden_size
            if inputs.shape[-1] < 0:
                raise ValueError(f"the last length of {inputs.name!r} must be known")
            self._parameters[suffix] = [
                self._layer.parameter(weight, [rows, columns], self._dtype),
                self._layer.parameter(bias, [columns], self._dtype, is_bias=True),
            ]
        w, b = self._parameters[suffix]
        return emit("elementwise_add", emit("matmul", emit("concat", [inputs, hidden], axis=1), w), b)


class GRUCell(_GatedCell):
    """A gated recurrent unit, `h = u * h + (1 - u) * c`. Its output is its state."""

    def __init__(
        self,
        hidden_size: int,
        param_attr: Any = None,
        bias_attr: Any = None,
        gate_activation: Activation | None = None,
        activation: Activation | None = None,
        dtype: Any = "float32",
        name: str = "GRUCell",
    ) -> None:
        super().__init__(f"{name}/BasicGRUUnit", hidden_size, param_attr, bias_attr, gate_activation, activation, dtype)

    def call(self, inputs: Variable, states: Variable) -> tuple[Variable, Variable]:  # type: ignore[override]
        reset, update = emit("split", self._gate(self._project(inputs, states, 2, "_gate")), axis=1, num=2)
        candidate = self._activation(self._project(inputs, reset * states, 1, "_candidate"))
        hidden = update * states + (1 - update) * candidate
        return hidden, hidden

    @property
    def state_shape(self) -> list[int]:
        return [self.hidden_size]


class LSTMCell(_GatedCell):
    """A long short-term memory, with gates in the order input, candidate, forget, output. Its states are [h, c]."""

    def __init__(
        self,
        hidden_size: int,
        param_attr: Any = None,
        bias_attr: Any = None,
        gate_activation: Activation | None = None,
        activation: Activation | None = None,
        forget_bias: float = 1.0,
        dtype: Any = "float32",
        name: str = "LSTMCell",
    ) -> None:
        super().__init__(
            f"{name}/BasicLSTMUnit", hidden_size, param_attr, bias_attr, gate_activation, activation, dtype
        )
        self._forget_bias = forget_bias

    def call(self, inputs: Variable, states: Any) -> tuple[Variable, list[Variable]]:  # type: ignore[override]
        hidden, cell = states
        keep, candidate, forget, show = emit("split", self._project(inputs, hidden, 4), axis=1, num=4)
        cell = cell * self._gate(forget + self._forget_bias) + self._gate(keep) * self._activation(candidate)
        hidden = self._activation(cell) * self._gate(show)
        return hidden, [hidden, cell]

    @property
    def state_shape(self) -> list[list[int]]:
        return [[self.hidden_size], [self.hidden_size]]


def rnn(
    cell: RNNCell,
    inputs: Any,
    initial_states: Any = None,
    sequence_length: Variable | None = None,
    time_major: bool = False,
    is_reverse: bool = False,
    **kwargs: Any,
) -> tuple[Any, Any]:
    """Run `cell` along the second axis of `inputs`, or the first if `time_major`. Returns all outputs and last states.

    Beyond an example's `sequence_length` its states stand still, but its outputs are whatever the cell gives.
    """

    def swapped(x: Variable) -> Variable:
        return x if time_major else emit("transpose", x, axis=[1, 0, *range(2, len(x.shape))])

    def directed(x: Variable) -> Variable:
        return emit("reverse", x, axis=[0]) if is_reverse else x

    def unless_ended(old: Variable, new: Variable) -> Variable:
        going = emit("cast", emit("less_than", position, lengths), out_dtype=new.dtype)
        return emit("elementwise_mul", new, going, axis=0) + emit("elementwise_mul", old, 1 - going, axis=0)

    if initial_states is None:
        own: dict[str, Any] = {"dtype": None} if isinstance(cell, _GatedCell) else {}
        initial_states = cell.get_initial_states(batch_ref=inputs, batch_dim_idx=int(time_major), **own)
    inputs = nested.map_structure(lambda x: directed(swapped(variable(x, "an input"))), inputs)
    if sequence_length is not None:
        lengths = emit("cast", sequence_length, out_dtype="int64")
        ones = emit("fill_constant_batch_size_like", nested.flatten(inputs)[0], shape=[-1], dtype="int64", value=1)
        positions = directed(emit("cumsum", ones, exclusive=True))
    loop = StaticRNN()
    with loop.step():
        step, states = nested.map_structure(loop.step_input, inputs), nested.map_structure(loop.memory, initial_states)
        olds = nested.flatten(states)
        outputs, states = cell.call(step, states, **kwargs)
        nested.require_alike(initial_states, states, "the states that a cell takes and returns")
        position = None if sequence_length is None else loop.step_input(positions)
        for old, new in zip(olds, nested.flatten(states), strict=True):
            loop.update_memory(old, new if position is None else unless_ended(old, new))
        loop.output(*nested.flatten(outputs))
    collected = (swapped(directed(output)) for output in nested.flatten(loop()))
    return nested.pack_as(outputs, collected), nested.pack_as(states, loop.last_memories)
