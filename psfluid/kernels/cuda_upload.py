"""Sending a host array to a GPU while that is still computing.

CuPy's pool hands freed memory to the next array of the stream that allocated it, whatever other streams still do with
it. So memory of the second stream never leaves this module: the compute stream copies from it, and it is held until
that copy is done. CuPy itself stages an array in pinned memory, and holds that until the transfer is.
"""

import functools
import importlib
import threading
from collections import deque
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.aligned import address_of

LEAST_BYTES = 1 << 18
"""What PCIe 4.0 carries in 10 microseconds. Less than that would not repay the events and the copy."""
_MOST_BYTES = 1 << 26  # held at once, since such an array takes its memory twice


class _Lane:
    """One GPU's stream for uploads."""

    def __init__(self, cupy: Any) -> None:
        self._cupy, self._lock = cupy, threading.Lock()
        self._stream = cupy.cuda.Stream(non_blocking=True)  # any other kind would wait for the default stream
        self._held: deque[tuple[Any, Array]] = deque()

    def upload(self, array: np.ndarray) -> Array:
        if self._cupy.cuda.pinned_memory.is_memory_pinned(address_of(array)):
            array = array.copy()  # CuPy would send it from where it lies, perhaps after its owner has refilled it
        if array.nbytes < LEAST_BYTES:
            return self._cupy.asarray(array)
        compute = self._cupy.cuda.get_current_stream()
        with self._lock:
            while self._held and self._held[0][0].done:
                self._held.popleft()
            if compute.done or array.nbytes + sum(held.nbytes for _, held in self._held) > _MOST_BYTES:
                return self._cupy.asarray(array)
            with self._stream:
                arriving = self._cupy.asarray(array, order="C")
            compute.wait_event(self._stream.record())
            result = arriving.copy()
            self._held.append((compute.record(), arriving))
        return result


def upload(array: np.ndarray, like: Any) -> Array:
    """`array` as it is now, on the current GPU, which holds `like`. A large one crosses beside the queued work."""
    return _lane(like.device.id).upload(array)


@functools.cache
def _lane(device: int) -> _Lane:
    return _Lane(importlib.import_module("cupy"))
