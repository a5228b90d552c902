"""Rows to be scored, whether they are in memory or in files."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from psfluid.data.encoding import Encoding
from psfluid.data.errors import DataError
from psfluid.data.feeds import Feed
from psfluid.data.files import open_file
from psfluid.data.layout import locate
from psfluid.data.memory import TABLE, as_table, is_in_memory
from psfluid.data.source import SKIPPED, stream
from psfluid.data.storage import find_files

SCORING_ROWS = 2048


def feeds_of(data: Any, encoding: Encoding, skip_bad_rows: bool = False) -> Iterator[Feed]:
    """Encoded batches, in order. With `skip_bad_rows`, a bad row keeps its place and is marked in `SKIPPED`."""
    if is_in_memory(data):
        return _encoded(as_table(data, encoding.needed), encoding, skip_bad_rows)
    return stream(data, encoding, SCORING_ROWS, skip_bad_rows=skip_bad_rows)


def tables_of(data: Any, encoding: Encoding) -> Iterator[pa.Table | pa.RecordBatch]:
    """The cells of the columns that `encoding` needs, in its order. A bad row raises before any is given."""
    data = as_table(data, encoding.needed) if is_in_memory(data) else data
    for _ in feeds_of(data, encoding):
        pass
    if is_in_memory(data):
        yield data.select(locate(encoding.needed, data.schema.names, TABLE))
        return
    for file in (open_file(stored, encoding.layout, encoding.needed) for stored in find_files(data)):
        yield from (chunk.table for chunk in file.read(locate(encoding.needed, file.names, file.stored.name)))


def _encoded(table: pa.Table | pa.RecordBatch, encoding: Encoding, skip_bad_rows: bool) -> Iterator[Feed]:
    for start in range(0, len(table), SCORING_ROWS):
        part = table.slice(start, SCORING_ROWS) if len(table) > SCORING_ROWS else table
        feed, faults = encoding.try_encode(part)
        if skip_bad_rows:
            feed[SKIPPED] = np.any([np.zeros(len(part), bool), *faults.values()], axis=0)
        elif faults:
            row, _, problem = encoding.explain(part, faults)
            raise DataError(TABLE, problem, row=start + row + 1)
        yield feed
