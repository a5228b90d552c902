"""Turning what users feed into values, checked against what the Program declares."""

from dataclasses import replace
from typing import Any

import numpy as np

from psfluid.ir.program import VarDesc
from psfluid.ir.tensors import LoDTensor, SelectedRows, lod_problem
from psfluid.ir.types import Kind, VarType, as_dtype, fits
from psfluid.ops.values import is_array, plain
from psfluid.runtime.tensor import Tensor


def as_value(var: VarDesc, fed: Any) -> Any:
    """An array or a LoDTensor. Python's numbers and lists take the variable's dtype."""
    value = fed.value if isinstance(fed, Tensor) else fed
    if type(value) is np.ndarray and value.ndim:
        return value
    if var.type.kind is not Kind.TENSOR or isinstance(fed, SelectedRows):
        return fed
    if isinstance(value, LoDTensor):
        if problem := lod_problem(value.lod, len(value.data)):
            raise ValueError(f"the feed {var.name!r} is malformed: {problem}")
        return value
    if value is None:
        raise ValueError(f"the feed {var.name!r} is empty")
    return value if is_array(value) and value.ndim else np.array(value, var.type.dtype, ndmin=1)


def feed_type(var: VarDesc, value: Any) -> VarType:
    """The type to compile for: the declared one, with the feed's own dtype and LoD, and its shape if that differs."""
    if isinstance(value, SelectedRows):
        return replace(var.type, kind=Kind.ROWS)
    if var.type.kind is not Kind.TENSOR:
        return var.type
    array, declared = plain(value), var.type
    lod_level = len(value.lod) if isinstance(value, LoDTensor) else 0
    agrees = fits(declared.shape, array.shape)
    if var.check_feed and not (agrees and array.dtype == declared.dtype):
        raise ValueError(f"{var.name!r} is declared as {declared}, but was fed {array.dtype}{list(array.shape)}")
    shape = declared.shape if agrees else (None, *array.shape[1:])
    return replace(declared, shape=shape, dtype=as_dtype(array.dtype), lod_level=lod_level)
