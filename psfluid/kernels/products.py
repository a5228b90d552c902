"""Matrix products. BLAS does the arithmetic, and psfluid's own threads share it out.

After a product BLAS's threads spin for many milliseconds, on the very cores that the next loop wants. Ours sleep.
As with BLAS's own, the last bits of a product depend on the number of threads.
"""

import functools
import os
import threading
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.threads import in_parallel, thread_limit

_ALONE = 1 << 18  # multiplications; for fewer, BLAS wakes no thread
_PER_THREAD = 1 << 22  # the fewest that repay waking one of ours


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    """`a @ b` on matrices or batches of them, into `out` if that is given."""
    if a.shape[-1] == 1 == b.shape[-2]:  # NumPy hands no outer product to BLAS, and its own loop is slow
        return np.multiply(a, b, out=out)
    is_small = a.size * b.size < _ALONE or max(a.size * b.shape[-1], b.size * a.shape[-2]) < _ALONE
    if is_small or type(a) is not np.ndarray or thread_limit() == 1:
        return a @ b if out is None else np.matmul(a, b, out=out)
    if a.ndim == b.ndim == 2 and a.size * b.shape[1] < 2 * _PER_THREAD:
        with _blas:
            return np.matmul(a, b, out)
    if out is None:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.ndim + b.ndim > 4 else ()
        out = np.empty((*batch, a.shape[-2], b.shape[-1]), np.result_type(a, b))
    with _blas as settings:
        allowed = min(thread_limit(), max([threads for _, threads in settings], default=thread_limit()))
        parts = _parts(a, b, out, max(1, min(out.size * a.shape[-1] // _PER_THREAD, allowed)))
        in_parallel(lambda index: np.matmul(*parts[index]), len(parts))
    return out


def _parts(a: Array, b: Array, out: Array, count: int) -> list[tuple[Array, Array, Array]]:
    """At most `count` products that together make `out`."""
    if out.ndim > 2 and len(out) >= count:
        a, b = (np.broadcast_to(x, out.shape[:-2] + x.shape[-2:]) for x in (a, b))
        return [(a[part], b[part], out[part]) for part in _slices(len(out), count)]
    return [(a[..., rows, :], b[..., columns], out[..., rows, columns]) for rows, columns in _tiles(out.shape, count)]


@functools.lru_cache(maxsize=1024)
def _tiles(shape: tuple[int, ...], count: int) -> list[tuple[slice, slice]]:
    """BLAS copies both factors of each tile, so tiles should be square, but wide rather than tall."""
    height, width = shape[-2:]
    grids = [(down, count // down) for down in range(1, count + 1) if count % down == 0]
    down, across = min(grids, key=lambda grid: 4 * height / grid[0] + width / grid[1])
    return [(rows, columns) for rows in _slices(height, down) for columns in _slices(width, across)]


def _slices(length: int, count: int) -> list[slice]:
    return [slice(length * index // count, length * (index + 1) // count) for index in range(count)]


class _Blas:
    """Holds BLAS to one thread while any of ours multiplies, and gives each library with the threads that it had."""

    def __init__(self) -> None:
        self._forget_holders()
        os.register_at_fork(after_in_child=self._forget_holders)

    def _forget_holders(self) -> None:
        self._lock, self._holders, self._before = threading.Lock(), 0, list[tuple[Any, int]]()

    @functools.cached_property
    def _libraries(self) -> list[Any]:
        from threadpoolctl import ThreadpoolController

        return ThreadpoolController().select(user_api="blas").lib_controllers

    def __enter__(self) -> list[tuple[Any, int]]:
        with self._lock:
            if not self._holders:
                self._before = [(library, library.num_threads) for library in self._libraries]
                for library in self._libraries:
                    library.set_num_threads(1)
            self._holders += 1
        return self._before

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                for library, threads in self._before:
                    library.set_num_threads(threads)


_blas = _Blas()
