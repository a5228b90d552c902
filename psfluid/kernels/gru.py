"""A GRU over a batch of sequences: a compiled loop on the host, and a step of whole arrays at a time on a device.

The gates are update, reset and candidate. States with a row for each sequence are in the schedule's order.
"""

from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.cells import ZERO, activate, gru_cell, gru_cell_gradient, parts, through
from psfluid.kernels.index import frozen
from psfluid.kernels.jit import compiled
from psfluid.kernels.panels import as_panels, multiply, room_for_product
from psfluid.kernels.schedule import Schedule, longer_than
from psfluid.kernels.segments import compilable


def matrices(weight: Array) -> tuple[Array, Array]:
    """The `[D, 2D]` matrix of the update and reset gates, and the candidate's `[D, D]`."""
    size, flat = len(weight), weight.reshape(-1)
    return flat[: 2 * size * size].reshape(size, 2 * size), flat[2 * size * size :].reshape(size, size)


def gru_step(kinds: tuple, gates: Array, h: Array, weights: tuple[Array, Array]) -> tuple[Array, Array]:
    """The next state and the reset previous one. `gates` comes as the input plus the bias, and is left as the gates."""
    both, (u, r, c) = gates[:, : 2 * h.shape[1]], parts(gates, 3)
    both[...] = activate(kinds[0], both + h @ weights[0])
    reset = r * h
    c[...], h = gru_cell(kinds, u, c + reset @ weights[1], h)
    return h, reset


def gru_step_gradient(
    kinds: tuple, gates: Array, h: Array, weights: tuple[Array, Array], d_next: Array, d_gates: Array, d_reset: Any = 0
) -> Array:
    """The gradient of `h`. `d_gates` comes as that of the gates' other uses, and is left as that of their sums."""
    (u, r, c), (d_u, d_r, d_c) = parts(gates, 3), parts(d_gates, 3)
    d_u[...], d_c[...], d_h = gru_cell_gradient(kinds, u, c, h, d_next, d_u, d_c)
    d_reset = d_c @ weights[1].T + d_reset
    d_r[...] = through(kinds[0], r, d_r + d_reset * h)
    return d_h + d_reset * r + d_gates[:, : 2 * h.shape[1]] @ weights[0].T


def gru(kinds: tuple, schedule: Schedule, gates: Array, weight: Array, h: Array) -> Array:
    """Each row's state, starting from `h`. `gates` comes as the input plus the bias, and is left as the gates."""
    hidden, weights = np.empty((len(gates), len(weight)), gates.dtype, like=gates), matrices(weight)
    if compilable(gates):
        schedule.run(_forward, weight.size, (h,), kinds, gates, *map(as_panels, weights), hidden)
        return hidden
    for rows in schedule.steps(gates):
        current = gates[rows]
        h = gru_step(kinds, current, h[: len(rows)], weights)[0]
        hidden[rows], gates[rows] = h, current
    return hidden


def gru_gradient(
    kinds: tuple, schedule: Schedule, gates: Array, weight: Array, before: Array, d_hidden: Array
) -> Array:
    """The gradient of the starting state, given each row's previous one. `gates` is left as the input's gradient."""
    d_h, weights = schedule.initial(None, weight), matrices(weight)
    if compilable(gates):
        panels = (as_panels(matrix.T) for matrix in weights)
        schedule.run(_backward, weight.size, (d_h,), kinds, gates, *panels, before, frozen(d_hidden))
        return d_h
    for rows in reversed(schedule.steps(gates)):
        current, carried = gates[rows], d_h[: len(rows)]
        d_sums = np.zeros_like(current)
        carried[...] = gru_step_gradient(kinds, current, before[rows], weights, carried + d_hidden[rows], d_sums)
        gates[rows] = d_sums
    return d_h


@compiled
def _forward(
    first: np.ndarray,
    lengths: np.ndarray,
    stride: int,
    h: np.ndarray,
    kinds: tuple,
    gates: np.ndarray,
    gate_panels: np.ndarray,
    candidate_panels: np.ndarray,
    hidden: np.ndarray,
) -> None:
    count, size = h.shape
    product, proposal = room_for_product(count, gate_panels), room_for_product(count, candidate_panels)
    reset, each = np.empty_like(h), gates.reshape(len(gates), 3, size)
    for time in range(lengths[0] if count else 0):
        running = longer_than(lengths, time)
        multiply(h, running, gate_panels, product)
        for s in range(running):
            row = np.uint64(first[s] + stride * time)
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
    kinds: tuple,
    gates: np.ndarray,
    gate_panels: np.ndarray,
    candidate_panels: np.ndarray,
    before: np.ndarray,
    d_hidden: np.ndarray,
) -> None:
    count, size = d_h.shape
    d_both, d_candidate = np.empty((count, 2 * size), d_h.dtype), np.empty_like(d_h)
    product, each = room_for_product(count, gate_panels), gates.reshape(len(gates), 3, size)
    d_each = d_both.reshape(count, 2, size)
    for time in range((lengths[0] if count else 0) - 1, -1, -1):
        running = longer_than(lengths, time)
        for s in range(running):
            row = np.uint64(first[s] + stride * time)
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
