"""Memory for arrays that grow without moving."""

import contextlib
import math
import mmap
import sys

import numpy as np

_SMALL = 8 << 20
# Linux would count a reservation as memory promised, and then refuse to fork. Python names the flag only from 3.13.
_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0


def reserved(rows: int, row_shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros with room for at least `rows` rows, which take up memory only as they are written.

    A large array reserves addresses for all of the machine's memory, so it never has to be copied to a larger one.
    """
    row_bytes = math.prod(row_shape) * dtype.itemsize
    if rows * row_bytes <= _SMALL:
        return np.zeros((1 << rows.bit_length(), *row_shape), dtype)
    import psutil

    return zeros(max(rows, psutil.virtual_memory().total // row_bytes), row_shape, dtype)


def zeros(rows: int, row_shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that, if they are many, go back to the system when freed, whatever the allocator would have kept."""
    size = rows * math.prod(row_shape) * dtype.itemsize
    if size <= _SMALL:
        return np.zeros((rows, *row_shape), dtype)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    with contextlib.suppress(AttributeError, OSError):  # huge pages are Linux's, and only an optimization
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, dtype).reshape(-1, *row_shape)


def grown(array: np.ndarray, used: int, rows: int) -> np.ndarray:
    """`array`, or if it has no room for `rows` rows, one that does and that starts with the same `used` rows."""
    if rows <= len(array):
        return array
    larger = reserved(rows, array.shape[1:], array.dtype)
    larger[:used] = array[:used]
    return larger
