"""Text files, plain or gzip, as blocks of whole lines: read once through, or indexed and then read by split.

A row is a line that is not blank. Nothing here knows what a row holds.
"""

from __future__ import annotations

import codecs
import gzip
import os
import re
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from psfluid.data.errors import DataError
from psfluid.kernels.text import find_rows

BLOCK_BYTES = 1 << 21
MAX_LINE_BYTES = 1 << 16
MAX_SPLIT_ROWS = 4096

_BLANK_LINE = re.compile(rb"^[ \r]*\n", re.MULTILINE)
_FOREIGN_STARTS = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "the text is UTF-16; save it as UTF-8",
    (b"PK\x03\x04",): "this is a zip archive or a spreadsheet, not plain or gzip text",
    (b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "this is compressed with bzip2, xz or zstd; only gzip is read",
    (b"PAR1",): "this is a Parquet file, not plain or gzip text",
}


@dataclass(frozen=True)
class Block:
    """Whole lines of a file, each ending in a line feed."""

    path: str
    text: bytes
    first_line: int
    lines: int
    rows: int

    def without_blanks(self) -> bytes:
        """The text of the rows."""
        return self.text if self.rows == self.lines else _BLANK_LINE.sub(b"", self.text)

    def numbered_rows(self) -> list[tuple[int, bytes]]:
        """Each row's line number, and its text with no line end."""
        lines = enumerate(self.text.split(b"\n"), self.first_line)
        return [(number, line.rstrip(b"\r")) for number, line in lines if line.strip(b" \r")]


@dataclass(frozen=True, eq=False)
class LineIndex:
    """Where each split of a file starts."""

    path: str
    size: int
    compressed: bool
    marks: np.ndarray
    """For each split and for the end of the file: the bytes of text, the lines and the rows that precede it."""

    @classmethod
    def scan(cls, path: str, min_splits: int) -> LineIndex:
        """Cut a file into at least `min_splits` splits, if it has that many rows, of one size but for the last."""
        kept = []
        stride, end = 1, (0, 0, 0)
        for block, offset, starts, lines in _walk(path):
            rows = np.arange(end[2], end[2] + block.rows)
            end = (offset + len(block.text), end[1] + block.lines, end[2] + block.rows)
            while stride < MAX_SPLIT_ROWS and end[2] >= 2 * stride * min_splits:
                stride *= 2
            found = np.column_stack([offset + starts, block.first_line - 1 + lines, rows])
            kept.append(found[rows % stride == 0])
        marks = np.concatenate(kept)
        marks = np.vstack([marks[marks[:, 2] % stride == 0], end])
        return cls(path, os.path.getsize(path), _is_gzip(path), marks)

    def read(self, splits: Iterable[int]) -> Iterator[Block]:
        """One block for each split. In a compressed file, the splits must ascend."""
        changed = DataError(self.path, "the file has changed since it was scanned")
        with _open(self.path) as stream:
            if os.path.getsize(self.path) != self.size:
                raise changed
            at = 0
            for split in splits:
                (start, line, row), (stop, end_line, end_row) = self.marks[split : split + 2].tolist()
                if self.compressed:
                    for skipped in range(at, start, BLOCK_BYTES):
                        stream.read_buffer(min(BLOCK_BYTES, start - skipped))
                else:
                    stream.seek(start)
                text, at = stream.read(stop - start), stop
                if len(text) < stop - start:
                    text += b"\n"  # the file's last line had none
                if not text.endswith(b"\n"):
                    raise changed
                yield Block(self.path, text, line + 1, end_line - line, end_row - row)


def read_blocks(path: str) -> Iterator[Block]:
    """The blocks of a file that hold a row, in order."""
    return (block for block, *_ in _walk(path) if block.rows)


def _walk(path: str) -> Iterator[tuple[Block, int, np.ndarray, np.ndarray]]:
    """Each block, its offset, and the offsets and line indexes of its rows within it (valid until the next block)."""
    starts, lines = np.empty((2, BLOCK_BYTES), np.int64)  # only the pages that get used cost memory
    with _open(path) as stream:
        rest = stream.read(len(codecs.BOM_UTF8))
        offset, rest = (len(rest), b"") if rest == codecs.BOM_UTF8 else (0, rest)
        first_line, empty = 1, True
        while text := rest + stream.read(BLOCK_BYTES - len(rest)):
            if len(text) < BLOCK_BYTES and not text.endswith(b"\n"):
                text += b"\n"
            rows, count, cut = find_rows(np.frombuffer(text, np.uint8), MAX_LINE_BYTES, starts, lines)
            if not cut:
                hint = "lines end in CR alone; use LF or CRLF" if b"\r" in text[:MAX_LINE_BYTES] else "is this text?"
                raise DataError(path, f"the line is longer than {MAX_LINE_BYTES:,} bytes: {hint}", first_line, 1)
            text, rest = text[:cut], text[cut:]
            yield Block(path, text, first_line, count, rows), offset, starts[:rows], lines[:rows]
            offset, first_line, empty = offset + cut, first_line + count, empty and not rows
    if empty:
        raise DataError(path, "the file is empty", 1, 1)


def _is_gzip(path: str) -> bool:
    """Tell gzip from plain text by content, and refuse what is neither."""
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise DataError(path, "this is a folder, a pipe or a device, not a file")
    with open(path, "rb") as file:
        head = file.read(8)
    for starts, problem in _FOREIGN_STARTS.items():
        if head.startswith(starts):
            raise DataError(path, problem, 1, 1)
    return head.startswith(b"\x1f\x8b")


@contextmanager
def _open(path: str) -> Iterator[pa.NativeFile]:
    """The text of a file, as a stream that reads and inflates without the GIL; its failures become DataErrors."""
    compressed = False
    try:
        compressed = _is_gzip(path)
        with pa.OSFile(os.fsencode(path)) as file:
            yield pa.CompressedInputStream(file, "gzip") if compressed else file
    except OSError as error:
        if compressed and not error.errno:
            raise DataError(path, f"the gzip data is truncated or damaged ({error})", *_end_of_gzip(path)) from None
        raise DataError(path, error.strerror or str(error)) from None


def _end_of_gzip(path: str) -> tuple[int, int]:
    """The line and the cell at which a broken gzip file stops. Arrow drops what a failed read had inflated."""
    line = column = 1
    with suppress(EOFError, OSError, zlib.error), gzip.open(path) as file:
        while text := file.read1():
            _, line_feed, tail = text.rpartition(b"\n")
            line += text.count(b"\n")
            column = (1 if line_feed else column) + tail.count(b"\t")
    return line, column
