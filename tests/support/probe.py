"""Every sample call of an operator as a Program that can run on any place."""

import runpy
from pathlib import Path

import numpy as np

import psfluid as fluid
from psfluid.ir.types import Kind
from support.programs import fresh, tensor
from support.samples import build_sample

for path in sorted(Path(__file__).parents[1].glob("ops/samples/*.py")):
    runpy.run_path(str(path))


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


def assert_same(got, want):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_allclose(np.array(a), np.array(b), rtol=1e-4, atol=1e-6, strict=True)
        assert a.lod() == b.lod()
