"""Keeping a step's temporary arrays cheap."""

import functools

import numpy as np


@functools.cache
def keep_freed_memory() -> None:
    """Have the allocator reuse large blocks, where it would return them and fault them in again on every step.

    glibc keeps blocks up to the size of the largest that has been freed, to a limit of 32 MiB. So free one.
    """
    np.empty((32 << 20) - (1 << 16), np.uint8)
