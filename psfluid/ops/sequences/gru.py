"""Gated recurrent units.

A `[D, 3D]` weight is not split by columns: its first 2 D D numbers are the gates' matrix, and the rest the candidate's.
"""

from dataclasses import replace

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import VarType
from psfluid.kernels.cells import ACTIVATIONS, SIGMOID, TANH, parts
from psfluid.kernels.gru import gru, gru_gradient, gru_step, gru_step_gradient, matrices
from psfluid.kernels.products import product
from psfluid.kernels.schedule import Schedule
from psfluid.kernels.sums import summed
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.sequences.levels import innermost
from psfluid.ops.sequences.steps import activation_code, require_shapes, scratch
from psfluid.ops.shapes import floating, same_dtype


class GruCell(Op):
    """`h = (1 - update) * h + update * candidate`, or with `origin_mode` the other way round."""

    origin_mode: bool = False

    def check(self, input: VarType, hidden: VarType | None, weight: VarType, bias: VarType | None) -> VarType:
        """The type of the hidden states."""
        same_dtype(floating(input, "Input"), hidden, weight, bias)
        size = weight.shape[0] or 0
        require_shapes(
            Input=(input, (None, 3 * size)),
            Weight=(weight, (size, 3 * size)),
            Bias=(bias, (1, 3 * size)),
            **{self.inputs[1].name: (hidden, (None, size))},
        )
        return replace(input, shape=(input.shape[0], size))

    def parameter_gradients(self, reset: Array, h: Array, d_sums: Array) -> tuple[Array, Array]:
        """The gradients of the weight and the bias, from the previous states of all steps, reset and not."""
        size = h.shape[1]
        blocks = product(h.T, d_sums[:, : 2 * size]), product(reset.T, d_sums[:, 2 * size :])
        d_weight = np.concatenate([block.reshape(-1) for block in blocks]).reshape(size, 3 * size)
        return d_weight, summed(d_sums, (0,))


@operator("gru_unit", ("Input", "HiddenPrev", "Weight", "Bias?"), ("Hidden", "ResetHiddenPrev", "Gate"))
class GruUnit(GruCell):
    """One step. Its activations are numbers: identity, sigmoid, tanh and relu, from 0."""

    activation: int = TANH
    gate_activation: int = SIGMOID

    def kinds(self) -> tuple[int, ...]:
        return self.gate_activation, self.activation, int(self.origin_mode)

    def infer(self, input: VarType, hidden_prev: VarType, weight: VarType, bias: VarType | None) -> tuple[VarType, ...]:
        require(all(0 <= kind < len(ACTIVATIONS) for kind in self.kinds()), "an activation's number is 0, 1, 2 or 3")
        hidden = replace(self.check(input, hidden_prev, weight, bias), lod_level=0)
        return hidden, hidden, replace(input, lod_level=0)

    def kernel(self, input: Array, hidden_prev: Array, weight: Array, bias: Array | None) -> tuple[Array, ...]:
        require(len(input) == len(hidden_prev), f"Input has {len(input)} rows, but HiddenPrev {len(hidden_prev)}")
        gates = input.copy() if bias is None else input + bias
        return *gru_step(self.kinds(), gates, hidden_prev, matrices(weight)), gates

    def backward(
        self,
        hidden_prev: Array,
        weight: Array,
        gate: Array,
        d_hidden: Array | None,
        d_reset_hidden_prev: Array | None,
        d_gate: Array | None,
    ) -> tuple[Array, ...]:
        d_sums = np.zeros_like(gate) if d_gate is None else d_gate.copy()
        d_next = np.zeros_like(hidden_prev) if d_hidden is None else d_hidden
        d_reset = 0 if d_reset_hidden_prev is None else d_reset_hidden_prev
        d_prev = gru_step_gradient(self.kinds(), gate, hidden_prev, matrices(weight), d_next, d_sums, d_reset)
        return d_sums, d_prev, *self.parameter_gradients(parts(gate, 3)[1] * hidden_prev, hidden_prev, d_sums)


@operator("gru", ("Input", "H0?", "Weight", "Bias?"), ("Hidden", "Gates"))
class Gru(GruCell):
    """The state after each step of each sequence."""

    sequences = ("Input", "Hidden")
    no_grad = ("Gates",)
    activation: str = "tanh"
    gate_activation: str = "sigmoid"
    is_reverse: bool = False

    def kinds(self) -> tuple[int, ...]:
        return activation_code(self.gate_activation), activation_code(self.activation), int(self.origin_mode)

    def infer(self, input: VarType, h0: VarType | None, weight: VarType, bias: VarType | None) -> tuple[VarType, ...]:
        self.kinds()
        return self.check(input, h0, weight, bias), replace(input, lod_level=0)

    def kernel(
        self, input: LoDTensor, h0: Array | None, weight: Array, bias: Array | None, *, into: Array | None = None
    ) -> tuple[LoDTensor, Array]:
        schedule, gates = Schedule(innermost(input, "Input"), self.is_reverse), scratch(input.data, into)
        if bias is not None:
            gates += bias
        return LoDTensor(gru(self.kinds(), schedule, gates, weight, schedule.initial(h0, weight)), input.lod), gates

    def backward(
        self,
        gates: Array,
        h0: Array | None,
        weight: Array,
        hidden: LoDTensor,
        d_hidden: Array,
        *,
        into: Array | None = None,
    ) -> tuple[Array | None, ...]:
        schedule, d_x = Schedule(hidden.lod[-1], self.is_reverse), scratch(gates, into)
        before = schedule.before(hidden.data, h0)
        reset = parts(gates, 3)[1] * before
        d_h = gru_gradient(self.kinds(), schedule, d_x, weight, before, d_hidden)
        return d_x, None if h0 is None else schedule.unsorted(d_h), *self.parameter_gradients(reset, before, d_x)
