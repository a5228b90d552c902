"""A GRU over a batch of sequences: a compiled loop on the host, and a step of whole arrays at a time on a device.

The gates are update, reset and candidate. States with a row for each sequence are in the schedule's order.
"""

from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.cells import USUAL_GRU, ZERO, activate, gru_cell, gru_cell_gradient, parts, through
from psfluid.kernels.cuda_fusion import at_once
from psfluid.kernels.index import frozen
from psfluid.kernels.jit import compiled
from psfluid.kernels.panels import as_panels, multiply, room_for_product
from psfluid.kernels.schedule import Schedule, longer_than, prefetch_whole_row
from psfluid.kernels.segments import compilable


def matrices(weight: Array) -> tuple[Array, Array]:
    """The `[D, 2D]` matrix of the update and reset gates, and the candidate's `[D, D]`."""
    size, flat = len(weight), weight.reshape(-1)
    return flat[: 2 * size * size].reshape(size, 2 * size), flat[2 * size * size :].reshape(size, size)


def gru_step(kinds: tuple, gates: Array, h: Array, weights: tuple[Array, Array]) -> tuple[Array, Array]:
    """The next state and the reset previous one. `gates` comes as the input plus the bias, and is left as the gates."""
    split = 2 * h.shape[1]
    gates[:, :split], reset = at_once(_opened, gates, h @ weights[0], h, kinds, batched=3)
    gates[:, split:], h = at_once(_updated, gates, reset @ weights[1], h, kinds, batched=3)
    return h, reset


def _opened(gates: Array, product: Array, h: Array, kinds: tuple) -> tuple[Array, Array]:
    both = activate(kinds[0], gates[:, : product.shape[1]] + product)
    return both, both[:, h.shape[1] :] * h


def _updated(gates: Array, product: Array, h: Array, kinds: tuple) -> tuple[Array, Array]:
    u, _, c = parts(gates, 3)
    return gru_cell(kinds, u, c + product, h)


def gru_step_gradient(
    kinds: tuple, gates: Array, h: Array, weights: tuple[Array, Array], d_next: Array, d_gates: Array, d_reset: Any = 0
) -> Array:
    """The gradient of `h`. `d_gates` comes as that of the gates' other uses, and is left as that of their sums."""
    d_u, d_r, d_c = parts(d_gates, 3)
    d_u[...], d_candidate, d_h = at_once(_updated_gradient, gates, d_gates, h, d_next, kinds, batched=4)
    d_c[...], product = d_candidate, d_candidate @ weights[1].T
    d_r[...], d_h = at_once(_reset_gradient, gates, d_gates, h, d_h, product, d_reset, kinds, batched=6)
    return d_h + d_gates[:, : 2 * h.shape[1]] @ weights[0].T


def _updated_gradient(gates: Array, d_gates: Array, h: Array, d_next: Array, kinds: tuple) -> tuple[Array, ...]:
    (u, _, c), (d_u, _, d_c) = parts(gates, 3), parts(d_gates, 3)
    return gru_cell_gradient(kinds, u, c, h, d_next, d_u, d_c)


def _reset_gradient(
    gates: Array, d_gates: Array, h: Array, d_h: Array, product: Array, d_reset: Any, kinds: tuple
) -> tuple[Array, Array]:
    middle = slice(h.shape[1], 2 * h.shape[1])
    r, d_reset = gates[:, middle], product + d_reset
    return through(kinds[0], r, d_gates[:, middle] + d_reset * h), d_h + d_reset * r


def gru(kinds: tuple, schedule: Schedule, gates: Array, weight: Array, h: Array) -> Array:
    """Each row's state, starting from `h`. `gates` comes as the input plus the bias, and is left as the gates."""
    hidden, weights = np.empty((len(gates), len(weight)), gates.dtype, like=gates), matrices(weight)
    if compilable(gates):
        unusual = None if kinds == USUAL_GRU else kinds
        schedule.run(_forward, weight.size, (h,), unusual, gates, *map(as_panels, weights), hidden)
        return hidden
    rows, steps = schedule.steps(gates)
    ordered, states = gates[rows], [h]
    for step in steps:
        states.append(gru_step(kinds, ordered[step], states[-1][: step.stop - step.start], weights)[0])
    if steps:
        hidden[rows], gates[rows] = np.concatenate(states[1:]), ordered
    return hidden


