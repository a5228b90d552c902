"""The arithmetic of recurrent cells. Each formula runs on whole arrays, and on single numbers in a compiled loop."""

import math
from typing import Any

import numba
import numpy as np
from numba.extending import overload, register_jitable

from psfluid.ir.tensors import Array
from psfluid.kernels.device import to_device
from psfluid.kernels.jit import compiled
from psfluid.kernels.segments import compilable

ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu")
"""A formula takes an activation as its index here."""
IDENTITY, SIGMOID, TANH, RELU = range(4)

# Python's floats would make a compiled loop compute in float64.
ZERO, HALF, ONE, SATURATED = map(np.float32, (0, 0.5, 1, 9))
# A minimax fit of tanh(x) / x up to SATURATED, in powers of x * x, lowest first.
NUMERATOR = tuple(map(np.float32, (1, 0.133840224, 0.00349904612, 2.06620873e-05, 1.34209666e-08)))
DENOMINATOR = tuple(map(np.float32, (1, 0.467173439, 0.0258903966, 0.000329112027, 7.80519752e-07)))

formula = register_jitable(error_model="numpy", fastmath={"contract"}, forceinline=True)


def tanh(x: Any) -> Any:
    """NumPy's on arrays. In a compiled loop, on float32, a ratio of polynomials, which vectorizes as libm's does not."""
    return np.tanh(x)


@overload(tanh, jit_options={"error_model": "numpy", "fastmath": {"contract"}, "forceinline": True})
def _compiled_tanh(x: Any) -> Any:
    def rational(x: Any) -> Any:
        x = SATURATED if x > SATURATED else x
        x = -SATURATED if x < -SATURATED else x
        s, p, q = x * x, NUMERATOR, DENOMINATOR
        top = p[0] + s * (p[1] + s * (p[2] + s * (p[3] + s * p[4])))
        return x * top / (q[0] + s * (q[1] + s * (q[2] + s * (q[3] + s * q[4]))))

    def exact(x: Any) -> Any:
        return math.tanh(x)

    return rational if x == numba.float32 else exact


@formula
def activate(kind: int, x: Any) -> Any:
    """The activation numbered `kind`."""
    if kind == SIGMOID or kind == TANH:  # noqa: SIM109
        scale = HALF if kind == SIGMOID else ONE
        return tanh(x * scale) * scale + (ONE - scale)
    return np.maximum(x, ZERO) if kind == RELU else x


@formula
def through(kind: int, out: Any, d_out: Any) -> Any:
    """The gradient of an activation's input, from its output and that output's gradient."""
    if kind == SIGMOID or kind == TANH:  # noqa: SIM109
        return d_out * (ONE - out) * (out if kind == SIGMOID else ONE + out)
    return d_out * (out > ZERO) if kind == RELU else d_out


@formula
def lstm_cell(kinds: Any, sums: Any, peepholes: Any, c_prev: Any) -> Any:
    """The gates (candidate, input, forget, output), the cell and the hidden state, from the gates' weighted sums.

    `kinds` are the activations of the gates, the cell and the candidate.
    """
    g = activate(kinds[2], sums[0])
    i = activate(kinds[0], sums[1] + peepholes[0] * c_prev)
    f = activate(kinds[0], sums[2] + peepholes[1] * c_prev)
    c = g * i + f * c_prev
    o = activate(kinds[0], sums[3] + peepholes[2] * c)
    return (g, i, f, o), c, o * activate(kinds[1], c)


@formula
def lstm_cell_gradient(kinds: Any, gates: Any, peepholes: Any, c_prev: Any, c: Any, d_h: Any, d_c: Any) -> Any:
    """The gradients of the four sums and of the previous cell."""
    g, i, f, o = gates
    squashed = activate(kinds[1], c)
    d_o = through(kinds[0], o, d_h * squashed)
    d_c = d_c + through(kinds[1], squashed, d_h * o) + d_o * peepholes[2]
    d_i, d_f = through(kinds[0], i, d_c * g), through(kinds[0], f, d_c * c_prev)
    return (through(kinds[2], g, d_c * i), d_i, d_f, d_o), d_c * f + d_i * peepholes[0] + d_f * peepholes[1]


def parts(x: Array, count: int) -> list[Array]:
    """The columns of a matrix, in `count` equal blocks."""
    width = x.shape[1] // count
    return [x[:, k * width : (k + 1) * width] for k in range(count)]


