"""The error function, which NumPy lacks."""

import math

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.device import to_device, to_host
from psfluid.kernels.jit import compiled


def erf(x: Array) -> Array:
    """The error function of each element."""
    host = to_host(x).astype(np.float64, order="C")
    _erf(host.reshape(-1))
    return to_device(host.astype(x.dtype, copy=False), x)


@compiled
def _erf(flat: np.ndarray) -> None:
    for i in range(len(flat)):
        flat[i] = math.erf(flat[i])
