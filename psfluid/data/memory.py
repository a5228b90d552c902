"""Rows that are in memory, as Arrow tables."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from psfluid.data.errors import DataError
from psfluid.data.layout import folded

TABLE = "the table"
"""What an error calls rows that come from no file."""

_FEW_ROWS = 16
_UNTYPED = (pa.ArrowException, OverflowError)


def is_in_memory(data: Any) -> bool:
    """Whether `data` is a table, a DataFrame or a dict of lists, rather than the names of files."""
    return isinstance(data, Mapping) or hasattr(data, "__arrow_c_stream__")


def as_table(data: Any, needed: Collection[str] | None = None) -> pa.Table | pa.RecordBatch:
    """The rows in Arrow's form. Only the `needed` columns have to be readable, and a DataFrame's index is no column."""
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data
    if not hasattr(data, "items"):
        return pa.table(data)
    if isinstance(data, Mapping) and (few := _few_rows(data)) is not None:
        return few
    wanted = None if needed is None else set(map(folded, needed))
    named = [(str(name), values) for name, values in _columns(data)]
    arrays = [_array(name, values) if wanted is None or folded(name) in wanted else None for name, values in named]
    rows, *others = {len(array) for array in arrays if array is not None} or {0}
    if others:
        raise DataError(TABLE, f"the columns differ in length: {rows} and {others[0]}")
    return pa.table([pa.nulls(rows) if array is None else array for array in arrays], [name for name, _ in named])


def _few_rows(data: Mapping[Any, Any]) -> pa.RecordBatch | None:
    """Convert all columns in one call, since for a few rows a call costs far more than its cells."""
    if all(type(values) is list and len(values) <= _FEW_ROWS for values in data.values()):
        with suppress(*_UNTYPED, TypeError, ValueError):  # column by column, the fault is mended or named
            records = [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
            return pa.RecordBatch.from_struct_array(pa.array(records, from_pandas=True))
    return None


def _columns(data: Any) -> Iterable[tuple[Any, Any]]:
    """Each name with its cells. A DataFrame's `items` makes a Series of each, which takes longer than scoring a row."""
    if hasattr(type(data), "_iter_column_arrays"):
        return zip(data.columns.tolist(), data._iter_column_arrays(), strict=True)
    return data.items()


def _array(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes) or not hasattr(values, "__iter__"):
        raise DataError(TABLE, f"{name} must be a list with a cell for each row, not {values!r:.60}")
    with suppress(*_UNTYPED):
        return pa.array(values, from_pandas=True)
    try:  # Arrow has no type for integers beyond int64 or among strings, and an integer means the same as its text
        return pa.array([str(value) if type(value) is int else value for value in values], from_pandas=True)
    except _UNTYPED as error:
        raise DataError(TABLE, f"the cells of {name} are not of one type ({error})") from None
