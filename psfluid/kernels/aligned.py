"""Arrays that start at a cache line. NumPy's large ones start 16 bytes in, so a row of two lines would lie in three."""

import math
from collections.abc import Sequence

import numpy as np

LINE_BYTES = 64
_SMALL = 64 << 10  # such an array stays in the cache, and finding its address would cost more than it saves


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """`np.empty(shape, dtype)`."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALL:
        return np.empty(shape, dtype)
    memory = np.empty(size + LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % LINE_BYTES)


def address_of(array: np.ndarray) -> int:
    """Where its first element lies."""
    return array.__array_interface__["data"][0]
