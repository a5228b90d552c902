"""An LSTM over a batch of sequences: a compiled loop on the host, and a step of whole arrays at a time on a device.

`bias` is `[7, D]`: those of the four gates, then the peepholes. States with a row for each sequence are in the
schedule's order.
"""

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.cells import USUAL_LSTM, lstm_cell, lstm_cell_gradient, lstm_memory, lstm_output, parts
from psfluid.kernels.cuda_fusion import at_once
from psfluid.kernels.index import frozen
from psfluid.kernels.jit import compiled
from psfluid.kernels.panels import as_panels, multiply, room_for_product
from psfluid.kernels.schedule import Schedule, longer_than, prefetch_whole_row
from psfluid.kernels.segments import compilable


def lstm(
    kinds: tuple, schedule: Schedule, gates: Array, weight: Array, bias: Array, h: Array, c: Array
) -> tuple[Array, Array]:
    """Each row's hidden state and cell, starting from `h` and `c`. `gates` comes as the input and becomes the gates."""
    hidden, cell = (np.empty((len(gates), len(weight)), gates.dtype, like=gates) for _ in range(2))
    if compilable(gates):
        unusual = None if kinds == USUAL_LSTM else kinds
        schedule.run(_forward, weight.size, (h, c), unusual, gates, as_panels(weight), bias, hidden, cell)
        return hidden, cell
    rows, steps = schedule.steps(gates)
    inputs, made = gates[rows], []
    for step in steps:
        n = step.stop - step.start
        made.append(at_once(_step, inputs[step], h[:n] @ weight, c[:n], bias, kinds, batched=3))
        _, c, h = made[-1]
    for whole, pieces in zip((gates, cell, hidden), zip(*made, strict=True), strict=False):
        whole[rows] = np.concatenate(pieces)
    return hidden, cell


def _step(inputs: Array, product: Array, c: Array, bias: Array, kinds: tuple) -> tuple[Array, Array, Array]:
    each, c, h = lstm_cell(kinds, parts(inputs + product + bias[:4].reshape(-1), 4), bias[4:], c)
    return np.concatenate(each, 1), c, h


def lstm_gradient(
    kinds: tuple,
    schedule: Schedule,
    gates: Array,
    weight: Array,
    bias: Array,
    c0: Array,
    cell: Array,
    d_hidden: Array,
    d_cell: Array | None,
) -> tuple[Array, Array]:
    """The gradients of the starting states. `gates` is left as the gradient of the input."""
    d_h, d_c = np.zeros_like(c0), np.zeros_like(c0)
    if compilable(gates):
        unusual = None if kinds == USUAL_LSTM else kinds
        per_row = map(frozen, (cell, d_hidden, cell[:0] if d_cell is None else d_cell))
        schedule.run(_backward, weight.size, (c0, d_h, d_c), unusual, gates, as_panels(weight.T), bias, *per_row)
        return d_h, d_c
    rows, steps = schedule.steps(gates)
    kept, cell, d_hidden, d_cell = gates[rows], cell[rows], d_hidden[rows], None if d_cell is None else d_cell[rows]
    made = []
    for time, step in reversed(list(enumerate(steps))):
        n = step.stop - step.start
        states = (cell[steps[time - 1]] if time else c0)[:n], cell[step]
        arriving = d_h[:n], d_hidden[step], d_c[:n], None if d_cell is None else d_cell[step]
        d_sums, d_c[:n] = at_once(_step_gradient, kept[step], *states, *arriving, bias, kinds, batched=7)
        d_h[:n] = d_sums @ weight.T
        made.append(d_sums)
    if made:
        gates[rows] = np.concatenate(made[::-1])
    return d_h, d_c


def _step_gradient(
    gates: Array,
    c_prev: Array,
    c: Array,
    d_h: Array,
    d_hidden: Array,
    d_c: Array,
    d_cell: Array | None,
    bias: Array,
    kinds: tuple,
) -> tuple[Array, Array]:
    arriving = d_h + d_hidden, d_c if d_cell is None else d_c + d_cell
    each, d_prev = lstm_cell_gradient(kinds, parts(gates, 4), bias[4:], c_prev, c, *arriving)
    return np.concatenate(each, 1), d_prev


def peephole_gradients(d_sums: Array, before: Array, cell: Array) -> Array:
    """`[1, 3D]`: the input and forget gates see the cell from `before` each step, and the output gate the new one."""
    if compilable(d_sums):
        return _peephole_gradients(d_sums.reshape(len(cell), 4, cell.shape[1]), before, frozen(cell)).reshape(1, -1)
    seen = np.concatenate([before, before, cell], 1)
    return (d_sums[:, cell.shape[1] :] * seen).sum(0, keepdims=True)


