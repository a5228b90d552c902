"""Finding GPUs, through CuPy, which is optional and imported only when one is asked for."""

import importlib
import importlib.util

from psfluid.ir.tensors import Array


def installed() -> bool:
    """Whether CuPy is."""
    return importlib.util.find_spec("cupy") is not None


def device_count() -> int:
    """How many GPUs this process can use."""
    cupy = importlib.import_module("cupy") if installed() else None
    return cupy.cuda.runtime.getDeviceCount() if cupy and cupy.is_available() else 0


def empty_on(index: int) -> Array:
    """An empty array on a GPU."""
    if not installed():
        raise ValueError(f"there is no device gpu:{index}, since CuPy is not installed: pip install 'psfluid[gpu]'")
    cupy = importlib.import_module("cupy")
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise ValueError(f"there is no device gpu:{index}: CUDA says {error}") from None
    if index >= count:
        raise ValueError(f"there is no device gpu:{index}: this process sees {count} GPU(s)")
    with cupy.cuda.Device(index):
        return cupy.empty(0)
