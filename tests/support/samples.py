"""Sample calls of operators. Each file in tests/ops/samples adds some, and every operator must be run by one."""

import zlib
from dataclasses import dataclass

import numpy as np

import psfluid as fluid
from psfluid.api.layer import emit

SAMPLES = {}


@dataclass
class Input:
    """`make(rng)` gives the array. `lod` holds lengths. `fixed` declares the first dimension too."""

    make: object
    lod: list | None = None
    grad: bool = True
    fixed: bool = False


def floats(*shape, low=-1.0, high=1.0, **options):
    """In float32, and again in float64 for finite differences."""
    return Input(lambda rng: rng.uniform(low, high, shape), **options)


def ints(high, *shape, dtype="int64", **options):
    return Input(lambda rng: rng.integers(high, size=shape).astype(dtype), **options)


def values(data, dtype="int64", grad=False, **options):
    return Input(lambda rng: np.array(data, dtype), grad=grad, **options)


def sample(type, *inputs, **attrs):
    """One call of an operator, with an Input, a list of them or None for each input slot."""
    scenario(type, lambda *variables: emit(type, *variables, **attrs), *inputs)


def scenario(name, build, *inputs):
    """For operators that need others around them: `build` gets a Variable for each Input, and returns Variables."""
    SAMPLES[f"{name}-{sum(key.rpartition('-')[0] == name for key in SAMPLES)}"] = build, inputs


def build_sample(key, dtype):
    """Add a sample to the default Program. Returns its outputs, its differentiable inputs, and {name: (array, lod)}."""
    build, inputs = SAMPLES[key]
    rng, feeds, sources = np.random.default_rng(zlib.crc32(key.encode())), {}, []

    def declare(spec):
        if not isinstance(spec, Input):
            return spec and [declare(item) for item in spec]
        array = spec.make(rng)
        array = array.astype(dtype) if array.dtype == np.float64 else array
        shape = array.shape if spec.fixed else (None, *array.shape[1:])
        var = fluid.data(f"input{len(feeds)}", shape, array.dtype, len(spec.lod or ()))
        feeds[var.name] = array, spec.lod
        if spec.grad and array.dtype.kind == "f":
            var.stop_gradient = False
            sources.append(var)
        return var

    return flattened(build(*map(declare, inputs))), sources, feeds


def flattened(outputs):
    if isinstance(outputs, list | tuple):
        return [var for item in outputs for var in flattened(item)]
    return [] if outputs is None else [outputs]
