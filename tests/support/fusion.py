"""Fused kernels beside the CPU. A check takes a place, and needs no pytest."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import psfluid as fluid
from psfluid import layers
from psfluid.kernels import cuda_fusion, cuda_symbols
from psfluid.kernels.cuda_fusion import Form, Kernel
from psfluid.kernels.device import to_device, to_host
from psfluid.passes import fusion
from support.distributed import assert_same_state, state_of
from support.probe import Probe, assert_same
from support.programs import fresh, tensor


class Seen(NamedTuple):
    chains: list  # the types of the operators in each chain that was compiled
    launched: list  # for each call of a kernel, whether its inputs had the forms that it was traced for


@contextmanager
def observed():
    seen, finish, call = Seen([], []), fusion.Fusion._finished, Kernel.__call__

    def finished(self, chain):
        ops = finish(self, chain)
        if ops[-1].type == "fused":
            seen.chains.append([op.type for op in chain.ops])
        return ops

    def called(self, *arguments):
        results = call(self, *arguments)
        seen.launched.append(results is not None)
        return results

    with patch.object(fusion.Fusion, "_finished", finished), patch.object(Kernel, "__call__", called):
        yield seen


@contextmanager
def switched_off():
    """Nothing can be traced, but for optimizers' formulas."""
    with patch.object(fusion, "traced", lambda *_: None), patch.object(cuda_fusion, "_kernel", lambda *_: None):
        yield


def sample(key, dtype, place):
    """Check a sample and its gradient, fusing even operators that would save nothing. Returns those that fused."""
    probe = Probe(key, dtype)
    with observed() as seen, patch.object(fusion, "_FEWEST_LAUNCHES", 0):
        got = probe.run(probe.program, probe.fetches, place)
    assert_same(got, probe.run(probe.program, probe.fetches))
    return {type for chain in seen.chains for type in chain} if all(seen.launched) else set()


def special_values(dtype, place):
    """Infinities and NaN, through the functions whose C namesakes treat them otherwise."""

    def function(x, y):
        extremes = np.maximum(x, y), np.minimum(x, y), x.clip(0, np.inf), x.clip(1, -1), np.where(x != y, x, np.nan)
        return [*extremes, np.sign(x), x / y, x * (y > 0), np.abs(x) - np.inf, x.astype(bool), x * 0.1]

    numbers, like = np.array([0, 0.5, -2, np.inf, -np.inf, np.nan], dtype), place.like
    arrays = numbers[:, None], numbers
    got = Kernel(function, [Form(x.shape, x.dtype) for x in arrays])([to_device(x, like) for x in arrays], like)
    with np.errstate(all="ignore"):
        for result, want in zip(got, function(*arrays), strict=True):
            np.testing.assert_array_equal(to_host(result), want, strict=True)


def ufuncs(dtype, place):
    """Every ufunc that has C for this dtype, on each pair of some numbers."""
    table, like = cuda_symbols._IN_C[np.dtype(dtype).kind], place.like

    def function(x, y):
        return [ufunc(*(x, y)[: ufunc.nin]) for ufunc in table]

    numbers = np.array([0, 0.25, -0.5, 1, 1.5, 2.5, -3, 7]).astype(dtype)
    arrays = numbers[:, None], numbers
    got = Kernel(function, [Form(x.shape, x.dtype) for x in arrays])([to_device(x, like) for x in arrays], like)
    with np.errstate(all="ignore"):
        for ufunc, result, want in zip(table, got, function(*arrays), strict=True):
            np.testing.assert_allclose(to_host(result), want, rtol=1e-6, err_msg=ufunc.__name__, strict=True)


def gated(rng):
    """Clipping by the global norm and a schedule add chains of single numbers."""
    x, y = fluid.data("x", [None, 4]), fluid.data("y", [None, 1])
    hidden = layers.fc(x, 4, act="gelu") * layers.fc(x, 4, act="sigmoid") + x
    loss = layers.mean(layers.sigmoid_cross_entropy_with_logits(layers.fc(layers.dropout(hidden, 0.2), 1), y))
    rate, clip = layers.exponential_decay(0.05, 2, 0.5), fluid.clip.GradientClipByGlobalNorm(0.1)
    feeds = [
        {"x": rng.normal(size=(n, 4)).astype("f"), "y": rng.integers(2, size=(n, 1)).astype("f")} for n in (6, 1, 9)
    ]
    return loss, fluid.optimizer.Adam(rate, grad_clip=clip, regularization=fluid.regularizer.L2Decay(0.1)), feeds


def recurrent(rng):
    x = fluid.data("x", [None, 4], lod_level=1)
    hidden, cell = layers.dynamic_lstm(layers.fc(x, 12, act="tanh"), 12)
    hidden = layers.dynamic_gru(layers.fc([hidden, cell], 9), 3, is_reverse=True)
    scores, label = layers.sequence_pool(layers.square(hidden - 1), "sum"), fluid.data("label", [None, 1], "int64")
    loss = layers.mean(layers.softmax_with_cross_entropy(scores, label, ignore_index=1))
    feeds = [
        {"x": tensor(rng.normal(size=(sum(n), 4)).astype("f"), [n]), "label": np.arange(len(n))[:, None]}
        for n in ([1, 3, 2], [4, 0, 4], [1])
    ]
    return loss, fluid.optimizer.Adamax(0.05), feeds


def loop(rng):
    outer = layers.fc(fluid.data("x", [None, 4]), 4)

    def body(step, hidden):
        hidden = layers.fc(hidden + outer, 4, act="tanh")
        return step + 1, layers.cond(step < 2, lambda: layers.tanh(hidden * outer), lambda: hidden * 0.5)

    _, last = layers.while_loop(lambda step, _: step < 4, body, [layers.zeros([1], "int64"), outer * 2])
    feeds = [{"x": rng.normal(size=(n, 4)).astype("f")} for n in (6, 1, 9)]
    return layers.mean(layers.square(last)), fluid.optimizer.SGD(0.1), feeds


MODELS = (gated, recurrent, loop)


def trains(model, place):
    """Check the losses and the state of a few steps, on batches of several sizes."""
    with fresh():
        program, startup = fluid.default_main_program(), fluid.default_startup_program()
        program.random_seed = startup.random_seed = 3
        loss, optimizer, feeds = model(np.random.default_rng(0))
        optimizer.minimize(loss)

    def run(place):
        executor, scope = fluid.Executor(place), fluid.Scope()
        executor.run(startup, scope=scope)
        return [executor.run(program, feed, [loss], scope=scope) for feed in feeds], state_of(program, scope)

    with observed() as seen:
        losses, state = run(place)
    assert seen.chains and all(seen.launched)
    want_losses, want_state = run(fluid.CPUPlace())
    np.testing.assert_allclose(losses, want_losses, rtol=1e-4)
    assert_same_state(state, want_state)
