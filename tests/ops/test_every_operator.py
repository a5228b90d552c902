"""Checks that every registered operator must pass, driven by the registry and by the files in samples/."""

import functools

import numpy as np
import pytest
from ray import cloudpickle as pickle

import psfluid as fluid
from psfluid.ops.definition import REGISTRY
from support.contract import enforce
from support.device import StrictPlace
from support.probe import Probe, assert_same
from support.samples import SAMPLES

BUILT_IN = {name for name, op in REGISTRY.items() if op.__module__.startswith("psfluid.")}


@functools.cache
def on_device(key):
    """The sample, its results on the test device, and the operators that ran."""
    probe, ran = Probe(key, "float32"), set()

    def watch(op, kernel):
        checked = enforce(op, kernel)
        return lambda *args, **extras: ran.add(op.type) or checked(*args, **extras)

    return probe, probe.run(probe.program, probe.fetches, StrictPlace(), watch), ran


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
    # A watch sees the operators that would be fused; tests/devices/test_fusion.py runs them together.
    assert BUILT_IN - set().union(*(on_device(key)[2] for key in SAMPLES)) == {"fused"}


def test_every_differentiable_operator_has_been_differentiated():
    differentiated = set()
    for key in SAMPLES:
        probe, _, _ = on_device(key)
        if any(var is not None for var in probe.gradients.values()):
            differentiated |= {op.type for block in probe.forward.blocks for op in block.ops}
    wanted = {name for name in BUILT_IN if REGISTRY[name].differentiable and REGISTRY[name].inputs}
    assert {name for name in wanted if not name.endswith("_grad")} - differentiated == set()
