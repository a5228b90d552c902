"""Crossing between the host and a device. Nothing else in psfluid does, and nothing does so silently."""

from typing import Any

import numpy as np

from psfluid.ir.tensors import Array


def on_host(array: Any) -> bool:
    """Whether `array` is NumPy's own."""
    return isinstance(array, np.ndarray | np.generic)


def to_host(array: Any) -> np.ndarray:
    """`array` as NumPy's, copied only if it lives on a device."""
    return array if on_host(array) else array.get()


def to_device(array: np.ndarray, like: Array) -> Array:
    """A host array on the device that holds `like`, copied only if that is not the host."""
    return array if on_host(like) else np.asarray(array, like=like)


def number(array: Array) -> Any:
    """A one-element array as an operand: a Python number on the host, and on a device itself, so as not to wait."""
    return array.item() if on_host(array) else array
