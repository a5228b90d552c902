"""LSTMs and GRUs: over whole sequences, and one step at a time."""

from typing import Any

from psfluid.api.layer import Layer
from psfluid.api.layers.dense import fc
from psfluid.api.variable import Variable
from psfluid.ops.sequences.steps import activation_code

__all__ = ["dynamic_gru", "dynamic_lstm", "gru_unit", "lstm_unit"]


def dynamic_lstm(
    input: Variable,
    size: int,
    h_0: Variable | None = None,
    c_0: Variable | None = None,
    param_attr: Any = None,
    bias_attr: Any = None,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
    dtype: Any = "float32",
    name: str | None = None,
) -> tuple[Variable, Variable]:
    """The hidden state and the cell after each step. `size` is the input's width: four times theirs."""
    if bias_attr is False:
        raise ValueError("dynamic_lstm always has a bias, so bias_attr cannot be False")
    layer, width = Layer("lstm", name), size // 4
    weight = layer.parameter(param_attr, [width, 4 * width], dtype)
    bias = layer.parameter(bias_attr, [1, (7 if use_peepholes else 4) * width], dtype, is_bias=True)
    hidden, cell, _ = layer.emit(
        "lstm",
        *(input, h_0, c_0, weight, bias),
        use_peepholes=use_peepholes,
        is_reverse=is_reverse,
        gate_activation=gate_activation,
        cell_activation=cell_activation,
        candidate_activation=candidate_activation,
    )
    return hidden, cell


def lstm_unit(
    x_t: Variable,
    hidden_t_prev: Variable,
    cell_t_prev: Variable,
    forget_bias: float = 0.0,
    param_attr: Any = None,
    bias_attr: Any = None,
    name: str | None = None,
) -> tuple[Variable, Variable]:
    """The next hidden state and cell. The gates are an `fc` of the input and the previous hidden state."""
    layer = Layer("lstm_unit", name)
    if hidden_t_prev.shape[1:] != cell_t_prev.shape[1:] or len(cell_t_prev.shape) != 2:
        raise ValueError(f"the states must be matrices of one width, not {hidden_t_prev.shape} and {cell_t_prev.shape}")
    joined = Layer("concat").emit("concat", [x_t, hidden_t_prev], axis=1)
    sums = fc(joined, 4 * cell_t_prev.shape[1], param_attr=param_attr, bias_attr=bias_attr)
    return layer.emit("lstm_unit", sums, cell_t_prev, forget_bias=float(forget_bias))


def dynamic_gru(
    input: Variable,
    size: int,
    param_attr: Any = None,
    bias_attr: Any = None,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    candidate_activation: str = "tanh",
    h_0: Variable | None = None,
    origin_mode: bool = False,
) -> Variable:
    """The hidden state after each step. `size` is its width: a third of the input's."""
    layer = Layer("gru")
    return layer.emit(
        "gru",
        *(input, h_0, *_gru_parameters(layer, size, input, param_attr, bias_attr)),
        is_reverse=is_reverse,
        gate_activation=gate_activation,
        activation=candidate_activation,
        origin_mode=origin_mode,
    )[0]


def gru_unit(
    input: Variable,
    hidden: Variable,
    size: int,
    param_attr: Any = None,
    bias_attr: Any = None,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    origin_mode: bool = False,
) -> tuple[Variable, Variable, Variable]:
    """The next hidden state, the reset previous one, and the gates. `size` is the input's width: thrice the state's."""
    layer = Layer("gru_unit")
    return layer.emit(
        "gru_unit",
        *(input, hidden, *_gru_parameters(layer, size // 3, input, param_attr, bias_attr)),
        activation=activation_code(activation),
        gate_activation=activation_code(gate_activation),
        origin_mode=origin_mode,
    )


def _gru_parameters(
    layer: Layer, width: int, input: Variable, param_attr: Any, bias_attr: Any
) -> tuple[Variable, Variable | None]:
    weight = layer.parameter(param_attr, [width, 3 * width], input.dtype)
    return weight, None if bias_attr is False else layer.parameter(bias_attr, [1, 3 * width], input.dtype, is_bias=True)
