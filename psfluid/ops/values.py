"""Conversions between the kinds of value that a running block holds."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from psfluid.ir.arrays import TensorArray
from psfluid.ir.tensors import Array, LoDTensor, SelectedRows
from psfluid.ir.types import Kind, VarType
from psfluid.kernels.blend import computed
from psfluid.kernels.device import all_to_host, beside, move, on_host, select
from psfluid.kernels.rows import densified
from psfluid.tables.table import Table


def plain(value: Any) -> Array:
    """A bare, dense array."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, LoDTensor):
        return value.data
    value = computed(value)
    return densified(value) if isinstance(value, SelectedRows) else value


def sequence(value: Any) -> LoDTensor:
    """A LoDTensor, with no levels if `value` has none."""
    return value if isinstance(value, LoDTensor) else LoDTensor(plain(value))


def with_lod_of(source: Any, value: Any) -> Any:
    """`value` with the LoD of `source`, if that has one and as many rows."""
    if isinstance(source, LoDTensor) and source.lod and is_array(value) and len(value) == len(source.data):
        return LoDTensor(value, source.lod)
    return value


def is_array(value: Any) -> bool:
    return hasattr(value, "__array_ufunc__")


def map_arrays(function: Callable[[Array], Array], value: Any) -> Any:
    """`value` with `function` applied to each array in it that lives on the operator's device."""
    if is_array(value):
        return function(value)
    if isinstance(value, LoDTensor):
        return LoDTensor(function(value.data), value.lod)
    if isinstance(value, SelectedRows):
        return replace(value, values=function(value.values))
    if isinstance(value, TensorArray):
        return TensorArray.of(map_arrays(function, element) for element in value)
    if type(value) in (list, tuple):
        return type(value)(map_arrays(function, item) for item in value)
    return value


def copied(value: Any) -> Any:
    """`value` in contiguous memory of its own."""
    return value.copy() if type(value) is np.ndarray else map_arrays(lambda array: select(array).copy(), value)


def moved(value: Any, like: Array) -> Any:
    """`value` on the device that holds `like`, copied only if it is on another."""
    if isinstance(value, TensorArray):  # its elements are on one device, and a loop must not pay for a look at each
        sample = value.any_element()
        if sample is None or beside(plain(sample), like):
            return value
    return map_arrays(lambda array: move(array, like), value)


def downloaded(value: Any) -> Any:
    """`value` on the host, all its arrays crossing together."""
    arrays: list[Any] = []
    map_arrays(arrays.append, value)  # type: ignore[arg-type]
    if all(map(on_host, arrays)):
        return value
    copies = iter(all_to_host(arrays))
    return map_arrays(lambda _: next(copies), value)


def type_of(value: Any) -> VarType | None:
    """The exact type of a tensor or table."""
    if is_array(value):
        return VarType(value.shape, value.dtype)
    if isinstance(value, LoDTensor):
        return VarType(value.data.shape, value.data.dtype, len(value.lod))
    if isinstance(value, SelectedRows):
        return VarType((value.height, *value.values.shape[1:]), value.values.dtype, kind=Kind.ROWS)
    if isinstance(value, Table):
        return VarType((value.height, value.dim), value.dtype, kind=Kind.TENSOR if value.height else Kind.TABLE)
    return None
