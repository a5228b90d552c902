"""Random bits in bulk, on the host. Word i is a function of (key, i), so any device can be given the same ones."""

import numpy as np

from psfluid.kernels.jit import compiled, mix


def random_bits(key: int, count: int, dtype: type[np.unsignedinteger]) -> np.ndarray:
    """`count` unsigned integers, uniform over their dtype. Narrow ones are cheaper, since several share a word."""
    words = np.empty(-(-count * np.dtype(dtype).itemsize // 8), np.uint64)
    _split_mix(np.uint64(key), words)
    return words.view(dtype)[:count]


def random_fractions(key: int, shape: tuple[int, int]) -> np.ndarray:
    """float64 numbers, uniform on [0, 1)."""
    return (random_bits(key, shape[0] * shape[1], np.uint64) >> np.uint64(11)).reshape(shape) * 2.0**-53


@compiled
def _split_mix(state: np.uint64, words: np.ndarray) -> None:
    for i in range(len(words)):
        state += np.uint64(0x9E3779B97F4A7C15)
        words[i] = mix(state)
