"""Division that rounds down. For floats CuPy takes `floor(x / y)`, which is wrong once `x / y` has been rounded."""

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.device import on_host


def remainder(x: Array, y: Array, out: Array | None = None) -> Array:
    """NumPy's `remainder`, on any device."""
    if on_host(x) or x.dtype.kind != "f":
        return np.remainder(x, y, out=out)
    left, wraps = _truncated(x, y)
    return np.positive(np.where(wraps, left + y, left), out=out)


def floor_divide(x: Array, y: Array, out: Array | None = None) -> Array:
    """NumPy's `floor_divide`, on any device."""
    if on_host(x) or x.dtype.kind != "f":
        return np.floor_divide(x, y, out=out)
    left, wraps = _truncated(x, y)
    return np.positive(np.where(y == 0, x / y, np.rint((x - left) / y) - wraps), out=out)


def _truncated(x: Array, y: Array) -> tuple[Array, Array]:
    """C's remainder, which is exact, and where its sign is not that of `y`."""
    left = np.fmod(x, y)
    return left, (left != 0) & ((left < 0) != (y < 0))
