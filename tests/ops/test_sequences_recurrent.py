"""LSTMs and GRUs against plain loops, and their compiled loops against their whole-array form."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid import layers as L
from psfluid.kernels import schedule
from psfluid.kernels.cells import tanh
from psfluid.kernels.jit import compiled
from psfluid.kernels.panels import as_panels, multiply, room_for_product
from support.device import StrictPlace
from support.programs import fresh, started, tensor
from support.sequences import random_lengths, run, split

ACTIVATIONS = {
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "identity": lambda x: x,
}
RANDOM = fluid.initializer.Uniform(-0.3, 0.3)


def batch(seed, gates):
    rng = np.random.default_rng(seed)
    lod, size = random_lengths(rng, seed), int(rng.integers(1, 20))
    x = rng.uniform(-0.5, 0.5, (sum(lod[-1]), gates * size))
    states = rng.uniform(-0.5, 0.5, (2, len(lod[-1]), size))
    return x, lod, size, *states, rng.choice(list(ACTIVATIONS), 3).tolist(), *(rng.random(2) < 0.5).tolist()


@pytest.mark.parametrize("seed", range(16))
def test_lstm(seed):
    x, lod, size, h0, c0, names, peepholes, reverse = batch(seed, 4)
    hidden, cell, w, b = run(
        lambda x, h, c: L.dynamic_lstm(x, 4 * size, h, c, RANDOM, RANDOM, peepholes, reverse, *names, "float64"),
        *((x, lod), (h0, []), (c0, [])),
    )
    gate, squash, candidate = map(ACTIVATIONS.get, names)
    w, b, want = np.array(w), np.array(b).reshape(-1, size), np.zeros((2, len(x), size))
    p = b[4:] if peepholes else np.zeros(3)
    for rows, h, c in zip(split(range(len(x)), lod[-1]), h0, c0, strict=True):
        for row in reversed(rows) if reverse else rows:
            g, i, f, o = (x[row] + h @ w).reshape(4, size) + b[:4]
            c = candidate(g) * gate(i + p[0] * c) + gate(f + p[1] * c) * c
            h = gate(o + p[2] * c) * squash(c)
            want[:, row] = h, c
    np.testing.assert_allclose([np.array(hidden), np.array(cell)], want, atol=1e-12)
    assert hidden.recursive_sequence_lengths() == cell.recursive_sequence_lengths() == lod


@pytest.mark.parametrize("seed", range(16))
def test_gru(seed):
    x, lod, size, h0, _, names, origin, reverse = batch(seed, 3)
    hidden, w, b = run(
        lambda x, h: L.dynamic_gru(x, size, RANDOM, RANDOM, reverse, *names[:2], h, origin), (x, lod), (h0, [])
    )
    gate, candidate, _ = map(ACTIVATIONS.get, names)
    (w_gates, w_candidate), sums = np.split(np.array(w).ravel(), [2 * size * size]), x + np.array(b)
    want = np.zeros((len(x), size))
    for rows, h in zip(split(range(len(x)), lod[-1]), h0, strict=True):
        for row in reversed(rows) if reverse else rows:
            u, r = gate(sums[row, : 2 * size] + h @ w_gates.reshape(size, -1)).reshape(2, size)
            c = candidate(sums[row, 2 * size :] + (r * h) @ w_candidate.reshape(size, size))
            want[row] = h = u * h + (1 - u) * c if origin else (1 - u) * h + u * c
    np.testing.assert_allclose(np.array(hidden), want, atol=1e-12)
    assert hidden.recursive_sequence_lengths() == lod


def wide_results(place=None):
    """The outputs and gradients of layers whose rows fill several vectors and leave some over."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(30, size=23).tolist()
    with fresh():
        fluid.default_startup_program().random_seed = 1
        x, start = fluid.data("x", [None, 5], lod_level=1), L.fc(fluid.data("s", [None, 5]), 37)
        hidden, cell = L.dynamic_lstm(L.fc(x, 148), 148, start, start, bias_attr=RANDOM)
        out = L.dynamic_gru(L.fc([hidden, cell], 111), 37, is_reverse=True, h_0=start)
        gradients = [gradient for _, gradient in fluid.backward.append_backward(L.reduce_sum(L.square(out)))]
        feed = {"x": tensor(rng.random((sum(lengths), 5), "float32"), [lengths]), "s": rng.random((23, 5), "float32")}
        return list(map(np.array, started(place).run(feed=feed, fetch_list=[out, *gradients], return_numpy=False)))


def test_compiled_loops_equal_whole_array_steps():
    for got, want in zip(wide_results(), wide_results(StrictPlace()), strict=True):
        np.testing.assert_allclose(got, want, atol=2e-5 * abs(want).max(), strict=True)


def test_threads_change_no_bit(monkeypatch):
    alone = wide_results()
    monkeypatch.setattr(schedule, "WORK_PER_THREAD", 1)
    monkeypatch.setattr(schedule, "thread_limit", lambda: 3)
    for got, want in zip(wide_results(), alone, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_panel_products(dtype):
    rng = np.random.default_rng(0)
    for rows, (depth, width) in enumerate(rng.integers(1, 70, (15, 2))):
        x, matrix = rng.random((rows + 1, depth), dtype), rng.random((width, depth), dtype).T
        panels = as_panels(matrix)
        out = room_for_product(rows + 1, panels)
        multiply(x, rows, panels, out)
        np.testing.assert_allclose(out[:rows, :width], x[:rows] @ matrix, rtol=1e-5)
        assert not out[rows].any()


def test_the_compiled_tanh_is_good_to_float32():
    each = compiled(lambda x: np.array([tanh(value) for value in x]))
    x = np.r_[np.linspace(-12, 12, 100_001), 1e-30, 1e30, -np.inf, np.nan].astype("float32")
    assert each(x).dtype == "float32"
    np.testing.assert_allclose(each(x), np.tanh(x.astype("float64")), rtol=5e-7)
