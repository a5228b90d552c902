"""Telling from its first rows how a text file is written, and where its data begins."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from psfluid.data.cells import numbers
from psfluid.data.dialects import DELIMITERS, Delimited, Dialect, LibSvm, MultiSlot, split
from psfluid.data.errors import DataError
from psfluid.data.layout import CRITEO_COLUMNS, Layout, folded
from psfluid.data.lines import NO_FILLER, Lines
from psfluid.data.storage import Stored

LABELS = ("label", "click", "clicked", "is_click", "target", "y", "rating")
"""A column with one of these names is the label, unless another is named."""

_HEAD_ROWS = 100
_TITLE_ROWS = 20
_LIBSVM = re.compile(rb"\s*([^\s:,;]+\s+)?([\w:]+:[-+.\deE]+\s+)+(#.*\s*)?")
_NUMBER = re.compile(r"\s*[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?\s*")
_HASH = re.compile(r"\s*[0-9a-fA-F]{8}\s*")
_UNNAMED = "Unnamed: {}"
_CRITEO = Layout("criteo", CRITEO_COLUMNS, ("label",))


def sniff(file: Stored, layout: Layout, wanted: Sequence[str]) -> tuple[Lines, Dialect, Layout]:
    """A file's rows, their dialect, and `layout` with what a later file would not say for itself.

    `wanted` are the columns that a header would name, as far as they are known.
    """
    lines = Lines(file, file.compression())
    head = _head(lines)
    rows = [row for _, row in head if not row.startswith(b"#")] or [row for _, row in head]
    if 8 * rows[0].count(0) > len(rows[0]):
        raise DataError(file.name, "a NUL byte: the file is binary, damaged or UTF-16; it must be UTF-8 text", 1)
    below_comments = replace(lines, first_line=next((n for n, row in head if not row.startswith(b"#")), 1))
    pairs = [row for row in rows if len(row.split()) > 1 or b":" in row]  # a libsvm row may be a label alone
    if layout.format == "libsvm" or (not layout.format and _most([_LIBSVM.fullmatch(row) for row in pairs])):
        return below_comments, LibSvm(), layout
    slots = [_slots(row) for row in rows]
    if layout.format == "multislot" or (not layout.format and _most(slots) and (layout.slots or _is_multislot(slots))):
        return below_comments, *_multislot(file, [row for row in slots if row], layout)
    return _delimited(lines, rows, layout, wanted)


def _head(lines: Lines) -> list[tuple[int, bytes]]:
    block = next(lines.blocks(1 << 17), None)
    if block is None:
        raise DataError(lines.file.name, "the file is empty")
    return list(zip(block.lines.tolist(), block.rows[:_HEAD_ROWS].view(pa.binary()).to_pylist(), strict=False))


def _most(tests: Sequence[object]) -> bool:
    return 2 * sum(map(bool, tests)) > len(tests)


def _delimited(
    lines: Lines, rows: list[bytes], layout: Layout, wanted: Sequence[str]
) -> tuple[Lines, Delimited, Layout]:
    def regularity(delimiter: str) -> float:
        widths = Counter(len(split(row, delimiter)) for row in rows)
        width, count = max(widths.items(), key=lambda item: (item[1], item[0]))
        return 0 if width == 1 else count * (0.1 if delimiter == " " else 1)

    # Below a header of one name, commas and spaces are part of the values.
    is_alone = [folded(name) for name in wanted] == [folded(cell) for cell in split(rows[0], "\t")]
    delimiter = "\t" if layout.format == "tsv" or is_alone else max(DELIMITERS, key=regularity)
    lines = replace(lines, delimiter=ord(delimiter), filler=ord(" " if delimiter == "\t" else "\t"))
    head = [(line, split(row, delimiter)) for line, row in _head(lines)]
    width = max(Counter(len(cells) for _, cells in head).items(), key=lambda item: (item[1], item[0]))[0]
    header = _header(head[:_TITLE_ROWS], width, layout.names or wanted, guess=not layout.names)
    if header and layout.format != "criteo":
        line, cells = header
        names = tuple(cell.strip() or _UNNAMED.format(at) for at, cell in enumerate(cells))
        lines = replace(lines, first_line=line + 1)
    else:
        full = [cells for _, cells in head if len(cells) == width]
        names = _named(lines.file, full, layout, wanted) if layout.names else _criteo_names(full, layout)
        if not names:
            problem = f"there is no header: name the {width} columns with --columns, or give the --format"
            raise DataError(lines.file.name, problem, head[0][0])
        lines = replace(lines, first_line=_below_title(head, width) if width > 1 else 1)
    # A row of empty cells is a spreadsheet's blank line, unless there is no label to be missed in it.
    if {folded(name) for name in layout.optional[:1] or LABELS} & set(map(folded, names)):
        lines = replace(lines, filler=ord(delimiter))
    elif len(names) == 1:  # a blank line is how its one cell is left empty
        lines = replace(lines, filler=NO_FILLER)
    return lines, Delimited(names, delimiter), layout


def _readings(rows: list[list[str]], layout: Layout) -> list[tuple[str, ...]]:
    """Each way to name the cells of rows with no header, where the empty ones at the end may be no columns."""
    width = len(rows[0])
    used = next((count for count in range(width, 0, -1) if any(row[count - 1].strip() for row in rows)), 1)
    fits = [names for count in range(width, used - 1, -1) if len(names := layout.fitted(count)) == count]
    return [(*names, *map(_UNNAMED.format, range(len(names), width))) for names in fits]


def _named(file: Stored, rows: list[list[str]], layout: Layout, wanted: Sequence[str]) -> tuple[str, ...]:
    """The layout's names. Rows to be scored that end in a delimiter may lack their label, or else their last value."""
    names, *others = _readings(rows, layout) or [layout.names]
    needed = set(map(folded, wanted))

    def places(reading: Sequence[str]) -> dict[str, int]:
        return {name: at for at, name in enumerate(reading) if folded(name) in needed}

    rivals = [other for other in others if places(other) != places(names) and len(places(other)) == len(places(names))]
    if rivals and layout.optional[0] in names:
        labels = numbers(pa.array([row[names.index(layout.optional[0])] for row in rows], pa.string()))
        if not np.isfinite(labels).any():
            return rivals[0]
        if np.isin(labels, (-1, 0, 1)).all():
            return names
    if rivals:
        problem = "every row ends in a delimiter, so it is unclear whether the last cell is a column: add a header"
        raise DataError(file.name, problem, 1)
    return names


