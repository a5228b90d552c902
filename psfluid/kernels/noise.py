"""Random bits in bulk. Word i is a function of (key, i), so every device has the same ones."""

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels import cuda
from psfluid.kernels.device import to_device
from psfluid.kernels.jit import compiled, mix


def random_bits(key: int, count: int, dtype: type[np.unsignedinteger], like: Array | None = None) -> Array:
    """`count` unsigned integers, uniform over their dtype. Narrow ones are cheaper, since several share a word."""
    length = -(-count * np.dtype(dtype).itemsize // 8)
    if like is not None and cuda.holds(like):
        return cuda.split_mix(key, length, like).view(dtype)[:count]
    words = np.empty(length, np.uint64)
    _split_mix(np.uint64(key), words)
    return to_device(words.view(dtype)[:count], words if like is None else like)


def random_fractions(key: int, shape: tuple[int, int]) -> np.ndarray:
    """float64 numbers, uniform on [0, 1)."""
    return (random_bits(key, shape[0] * shape[1], np.uint64) >> np.uint64(11)).reshape(shape) * 2.0**-53


@compiled
def _split_mix(state: np.uint64, words: np.ndarray) -> None:
    for i in range(len(words)):
        state += np.uint64(0x9E3779B97F4A7C15)
        words[i] = mix(state)
