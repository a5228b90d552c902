"""Sharing a loop that releases the GIL among the cores that this process has to itself."""

import contextvars
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

from psfluid.kernels.jit import numba

BYTES_PER_THREAD = 1 << 20
"""The least memory traffic that repays waking a thread."""

_limit: int | None = None


def cores() -> int:
    """How many this process may run on."""
    return numba.config.NUMBA_DEFAULT_NUM_THREADS


def limit_threads(loops: int, blas: int) -> None:
    """Say how many cores this process can count on, for psfluid's loops and for matrix products."""
    from threadpoolctl import threadpool_limits

    global _limit
    _limit = loops
    threadpool_limits(blas)


def thread_limit() -> int:
    """Unless it has been set, as many as BLAS is given."""
    return _limit or _given_threads()


@functools.cache
def _given_threads() -> int:
    given = os.environ.get("OPENBLAS_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS", "")
    return min(int(given), cores()) if given.isdigit() and int(given) else cores()


def in_parallel(task: Callable[[int], object], count: int) -> None:
    """Call `task(0)` to `task(count - 1)`, all at once if the cores are free."""
    others = [_offered(task, index) for index in range(1, count)]
    try:
        task(0)
        for index, other in enumerate(others, 1):
            task(index) if other.cancel() else other.result()  # no thread has got to it, so do not wait for one
    except BaseException:
        wait([other for other in others if not other.cancel()])  # they write to the caller's arrays
        raise


def _offered(task: Callable[[int], object], index: int) -> Future:
    try:
        return _pool(os.getpid()).submit(contextvars.copy_context().run, task, index)  # np.errstate is in the context
    except RuntimeError:  # the main thread has ended, and with it the pool
        return Future()


def is_one_slice(nbytes: int) -> bool:
    """Whether a loop over so much memory is too short to share."""
    return nbytes < 2 * BYTES_PER_THREAD


def in_slices(task: Callable[[slice], object], length: int, nbytes: int) -> None:
    """Call `task` on slices that together cover `length` items, which take `nbytes` in all."""
    count = 1 if is_one_slice(nbytes) else min(nbytes // BYTES_PER_THREAD, length, thread_limit())
    if count == 1:
        task(slice(None))
    else:
        in_parallel(lambda index: task(slice(length * index // count, length * (index + 1) // count)), count)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork leaves threads behind."""
    return ThreadPoolExecutor(cores(), "psfluid-loop")
