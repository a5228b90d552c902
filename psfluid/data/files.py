"""A file of any format as Arrow tables: all of it, a sample of it, or chosen splits; and those tables as feeds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import groupby, islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from psfluid.data.dialects import BadRowsError, Delimited, LibSvm
from psfluid.data.encoding import Encoding
from psfluid.data.errors import DataError
from psfluid.data.feeds import Feed
from psfluid.data.layout import Layout, locate
from psfluid.data.lines import BLOCK_BYTES, Block
from psfluid.data.sniffing import sniff
from psfluid.data.storage import Stored

SPLIT_ROWS = 4096
SCATTERED_SPLIT_ROWS = 512
"""Where seeking is cheap, splits are small, so that the rows which are shuffled together come from all over."""

_GLIMPSES = 32
_DECODED_BYTES = 1 << 22
_TOTALS = "this looks like a row of totals: remove it, or if it is data, end the file with another row"


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows. One that is no data is listed in `broken`, and is all nulls if it could not be parsed."""

    table: pa.Table | pa.RecordBatch
    error: Callable[[int, str, int | None], DataError]
    """The error for a row, a problem and a column."""
    broken: dict[int, BadRowsError] = field(default_factory=dict)


@dataclass(frozen=True)
class Splits:
    """How a file is cut. The splits of one run can only be read in ascending order."""

    bounds: np.ndarray
    """The first row of each split, and then the number of rows."""
    runs: np.ndarray
    size: int
    """About how many bytes the rows take."""


