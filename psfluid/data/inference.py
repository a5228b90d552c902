"""Choosing an encoding from a bounded sample of the data."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psfluid.data import cells
from psfluid.data.encoding import Column, Encoding
from psfluid.data.errors import DataError
from psfluid.data.files import open_file, spread
from psfluid.data.layout import CRITEO_COLUMNS, Layout, folded, listed, locate
from psfluid.data.memory import TABLE, as_table, is_in_memory
from psfluid.data.sniffing import LABELS
from psfluid.data.storage import find_files

SAMPLE_BYTES = 1 << 22
SAMPLE_ROWS = 1 << 15
SAMPLE_FILES = 16

Names = str | Sequence[str]
"""Names of columns, or one string of them between commas."""

_ASKED = "as asked"
_SEPARATORS = "|,; \t"
_ID_WORDS = {"id", "ids", "uid", "user", "item", "code", "zip", "key", "hash", "type", "category", "sku"}
_QUANTITY_WORDS = {"age", "amount", "cnt", "cost", "count", "duration", "income", "length", "num", "price", "total"}
_GROUPED_NUMBER = r"^\s*[-+$€£]?\s*(\d+,\d+|\d{1,3}([,.'\x{2019}\pZ]\d{3})+([,.]\d+)?|\d+\.?\d*)\s*[%€]?\s*$"


def infer_encoding(
    data: Any,
    *,
    label: str | None = None,
    ignore: Names = (),
    columns: Names = (),
    weight: str | None = None,
    numeric: Names = (),
    categorical: Names = (),
    lists: Names = (),
    task: str | None = None,
    format: str | None = None,
) -> Encoding:
    """An encoding for some files, or for an Arrow table or a DataFrame. What the arguments leave open is inferred.

    `columns` names the columns of files that have no header.
    """
    layout = Layout(format, _names(columns), (label,) if label else ())
    if is_in_memory(data):
        table = pa.table(as_table(data))
        path, tables, has_pairs = (
            TABLE,
            [table.take(spread(range(len(table)), SAMPLE_ROWS) or pa.array([], "int8"))],
            False,
        )
        names = tuple(table.schema.names)
    else:
        stored = spread(find_files(data), SAMPLE_FILES)
        first = open_file(stored[0], layout, layout.optional)
        path, layout, names, has_pairs = stored[0].name, first.layout, first.names, first.has_pairs
        files = [first, *(open_file(file, layout, names) for file in stored[1:])]
        tables = [table for file in files for table in file.sample(SAMPLE_BYTES // len(files))]
    if not sum(map(len, tables)):
        raise DataError(path, "there are no rows")

    label = label or _usual_label(names, path)
    asked = {"label": [label], "weight": [weight] if weight else [], "ignored": _names(ignore)}
    asked |= {"numeric": _names(numeric), "categorical": _names(categorical), "list": _names(lists)}
    kinds: dict[str, str] = {}
    for kind, chosen in asked.items():
        for name in (names[at] for at in locate(chosen, names, path)):
            if kinds.setdefault(name, kind) != kind:
                raise ValueError(f"the column {name!r} cannot be both {kinds[name]} and {kind}")
    locate(names, names, path)

    is_criteo = set(map(folded, CRITEO_COLUMNS[1:])) <= set(map(folded, names))
    found = []
    for name in names:
        parts = [
            t.column(at) for t in tables for at, other in enumerate(t.schema.names) if folded(other) == folded(name)
        ]
        sample = _Sample(name, parts, path)
        if kinds.get(name) == "label":
            task, column = sample.label(task)
        elif name in kinds:
            column = sample.column(kinds[name], _ASKED)
        elif is_criteo and name.upper() in CRITEO_COLUMNS:
            column = sample.column("numeric" if name[0] in "Ii" else "categorical", "Criteo's format")
        elif has_pairs:
            column = Column(name, "list", "libsvm's id:value pairs", separators=" \t", weighted=True)
        else:
            column = sample.column(*sample.kind())
        found.append(column)
    optional = tuple(column.name for kind in ("label", "weight") for column in found if column.kind == kind)
    encoding = Encoding(tuple(found), task or "", replace(layout, optional=optional))
    if not encoding.features.needed:
        raise DataError(path, f"no column is left to learn from among {listed(names)}")
    return encoding


def _names(names: Names) -> tuple[str, ...]:
    return tuple(name.strip() for name in names.split(",") if name.strip()) if isinstance(names, str) else tuple(names)


def _usual_label(names: Sequence[str], path: str) -> str:
    found = [name for name in names if folded(name) == "label"] or [name for name in names if folded(name) in LABELS]
    if len(found) != 1:
        raise DataError(path, f"say which column is the label with --label; the columns are {listed(names)}")
    return found[0]


class _Sample:
    """Some cells of one column. They are judged as text, so that every format gives the same verdict."""

    def __init__(self, name: str, parts: list[pa.ChunkedArray], path: str) -> None:
        self.name, self.path, self.type = name, path, parts[0].type
        self.weighted = False
        texts, self.longest = [], 0
        for array in (cells.stacked(part.chunks) for part in parts if len(part)):
            if cells.is_list(array.type):
                self.type, self.longest = array.type, max(self.longest, cells.lengths(array).max())
                array = array.flatten()
                if pa.types.is_struct(array.type) and array.type.num_fields == 2:
                    self.weighted, array = True, array.field(0)
            if not pa.types.is_nested(array.type):
                texts.append(cells.texts(cells.stacked([array]))[0])
        self.readable = bool(texts)
        text = pc.ascii_trim_whitespace(pa.concat_arrays([pa.array([], pa.string()), *texts]).drop_null())
        try:
            values = cells.numbers(text)
        except pa.ArrowInvalid:  # raw bytes
            values = np.full(len(text), np.inf)
        self.text, values = text.filter(~np.isnan(values)), values[~np.isnan(values)]
        self.values, self.others = values[np.isfinite(values)], self.text.filter(np.isinf(values))

    def kind(self) -> tuple[str, str]:
        """The column's kind, and why."""
        values, words = self.values, set(re.findall(r"[A-Z]?[a-z]+|[A-Z]+", self.name))
        words = {word.lower() for word in words}
        whole = bool((values == np.floor(values)).all())
        if re.fullmatch(r"Unnamed: \d+|__index_level_\d+__", self.name):
            return "ignored", "has no name"
        if not self.readable:
            return "ignored", f"holds {self.type}"
        if cells.is_list(self.type):
            if pa.types.is_floating(self.type.value_type) and self.longest <= 1:
                return "numeric", "one float in each list"
            return ("list", "lists") if whole or len(self.others) else ("ignored", "lists of fractions")
        if not len(self.text):
            return "categorical", "empty in the sample"
        if not self._is_numbers(50 if whole else 10):
            if _share(self.others, r"^\[.*\]$") > 0.9 or _share(self.text, r"\w\|\w") > 0.1:
                return "list", "text like [a, b] or a|b"
            if _share(self.others, _GROUPED_NUMBER) > 0.98:
                remedy = "name the column in --categorical or --lists"
                raise self._ambiguous(self.others[0].as_py(), "numbers or ids", remedy)
            if _share(self.text, r"^\d+([ ,;]+\d+)*$") > 0.98:
                return "list", "several integers in a cell"
            return "categorical", "text"
        if not whole:
            return "numeric", "fractions"
        if _share(self.text, r"^0\d") or np.abs(values).max() > 2**53:
            return "categorical", "integers with leading zeros or many digits"
        if words & _QUANTITY_WORDS and not words & {"id", "code"}:
            return "numeric", "integers, named like a quantity"
        if words & _ID_WORDS or self.name.lower().endswith(("userid", "itemid")):
            return "categorical", "integers, named like an id"
        if words & {"time", "timestamp", "ts"} and values.min() > 5e8:
            return "ignored", "a timestamp, whose values will not come again"
        if _are_counts(values):
            return "numeric", "integers that thin out smoothly, like counts"
        return "categorical", "integers that look like codes"

    def column(self, kind: str, why: str) -> Column:
        """The column as a given kind."""
        if kind == "list":
            pairs = _share(self.text, r"^([^\s:]+:[-+.\deE]+[\s,;|]*)+$") > 0.9 and not cells.is_list(self.type)
            present = [mark for mark in _SEPARATORS if _share(self.text, re.escape(mark))]
            # Text is parted by the strongest mark in it, and by any mark that no item holds.
            absent = "".join(mark for mark in _SEPARATORS if mark not in present)
            marks = absent + ("" if cells.is_list(self.type) else "".join(present[:1]))
            return Column(self.name, kind, why, separators=marks, weighted=self.weighted or pairs)
        if kind == "ignored" or not len(self.values):
            return Column(self.name, kind, why)
        if kind == "categorical":  # whoever asks for ids like 1,5 gets them
            plain = self.text if why == _ASKED else self.text.filter(pc.invert(pc.is_in(self.text, self.others)))
            return Column(self.name, kind, why, whole=self._is_whole() and not _share(plain, cells.FORMATTED))
        column = Column(self.name, kind, why, whole=self._is_whole())
        if kind == "weight":
            return column
        if why != _ASKED:
            self._refuse_thousands("name the column in --numeric")
        low, middle, high = np.quantile(self.values.clip(-1e38, 1e38).astype(np.float32), [0.01, 0.5, 0.99]).tolist()
        if (self.values == np.floor(self.values)).all() and (abs(low) <= 10 or 0 <= 10 * low < middle):
            return column
        return replace(column, origin=low, unit=(middle - low or high - low or 16) / 16)

    def _is_numbers(self, rarity: int) -> bool:
        """A few words among numbers, up to one in `rarity`, are bad cells."""
        return len(self.values) > 0 and len(self.others) <= max(1, len(self.text) // rarity)

    def _is_whole(self) -> bool:
        """Whether it has only whole numbers, and none written as 5.000, which would then be in doubt itself."""
        are_whole = bool((self.values == np.floor(self.values)).all())
        return are_whole and self._is_numbers(50) and not _share(self.text, cells.THOUSANDS)

    def _refuse_thousands(self, remedy: str) -> None:
        """Among plain integers, 2.610 is no fraction: whatever writes 5 for 5.000 would write 2.61."""
        pointed = self.text.filter(pc.match_substring(self.text, "."))
        in_threes = len(pointed) < len(self.text) and _share(pointed, r"^-?[1-9]\d{0,2}(\.\d{3})+$") == 1
        if in_threes and (_share(pointed, "0$") or len(pc.unique(pointed)) >= 100):
            raise self._ambiguous(pointed[0].as_py(), "thousands or fractions", remedy)

    def _ambiguous(self, cell: str, readings: str, remedy: str) -> DataError:
        problem = f"{self.name} has cells like {cell!r}, which may be {readings}"
        return DataError(self.path, f"{problem}: write numbers like 1234.5, or {remedy}")

    def label(self, task: str | None) -> tuple[str, Column]:
        """The task, and the column as its label."""
        values = self.values
        if not len(values):
            seen = f"cells like {self.others[0].as_py()!r:.40}" if len(self.others) else "no values"
            raise DataError(
                self.path, f"the label {self.name} has {seen}: it must be 0/1, -1/1, true/false or a number"
            )
        distinct, odd = np.unique(values), np.count_nonzero(~np.isin(values, (-1, 0, 1)))
        binary = odd <= max(1, len(values) // 100) and 2 * odd < len(values)  # a few others are bad rows
        mixed = min(np.count_nonzero(values == 0), np.count_nonzero(values == -1)) > 0
        if not task and (mixed if binary else len(distinct) == 2):
            problem = f"the label {self.name} has the values {', '.join(f'{v:g}' for v in distinct[:5])}"
            raise DataError(self.path, f"{problem}: write two classes as 0/1, or give the --task")
        if not task:
            self._refuse_thousands("give the --task")
        task = task or ("binary" if binary else "regression")
        values = values > 0 if task == "binary" else values
        why = "binary" if task == "binary" else f"regression, from {values.min():g} to {values.max():g}"
        mean, deviation = float(values.mean()), float(values.std()) or 1.0
        return task, Column(self.name, "label", why, mean, deviation, whole=task != "binary" and self._is_whole())


def _share(text: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0.0


def _are_counts(values: np.ndarray) -> bool:
    """Whether integers have a long tail and fall away from one peak. The frequencies of codes jump about."""
    distinct, counts = np.unique(values, return_counts=True)
    low, middle, high = np.quantile(values, [0.01, 0.5, 0.99])
    if len(distinct) < 5 or high - middle < 2 * (middle - low):
        return False
    inward = distinct - np.sign(distinct - distinct[counts.argmax()])
    at = np.searchsorted(distinct, inward)
    neighbours = np.where(distinct[at] == inward, counts[at], 0)
    beyond_chance = np.maximum(0, counts - neighbours - 2 * np.sqrt(counts + neighbours))
    allowed = 0.2 if high - middle > 20 * (middle - low) else 0.03  # a tail that long is evidence in itself
    return bool(beyond_chance.sum() < allowed * (len(values) - counts.max()))
