"""Crossing between the host and a device. Nothing else in psfluid does, and nothing does so silently."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels import cuda, cuda_upload

_OWN = np.ndarray, np.generic


def on_host(array: Any) -> bool:
    """Whether `array` is NumPy's own."""
    return isinstance(array, _OWN)


def select(array: Any) -> Any:
    """`array`, once its device is the current one. CuPy computes there, and creates there whatever `like=` says."""
    if not on_host(array):
        array.device.use()
    return array


def beside(array: Any, like: Any) -> bool:
    """Whether two arrays are on one device."""
    return on_host(like) if on_host(array) else not on_host(like) and array.device == like.device


def to_host(array: Any) -> np.ndarray:
    """`array` as NumPy's, copied only if it lives on a device."""
    return array if on_host(array) else array.get()


def all_to_host(arrays: Sequence[Any]) -> list[np.ndarray]:
    """`to_host` for what crosses at every step: through pinned memory, with one wait for all."""
    on_gpu = [array for array in arrays if cuda.holds(array)]
    copies = iter(cuda.download(on_gpu) if on_gpu else ())
    return [next(copies) if cuda.holds(array) else to_host(array) for array in arrays]


def to_device(array: np.ndarray, like: Array) -> Array:
    """A host array on the device that holds `like`, copied only if that is not the host.

    Nothing waits for a transfer to a GPU, but `array` may be overwritten at once.
    """
    if on_host(like):
        return array
    return cuda_upload.upload(array, like) if cuda.holds(select(like)) else np.asarray(array, like=like)


def move(array: Any, like: Any) -> Array:
    """An array of any device on the one that holds `like`, copied only if they differ."""
    if beside(array, like):
        return array
    if on_host(array) or on_host(like):
        return to_device(to_host(array), like)
    # CuPy makes a copy on the current device, but does not order it with the work of the other one.
    source = select(array).astype(array.dtype, "C", copy=False)
    source.device.synchronize()
    select(like)
    copy = source.copy()
    like.device.synchronize()
    return copy


def filled(shape: int | Sequence[int], value: Any, dtype: Any, like: Array) -> Array:
    """`np.full(..., like=like)`, which CuPy refuses, as it does `np.ones`: NumPy passes them a `device` as well."""
    array = np.empty(shape, dtype, like=like)
    np.copyto(array, value, "unsafe")
    return array


def number(array: Array) -> Any:
    """A one-element array as an operand: a Python number on the host, and on a device itself, so as not to wait."""
    return array.item() if isinstance(array, _OWN) else array