class TextFile:
    """A file of rows of text."""

    def __init__(self, file: Stored, layout: Layout, wanted: Sequence[str]) -> None:
        self.stored = file
        self._lines, self._dialect, self.layout = sniff(file, layout, wanted)
        self.names, self.has_pairs = self._dialect.names, isinstance(self._dialect, LibSvm)

    def scan(self, min_splits: int) -> Splits:
        """Read the file through and cut it."""
        far = self._lines.compression or self.stored.root
        self._marks = self._lines.index(min_splits, SPLIT_ROWS if far else SCATTERED_SPLIT_ROWS)
        runs = np.arange(len(self._marks) - 1) * (not self._lines.compression)
        return Splits(self._marks[:, 2], runs, int(self._marks[-1, 0]))

    def read(
        self, columns: Sequence[int], splits: Iterable[int] | None = None, thorough: bool = True
    ) -> Iterator[Chunk]:
        """Some splits of a scanned file, or else all rows. Unless `thorough`, a chunk ends at its first broken row."""
        blocks = self._lines.blocks() if splits is None else self._lines.read(self._marks, splits)
        block = next(blocks, None)
        while block:
            chunk = self._parse(block, columns, thorough)
            following = next(blocks, None)
            last_line = self._marks[-1, 1] if splits is not None else 0 if following else block.lines[-1]
            for at in np.flatnonzero(block.lines[: len(chunk.table)] == last_line).tolist():
                if isinstance(self._dialect, Delimited) and self._dialect.is_totals(block.rows[at : at + 1]):
                    chunk.broken[at] = BadRowsError(_TOTALS)
            yield chunk
            block = following

    def sample(self, size: int) -> Iterator[pa.Table]:
        """About `size` bytes of rows, from all over the file unless it is compressed."""
        blocks: list[Block] = []
        if not self._lines.compression and self.stored.size > size:
            blocks = [block for block in self._lines.glimpses(_GLIMPSES, size // _GLIMPSES) if len(block.rows)]
        blocks = blocks or list(islice(self._lines.blocks(size), 1))
        if blocks:
            rows = Block(pa.concat_arrays([b.rows for b in blocks]), np.concatenate([b.lines for b in blocks]))
            first = self._parse(Block(rows.rows[:100], rows.lines[:100]), range(len(self.names)))
            if len(first.broken) == len(first.table):
                raise first.error(0, first.broken[0].problem, first.broken[0].column)
            chunk = self._parse(rows, range(len(self.names)))
            yield chunk.table.filter(~np.isin(np.arange(len(chunk.table)), list(chunk.broken)))

    def _parse(self, block: Block, columns: Sequence[int], thorough: bool = True) -> Chunk:
        # A parser does not say where it failed. Halving finds the rows with no second definition of what is valid.
        broken: dict[int, BadRowsError] = {}
        tables, waiting = [], [(0, len(block.rows))]
        while waiting and (thorough or not broken):
            start, stop = waiting.pop()
            try:
                tables.append(self._dialect.parse(block.rows[start:stop], columns))
            except BadRowsError as fault:
                if stop - start == 1:
                    broken[start] = fault.with_traceback(None)
                    tables.append(pa.table([pa.nulls(1)] * len(columns), [self.names[at] for at in columns]))
                else:
                    waiting += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
        if broken:  # by place, since names may repeat
            schema = max(tables, key=lambda table: not pa.types.is_null(table.schema.types[0])).schema
            tables = [table.cast(schema) for table in tables]

        def error(row: int, problem: str, column: int | None) -> DataError:
            return DataError(self.stored.name, problem, int(block.lines[row]), column)

        return Chunk(pa.concat_tables(tables), error, broken)


class ParquetFile:
    """A Parquet file, whose row groups are decoded a few thousand rows at a time."""

    has_pairs = False

    def __init__(self, file: Stored, layout: Layout) -> None:
        self.stored, self.layout = file, layout
        with self._open() as parquet:
            self.names = tuple(parquet.schema_arrow.names)
            groups = [parquet.metadata.row_group(at) for at in range(parquet.num_row_groups)]
            self._first_rows = np.cumsum([0, *(group.num_rows for group in groups)])
            self._size = sum(group.total_byte_size for group in groups)
        self.scan(1)

    def scan(self, min_splits: int) -> Splits:
        """Cut each row group into splits."""
        starts, rows = self._first_rows[:-1], int(self._first_rows[-1])
        self._stride = min(SPLIT_ROWS, 1 << max(0, (rows // min_splits).bit_length() - 1))
        cuts = [np.arange(start, stop, self._stride) for start, stop in zip(starts, self._first_rows[1:], strict=True)]
        self._bounds = np.concatenate([*cuts, [rows]])
        self._groups = np.repeat(np.arange(len(cuts)), list(map(len, cuts)))
        return Splits(self._bounds, self._groups, self._size)

    def read(
        self, columns: Sequence[int], splits: Iterable[int] | None = None, thorough: bool = True
    ) -> Iterator[Chunk]:
        """Some splits, or else all rows."""
        names = [self.names[at] for at in columns]
        with self._open() as parquet:
            for group, chosen in groupby(range(len(self._groups)) if splits is None else splits, self._groups.item):
                batches = parquet.iter_batches(self._rows_in(_DECODED_BYTES), [group], names, use_threads=False)
                batch, end = None, int(self._first_rows[group])
                for start, stop in _stretches(self._bounds, chosen):
                    while start < stop:
                        while batch is None or end <= start:
                            batch = next(batches)
                            end += len(batch)
                        part = batch.slice(start - end + len(batch), stop - start)
                        yield Chunk(part, self._error_from(start))
                        start += len(part)

    def sample(self, size: int) -> Iterator[pa.Table]:
        """About `size` bytes of rows, from the starts of row groups all over the file."""
        firsts = np.unique(self._groups)
        groups = spread(firsts.tolist(), 8)
        rows = self._rows_in(size // max(1, len(groups)))
        with self._open() as parquet:
            for group in groups:
                yield pa.table(next(parquet.iter_batches(rows, [group], use_threads=False)))

    def _rows_in(self, size: int) -> int:
        """About how many rows take `size` bytes once decoded."""
        return max(1, size // (4 * len(self.names) + self._size // max(1, int(self._first_rows[-1]))))

    def _error_from(self, first_row: int) -> Callable[[int, str, int | None], DataError]:
        return lambda row, problem, column: DataError(self.stored.name, problem, None, column, first_row + row + 1)

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        with self.stored.open() as file:
            try:  # with a buffer, a column is read page by page and not whole
                yield pq.ParquetFile(file, buffer_size=BLOCK_BYTES // 8, pre_buffer=False)
            except pa.ArrowException as error:
                raise DataError(self.stored.name, f"the Parquet data is truncated or damaged ({error})") from None


File = TextFile | ParquetFile


def open_file(file: Stored, layout: Layout, wanted: Sequence[str]) -> File:
    """Look at the start of a file to learn its format and its columns."""
    is_parquet = file.head().startswith(b"PAR1") or layout.format == "parquet"
    return ParquetFile(file, layout) if is_parquet else TextFile(file, layout, wanted)


def encoded(
    file: File, encoding: Encoding, splits: Iterable[int] | None = None, skip_bad_rows: bool = False
) -> Iterator[tuple[Feed, np.ndarray, DataError | None]]:
    """Feeds with a row for each row of the file, a mask of the bad ones, and the first one's error, if not raised."""
    places = dict(zip(encoding.needed, locate(encoding.needed, file.names, file.stored.name), strict=True))
    for chunk in file.read(list(places.values()), splits, thorough=skip_bad_rows):
        feed, faults = encoding.try_encode(chunk.table, file.stored.name)
        bad, error = np.zeros(len(chunk.table), bool), None
        if faults or chunk.broken:
            bad[list(chunk.broken)] = True
            bad = np.any([bad, *faults.values()], axis=0)
            if broken := chunk.broken.get(row := int(bad.argmax())):
                error = chunk.error(row, broken.problem, broken.column)
            else:
                _, name, problem = encoding.explain(chunk.table, faults)
                error = chunk.error(row, problem, places[name] + 1)
            if not skip_bad_rows:
                raise error
        yield feed, bad, error


def spread(items: Sequence, count: int) -> list:
    """At most `count` items, evenly spaced from the first to the last."""
    return [items[at] for at in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def _stretches(bounds: np.ndarray, splits: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The first and the last row, plus one, of each series of consecutive splits."""
    for _, series in groupby(enumerate(splits), lambda pair: pair[1] - pair[0]):
        numbers = [split for _, split in series]
        yield int(bounds[numbers[0]]), int(bounds[numbers[-1] + 1])
