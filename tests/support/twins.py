"""Each CUDA twin beside the CPU's loop. A check takes an array on the device, and needs no pytest."""

import ctypes
import functools
import inspect
import itertools
import re
import subprocess
import tempfile
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from psfluid.kernels import cuda, cuda_upload, special
from psfluid.kernels.device import on_host, to_device, to_host
from psfluid.kernels.noise import random_bits
from psfluid.kernels.rows import add_rows, take_rows
from psfluid.kernels.segments import segment_max
from psfluid.kernels.update import update_all, update_rows
from psfluid.ops import conditioning, updates
from support.device import DeviceArray, launched, state

FLOATS, NUMBERS = ("float32", "float64"), ("float32", "float64", "int32", "int64")
# Each formula, and how many of its parameters after the gradient are state.
FORMULAS = {
    **{updates.sgd: 1, updates.accumulate: 1, updates.momentum: 2, updates.nesterov: 2, updates.adagrad: 2},
    **{updates.decayed_adagrad: 2, updates.adam: 3, updates.adamax: 3, updates.adadelta: 3, updates.rmsprop: 4},
    **{updates.ftrl: 3, updates.ftrl_by_roots: 3, conditioning.l1_decay: 1, conditioning.l2_decay: 1},
}
same = functools.partial(np.testing.assert_array_equal, strict=True)


def gather(like):
    rng = np.random.default_rng(0)
    for dtype, count in itertools.product(NUMBERS, (0, 1, 1000)):
        matrix, rows = (100 * rng.normal(size=(40, 7))).astype(dtype), rng.integers(-1, 40, count)
        same(to_host(take_rows(to_device(matrix, like), rows)), take_rows(matrix, rows))


def scatter_add(like):
    rng = np.random.default_rng(1)
    for dtype, count in itertools.product(NUMBERS, (0, 1, 1000)):
        total, values = ((100 * rng.normal(size=(rows, 7))).astype(dtype) for rows in (40, count))
        rows, weight = rng.integers(0, 40, count), 0.3 if dtype in FLOATS else 3
        got = to_host(add_rows(to_device(total, like), rows, to_device(values, like), weight))
        same(got, add_rows(total, rows, values, weight))


def largest(like):
    rng = np.random.default_rng(3)
    for dtype, offsets in itertools.product((*NUMBERS, "float16"), ([0], [0, 0], [0, 1, 1, 30, 40, 40])):
        x, offsets = (100 * rng.normal(size=(offsets[-1], 14))).astype(dtype), np.array(offsets)
        if x.dtype.kind == "f":
            x[::9, 2] = np.nan
        same(to_host(segment_max(to_device(x, like)[:, ::2], offsets, -3.0)), segment_max(x[:, ::2], offsets, -3.0))


def bits(like):
    for key, count, dtype in itertools.product((0, 2**64 - 1, 12345), (1, 1001), (np.uint16, np.uint64)):
        same(to_host(random_bits(key, count, dtype, like)), random_bits(key, count, dtype))


def erf(like):
    for dtype in FLOATS:
        x = np.linspace(-5, 5, 1001, dtype=dtype)
        np.testing.assert_allclose(to_host(special.erf(to_device(x, like))), special.erf(x), atol=1e-6, strict=True)


def formulas(like):
    rng = np.random.default_rng(2)
    for (formula, count), dtype in itertools.product(FORMULAS.items(), FLOATS):
        host = list(rng.uniform(0.5, 1, (count, 40, 7)).astype(dtype))
        state = [to_device(array.copy(), like) for array in host]
        numbers = rng.uniform(0.1, 0.5, len(inspect.signature(formula).parameters) - 1 - count).tolist()
        rate = [np.array([number], "float32") for number in numbers[:1]]  # it comes in an array
        host_numbers, numbers = [*rate, *numbers[1:]], [*(to_device(array, like) for array in rate), *numbers[1:]]
        gradient, rows = rng.normal(size=(40, 7)).astype(dtype), rng.permutation(40)[:9]
        update_all(formula, host, gradient, host_numbers)
        update_all(formula, state, to_device(gradient, like), numbers)
        update_rows(formula, host, rows, gradient[:9], host_numbers)
        update_rows(formula, state, rows, to_device(gradient[:9], like), numbers)
        for got, want in zip(state, host, strict=True):
            if formula is updates.ftrl:  # no two libraries round a power alike
                np.testing.assert_allclose(to_host(got), want, rtol=1e-4, atol=1e-5, strict=True)
            else:
                same(to_host(got), want, err_msg=formula.__name__)


