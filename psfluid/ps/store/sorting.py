"""Sorts a table's rows by id, through a scratch file, however large the table is."""

from collections.abc import Iterable, Iterator
from io import BufferedRandom

import numpy as np

from psfluid.tables.table import Table

# Merging holds one block of each sorted run in memory, which comes to this fraction of the table.
_BLOCKS_PER_RUN = 512

Pieces = Iterable[tuple[np.ndarray, np.ndarray]]


def sorted_chunks(table: Table, chunk_bytes: int, scratch: BufferedRandom) -> Iterator[np.ndarray]:
    """Yield records with the fields `id` and `row`, ascending by id, in arrays of at most `chunk_bytes` (or one)."""
    record = np.dtype([("id", np.int64), ("row", table.dtype.name, (table.dim,))])
    length = max(1, chunk_bytes // record.itemsize)
    block_length = -(-length // _BLOCKS_PER_RUN)
    blocks: list[tuple[int, int, int]] = []  # first id, offset in the scratch file, number of records
    for unsorted in _regroup(_checked(table), record, length):
        run = _sort(unsorted)
        for start in range(0, len(run), block_length):
            block = run[start : start + block_length]
            blocks.append((int(block["id"][0]), scratch.tell() + start * record.itemsize, len(block)))
        scratch.write(run.view(np.uint8).data)
    return _regroup(_merge(sorted(blocks), record, scratch), record, length)


def _checked(table: Table) -> Pieces:
    for ids, rows in table.chunks():
        if ids.dtype != np.int64 or rows.dtype != table.dtype or rows.shape != (*ids.shape, table.dim):
            raise ValueError(
                f"a table of {table.dim} {table.dtype} a row gave {ids.dtype}{list(ids.shape)} as ids "
                f"and {rows.dtype}{list(rows.shape)} as rows"
            )
        yield ids, rows


def _merge(blocks: list[tuple[int, int, int]], record: np.dtype, scratch: BufferedRandom) -> Pieces:
    """Read blocks in the order of their first ids: whatever lies below the next unread block is in its final place."""
    step = max(_BLOCKS_PER_RUN, len(blocks) // _BLOCKS_PER_RUN)  # no less than is held over, so work stays linear
    held = np.empty(0, record)
    for start in range(0, len(blocks), step):
        data = bytearray(held.tobytes())
        for _, offset, count in blocks[start : start + step]:
            scratch.seek(offset)
            data += scratch.read(count * record.itemsize)
        records = _sort(np.frombuffer(data, record))
        del data
        ids = records["id"]
        if (repeated := ids[1:][ids[1:] == ids[:-1]]).size:
            raise ValueError(f"the table gave the id {repeated[0]} twice")
        final = ids.searchsorted(blocks[start + step][0]) if start + step < len(blocks) else len(ids)
        yield ids[:final], records["row"][:final]
        held = records[final:]


def _regroup(pieces: Pieces, record: np.dtype, length: int) -> Iterator[np.ndarray]:
    """Copy pieces of any size into arrays of `length` records. Only the last is shorter."""
    records, filled = np.empty(length, record), 0
    for ids, rows in pieces:
        while len(ids):
            room = records[filled : filled + len(ids)]
            room["id"], room["row"] = ids[: len(room)], rows[: len(room)]
            ids, rows, filled = ids[len(room) :], rows[len(room) :], filled + len(room)
            if filled == length:
                yield records
                records, filled = np.empty(length, record), 0
    if filled:
        yield records[:filled]


def _sort(records: np.ndarray) -> np.ndarray:
    return records.take(records["id"].argsort())
