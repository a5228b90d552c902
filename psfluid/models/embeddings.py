"""A table's rows as Arrow batches, each beside the value that was hashed to its id."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from psfluid.data import cells
from psfluid.data.encoding import Column, Encoding
from psfluid.models.rows import tables_of
from psfluid.tables.table import Table

_NAMES = pa.schema({"id": pa.int64(), "column": pa.string(), "value": pa.large_string()})


def read(table: Table, names: pa.Table | None = None) -> pa.RecordBatchReader:
    """The columns `id` and `embedding`; and between them, given what `names_in` found, `column` and `value`."""
    vector = pa.field("embedding", pa.list_(pa.from_numpy_dtype(table.dtype), table.dim))
    schema = pa.schema([*([_NAMES.field("id")] if names is None else _NAMES), vector])

    def batches() -> Iterator[pa.RecordBatch]:
        for ids, rows in table.chunks():
            columns = [pa.array(ids)]
            if names is not None:
                known = names["id"].to_numpy()
                places = known.searchsorted(ids)
                found = names.take(pa.array(places, mask=known.searchsorted(ids, "right") == places))
                columns += [found["column"], found["value"]]
            yield from pa.table(
                [*columns, pa.FixedSizeListArray.from_arrays(rows.ravel(), table.dim)], schema=schema
            ).to_batches()

    return pa.RecordBatchReader.from_batches(schema, batches())


def names_in(data: Any, encoding: Encoding) -> pa.Table:
    """The ids that some rows have, ascending, each with its column and value. A bucket's value is its range."""
    features = encoding.features
    columns = [column for column in features.columns if column.name in features.needed]
    seen: list[list[pa.Array]] = [[] for _ in columns]
    for table in tables_of(data, features):
        for column, parts, chunks in zip(columns, seen, pa.table(table).columns, strict=True):
            parts += [pc.unique(_values(column, cells.stacked([chunk]))) for chunk in chunks.chunks if len(chunk)]
            if parts and sum(map(len, parts)) > 2 * len(parts[0]):  # so memory follows the distinct values
                parts[:] = [pc.unique(pa.chunked_array(parts))]
    named = [
        _named(column, pc.unique(pa.chunked_array(parts)), features)
        for column, parts in zip(columns, seen, strict=True)
        if parts
    ]
    return pa.concat_tables([_NAMES.empty_table(), *named]).sort_by("id").combine_chunks()


def _values(column: Column, chunk: pa.Array) -> pa.Array:
    if column.kind == "numeric":
        return pa.array(cells.numbers(chunk), from_pandas=True)
    if column.kind == "list":
        items = cells.Items.of(chunk, column.separators, column.weighted)
        return cells.pieces(items.text, items.starts, items.stops).cast(pa.large_string())
    return cells.texts(chunk)[0].fill_null("").cast(pa.large_string())


def _named(column: Column, values: pa.Array, encoding: Encoding) -> pa.Table:
    found = pa.table({"id": encoding.ids_of(column.name, values), "value": values})
    if column.kind == "numeric":
        ranges = found.group_by("id").aggregate([("value", "min"), ("value", "max")])
        low, high = (ranges[name].cast(pa.string()) for name in ("value_min", "value_max"))
        text = pc.if_else(pc.equal(low, high), low, pc.binary_join_element_wise(low, high, " to "))
        found = pa.table({"id": ranges["id"], "value": text.fill_null("")})
    return found.add_column(1, "column", pa.repeat(column.name, len(found))).cast(_NAMES)
