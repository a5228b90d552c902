"""Criteo's format: tab-separated lines of a label, 13 integers and 26 categoricals, with no header."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import pyarrow as pa
from pyarrow import csv

from psfluid.data.encoding import Cells, Encoding
from psfluid.data.errors import DataError
from psfluid.data.feeds import Feed
from psfluid.data.lines import BLOCK_BYTES, MAX_LINE_BYTES, Block, LineIndex, read_blocks

_CRITEO = Encoding()
FEATURES = (*_CRITEO.integers, *_CRITEO.categoricals)
COLUMNS = (_CRITEO.label, *FEATURES)

_LAYOUT = (_CRITEO.label, _CRITEO.integers, _CRITEO.categoricals)
_TYPES = dict.fromkeys(COLUMNS, pa.float64()) | dict.fromkeys(_CRITEO.categoricals, pa.string())  # 3.0 is an integer
_PARSE_BYTES = 4 * MAX_LINE_BYTES  # small enough to stay in the cache while Arrow converts it column by column
_SEPARATORS = {b",": "commas", b";": "semicolons", b"|": "bars", b" ": "spaces"}


@dataclass(frozen=True, eq=False)
class CriteoFile:
    """A scanned file."""

    index: LineIndex
    columns: tuple[str, ...]

    @property
    def bounds(self) -> np.ndarray:
        """The first row of each split, and then the number of rows."""
        return self.index.marks[:, 2]

    @property
    def seekable(self) -> bool:
        """Whether the splits can be read in any order."""
        return not self.index.compressed


@dataclass(frozen=True)
class CriteoReader:
    """Reads Criteo's format into feeds. A file's first row decides whether it has labels, unless they are required."""

    encoding: Encoding = field(default_factory=Encoding)
    require_label: bool = False

    def __post_init__(self) -> None:
        if (self.encoding.label, self.encoding.integers, self.encoding.categoricals) != _LAYOUT:
            raise ValueError("this encoding is for other columns than those of Criteo's format")

    def scan(self, path: str, min_splits: int) -> CriteoFile:
        """Check the start of a file, and cut all of it into splits."""
        head = next(read_blocks(path))
        columns = self._columns(head)
        _parse([head], columns)
        return CriteoFile(LineIndex.scan(path, min_splits), columns)

    def read(self, splits: Sequence[tuple[CriteoFile, int]]) -> Iterator[Feed]:
        """The rows of the given splits, in that order."""
        runs = groupby(splits, key=lambda split: split[0])
        blocks = (block for file, run in runs for block in file.index.read(number for _, number in run))
        for group in _gather(blocks):
            yield self.encoding.encode(_parse(group, splits[0][0].columns))

    def stream(self, path: str) -> Iterator[Feed]:
        """The rows of a file, in order."""
        columns: tuple[str, ...] = ()
        for block in read_blocks(path):
            columns = columns or self._columns(block)
            yield self.encoding.encode(_parse([block], columns))

    def _columns(self, head: Block) -> tuple[str, ...]:
        (line, first), *others = head.numbered_rows()
        cells = first.split(b"\t")
        if len(cells) in (len(FEATURES), len(COLUMNS)) and all(c.strip(b' "')[:1].isalpha() for c in cells[1:14]):
            raise DataError(head.path, "this is a header row, which Criteo's format does not have; remove it", line, 1)
        # A labelled row that lost its last tab looks unlabelled; the rows after it tell the two apart.
        labelled = sum(row.count(b"\t") == len(FEATURES) for _, row in others)
        if len(cells) != len(FEATURES) or 2 * labelled > len(others):
            return COLUMNS
        if self.require_label:
            problem = f"the file has no label column: found {len(FEATURES)} cells, expected {len(COLUMNS)}"
            raise DataError(head.path, problem, line, 1)
        return FEATURES


def _gather(blocks: Iterable[Block]) -> Iterator[list[Block]]:
    """Group small blocks, since each call to the parser has a fixed cost."""
    group: list[Block] = []
    size = 0
    for block in blocks:
        group.append(block)
        size += len(block.text)
        if size >= BLOCK_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _parse(blocks: Sequence[Block], columns: tuple[str, ...]) -> Cells:
    """The cells of some blocks, or an error at the first bad one."""
    cells = _try_parse([block.without_blanks() for block in blocks], sum(block.rows for block in blocks), columns)
    if cells is not None:
        return cells
    # Arrow does not say where it failed. Halving finds the row with no second definition of what is valid.
    suspects = [(block.path, line, text) for block in blocks for line, text in block.numbered_rows()]
    while half := suspects[: len(suspects) // 2]:
        valid = _try_parse([text + b"\n" for *_, text in half], len(half), columns) is not None
        suspects = suspects[len(half) :] if valid else half
    if suspects:
        path, line, text = suspects[0]
        if fault := _explain(text, columns):
            raise DataError(path, fault[1], line, fault[0])
    raise DataError(blocks[0].path, "the file has changed since it was scanned")


def _try_parse(texts: list[bytes], rows: int, columns: tuple[str, ...]) -> Cells | None:
    """The cells, if the texts are exactly that many valid rows."""
    text = b"".join([b"\n", *texts])  # or Arrow would drop a byte-order mark wherever a block happens to start
    try:
        table = csv.read_csv(
            pa.BufferReader(text),
            csv.ReadOptions(column_names=columns, use_threads=False, block_size=_PARSE_BYTES),
            # Arrow is faster when it need not look for quotes or check UTF-8.
            csv.ParseOptions(delimiter="\t", quote_char=b'"' in text and '"'),
            csv.ConvertOptions(column_types=_TYPES, null_values=[""], check_utf8=not text.isascii()),
        )
    except pa.ArrowInvalid:
        return None
    cells = _CRITEO.select(table)
    whole = np.count_nonzero(np.isfinite(cells.numbers) & (cells.numbers == np.floor(cells.numbers)))
    valid = (
        cells.rows == rows
        and whole + cells.missing_numbers == len(cells.numbers)
        and (cells.labels is None or ((cells.labels == 0) | (cells.labels == 1)).all())
        # A control character in a cell is binary junk, or a line end that an open quote has swallowed.
        and cells.characters.min(initial=ord(" ")) >= ord(" ")
    )
    return cells if valid else None


def _explain(row: bytes, columns: tuple[str, ...]) -> tuple[int, str] | None:
    """The column and the cause of a row's fault."""
    cells = row.split(b"\t")
    for byte, cause in (
        (b"\0", "a NUL byte: the file is binary, damaged or UTF-16; it must be UTF-8 text"),
        (b"\r", "a line ends in CR alone; use LF or CRLF"),
    ):
        if byte in row:
            return row.count(b"\t", 0, row.index(byte)) + 1, cause
    if len(cells) != len(columns):
        for separator, name in _SEPARATORS.items():
            if len(cells) == 1 and row.count(separator) >= len(FEATURES) // 2:
                return 1, f"the cells are separated by {name}, but Criteo's format separates them by tabs"
        extra_tab = len(cells) > len(columns) and not any(cells[len(columns) :])
        detail = "; is there an extra tab at the end?" if extra_tab else f" in {_quote(row)}"
        problem = f"expected {len(columns)} tab-separated cells, found {len(cells)}{detail}"
        return min(len(cells), len(columns)) + 1, problem
    if columns == COLUMNS and not row.strip():
        return 1, "every cell is empty, the label too; remove the line"
    for at, (name, cell) in enumerate(zip(columns, cells, strict=True)):
        alone = b"\t".join([b"0"] * at + [cell] + [b"0"] * (len(columns) - at - 1))
        if _try_parse([alone, b"\n"], 1, columns) is None:
            if name == _CRITEO.label:
                return at + 1, f"the label must be 0 or 1, not {_quote(cell)}"
            if name in _CRITEO.integers:
                return at + 1, f"{name} must be an integer or empty, not {_quote(cell)}"
            return at + 1, f"{name} must be UTF-8 text with no control character or open quote, not {_quote(cell)}"
    return None


def _quote(text: bytes) -> str:
    """The start of some bytes, safe to print."""
    return repr(text[:40])[1:] + "..." * (len(text) > 40)
