"""Text files, plain or compressed, as blocks of whole rows: read once through, or indexed and then read by split.

A row is a line that is not blank, or several if a quoted cell spans them. Nothing here knows what a row holds.
"""

from __future__ import annotations

import codecs
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from psfluid.data.cells import pieces
from psfluid.data.errors import DataError
from psfluid.data.storage import Stored
from psfluid.kernels.text import find_rows

BLOCK_BYTES = 1 << 21
MAX_LINE_BYTES = 1 << 20
NO_FILLER = -1

_FOREIGN_STARTS = {
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "the text is UTF-16; save it as UTF-8",
    (b"PK\x03\x04",): "this is a zip archive or a spreadsheet; save it as CSV",
    (b"BZh9", b"\xfd7zXZ"): "this is compressed with bzip2 or xz; only gzip and zstd are read",
}


@dataclass(frozen=True)
class Block:
    """Rows, each with its line end, and the line on which each begins."""

    rows: pa.StringArray
    lines: np.ndarray


@dataclass(frozen=True)
class Lines:
    """The rows of a file."""

    file: Stored
    compression: str | None
    delimiter: int = 0
    """The byte after which a quote opens a cell; 0 if quotes mean nothing."""
    filler: int = ord("\t")
    """A line of nothing but spaces and this byte is blank. With `NO_FILLER`, even an empty line is a row."""
    first_line: int = 1
    """The rows above this line are a title and a header."""

    def blocks(self, size: int = BLOCK_BYTES) -> Iterator[Block]:
        """All the rows, in order."""
        return (_block(text, found) for text, _, _, found in self._walk(size) if len(found))

    def glimpses(self, count: int, size: int) -> Iterator[Block]:
        """Rows from `count` evenly spaced places of a plain file, which may begin with the tail of a quoted cell."""
        with self._open() as stream:
            for place in range(count):
                text = stream.read_at(size, self.file.size * place // count)
                block = _block(text, self._find(text, 1, last=False)[0])
                skip = 1 if place else int((block.lines < self.first_line).sum()) or 1
                yield Block(block.rows[skip:], block.lines[skip:])

    def index(self, min_splits: int, max_rows: int) -> np.ndarray:
        """For each split, and for the end of the file: the offset, the line, and the rows that precede it.

        There are at least `min_splits`, given that many rows, of one size but for the last. The end has the last
        row's line.
        """
        kept, stride, rows, end, line = [], 1, 0, 0, 0
        for _, offset, end, found in self._walk(BLOCK_BYTES):  # noqa: B007
            numbers = np.arange(rows, rows := rows + len(found))
            line = found[-1, 2] if len(found) else line
            while stride < max_rows and rows >= 2 * stride * min_splits:
                stride *= 2
            kept.append(np.column_stack([offset + found[:, 0], found[:, 2], numbers])[numbers % stride == 0])
        marks = np.concatenate(kept)
        return np.vstack([marks[marks[:, 2] % stride == 0], (end, line, rows)])

    def read(self, marks: np.ndarray, splits: Iterable[int]) -> Iterator[Block]:
        """The rows of some splits, in blocks that are worth a call to a parser. If compressed, they must ascend."""
        with self._open() as stream:
            texts: list[bytes] = []
            lines: list[np.ndarray] = []
            at = size = 0
            for split in splits:
                (start, line, row), (stop, _, end_row) = marks[split : split + 2].tolist()
                if self.compression:
                    for skipped in range(at, start, BLOCK_BYTES):
                        stream.read_buffer(min(BLOCK_BYTES, start - skipped))
                text, at = stream.read(stop - start) if self.compression else stream.read_at(stop - start, start), stop
                if len(text) < stop - start:
                    text += b"\n"  # the file's last line had none
                found = self._find(text, line, last=True)[0]
                if len(found) != end_row - row:
                    raise DataError(self.file.name, "the file has changed since it was scanned")
                found[:, :2] += size
                texts, lines, size = [*texts, text], [*lines, found], size + len(text)
                if size >= BLOCK_BYTES:
                    yield _block(b"".join(texts), np.concatenate(lines))
                    texts, lines, size = [], [], 0
            if texts:
                yield _block(b"".join(texts), np.concatenate(lines))

    def _walk(self, size: int) -> Iterator[tuple[bytes, int, int, np.ndarray]]:
        """Each stretch of text, the offsets at which it starts and its rows end, and those rows."""
        with self._open() as stream:
            rest = stream.read(8)
            for starts, problem in _FOREIGN_STARTS.items():
                if rest.startswith(starts):
                    raise DataError(self.file.name, problem)
            offset, line, last = len(codecs.BOM_UTF8) * rest.startswith(codecs.BOM_UTF8), 1, False
            rest = rest[offset:]
            while not last:
                more = stream.read(size)
                text, last = rest + more, len(more) < size
                if last and text and not text.endswith(b"\n"):
                    text += b"\n"
                found, lines, cut = self._find(text, line, last)
                long = found[found[:, 1] - found[:, 0] > MAX_LINE_BYTES, 2]
                if len(long) or len(text) - cut > MAX_LINE_BYTES:
                    problem = f"the line is longer than {MAX_LINE_BYTES:,} bytes: is this text?"
                    raise DataError(self.file.name, problem, int([*long, line + lines][0]))
                yield text, offset, offset + cut, found[found[:, 2] >= self.first_line]
                rest, offset, line = text[cut:], offset + cut, line + lines

    def _find(self, text: bytes, first_line: int, last: bool) -> tuple[np.ndarray, int, int]:
        found = np.empty((len(text) + 1, 3), np.int64)  # only the pages that get used cost memory
        rows, lines, cut = find_rows(np.frombuffer(text, np.uint8), self.delimiter, self.filler, last, found)
        return found[:rows] + np.array([0, 0, first_line]), lines, cut

    @contextmanager
    def _open(self) -> Iterator[pa.NativeFile]:
        with self.file.open() as file:
            yield pa.CompressedInputStream(file, self.compression) if self.compression else file


def _block(text: bytes, found: np.ndarray) -> Block:
    return Block(pieces(np.frombuffer(text, np.uint8), found[:, 0], found[:, 1]), found[:, 2])