def gru_gradient(
    kinds: tuple, schedule: Schedule, gates: Array, weight: Array, before: Array, d_hidden: Array
) -> Array:
    """The gradient of the starting state, given each row's previous one. `gates` is left as the input's gradient."""
    d_h, weights = schedule.initial(None, weight), matrices(weight)
    if compilable(gates):
        unusual = None if kinds == USUAL_GRU else kinds
        panels = (as_panels(matrix.T) for matrix in weights)
        schedule.run(_backward, weight.size, (d_h,), unusual, gates, *panels, before, frozen(d_hidden))
        return d_h
    rows, steps = schedule.steps(gates)
    kept, before, d_hidden, d_sums = gates[rows], before[rows], d_hidden[rows], np.zeros_like(gates)
    for step in reversed(steps):
        d_now = d_h[: step.stop - step.start]
        d_now[...] = gru_step_gradient(kinds, kept[step], before[step], weights, d_now + d_hidden[step], d_sums[step])
    gates[rows] = d_sums
    return d_h


@compiled
def _forward(
    first: np.ndarray,
    lengths: np.ndarray,
    stride: int,
    h: np.ndarray,
    unusual: tuple | None,
    gates: np.ndarray,
    gate_panels: np.ndarray,
    candidate_panels: np.ndarray,
    hidden: np.ndarray,
) -> None:
    kinds = USUAL_GRU if unusual is None else unusual
    count, size = h.shape
    product, proposal = room_for_product(count, gate_panels), room_for_product(count, candidate_panels)
    reset, each = np.empty_like(h), gates.reshape(len(gates), 3, size)
    for time in range(lengths[0] if count else 0):
        running = longer_than(lengths, time)
        multiply(h, running, gate_panels, product)
        for s in range(running):
            row = np.uint64(first[s] + stride * time)
            prefetch_whole_row(gates, np.int64(row) + stride)
            prefetch_whole_row(hidden, np.int64(row) + stride)
            for j in range(2 * size):
                gates[row, j] = activate(kinds[0], gates[row, j] + product[s, j])
            for j in range(size):
                reset[s, j] = each[row, 1, j] * h[s, j]
        multiply(reset, running, candidate_panels, proposal)
        for s in range(running):
            row = np.uint64(first[s] + stride * time)
            for j in range(size):
                each[row, 2, j], h[s, j] = gru_cell(kinds, each[row, 0, j], each[row, 2, j] + proposal[s, j], h[s, j])
            for j in range(size):
                hidden[row, j] = h[s, j]


@compiled
def _backward(
    first: np.ndarray,
    lengths: np.ndarray,
    stride: int,
    d_h: np.ndarray,
    unusual: tuple | None,
    gates: np.ndarray,
    gate_panels: np.ndarray,
    candidate_panels: np.ndarray,
    before: np.ndarray,
    d_hidden: np.ndarray,
) -> None:
    kinds = USUAL_GRU if unusual is None else unusual
    count, size = d_h.shape
    d_both, d_candidate = np.empty((count, 2 * size), d_h.dtype), np.empty_like(d_h)
    product, each = room_for_product(count, gate_panels), gates.reshape(len(gates), 3, size)
    d_each = d_both.reshape(count, 2, size)
    for time in range((lengths[0] if count else 0) - 1, -1, -1):
        running = longer_than(lengths, time)
        for s in range(running):
            row = np.uint64(first[s] + stride * time)
            prefetch_whole_row(gates, np.int64(row) - stride)
            prefetch_whole_row(before, np.int64(row) - stride)
            prefetch_whole_row(d_hidden, np.int64(row) - stride)
            for j in range(size):
                d_each[s, 0, j], d_candidate[s, j], d_h[s, j] = gru_cell_gradient(
                    kinds, each[row, 0, j], each[row, 2, j], before[row, j], d_h[s, j] + d_hidden[row, j], ZERO, ZERO
                )
        multiply(d_candidate, running, candidate_panels, product)
        for s in range(running):
            row = np.uint64(first[s] + stride * time)
            for j in range(size):
                d_each[s, 1, j] = through(kinds[0], each[row, 1, j], product[s, j] * before[row, j])
                d_h[s, j] += product[s, j] * each[row, 1, j]
            for j in range(2 * size):
                gates[row, j] = d_both[s, j]
            for j in range(size):
                each[row, 2, j] = d_candidate[s, j]
        multiply(d_both, running, gate_panels, product)
        for s in range(running):
            for j in range(size):
                d_h[s, j] += product[s, j]
