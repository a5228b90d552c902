"""Stacks of GRU or LSTM layers over a padded batch, which `fluid.contrib.layers` exports."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from psfluid.api import layers, nested
from psfluid.api.layers.cells import Activation, GRUCell, LSTMCell, RNNCell, rnn
from psfluid.api.param_attr import ParamAttr
from psfluid.api.variable import Variable


def basic_gru(
    input: Variable,
    init_hidden: Variable | None,
    hidden_size: int,
    num_layers: int = 1,
    sequence_length: Variable | None = None,
    dropout_prob: float | None = 0.0,
    bidirectional: bool = False,
    batch_first: bool = True,
    param_attr: Any = None,
    bias_attr: Any = None,
    gate_activation: Activation | None = None,
    activation: Activation | None = None,
    dtype: Any = "float32",
    name: str = "basic_gru",
) -> tuple[Variable, ...]:
    """The top layer's outputs, and the last states: `[num_layers * directions, batch, hidden_size]`, as the first are.

    Each direction is a stack of its own. Beyond an example's `sequence_length`, states and outputs stand still.
    """

    def cell(index: int, reverse: bool) -> RNNCell:
        attrs = _attrs(param_attr, bias_attr, index, reverse)
        return GRUCell(hidden_size, *attrs, gate_activation, activation, dtype, _name(name, index, reverse))

    stacks = _stacks(cell, num_layers, bidirectional, dropout_prob, "downgrade_in_infer")
    return _run(stacks, input, [init_hidden], hidden_size, sequence_length, batch_first)


def basic_lstm(
    input: Variable,
    init_hidden: Variable | None,
    init_cell: Variable | None,
    hidden_size: int,
    num_layers: int = 1,
    sequence_length: Variable | None = None,
    dropout_prob: float | None = 0.0,
    bidirectional: bool = False,
    batch_first: bool = True,
    param_attr: Any = None,
    bias_attr: Any = None,
    gate_activation: Activation | None = None,
    activation: Activation | None = None,
    forget_bias: float = 1.0,
    dtype: Any = "float32",
    name: str = "basic_lstm",
) -> tuple[Variable, ...]:
    """As `basic_gru`, with the last cells as a third result."""

    def cell(index: int, reverse: bool) -> RNNCell:
        weight, bias = _attrs(param_attr, bias_attr, index, reverse)
        if reverse and not bias.name:
            bias = ParamAttr.of(param_attr)  # as in Fluid, whose saved models name this bias so
        options = gate_activation, activation, forget_bias, dtype, _name(name, index, reverse)
        return LSTMCell(hidden_size, weight, bias, *options)

    stacks = _stacks(cell, num_layers, bidirectional, dropout_prob, "upscale_in_train")
    return _run(stacks, input, [init_hidden, init_cell], hidden_size, sequence_length, batch_first)


def _name(name: str, index: int, reverse: bool) -> str:
    return f"{name}{'_reverse' if reverse else ''}_layers_{index}"


def _attrs(param_attr: Any, bias_attr: Any, index: int, reverse: bool) -> tuple[ParamAttr, ParamAttr]:
    weight, bias = (
        replace(attr, name=attr.name and f"{attr.name}_{'bw' if reverse else 'fw'}_{letter}_{index}")
        for attr, letter in zip(map(ParamAttr.of, (param_attr, bias_attr)), "wb", strict=True)
    )
    return weight, bias


@dataclass
class _Stack(RNNCell):
    """One step of every layer. It takes `[x]`, or `[x, going]` where `going` is 0 for an example that has ended."""

    cells: list[RNNCell]
    dropout_prob: float | None
    dropout_implementation: str

    def call(self, inputs: Any, states: Any, **kwargs: Any) -> tuple[Variable, list[Any]]:
        (x, *masks), news = inputs, []
        for cell, olds in zip(self.cells, states, strict=True):
            new = nested.flatten(cell(x, olds if len(olds) > 1 else olds[0])[1])
            for going in masks:
                new = [
                    layers.elementwise_mul(now, going, axis=0) + layers.elementwise_mul(old, 1 - going, axis=0)
                    for now, old in zip(new, olds, strict=True)
                ]
            news.append(new)
            x = new[0]
            if self.dropout_prob:
                x = layers.dropout(x, self.dropout_prob, dropout_implementation=self.dropout_implementation)
        return x, news


def _stacks(cell: Callable[[int, bool], RNNCell], depth: int, bidirectional: bool, *dropout: Any) -> list[_Stack]:
    directions = (False, True) if bidirectional else (False,)
    return [_Stack([cell(index, reverse) for index in range(depth)], *dropout) for reverse in directions]


def _run(
    stacks: list[_Stack], x: Variable, firsts: list[Any], width: int, lengths: Variable | None, batch_first: bool
) -> tuple[Variable, ...]:
    depth, inputs = len(stacks[0].cells), [x]
    if lengths is not None:
        going = layers.sequence_mask(lengths, layers.shape(x)[int(batch_first)], x.dtype)
        inputs.append(going if batch_first else layers.transpose(going, [1, 0]))

    def first(given: Variable | None, index: int, direction: int) -> Variable:
        if given is None:
            return layers.fill_constant_batch_size_like(x, [-1, width], x.dtype, 0, int(not batch_first))
        return layers.reshape(given, [depth, len(stacks), -1, width])[index, direction]

    outputs, lasts = [], []
    for direction, stack in enumerate(stacks):
        states = [[first(given, index, direction) for given in firsts] for index in range(depth)]
        output, last = rnn(stack, inputs, states, time_major=not batch_first, is_reverse=bool(direction))
        outputs.append(output)
        lasts.append(last)
    by_layer = [last[index] for index in range(depth) for last in lasts]
    return layers.concat(outputs, axis=2), *(layers.stack(list(part)) for part in zip(*by_layer, strict=True))
