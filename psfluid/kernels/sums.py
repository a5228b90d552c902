"""Sums over axes, at the speed of BLAS."""

import math

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.device import filled
from psfluid.kernels.products import product

_SMALL = 2048  # elements; below this, making the vector of ones costs more than it saves
_LONG = 512  # from here NumPy's pairwise sum of a row is as fast, and rounds less


def summed(x: Array, axes: tuple[int, ...]) -> Array:
    """`x.sum(axes, keepdims=True)` in the dtype of `x`. `axes` ascend, and count from the front.

    NumPy pays for each run of contiguous elements, so adjacent axes are summed as a product with ones.
    """
    if (
        type(x) is np.ndarray
        and x.size >= _SMALL
        and x.dtype.char in "fd"
        and axes
        and axes[-1] - axes[0] == len(axes) - 1
    ):
        before, after = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
        rows, columns = math.prod(before), math.prod(after)
        count = x.size // (rows * columns)
        if columns > 1 or count < _LONG:
            ones = filled((1, count), 1, x.dtype, x)
            factors = (x.reshape(rows, count), ones.T) if columns == 1 else (ones, x.reshape(rows, count, columns))
            out = product(*factors)
            return out.reshape(before + (1,) * len(axes) + after)
    return x.sum(axes, x.dtype, keepdims=True)


def is_finite(x: np.ndarray) -> bool:
    """Whether a host array has no NaN or infinity. The dot product is one fast pass, but may overflow by itself."""
    return x.dtype.kind != "f" or math.isfinite(np.vdot(x, x)) or bool(np.isfinite(x).all())
