"""How psfluid compiles a loop, and the two primitives that its loops share."""

from collections.abc import Callable
from typing import Any, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

AHEAD = 12
"""How many rows ahead a loop prefetches: about the cache misses that a core can have in flight."""


def compiled(function: Function) -> Function:
    """Compile on first use, keep the code on disk, release the GIL, and divide by zero as NumPy does."""
    return numba.njit(cache=True, nogil=True, error_model="numpy")(function)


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
