"""The kinds of text: delimited (CSV, TSV, Criteo's), libsvm and MultiSlot. Each turns rows into an Arrow table."""

from __future__ import annotations

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from psfluid.data.cells import spans
from psfluid.data.errors import DataError
from psfluid.data.multislot import Rows, Slot
from psfluid.ir.types import VarType
from psfluid.kernels.multislot import by_slot

DELIMITERS = {"\t": "tabs", ";": "semicolons", ",": "commas", "|": "bars", " ": "spaces"}

_PARSE_BYTES = 1 << 18  # small enough to stay in the cache while Arrow converts it column by column
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_SUM = re.compile(r"\W*\d[\d\WeE]*")


class BadRowsError(Exception):
    """Some row cannot be parsed. The message and the column are about it if it was parsed alone."""

    def __init__(self, problem: str, column: int | None = None) -> None:
        self.problem, self.column = problem, column


@dataclass(frozen=True)
class Delimited:
    """Cells between delimiters, which may be quoted."""

    names: tuple[str, ...]
    delimiter: str

    def parse(self, rows: pa.StringArray, columns: Sequence[int]) -> pa.Table:
        """Some columns, as strings."""
        text = b"".join([b"\n", _bytes(rows)])  # or Arrow would drop a byte-order mark wherever the rows start
        keys, wanted, quoted = list(map(str, range(len(self.names)))), list(map(str, columns)), b'"' in text
        longest = int(np.diff(spans(rows)[1]).max())
        try:
            table = pa.csv.read_csv(
                pa.BufferReader(text),
                pa.csv.ReadOptions(column_names=keys, use_threads=False, block_size=max(_PARSE_BYTES, 2 * longest)),
                # Arrow is faster when it need not look for quotes or check UTF-8.
                pa.csv.ParseOptions(
                    delimiter=self.delimiter,
                    quote_char=quoted and '"',
                    newlines_in_values=quoted,
                    ignore_empty_lines=len(keys) > 1,
                ),
                pa.csv.ConvertOptions(
                    check_utf8=not text.isascii(),
                    column_types=dict.fromkeys(wanted, pa.string()),
                    include_columns=wanted,
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
            table = table if len(keys) > 1 else table.slice(1)  # the line end that was put first
            # An open quote in the last cell swallows the line's end without spoiling the count of rows.
            if len(table) == len(rows) and b"\0" not in text and not (quoted and self._open(_bytes(rows[-1:]))):
                return table.rename_columns([self.names[at] for at in columns])
        except pa.ArrowInvalid:
            pass
        raise self._fault(_bytes(rows[:1]), columns)

    def is_totals(self, row: pa.StringArray) -> bool:
        """Whether a row has a word such as Total and then only numbers, as a spreadsheet's last row may."""
        word, *sums = [cell.strip() for cell in split(bytes(_bytes(row)), self.delimiter) if cell.strip()] or [""]
        return bool(_TOTAL.fullmatch(word) and sums and all(map(_SUM.fullmatch, sums)))

    def _open(self, row: memoryview) -> bool:
        """Whether a row ends inside a quote."""
        return split(bytes(row).rstrip(b"\r\n") + b"\n", self.delimiter)[-1].endswith("\n") and not bytes(
            row
        ).rstrip().endswith(b'"')

    def _fault(self, row: memoryview, columns: Sequence[int]) -> BadRowsError:
        cells, expected = split(bytes(row), self.delimiter), len(self.names)
        for at, cell in enumerate(cells):
            if "\0" in cell:
                return BadRowsError("a NUL byte: the file is binary, damaged or UTF-16; it must be UTF-8 text", at + 1)
            if "\ufffd" in cell and at in columns:
                return BadRowsError(f"{cell!r:.60} is not UTF-8; save the file as UTF-8", at + 1)
        if len(cells) == expected or self._open(row):
            return BadRowsError("a quote is not closed", len(cells))
        problem = f"expected {expected} cells separated by {DELIMITERS[self.delimiter]}, found {len(cells)}"
        return BadRowsError(
            f"{problem} in {bytes(row).decode(errors='replace').rstrip()!r:.60}", min(len(cells), expected) + 1
        )


@dataclass(frozen=True)
class LibSvm:
    """A label, which may be absent, and then `id:value` pairs. A `qid` and a comment are dropped."""

    names: tuple[str, ...] = ("label", "features")

    def parse(self, rows: pa.StringArray, columns: Sequence[int]) -> pa.Table:
        """The label and the pairs, as strings."""
        text = bytes(_bytes(rows))
        if b"\0" in text or not text.isascii():
            try:
                text.replace(b"\0", b"\xff").decode()
            except UnicodeDecodeError:
                raise BadRowsError("the line is not UTF-8 text") from None
        if b"#" in text or b"qid:" in text:
            rows = pc.replace_substring_regex(rows, r"#.*|\bqid:\d+", "")
        rows = pc.ascii_trim_whitespace(rows)
        halves = pc.ascii_split_whitespace(pc.binary_join_element_wise(rows, "", " "), max_splits=1)
        first, rest = pc.list_element(halves, 0), pc.list_element(halves, 1)
        unlabelled = pc.match_substring(first, ":")
        table = pa.table([pc.if_else(unlabelled, None, first), pc.if_else(unlabelled, rows, rest)], self.names)
        return table.select(list(columns))


@dataclass(frozen=True)
class MultiSlot:
    """For each slot, a count and that many values. Integers make a list column, and floats a column each."""

    slot_names: tuple[str, ...]
    types: tuple[str, ...]
    """As in `Layout.slots`."""

    @cached_property
    def _slots(self) -> list[Slot]:
        widths = [int(kind.removeprefix("float")) if kind.startswith("float") else 0 for kind in self.types]
        types = [VarType((None, w or 1), np.dtype(np.float64 if w else np.int64), int(w <= 1)) for w in widths]
        return [Slot(name, type) for name, type in zip(self.slot_names, types, strict=True)]

    @cached_property
    def _columns(self) -> list[tuple[int, int]]:
        return [(at, part) for at, slot in enumerate(self._slots) for part in range(slot.size)]

    @cached_property
    def names(self) -> tuple[str, ...]:
        """A slot of several floats gives `name[0]`, `name[1]` and so on."""
        return tuple(self.slot_names[at] + f"[{part}]" * (self._slots[at].size > 1) for at, part in self._columns)

    def parse(self, rows: pa.StringArray, columns: Sequence[int]) -> pa.Table:
        """Some columns, as lists or as floats."""
        text = np.frombuffer(_bytes(rows), np.uint8).copy()
        text[spans(rows)[1][1:] - spans(rows)[1][0] - 1] = ord("\n")  # where a line ended in CR
        try:
            parsed = Rows.parse(text.tobytes(), self._slots, "", 1)
        except DataError as error:
            raise BadRowsError(error.problem) from None
        words, bounds, offsets = by_slot(parsed.words, parsed.starts, len(self._slots))
        arrays = []
        for at, part in (self._columns[column] for column in columns):
            slot = self._slots[at]
            values = words[bounds[at] : bounds[at + 1]].view(np.float64 if slot.type.is_float else self.types[at])
            arrays.append(
                values[part :: slot.size] if slot.size > 1 else pa.LargeListArray.from_arrays(offsets[at], values)
            )
        return pa.table(arrays, [self.names[column] for column in columns])


Dialect = Delimited | LibSvm | MultiSlot


def split(row: bytes, delimiter: str) -> list[str]:
    """One row's cells, for looking at the top of a file and for messages."""
    text = row.decode(errors="replace")
    try:
        return next(csv.reader([text], delimiter=delimiter), [""]) or [""]
    except csv.Error:
        return text.rstrip("\r\n").split(delimiter)


def _bytes(rows: pa.StringArray) -> memoryview:
    text, offsets = spans(rows)
    return text[offsets[0] : offsets[-1]].data
