"""How psfluid compiles a loop, and the two primitives that its loops share."""

import functools
import hashlib
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from psfluid.kernels.deferred import with_numba

Function = TypeVar("Function", bound=Callable[..., Any])

AHEAD = 12
"""How many rows ahead a loop prefetches: about the cache misses that a core can have in flight."""

# Kernels take these modules from here, and use them only inside functions, so that importing one loads no compiler.
numba = with_numba(lambda numba: numba)
cgutils = with_numba(lambda numba: numba.core.cgutils)
ir = with_numba(lambda _: importlib.import_module("llvmlite.ir"))


def compiled(function: Function, **options: Any) -> Function:
    """Compile on first use, keep the code on disk, release the GIL, and divide by zero as NumPy does."""

    def make(numba: Any) -> Any:
        # Numba files cached code under this name. By itself it would not notice a change to a loop that this one calls.
        function.__qualname__ += f"_{_edition()}"
        return numba.njit(cache=True, nogil=True, error_model="numpy", **options)(function)

    return with_numba(make)


@functools.cache
def _edition() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:8]


def inlined(function: Function, **options: Any) -> Function:
    """Let compiled loops call a function, as a part of their own code. Python calls it as it is."""
    with_numba(lambda numba: numba.extending.register_jitable(forceinline=True, **options)(function))
    return function


def overload(function: Callable[..., Any], choose: Callable[..., Any], **options: Any) -> None:
    """Where a compiled loop calls `function`, inline the one that `choose` returns for the arguments' types."""
    options["forceinline"] = True
    with_numba(lambda numba: numba.extending.overload(function, strict=False, jit_options=options)(choose))


def intrinsic(define: Callable[..., Any]) -> Any:
    """A function for compiled loops only, for which `define` returns a signature and a generator of LLVM code."""
    return with_numba(lambda numba: numba.extending.intrinsic(define))


@compiled
def mix(value: Any) -> Any:
    """SplitMix64's finalizer: a bijection on uint64 in which every output bit depends on every input bit."""
    bits = np.uint64(value)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def _prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        hint = cgutils.get_or_insert_function(builder.module, type, "llvm.prefetch.p0")
        builder.call(hint, [address, *map(cgutils.int32_t, (0, 3, 1))])  # a read, kept in all caches, of data

    return numba.void(array, numba.int64), generate


prefetch = intrinsic(_prefetch)
"""`prefetch(array, i)` asks for the cache line of element i of a contiguous array. Any i is safe."""


@compiled
def prefetch_row(array: np.ndarray, start: int, length: int) -> None:
    """Ask for the first cache lines of a row; the processor follows a longer one by itself."""
    for offset in range(0, min(length, 64), 16):
        prefetch(array, start + offset)
    prefetch(array, start + length - 1)
