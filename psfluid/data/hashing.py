"""Seeded hashes that are the same in every process, on every machine and with every version of NumPy."""

import hashlib

import numpy as np

from psfluid.kernels.text import hash_integers


def salt(*words: object) -> np.uint64:
    """A 64-bit key for a purpose, such as a column's name or ("shuffle", seed, epoch)."""
    digest = hashlib.blake2b("\0".join(map(str, words)).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


def uniform(values: np.ndarray, key: np.uint64) -> np.ndarray:
    """For each integer, a random number in [0, 1) that depends on that integer and the key alone."""
    return (hash_integers(values, key) >> np.uint64(11)) * 2.0**-53