def _criteo_names(rows: list[list[str]], layout: Layout) -> tuple[str, ...]:
    """Criteo's columns, with or without the label, whichever the cells suit better. Nothing if they are not its."""

    def suited(names: Sequence[str]) -> int:
        forms = [_HASH if name.startswith("C") else _NUMBER for name in names]
        return sum(bool(form.fullmatch(cell)) for row in rows for form, cell in zip(forms, row, strict=True))

    names = max(_readings(rows, _CRITEO), key=suited, default=())
    if layout.format == "criteo":
        return names or CRITEO_COLUMNS
    return names if names and _most([_is_criteo(row[: names.index("C26") + 1]) for row in rows]) else ()


def _header(
    head: list[tuple[int, list[str]]], width: int, known: Sequence[str], guess: bool
) -> tuple[int, list[str]] | None:
    """The row that names most of the known columns, or as a `guess`, the first below the title if it is all words."""
    names = set(map(folded, known))
    for line, cells in head:
        found = names & set(map(folded, cells))
        is_most = 2 * len(found) > (len(names) if guess else min(len(names), width))  # it may leave the label out
        if is_most and len(cells) >= min(2, width) and not all(map(_NUMBER.fullmatch, found)):
            return line, cells
    for line, cells in head if guess else ():
        filled = [cell for cell in cells if cell.strip()]
        if len(cells) == width and 2 * len(filled) > width:
            words = not any(map(_NUMBER.fullmatch, filled)) or set(LABELS) & set(map(folded, filled))
            return (line, cells) if words else None
    return None


def _below_title(head: list[tuple[int, list[str]]], width: int) -> int:
    """With no header to end it, a title is known by its #, or as words alone in their row above a column of numbers."""
    firsts = numbers(pa.array([cells[0] for _, cells in head], pa.string()))
    are_numbers, titled = width > 2 and _most((~np.isinf(firsts)).tolist()), False
    for (line, cells), first in zip(head, firsts, strict=True):
        if len(cells) != width and cells[0].startswith("#"):
            continue
        is_title = np.isinf(first) and " " in cells[0].strip()  # one word may be an id
        if not are_numbers or "".join(cells[1:]).strip() or not (is_title or (titled and not cells[0].strip())):
            return line
        titled = True
    return 1


def _is_criteo(cells: list[str]) -> bool:
    counts, ids = cells[:-26], [cell.strip() for cell in cells[-26:]]
    numeric = _most([not cell.strip() or _NUMBER.fullmatch(cell) for cell in counts])
    return numeric and _most([not cell or _HASH.fullmatch(cell) for cell in ids])


def _slots(row: bytes) -> list[list[str]]:
    """A MultiSlot row's values, slot by slot; nothing if it is not one."""
    words, slots, at = row.decode(errors="replace").split(), [], 0
    while at < len(words) and words[at].isdecimal() and len(words[at]) < 10:
        slots.append(words[at + 1 : (at := at + 1 + int(words[at]))])
    return slots if at == len(words) and b" " in row.strip() and all(map(_NUMBER.fullmatch, words)) else []


def _is_multislot(rows: list[list[list[str]]]) -> bool:
    width, count = Counter(map(len, rows)).most_common(1)[0]
    return width > 1 and 2 * count > len(rows)


def _multislot(file: Stored, rows: list[list[list[str]]], layout: Layout) -> tuple[MultiSlot, Layout]:
    if not rows:
        raise DataError(file.name, "this is not MultiSlot text, in which each slot is a count and that many numbers", 1)
    width = Counter(map(len, rows)).most_common(1)[0][0]
    if not layout.slots:
        described = re.findall(
            r'\bname:\s*"([^"]*)"\s*type:\s*"(\w+)"', (file.beside("data_feed.proto") or b"").decode()
        )
        described = described if len(described) == width else [(f"slot{at + 1}", "") for at in range(width)]
        if layout.names and len(layout.names) != width:
            raise DataError(file.name, f"{len(layout.names)} columns were named, but the rows have {width} slots", 1)
        columns = zip(*(row for row in rows if len(row) == width), strict=True)
        types = tuple(_slot_type(column, kind) for column, (_, kind) in zip(columns, described, strict=True))
        layout = replace(layout, names=layout.names or tuple(name for name, _ in described), slots=types)
    names, type_of = layout.fitted(width), dict(zip(layout.names, layout.slots, strict=True))
    return MultiSlot(names, tuple(type_of[name] for name in names)), layout


def _slot_type(rows: Sequence[list[str]], described: str) -> str:
    text = "".join(word for row in rows for word in row)
    if described == "float" or re.search("[.eE]", text):
        return f"float{max(1, Counter(map(len, rows)).most_common(1)[0][0])}"
    return "int64" if "-" in text else "uint64"
