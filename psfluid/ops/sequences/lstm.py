"""Long short-term memory."""

from dataclasses import replace

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import VarType
from psfluid.kernels.cells import USUAL_LSTM, lstm_cell, lstm_cell_gradient, parts
from psfluid.kernels.lstm import lstm, lstm_gradient, peephole_gradients
from psfluid.kernels.products import product
from psfluid.kernels.schedule import Schedule
from psfluid.kernels.sums import summed
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.sequences.levels import innermost
from psfluid.ops.sequences.steps import activation_code, require_shapes, scratch
from psfluid.ops.shapes import floating, same_dtype

NO_PEEPHOLES = (0, 0, 0)


@operator("lstm_unit", ("X", "CPrev"), ("H", "C"))
class LstmUnit(Op):
    """One step, from the sums of the gates: input, forget, output and candidate."""

    forget_bias: float = 0.0

    def infer(self, x: VarType, c_prev: VarType) -> tuple[VarType, VarType]:
        same_dtype(floating(x), c_prev)
        require(c_prev.rank == 2, "CPrev must be a matrix")
        require_shapes(X=(x, (c_prev.shape[0], c_prev.shape[1] and 4 * c_prev.shape[1])))
        return (replace(c_prev, lod_level=0),) * 2

    def cell(self, x: Array, c_prev: Array) -> tuple:
        require(x.shape[0] == c_prev.shape[0], f"X has {x.shape[0]} rows, but CPrev {c_prev.shape[0]}")
        i, f, o, g = parts(x, 4)
        return lstm_cell(USUAL_LSTM, (g, i, f + self.forget_bias, o), NO_PEEPHOLES, c_prev)

    def kernel(self, x: Array, c_prev: Array) -> tuple[Array, Array]:
        _, c, h = self.cell(x, c_prev)
        return h, c

    def backward(self, x: Array, c_prev: Array, d_h: Array | None, d_c: Array | None) -> tuple[Array, Array]:
        gates, c, _ = self.cell(x, c_prev)
        arriving = (0 if gradient is None else gradient for gradient in (d_h, d_c))
        (d_g, d_i, d_f, d_o), d_prev = lstm_cell_gradient(USUAL_LSTM, gates, NO_PEEPHOLES, c_prev, c, *arriving)
        return np.concatenate([d_i, d_f, d_o, d_g], 1), d_prev


@operator("lstm", ("Input", "H0?", "C0?", "Weight", "Bias"), ("Hidden", "Cell", "Gates"))
class Lstm(Op):
    """The states after each step of each sequence. The gates are candidate, input, forget and output.

    With `use_peepholes`, Bias goes on with the weights by which the last three gates see the cell.
    """

    sequences = ("Input", "Hidden")
    no_grad = ("Gates",)
    use_peepholes: bool = True
    is_reverse: bool = False
    gate_activation: str = "sigmoid"
    cell_activation: str = "tanh"
    candidate_activation: str = "tanh"

    def kinds(self) -> tuple[int, ...]:
        return tuple(map(activation_code, (self.gate_activation, self.cell_activation, self.candidate_activation)))

    def infer(
        self, input: VarType, h0: VarType | None, c0: VarType | None, weight: VarType, bias: VarType
    ) -> tuple[VarType, ...]:
        self.kinds()
        same_dtype(floating(input, "Input"), h0, c0, weight, bias)
        size = weight.shape[0] or 0
        require_shapes(
            Input=(input, (None, 4 * size)),
            H0=(h0, (None, size)),
            C0=(c0, (None, size)),
            Weight=(weight, (size, 4 * size)),
            Bias=(bias, (1, (7 if self.use_peepholes else 4) * size)),
        )
        state = replace(input, shape=(input.shape[0], size))
        return state, state, replace(input, lod_level=0)

    def kernel(
        self,
        input: LoDTensor,
        h0: Array | None,
        c0: Array | None,
        weight: Array,
        bias: Array,
        *,
        into: Array | None = None,
    ) -> tuple[LoDTensor, LoDTensor, Array]:
        schedule, gates = Schedule(innermost(input, "Input"), self.is_reverse), scratch(input.data, into)
        h, c = schedule.initial(h0, weight), schedule.initial(c0, weight)
        require(h.shape[1:] == c.shape[1:] == weight.shape[:1], "H0 and C0 must have a column for each row of Weight")
        hidden, cell = lstm(self.kinds(), schedule, gates, weight, _with_peepholes(bias, len(weight)), h, c)
        return LoDTensor(hidden, input.lod), LoDTensor(cell, input.lod), gates

    def backward(
        self,
        gates: Array,
        h0: Array | None,
        c0: Array | None,
        weight: Array,
        bias: Array,
        hidden: LoDTensor,
        cell: Array,
        d_hidden: Array | None,
        d_cell: Array | None,
        *,
        into: Array | None = None,
    ) -> tuple[Array | None, ...]:
        schedule, d_x = Schedule(hidden.lod[-1], self.is_reverse), scratch(gates, into)
        parameters = weight, _with_peepholes(bias, len(weight))
        d_hidden = np.zeros_like(cell) if d_hidden is None else d_hidden
        d_h, d_c = lstm_gradient(
            self.kinds(), schedule, d_x, *parameters, schedule.initial(c0, weight), cell, d_hidden, d_cell
        )
        d_bias = summed(d_x, (0,))
        if self.use_peepholes:
            d_bias = np.concatenate([d_bias, peephole_gradients(d_x, schedule.before(cell, c0), cell)], 1)
        d_weight = product(schedule.before(hidden.data, h0).T, d_x)
        d_h0, d_c0 = (None if given is None else schedule.unsorted(d) for given, d in ((h0, d_h), (c0, d_c)))
        return d_x, d_h0, d_c0, d_weight, d_bias


def _with_peepholes(bias: Array, size: int) -> Array:
    """The bias as `[7, size]`, its peepholes zero if it has none."""
    full = np.zeros(7 * size, bias.dtype, like=bias)
    full[: bias.size] = bias[0]
    return full.reshape(7, size)
