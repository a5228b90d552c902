"""Gated recurrent units.

A `[D, 3D]` weight is not split by columns: its first 2 D D numbers are the gates' matrix, and the rest the candidate's.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import VarType
from psfluid.kernels.cells import ACTIVATIONS, SIGMOID, TANH, activate, parts, through
from psfluid.kernels.segments import gathered
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.sequences.levels import innermost
from psfluid.ops.sequences.steps import Schedule, activation_code, require_shapes
from psfluid.ops.shapes import floating, same_dtype


def matrices(weight: Array) -> tuple[Array, Array]:
    """The `[D, 2D]` matrix of the update and reset gates, and the candidate's `[D, D]`."""
    size, flat = len(weight), weight.reshape(-1)
    return flat[: 2 * size * size].reshape(size, 2 * size), flat[2 * size * size :].reshape(size, size)


class GruCell(Op):
    """`h = (1 - update) * h + update * candidate`, or with `origin_mode` the other way round."""

    origin_mode: bool = False

    def kinds(self) -> tuple[int, int]:
        """The activations of the gates and of the candidate."""
        raise NotImplementedError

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

    def step(self, gates: Array, h: Array, weights: tuple[Array, Array]) -> Array:
        """The next state. `gates` comes as the input plus the bias, and is left as update, reset and candidate."""
        (gate, candidate), size = self.kinds(), h.shape[1]
        gates[:, : 2 * size] = activate(gate, gates[:, : 2 * size] + h @ weights[0])
        u, r, c = parts(gates, 3)
        c[...] = activate(candidate, c + (r * h) @ weights[1])
        return c + u * (h - c) if self.origin_mode else h + u * (c - h)

    def step_back(
        self, gates: Array, h: Array, weights: tuple[Array, Array], d_next: Array, d_gates: Array, d_reset: Any = 0
    ) -> Array:
        """The gradient of `h`. `d_gates` comes as that of the gates' other uses, and is left as that of their sums."""
        (gate, candidate), size = self.kinds(), h.shape[1]
        (u, r, c), (d_u, d_r, d_c) = parts(gates, 3), parts(d_gates, 3)
        updated = d_next * u
        d_h, d_new = (updated, d_next - updated) if self.origin_mode else (d_next - updated, updated)
        d_c[...] = through(candidate, c, d_c + d_new)
        d_reset = d_c @ weights[1].T + d_reset
        d_u[...] = through(gate, u, d_u + d_next * (h - c if self.origin_mode else c - h))
        d_r[...] = through(gate, r, d_r + d_reset * h)
        return d_h + d_reset * r + d_gates[:, : 2 * size] @ weights[0].T

    def parameter_gradients(self, gates: Array, h: Array, d_sums: Array) -> tuple[Array, Array]:
        """The gradients of the weight and the bias, from all steps at once."""
        size = h.shape[1]
        blocks = h.T @ d_sums[:, : 2 * size], (parts(gates, 3)[1] * h).T @ d_sums[:, 2 * size :]
        d_weight = np.concatenate([block.reshape(-1) for block in blocks]).reshape(size, 3 * size)
        return d_weight, d_sums.sum(0, keepdims=True)


@operator("gru_unit", ("Input", "HiddenPrev", "Weight", "Bias?"), ("Hidden", "ResetHiddenPrev", "Gate"))
class GruUnit(GruCell):
    """One step. Its activations are numbers: identity, sigmoid, tanh and relu, from 0."""

    activation: int = TANH
    gate_activation: int = SIGMOID

    def kinds(self) -> tuple[int, int]:
        return self.gate_activation, self.activation

    def infer(self, input: VarType, hidden_prev: VarType, weight: VarType, bias: VarType | None) -> tuple[VarType, ...]:
        require(all(0 <= kind < len(ACTIVATIONS) for kind in self.kinds()), "an activation's number is 0, 1, 2 or 3")
        hidden = replace(self.check(input, hidden_prev, weight, bias), lod_level=0)
        return hidden, hidden, replace(input, lod_level=0)

    def kernel(self, input: Array, hidden_prev: Array, weight: Array, bias: Array | None) -> tuple[Array, ...]:
        require(len(input) == len(hidden_prev), f"Input has {len(input)} rows, but HiddenPrev {len(hidden_prev)}")
        gates = input.copy() if bias is None else input + bias
        hidden = self.step(gates, hidden_prev, matrices(weight))
        return hidden, parts(gates, 3)[1] * hidden_prev, gates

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
        d_prev = self.step_back(gate, hidden_prev, matrices(weight), d_next, d_sums, d_reset)
        return d_sums, d_prev, *self.parameter_gradients(gate, hidden_prev, d_sums)


@operator("gru", ("Input", "H0?", "Weight", "Bias?"), ("Hidden", "BatchGate"))
class Gru(GruCell):
    """The state after each step of each sequence. BatchGate holds the gates, in the order in which they were made."""

    sequences = ("Input",)
    no_grad = ("BatchGate",)
    activation: str = "tanh"
    gate_activation: str = "sigmoid"
    is_reverse: bool = False

    def kinds(self) -> tuple[int, int]:
        return activation_code(self.gate_activation), activation_code(self.activation)

    def infer(self, input: VarType, h0: VarType | None, weight: VarType, bias: VarType | None) -> tuple[VarType, ...]:
        self.kinds()
        return self.check(input, h0, weight, bias), replace(input, lod_level=0)

    def kernel(self, input: LoDTensor, h0: Array | None, weight: Array, bias: Array | None) -> tuple[LoDTensor, Array]:
        schedule, weights = Schedule(innermost(input, "Input"), self.is_reverse), matrices(weight)
        gates, h = gathered(input.data, schedule.rows), schedule.initial(h0, weight, "H0")
        if bias is not None:
            gates += bias
        states = np.empty((len(gates), len(weight)), gates.dtype, like=gates)
        for step in schedule.steps:
            states[step] = h = self.step(gates[step], h[: step.stop - step.start], weights)
        return LoDTensor(gathered(states, schedule.places()), input.lod), gates

    def backward(
        self, input: LoDTensor, h0: Array | None, weight: Array, hidden: Array, batch_gate: Array, d_hidden: Array
    ) -> tuple[Array, ...]:
        schedule, weights = Schedule(input.lod[-1], self.is_reverse), matrices(weight)
        before, d_states = gathered(schedule.before(hidden, h0), schedule.rows), gathered(d_hidden, schedule.rows)
        d_sums, d_h = np.zeros_like(batch_gate), schedule.initial(None, weight, "H0")
        for step in reversed(schedule.steps):
            carried = d_h[: step.stop - step.start]
            carried[...] = self.step_back(
                batch_gate[step], before[step], weights, carried + d_states[step], d_sums[step]
            )
        d_input = gathered(d_sums, schedule.places())
        return d_input, schedule.unsorted(d_h), *self.parameter_gradients(batch_gate, before, d_sums)
