"""The arithmetic of recurrent cells. Each formula runs on whole arrays, and on single numbers in a compiled loop."""

import functools
import math
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.jit import inlined, numba, overload

ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu")
"""A formula takes an activation as its index here."""
IDENTITY, SIGMOID, TANH, RELU = range(4)
USUAL_LSTM, USUAL_GRU = (SIGMOID, TANH, TANH), (SIGMOID, TANH, 0)
"""The default `kinds`. A loop is given None for them, and so is compiled with them as constants, free of choices."""

# Python's floats would make a compiled loop compute in float64.
ZERO, HALF, ONE, SATURATED = map(np.float32, (0, 0.5, 1, 9))
# A minimax fit of tanh(x) / x up to SATURATED, in powers of x * x, lowest first.
NUMERATOR = tuple(map(np.float32, (1, 0.133840224, 0.00349904612, 2.06620873e-05, 1.34209666e-08)))
DENOMINATOR = tuple(map(np.float32, (1, 0.467173439, 0.0258903966, 0.000329112027, 7.80519752e-07)))

_FAST_MATH = {"contract"}
formula = functools.partial(inlined, error_model="numpy", fastmath=_FAST_MATH)


def tanh(x: Any) -> Any:
    """NumPy's on arrays. In a compiled loop on float32, a ratio of polynomials: libm's does not vectorize."""
    return np.tanh(x)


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


overload(tanh, _compiled_tanh, error_model="numpy", fastmath=_FAST_MATH)


@formula
def activate(kind: int, x: Any) -> Any:
    """The activation numbered `kind`."""
    if SIGMOID <= kind <= TANH:
        scale = HALF if kind == SIGMOID else ONE
        return tanh(x * scale) * scale + (ONE - scale)
    return np.maximum(x, ZERO) if kind == RELU else x


@formula
def through(kind: int, out: Any, d_out: Any) -> Any:
    """The gradient of an activation's input, from its output and that output's gradient."""
    if SIGMOID <= kind <= TANH:
        return d_out * (ONE - out) * (out if kind == SIGMOID else ONE + out)
    return d_out * np.sign(out) if kind == RELU else d_out


@formula
def lstm_memory(kinds: Any, sums: Any, peepholes: Any, c_prev: Any) -> Any:
    """The first half of `lstm_cell`: the candidate, the input and forget gates, and the cell."""
    g = activate(kinds[2], sums[0])
    i = activate(kinds[0], sums[1] + peepholes[0] * c_prev)
    f = activate(kinds[0], sums[2] + peepholes[1] * c_prev)
    return g, i, f, g * i + f * c_prev


@formula
def lstm_output(kinds: Any, total: Any, peephole: Any, c: Any) -> Any:
    """The second half: the output gate and the hidden state."""
    o = activate(kinds[0], total + peephole * c)
    return o, o * activate(kinds[1], c)


@formula
def lstm_cell(kinds: Any, sums: Any, peepholes: Any, c_prev: Any) -> Any:
    """The gates (candidate, input, forget, output), the cell and the hidden state, from the gates' weighted sums.

    `kinds` are the activations of the gates, the cell and the candidate.
    """
    g, i, f, c = lstm_memory(kinds, sums, peepholes, c_prev)
    o, h = lstm_output(kinds, sums[3], peepholes[2], c)
    return (g, i, f, o), c, h


@formula
def lstm_cell_gradient(kinds: Any, gates: Any, peepholes: Any, c_prev: Any, c: Any, d_h: Any, d_c: Any) -> Any:
    """The gradients of the four sums and of the previous cell."""
    g, i, f, o = gates
    squashed = activate(kinds[1], c)
    d_o = through(kinds[0], o, d_h * squashed)
    d_c = d_c + through(kinds[1], squashed, d_h * o) + d_o * peepholes[2]
    d_i, d_f = through(kinds[0], i, d_c * g), through(kinds[0], f, d_c * c_prev)
    return (through(kinds[2], g, d_c * i), d_i, d_f, d_o), d_c * f + d_i * peepholes[0] + d_f * peepholes[1]


@formula
def gru_cell(kinds: Any, u: Any, candidate_sum: Any, h: Any) -> Any:
    """The candidate and the next state, from the update gate and the previous state.

    `kinds` are the activations of the gates and of the candidate, and whether an open gate keeps the old state.
    """
    c = activate(kinds[1], candidate_sum)
    return c, c + u * (h - c) if kinds[2] else h + u * (c - h)


@formula
def gru_cell_gradient(kinds: Any, u: Any, c: Any, h: Any, d_next: Any, d_u: Any, d_c: Any) -> Any:
    """The gradients of the update gate's sum, the candidate's sum and (not by way of those) the previous state."""
    gated = d_next * u
    d_h = gated if kinds[2] else d_next - gated
    d_u = d_u + d_next * (h - c if kinds[2] else c - h)
    return through(kinds[0], u, d_u), through(kinds[1], c, d_c + (d_next - gated if kinds[2] else gated)), d_h


def parts(x: Array, count: int) -> list[Array]:
    """The columns of a matrix, in `count` equal blocks."""
    width = x.shape[1] // count
    return [x[:, k * width : (k + 1) * width] for k in range(count)]
