"""Checks that every registered operator must pass, driven by the registry and by the files in samples/."""

import functools
import runpy
from pathlib import Path

import numpy as np
import pytest
from ray import cloudpickle as pickle

import psfluid as fluid
from psfluid.ir.types import Kind
from psfluid.ops.definition import REGISTRY
from support.contract import enforce
from support.device import StrictPlace
from support.programs import fresh, tensor
from support.samples import SAMPLES, build_sample

for path in sorted(Path(__file__).with_name("samples").glob("*.py")):
    runpy.run_path(str(path))
BUILT_IN = {name for name, op in REGISTRY.items() if op.__module__.startswith("psfluid.")}


class Probe:
    """A sample, with the gradient of a randomly weighted sum of its outputs."""

    def __init__(self, key, dtype):
        with fresh():
            self.startup, self.program = fluid.default_startup_program(), fluid.default_main_program()
            self.program.random_seed = self.startup.random_seed = 1
            outputs, sources, self.feeds = build_sample(key, dtype)
            self.outputs = [var for var in outputs if var.desc.type.kind in (Kind.TENSOR, Kind.ROWS)]
            self.forward, self.gradients = self.program.clone(), {}
            results = zip(self.outputs, self.run(self.forward, self.outputs), strict=True)
            rng = np.random.default_rng(0)
            self.weights = {
                var.name: rng.uniform(-1, 1, value.shape()).astype(var.dtype)
                for var, value in results
                if var.dtype.kind == "f"
            }
            if self.weights and sources:
                seeds = [fluid.data(f"weight{i}", w.shape, w.dtype) for i, w in enumerate(self.weights.values())]
                self.feeds |= {seed.name: (w, None) for seed, w in zip(seeds, self.weights.values(), strict=True)}
                targets = [self.program.global_block().var(name) for name in self.weights]
                self.gradients = dict(
                    zip((x.name for x in sources), fluid.gradients(targets, sources, seeds), strict=True)
                )
            self.fetches = [*self.outputs, *(var for var in self.gradients.values() if var is not None)]

    def run(self, program, fetches, place=None, watch=None):
        executor, scope = fluid.Executor(place, watch), fluid.Scope()
        executor.run(self.startup, scope=scope)
        feed = {name: tensor(*spec) for name, spec in self.feeds.items() if program.global_block().has_var(name)}
        return executor.run(program, feed, fetches, scope=scope, return_numpy=False)

    def objective(self):
        results = self.run(self.forward, list(self.weights))
        return sum((np.array(value) * w).sum() for value, w in zip(results, self.weights.values(), strict=True))


@functools.cache
def on_device(key):
    """The sample, its results on the test device, and the operators that ran."""
    probe, ran = Probe(key, "float32"), set()

    def watch(op, kernel):
        checked = enforce(op, kernel)
        return lambda *args, **extras: ran.add(op.type) or checked(*args, **extras)

    return probe, probe.run(probe.program, probe.fetches, StrictPlace(), watch), ran


def assert_same(got, want):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(np.array(a), np.array(b), rtol=1e-4, atol=1e-6, strict=True)
        assert a.lod() == b.lod()


@pytest.mark.parametrize("key", SAMPLES)
def test_a_device_gives_the_hosts_results(key):
    probe, results, _ = on_device(key)
    assert_same(results, probe.run(probe.program, probe.fetches, watch=enforce))


@pytest.mark.parametrize("key", SAMPLES)
def test_a_serialized_program_gives_the_same_results(key):
    probe, results, _ = on_device(key)
    if any(callable(value) for op in probe.program.ir.main.ops for value in op.attrs.values()):
        with pytest.raises(TypeError, match="is Python code"):
            probe.program.desc.serialize_to_string()
        parsed = fluid.Program.wrapping(pickle.loads(pickle.dumps(probe.program.ir)))
    else:
        parsed = fluid.Program.parse_from_string(probe.program.desc.serialize_to_string())
    assert_same(probe.run(parsed, probe.fetches), results)


@pytest.mark.parametrize("key", SAMPLES)
def test_gradients_match_finite_differences(key):
    probe, rng, step = Probe(key, "float64"), np.random.default_rng(1), 1e-6
    found = {name: var for name, var in probe.gradients.items() if var is not None}
    for name, gradient in zip(found, probe.run(probe.program, list(found.values())), strict=True):
        array, lod = probe.feeds[name]
        assert np.array(gradient).shape == array.shape
        # A wrong element shows in a random direction, unless chance hides it three times.
        for direction in rng.uniform(-1, 1, (3, *array.shape)):
            sides = []
            for sign in (1, -1):
                probe.feeds[name] = array + sign * step * direction, lod
                sides.append(probe.objective())
            slope = (sides[0] - sides[1]) / (2 * step)
            assert (np.array(gradient) * direction).sum() == pytest.approx(slope, rel=1e-5, abs=1e-7), name
        probe.feeds[name] = array, lod


def test_every_operator_has_run_on_the_device():
    assert BUILT_IN - set().union(*(on_device(key)[2] for key in SAMPLES)) == set()


def test_every_differentiable_operator_has_been_differentiated():
    differentiated = set()
    for key in SAMPLES:
        probe, _, _ = on_device(key)
        if any(var is not None for var in probe.gradients.values()):
            differentiated |= {op.type for block in probe.forward.blocks for op in block.ops}
    wanted = {name for name in BUILT_IN if REGISTRY[name].differentiable and REGISTRY[name].inputs}
    assert {name for name in wanted if not name.endswith("_grad")} - differentiated == set()
