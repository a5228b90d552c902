"""CUDA twins of the loops for which whole-array code is poor. Each computes what the CPU does, in the same order.

CuPy is imported only once one of its arrays has turned up.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array

C_TYPES = {"bool": "bool", "float32": "float", "float64": "double", "int32": "int", "int64": "long long"}
OPTIONS = ("--fmad=false",)  # a fused multiply-add would round otherwise than the CPU's loops do
_THREADS = 256


def holds(array: Any) -> bool:
    """Whether `array` is CuPy's."""
    return type(array).__module__ == "cupy"


def takes(*arrays: Array) -> bool:
    """Whether the twins can work on these: they are CuPy's, contiguous, and of one dtype that C has."""
    dtype = arrays[0].dtype
    return all(holds(a) and a.dtype == dtype and a.flags.c_contiguous for a in arrays) and dtype.char in "fdil"


def kernel_source(parameters: str, body: str, dtype: np.dtype | None = None) -> str:
    """A kernel that runs `body` for each `i` below `n`. `T` is the C type of `dtype`."""
    return f"""
typedef long long I;
typedef unsigned long long U;
{f"typedef {C_TYPES[dtype.name]} T;" if dtype else ""}
extern "C" __global__ void run(I n, {parameters}) {{
    I i = blockIdx.x * (I)blockDim.x + threadIdx.x;
    if (i >= n) return;
    {body}
}}"""


def launch(source: str, count: int, *arguments: Any) -> None:
    """Run a kernel on `count` threads. Its arguments are contiguous arrays, and NumPy's scalars."""
    if count:
        _compiled(source)((-(-count // _THREADS),), (_THREADS,), (np.int64(count), *arguments))


@functools.cache
def _compiled(source: str) -> Any:
    return importlib.import_module("cupy").RawKernel(source, "run", options=OPTIONS)


@functools.cache
def gather_source(dtype: np.dtype) -> str:
    """One thread for each element of the result."""
    body = "I row = rows[i / dim]; out[i] = row < 0 ? (T)0 : matrix[row * dim + i % dim];"
    return kernel_source("I dim, const T* matrix, const I* rows, T* out", body, dtype)


def gather(matrix: Array, rows: Array) -> Array:
    """`matrix[rows]`, with zeros where a row is -1."""
    out = np.empty((len(rows), matrix.shape[1]), matrix.dtype, like=matrix)
    launch(gather_source(matrix.dtype), out.size, np.int64(out.shape[1]), matrix, rows, out)
    return out


@functools.cache
def scatter_add_source(dtype: np.dtype) -> str:
    """One thread for each element of a row that changes. Atomic additions would differ from run to run."""
    body = """I group = i / dim, j = i % dim;
    const I *rows = plan, *starts = rows + n / dim, *order = starts + n / dim + 1;
    T sum = total[rows[group] * dim + j];
    for (I k = starts[group]; k < starts[group + 1]; k++) sum += weight * values[order[k] * dim + j];
    total[rows[group] * dim + j] = sum;"""
    return kernel_source("I dim, T* total, const I* plan, const T* values, T weight", body, dtype)


def scatter_add(total: Array, groups: int, plan: Array, values: Array, weight: float) -> None:
    """Add weighted `values` to rows of `total`. `plan` is the rows, each one's offsets, and its values' positions."""
    dim, factor = total.shape[1], total.dtype.type(weight)
    launch(scatter_add_source(total.dtype), groups * dim, np.int64(dim), total, plan, values, factor)


@functools.cache
def segment_max_source(dtype: np.dtype) -> str:
    """One thread for each element of the result. An atomic maximum would drop a NaN."""
    body = """I start = offsets[i / dim], stop = offsets[i / dim + 1], j = i % dim;
    T best = start < stop ? x[start * dim + j] : empty;
    for (I row = start + 1; row < stop; row++) best = best > x[row * dim + j] || best != best ? best : x[row * dim + j];
    out[i] = best;"""
    return kernel_source("I dim, const T* x, const I* offsets, T empty, T* out", body, dtype)


def segment_max(x: Array, offsets: Array, empty: float) -> Array:
    """The largest value in each column of each run of rows, and `empty` for a run of none."""
    out = np.empty((len(offsets) - 1, x.shape[1]), x.dtype, like=x)
    launch(segment_max_source(x.dtype), out.size, np.int64(x.shape[1]), x, offsets, x.dtype.type(empty), out)
    return out


SPLIT_MIX_SOURCE = kernel_source(
    "U key, U* words",
    """U bits = key + (U)(i + 1) * 0x9E3779B97F4A7C15ULL;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL;
    words[i] = bits ^ bits >> 31;""",
)


def split_mix(key: int, count: int, like: Array) -> Array:
    """The first `count` words of SplitMix64 from `key`."""
    words = np.empty(count, np.uint64, like=like)
    launch(SPLIT_MIX_SOURCE, count, np.uint64(key), words)
    return words


@functools.cache
def erf_source(dtype: np.dtype) -> str:
    """NumPy has no erf to dispatch."""
    return kernel_source("const T* x, T* out", "out[i] = erf(x[i]);", dtype)


def erf(x: Array) -> Array:
    """The error function of each element."""
    out = np.empty_like(x)
    launch(erf_source(x.dtype), x.size, x, out)
    return out


def download(arrays: Sequence[Any]) -> list[np.ndarray]:
    """Host copies in pinned memory. All the transfers are queued before any is waited for."""
    copies = []
    for array in arrays:
        array.device.use()
        copies.append((_pinned if array.size else np.empty)(array.shape, array.dtype))
        array.get(out=copies[-1], blocking=False)
    for device in {array.device.id: array.device for array in arrays}.values():
        device.synchronize()
    return copies


def _pinned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return importlib.import_module("cupyx").empty_pinned(shape, dtype)