def uploads(like):
    """Arrays cross while products are queued, and each is dropped and overwritten as soon as it is sent."""
    square = to_device(np.zeros((16, 16) if isinstance(like, DeviceArray) else (4096, 4096), "float32"), like)
    for allocate, size in itertools.product((np.empty, cuda._pinned), (10, cuda_upload.LEAST_BYTES)):
        host, total = allocate((size,), np.dtype("float32")), to_device(np.zeros(size, "float32"), like)
        for k in range(30):
            if k % 3 == 0:
                square = square @ square
            host[:] = k
            total += to_device(host, like) * k
        same(to_host(total), np.full(size, sum(k * k for k in range(30)), "float32"))


CHECKS = (gather, scatter_add, largest, bits, erf, formulas)


def compile_with_nvrtc(source):
    """Compile a kernel as CuPy would, which needs no GPU. NVRTC must have nothing to say."""
    from cupy.cuda import nvrtc  # RawKernel itself would ask the driver about the card

    program = nvrtc.createProgram(source, "twin.cu", [], [])
    # CuPy adds -ftz=true.
    nvrtc.compileProgram(program, [*cuda.OPTIONS, "-ftz=true", "-arch=sm_90"])
    log = nvrtc.getProgramLog(program).strip("\0")
    assert nvrtc.getCUBIN(program) and not log, log + source
    nvrtc.destroyProgram(program)


@contextmanager
def emulated():
    """Have the test device's arrays take the CUDA path, with each kernel built by g++. Yields the kernels' sources."""
    sources = []
    with tempfile.TemporaryDirectory() as folder:

        @functools.cache
        def compiled(source):
            sources.append(source)
            return _on_the_host(source, f"{folder}/{len(sources)}.so")

        with (
            patch.multiple(cuda, holds=lambda array: isinstance(array, DeviceArray), _compiled=compiled),
            patch.object(cuda_upload, "upload", _upload),
            patch.object(cuda, "_pinned", lambda shape, dtype: np.full(shape, 77, dtype)),
        ):
            yield sources


def _upload(array, like):
    assert on_host(array)
    return np.asarray(array, like=like)


def _on_the_host(source, library):
    """Stands in for `cupy.RawKernel`, which passes an array as a pointer and a scalar as its own type."""
    prelude = """#define __global__
    struct { unsigned x; } blockIdx, blockDim, threadIdx;
    #define IN_BOTH(g) float g(float x) { return __builtin_##g##f(x); } double g(double x) { return __builtin_##g(x); }
    IN_BOTH(sqrt) IN_BOTH(fabs) IN_BOTH(erf) IN_BOTH(exp) IN_BOTH(expm1) IN_BOTH(log) IN_BOTH(log1p) IN_BOTH(tanh)
    IN_BOTH(sin) IN_BOTH(cos) IN_BOTH(asin) IN_BOTH(acos) IN_BOTH(atan)
    IN_BOTH(floor) IN_BOTH(ceil) IN_BOTH(trunc) IN_BOTH(rint)
    #define pow __builtin_pow
    #define fmod __builtin_fmod
    #define copysign __builtin_copysign
    double __longlong_as_double(long long bits) { double x; __builtin_memcpy(&x, &bits, 8); return x; }
    """
    parameters = re.search(r"void run\((.*?)\)", source)[1]
    names = ", ".join(re.findall(r"(\w+)(?:,|$)", parameters))
    grid = f"""
    extern "C" void grid(unsigned blocks, unsigned threads, {parameters}) {{
        for (blockDim.x = threads, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
            for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) run({names});
    }}"""
    command = ["g++", "-xc++", "-", "-shared", "-fPIC", "-pipe", "-nostdlib", "-lm", "-ffp-contract=off", "-o", library]
    subprocess.run(command, input=prelude + source + grid, text=True, check=True)

    def passed(argument):
        if isinstance(argument, DeviceArray):
            assert argument.flags.c_contiguous and argument.device == state.current
            return ctypes.c_void_p(argument.hidden.ctypes.data)
        return np.ctypeslib.as_ctypes_type(argument.dtype)(argument.item())

    def run(blocks, threads, arguments):
        launched("kernel")
        assert len(arguments) == parameters.count(",") + 1
        loaded.grid(*blocks, *threads, *map(passed, arguments))

    loaded = ctypes.CDLL(library)
    return run