@compiled
def _peephole_gradients(d_sums: np.ndarray, before: np.ndarray, cell: np.ndarray) -> np.ndarray:
    totals = np.zeros((3, cell.shape[1]), cell.dtype)
    for row in range(len(cell)):
        for j in range(cell.shape[1]):
            totals[0, j] += d_sums[row, 1, j] * before[row, j]
            totals[1, j] += d_sums[row, 2, j] * before[row, j]
            totals[2, j] += d_sums[row, 3, j] * cell[row, j]
    return totals


@compiled
def _forward(
    first: np.ndarray,
    lengths: np.ndarray,
    stride: int,
    h: np.ndarray,
    c: np.ndarray,
    unusual: tuple | None,
    gates: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    hidden: np.ndarray,
    cell: np.ndarray,
) -> None:
    kinds = USUAL_LSTM if unusual is None else unusual
    size, offsets, product = h.shape[1], bias.reshape(-1), room_for_product(len(h), panels)
    sums, out = np.empty((4, size), h.dtype), gates.reshape(len(gates), 4, size)
    flat_sums = sums.reshape(-1)
    for time in range(lengths[0] if len(lengths) else 0):
        running = longer_than(lengths, time)
        multiply(h, running, panels, product)
        for s in range(running):
            row = np.uint64(first[s] + stride * time)
            prefetch_whole_row(gates, np.int64(row) + stride)
            prefetch_whole_row(hidden, np.int64(row) + stride)
            prefetch_whole_row(cell, np.int64(row) + stride)
            for j in range(4 * size):
                flat_sums[j] = gates[row, j] + product[s, j] + offsets[j]
            for j in range(size):  # in two loops, since the processor overlaps only short turns of one
                each, peepholes = (sums[0, j], sums[1, j], sums[2, j]), (bias[4, j], bias[5, j])
                out[row, 0, j], out[row, 1, j], out[row, 2, j], c[s, j] = lstm_memory(kinds, each, peepholes, c[s, j])
            for j in range(size):
                out[row, 3, j], h[s, j] = lstm_output(kinds, sums[3, j], bias[6, j], c[s, j])
            for j in range(size):
                hidden[row, j], cell[row, j] = h[s, j], c[s, j]


@compiled
def _backward(
    first: np.ndarray,
    lengths: np.ndarray,
    stride: int,
    c0: np.ndarray,
    d_h0: np.ndarray,
    d_c: np.ndarray,
    unusual: tuple | None,
    gates: np.ndarray,
    panels: np.ndarray,
    bias: np.ndarray,
    cell: np.ndarray,
    d_hidden: np.ndarray,
    d_cell: np.ndarray,
) -> None:
    kinds = USUAL_LSTM if unusual is None else unusual
    count, size = c0.shape
    d_h, d_sums, c_prev = (
        room_for_product(count, panels),
        np.empty((count, 4 * size), c0.dtype),
        np.empty(size, c0.dtype),
    )
    kept = gates.reshape(len(gates), 4, size)
    for time in range((lengths[0] if count else 0) - 1, -1, -1):
        running = longer_than(lengths, time)
        for s in range(running):
            row, previous = np.uint64(first[s] + stride * time), np.uint64(first[s] + stride * (time - 1))
            prefetch_whole_row(gates, np.int64(previous))
            prefetch_whole_row(d_hidden, np.int64(previous))
            prefetch_whole_row(cell, np.int64(previous) - stride)
            for j in range(size if len(d_cell) else 0):
                d_c[s, j] += d_cell[row, j]
            for j in range(size):
                d_h[s, j] += d_hidden[row, j]
                c_prev[j] = cell[previous, j] if time else c0[s, j]
            for j in range(size):
                each = kept[row, 0, j], kept[row, 1, j], kept[row, 2, j], kept[row, 3, j]
                peepholes = bias[4, j], bias[5, j], bias[6, j]
                each, d_c[s, j] = lstm_cell_gradient(
                    kinds, each, peepholes, c_prev[j], cell[row, j], d_h[s, j], d_c[s, j]
                )
                kept[row, 0, j], kept[row, 1, j], kept[row, 2, j], kept[row, 3, j] = each
            for j in range(4 * size):
                d_sums[s, j] = gates[row, j]
        multiply(d_sums, running, panels, d_h)
    for s in range(count):
        for j in range(size):
            d_h0[s, j] = d_h[s, j]