def lstm_step(kinds: tuple, rows: np.ndarray, inputs: tuple, state: tuple, outputs: tuple) -> None:
    """Advance the first `len(rows)` sequences by one step, which reads and writes these rows.

    `inputs` is the input and the `[7, D]` bias and peepholes. `state` has a row for each sequence: the hidden state
    times the weight, then the hidden state and the cell, which are updated. `outputs` is hidden, cell and gates.
    """
    if compilable(state[0]):
        return _lstm_step(kinds, rows, *inputs, *state, *outputs)
    (x, bias), (product, h, c), at = inputs, (part[: len(rows)] for part in state), to_device(rows, state[0])
    sums = parts(x[at] + product + bias[:4].reshape(-1), 4)
    gates, c[...], h[...] = lstm_cell(kinds, sums, bias[4:], c)
    outputs[0][at], outputs[1][at], outputs[2][at] = h, c, np.concatenate(gates, 1)


def lstm_step_back(kinds: tuple, rows: np.ndarray, saved: tuple, d_outputs: tuple, state: tuple, d_x: Array) -> None:
    """Undo `lstm_step`, and write the gradient of these rows of the input.

    `saved` is the bias and each row's gates, previous cell and cell. `d_outputs` is the gradients of hidden and cell,
    the second with no rows if it is zero. `state` is, for each sequence, the gradients of the sums, the hidden state
    and the cell; the first and the last are updated.
    """
    if compilable(d_x):
        return _lstm_step_back(kinds, rows, *saved, *d_outputs, *state, d_x)
    (bias, gates, before, cell), (d_hidden, d_cell), at = saved, d_outputs, to_device(rows, d_x)
    d_sums, d_h, d_c = (part[: len(rows)] for part in state)
    arriving = d_h + d_hidden[at], d_c + d_cell[at] if len(d_cell) else d_c
    each, d_c[...] = lstm_cell_gradient(kinds, parts(gates[at], 4), bias[4:], before[at], cell[at], *arriving)
    d_x[at] = d_sums[...] = np.concatenate(each, 1)


@compiled
def _lstm_step(
    kinds: tuple,
    rows: np.ndarray,
    x: np.ndarray,
    bias: np.ndarray,
    product: np.ndarray,
    h: np.ndarray,
    c: np.ndarray,
    hidden: np.ndarray,
    cell: np.ndarray,
    gates: np.ndarray,
) -> None:
    size, offset = h.shape[1], bias.reshape(-1)
    for s in range(len(rows)):
        row = np.uint64(rows[s])
        for j in range(4 * size):
            product[s, j] += x[row, j] + offset[j]
        sums, out = product[s].reshape(4, size), gates[row].reshape(4, size)
        for j in range(size):
            each, peepholes = (sums[0, j], sums[1, j], sums[2, j], sums[3, j]), (bias[4, j], bias[5, j], bias[6, j])
            (out[0, j], out[1, j], out[2, j], out[3, j]), c[s, j], h[s, j] = lstm_cell(kinds, each, peepholes, c[s, j])
        for j in range(size):
            hidden[row, j], cell[row, j] = h[s, j], c[s, j]


@compiled
def _lstm_step_back(
    kinds: tuple,
    rows: np.ndarray,
    bias: np.ndarray,
    gates: np.ndarray,
    before: np.ndarray,
    cell: np.ndarray,
    d_hidden: np.ndarray,
    d_cell: np.ndarray,
    d_sums: np.ndarray,
    d_h: np.ndarray,
    d_c: np.ndarray,
    d_x: np.ndarray,
) -> None:
    size = d_h.shape[1]
    for s in range(len(rows)):
        row = np.uint64(rows[s])
        for j in range(size if len(d_cell) else 0):
            d_c[s, j] += d_cell[row, j]
        for j in range(size):
            d_h[s, j] += d_hidden[row, j]
        kept, out = gates[row].reshape(4, size), d_sums[s].reshape(4, size)
        for j in range(size):
            each, peepholes = (kept[0, j], kept[1, j], kept[2, j], kept[3, j]), (bias[4, j], bias[5, j], bias[6, j])
            (out[0, j], out[1, j], out[2, j], out[3, j]), d_c[s, j] = lstm_cell_gradient(
                kinds, each, peepholes, before[row, j], cell[row, j], d_h[s, j], d_c[s, j]
            )
        for j in range(4 * size):
            d_x[row, j] = d_sums[s, j]
