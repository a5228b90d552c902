"""Arrow columns as the feeds of the variables that they are named after, with no encoding."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from psfluid.data.cells import is_list, lengths
from psfluid.data.feeds import Feed
from psfluid.ir.tensors import LoDTensor
from psfluid.ir.types import VarType


def as_feed(table: pa.Table, types: Mapping[str, VarType]) -> Feed:
    """Each column in its variable's dtype and shape. A variable with a LoD takes one sequence from each cell."""
    feed = {}
    for name, type in types.items():
        try:
            feed[name] = _value(table.column(name).combine_chunks(), type)
        except (ValueError, pa.ArrowException) as error:
            raise ValueError(
                f"the column {name!r} holds {table.schema.field(name).type}, but {type}: {error}"
            ) from None
    return feed


def _value(column: pa.Array, type: VarType) -> Any:
    if type.lod_level > 1 or None in type.shape[1:]:
        raise ValueError("a column feeds at most one LoD level, and only the first length may be unknown")
    ends = np.arange(len(column) + 1)  # of each row's values
    while True:
        if column.null_count:
            raise ValueError("a value is missing")
        if isinstance(column, pa.ExtensionArray):  # Ray's tensors
            column = column.storage.field("data") if pa.types.is_struct(column.storage.type) else column.storage
        if not is_list(column.type):
            break
        ends = np.concatenate([[0], lengths(column)]).cumsum()[ends]
        column = column.flatten()
    if pa.types.is_uint64(column.type) and type.dtype == np.int64:  # every 64-bit value is an id
        column = column.view(pa.int64())
    values = column.cast(pa.from_numpy_dtype(type.dtype), safe=not type.is_float).to_numpy(zero_copy_only=False)
    shape = [dim or 0 for dim in type.shape[1:]]
    size = math.prod(shape)
    if (ends % size if type.lod_level else np.diff(ends) != size).any():
        raise ValueError(f"each row must have {'a multiple of ' * type.lod_level}{size} value(s)")
    values = values.reshape(-1, *shape)
    return LoDTensor(values, (ends // size,)) if type.lod_level else values
