"""How a table of raw columns becomes a model's feeds."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from psfluid.data import cells
from psfluid.data.errors import DataError
from psfluid.data.feeds import Feed, join
from psfluid.data.hashing import salt
from psfluid.data.layout import TASKS, Layout, folded, locate
from psfluid.data.memory import TABLE, as_table
from psfluid.ir.tensors import LoDTensor
from psfluid.ir.types import VarType
from psfluid.kernels.text import encode_numbers, hash_cells, take_runs

VERSION = 1
"""Raise this whenever a field or an id would change. Saved models are keyed by the ids that their own version gives."""
KINDS = ("numeric", "categorical", "list", "label", "weight", "ignored")

_SLICE_ROWS = 1 << 14
_NEEDS = {
    "numeric": "must be a number or empty",
    "categorical": "must be one id (a float cannot hold a long one exactly)",
    "list": "must be a list of ids, with a number after each colon",
    "weight": "must be a number of at least 0",
    "binary": "must be 0/1, -1/1 or true/false unless the task is regression",
    "regression": "must be a number",
}


@dataclass(frozen=True)
class Column:
    """What is made of one column, and why."""

    name: str
    kind: str
    why: str = field(default="", compare=False)
    origin: float = 0.0
    unit: float = 1.0
    """A number is measured from `origin` in this unit. For a label, they are its sample's mean and deviation."""
    separators: str = ""
    """The characters that part a list which comes as text."""
    weighted: bool = False
    """Whether a list's ids have values, as in `7:0.5`."""
    whole: bool = False
    """Whether the sample had only whole numbers, among which `6.022` is as likely a thousand times that."""

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"the kind of {self.name!r} must be one of {', '.join(KINDS)}, not {self.kind!r}")


Faults = dict[Column, np.ndarray]
"""For each column with bad cells, a mask of their rows."""


@dataclass(frozen=True)
class Encoding:
    """Turns named columns into the feeds that `feeds` lists. A row's feeds depend on that row alone."""

    columns: tuple[Column, ...]
    task: str = "binary"
    layout: Layout = field(default_factory=Layout)
    """How to read the files that do not name their own columns."""

    def __post_init__(self) -> None:
        if self.task not in TASKS:
            raise ValueError(f"task must be one of {', '.join(TASKS)}, not {self.task!r}")

    def of_kind(self, kind: str) -> tuple[Column, ...]:
        """The columns of one kind, in the order of their fields."""
        return self._by_kind[kind]

    @property
    def id_columns(self) -> int:
        """The width of the feed "ids": the numeric columns' buckets, and then the categoricals."""
        return self.dense_columns + len(self.of_kind("categorical"))

    @property
    def dense_columns(self) -> int:
        """The width of the feed "dense"."""
        return len(self.of_kind("numeric"))

    @property
    def list_columns(self) -> int:
        """How many sequences each row has in the feed "lists"."""
        return len(self.of_kind("list"))

    @cached_property
    def feeds(self) -> dict[str, VarType]:
        """The name and type of each feed. "ids" and "dense" are always there, if need be with no columns."""
        int64, float32 = np.dtype(np.int64), np.dtype(np.float32)
        made = {"ids": VarType((None, self.id_columns), int64), "dense": VarType((None, self.dense_columns), float32)}
        if self.list_columns:
            made["lists"] = VarType((None, 1), int64, 1)
        if any(column.weighted for column in self.of_kind("list")):
            made["list_weights"] = VarType((None, 1), float32, 1)
        return made | {kind: VarType((None, 1), float32) for kind in ("label", "weight") if self.of_kind(kind)}

    @cached_property
    def features(self) -> Encoding:
        """This encoding less the label and the weight, for rows that are only to be scored."""
        columns = (replace(c, kind="ignored") if c.kind in ("label", "weight") else c for c in self.columns)
        return replace(self, columns=tuple(columns))

    @cached_property
    def needed(self) -> tuple[str, ...]:
        """The names of the columns that are read."""
        return tuple(column.name for column in self.columns if column.kind != "ignored")

    def encode(self, table: Any) -> Feed:
        """The feeds of an Arrow table or batch, a DataFrame or a dict of lists. Its label may be absent."""
        table = as_table(table, self.needed)
        plan = _plan(self, table.schema)
        if any(folded(label.name) not in plan.places for label in self.of_kind("label")):
            return self.features.encode(table)
        feeds = []
        for start in range(0, max(1, len(table)), _SLICE_ROWS):
            part = table.slice(start, _SLICE_ROWS) if len(table) > _SLICE_ROWS else table
            feed, faults = self.try_encode(part)
            if faults:
                row, _, problem = self.explain(part, faults)
                raise DataError(TABLE, problem, row=start + row + 1)
            feeds.append(feed)
        return join(feeds)

    def try_encode(self, table: pa.Table | pa.RecordBatch, path: str = TABLE) -> tuple[Feed, Faults]:
        """The feeds, in which a bad cell has some finite value, and where the bad cells are."""
        rows, plan = len(table), _plan(self, table.schema)
        if not plan.complete:
            locate(self.needed, table.schema.names, path)
        batches = table.to_batches() if isinstance(table, pa.Table) else [table]
        batches = batches or [pa.RecordBatch.from_pylist([], table.schema)]
        faults: Faults = {}

        def note(kind: str, group: Sequence[int] | np.ndarray, bad: np.ndarray | None) -> None:
            if bad is not None and bad.any():
                for at, mask in zip(group, bad.reshape(len(group), rows), strict=True):
                    if mask.any():
                        column = self.of_kind(kind)[at]
                        faults[column] = mask | faults.get(column, False)

        def groups(kind: str, read: Callable[[pa.Array, Column], Any]) -> Iterator[tuple[np.ndarray, Any]]:
            for group, places in plan.groups[kind]:
                stack = cells.stacked([batch.column(at) for at in places for batch in batches])
                first = self.of_kind(kind)[group[0]]
                try:
                    note(kind, group, _in_doubt(stack, first))
                    yield group, read(stack, first)
                except (pa.ArrowException, TypeError, ValueError):
                    raise DataError(path, f"{first.name} holds {stack.type}, which cannot be read as {kind}") from None

        ids, dense = np.empty((rows, self.id_columns), np.int64), np.empty((rows, self.dense_columns), np.float32)
        feed: Feed = {"ids": ids, "dense": dense}
        for group, values in groups("numeric", _numbers):
            values = values.reshape(len(group), rows)
            if not encode_numbers(values, self._salts, self._scales, group, ids, dense):
                note("numeric", group, np.abs(values) > _LARGEST)
        np.copysign(np.log(np.abs(dense)) / 4, dense, out=dense)
        for group, (strings, bad) in groups("categorical", lambda array, _: cells.texts(array)):
            hash_cells(*cells.spans(strings), self._salts, group + self.dense_columns, ids)
            note("categorical", group, bad)
        if self.list_columns:
            read = list(groups("list", lambda array, column: cells.Items.of(array, column.separators, column.weighted)))
            for group, items in read:
                bad_before = np.concatenate([[0], ~(np.abs(items.weights) <= _LARGEST)]).cumsum()
                note("list", group, np.diff(bad_before[items.offsets]) > 0)
            feed |= self._lists(read, rows)
        for kind in ("label", "weight"):
            for group, values in groups(kind, _numbers):
                good = np.abs(values) <= _LARGEST
                if kind == "weight":
                    good &= values >= 0
                elif self.task == "binary":
                    good, values = (values == 0) | (np.abs(values) == 1), values > 0
                note(kind, group, ~good)
                feed[kind] = np.where(good, values, 0).astype(np.float32).reshape(rows, 1)
        return feed, faults

    def explain(self, table: pa.Table | pa.RecordBatch, faults: Faults) -> tuple[int, str, str]:
        """The row and the column's name of the first bad cell, and what is wrong with it."""
        column = min(faults, key=lambda column: (faults[column].argmax(), self.columns.index(column)))
        row = int(faults[column].argmax())
        value = table.column(_plan(self, table.schema).places[folded(column.name)])[row].as_py()
        shown = "an empty cell" if value in (None, "") else f"{value!r:.60}"
        needs = _NEEDS[self.task if column.kind == "label" else column.kind]
        subject = f"the {column.kind}" if column.kind in ("label", "weight") else column.name
        if isinstance(value, str) and _in_doubt(pa.array([value]), column):
            fraction = "" if column.kind == "categorical" else f", or the fraction as {value.strip()}0"
            doubt = f"has had only whole numbers, so {shown} is ambiguous: write an integer as digits alone{fraction}"
            return row, column.name, f"{subject} {doubt}"
        return row, column.name, f"{subject} {needs}, not {shown}"

    def ids_of(self, column: str, values: Any) -> np.ndarray:
        """The id that each value has in a column: as its cell, or for a list column, as an item."""
        chosen = [c for c in self.columns if folded(c.name) == folded(column) and c.kind in KINDS[:3]]
        if not chosen:
            raise ValueError(f"{column!r} is not a feature: those are {', '.join(self.features.needed)}")
        single = replace(chosen[0], kind="categorical") if chosen[0].kind == "list" else chosen[0]
        return Encoding((single,)).encode({column: values})["ids"].ravel()

    def to_json(self) -> str:
        """The text that is saved with a model."""
        return json.dumps({"version": VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> Encoding:
        """Read what `to_json` wrote. No field falls back on its default, which may have changed since."""
        saved = json.loads(text)
        version = saved.pop("version", None) if isinstance(saved, dict) else None
        if version != VERSION:
            problem = f"the feature encoding has version {version}, and this psfluid reads up to {VERSION}"
            raise ValueError(problem + ": upgrade it" * (isinstance(version, int) and version > VERSION))
        read = _rebuilt(cls, saved)
        columns = tuple(_rebuilt(Column, column) for column in read.columns)
        return replace(read, columns=columns, layout=_rebuilt(Layout, read.layout))

    def __str__(self) -> str:
        """A table of column, kind and why. Neighbours that agree share a line."""
        runs: list[list[Column]] = []
        for column in self.columns:
            if runs and (runs[-1][0].kind, runs[-1][0].why) == (column.kind, column.why):
                runs[-1].append(column)
            else:
                runs.append([column])
        lines = [("column", "kind", "why")]
        for run in runs:
            names = [c.name for c in run] if len(run) < 6 else [f"{run[0].name} to {run[-1].name} ({len(run)} columns)"]
            lines += [(name if name.isprintable() else repr(name), run[0].kind, run[0].why) for name in names]
        width = max(len(name) for name, _, _ in lines)
        return "\n".join(f"{name:{width}}  {kind:11}  {why}".rstrip() for name, kind, why in lines)

    def _lists(self, groups: list[tuple[np.ndarray, cells.Items]], rows: int) -> Feed:
        """Turn lists that lie column after column into one sequence for each row and field."""
        salts = self._salts[self.id_columns :]
        offsets = np.concatenate([[0], *(np.diff(items.offsets) for _, items in groups)]).cumsum()
        order = (np.arange(rows)[:, None] + rows * np.concatenate([group for group, _ in groups]).argsort()).ravel()
        values = {"lists": np.concatenate([items.ids(salts[group]) for group, items in groups])}
        if "list_weights" in self.feeds:
            weights = np.concatenate([items.weights for _, items in groups])
            values["list_weights"] = np.where(np.abs(weights) <= _LARGEST, weights, 0).astype(np.float32)
        taken = {name: take_runs(value, offsets, order) for name, value in values.items()}
        return {name: LoDTensor(data[:, None], (lod,)) for name, (data, lod) in taken.items()}

    @cached_property
    def _by_kind(self) -> dict[str, tuple[Column, ...]]:
        return {kind: tuple(column for column in self.columns if column.kind == kind) for kind in KINDS}

    @cached_property
    def _salts(self) -> np.ndarray:
        return np.array([salt(folded(column.name)) for kind in KINDS[:3] for column in self.of_kind(kind)], np.uint64)

    @cached_property
    def _scales(self) -> np.ndarray:
        return np.array([(column.origin, 1 / column.unit) for column in self.of_kind("numeric")])


_LARGEST = float(np.finfo(np.float32).max)


class _Plan:
    """Where an encoding's columns are in a schema, and which of them are so alike that they are read together."""

    def __init__(self, encoding: Encoding, schema: pa.Schema) -> None:
        self.schema, types = schema, schema.types
        self.places = {folded(name): at for at, name in enumerate(schema.names)}
        counts = Counter(map(folded, schema.names))
        self.complete = all(counts[folded(name)] == 1 for name in encoding.needed)
        self.groups: dict[str, list[tuple[np.ndarray, list[int]]]] = {}
        for kind in KINDS[:-1] if self.complete else ():
            places, alike = [self.places[folded(column.name)] for column in encoding.of_kind(kind)], defaultdict(list)
            for at, column in enumerate(encoding.of_kind(kind)):
                alike[types[places[at]], column.separators, column.weighted, column.whole].append(at)
            self.groups[kind] = [(np.array(group), [places[at] for at in group]) for group in alike.values()]


def _plan(encoding: Encoding, schema: pa.Schema) -> _Plan:
    """A schema is quick to compare and slow to hash, so each encoding remembers its last few in a list."""
    recent = vars(encoding).get("_plans", ())
    plan = next((plan for plan in recent if plan.schema.equals(schema)), None)
    if plan is None:
        plan = _Plan(encoding, schema)
        vars(encoding)["_plans"] = plan, *recent[:15]
    return plan


def _in_doubt(array: pa.Array, column: Column) -> np.ndarray | None:
    """Which cells of a column of whole numbers would be misread if they are whole numbers too."""
    pattern = cells.FORMATTED if column.kind == "categorical" else cells.THOUSANDS
    return cells.matches(array, pattern) if column.whole else None


def _numbers(array: pa.Array, _: Column) -> np.ndarray:
    values = cells.numbers(array)
    values.flags.writeable = False  # one type for Numba to compile for
    return values


def _rebuilt(kind: Any, saved: Any) -> Any:
    if odd := saved.keys() ^ {field.name for field in fields(kind)}:
        raise ValueError(f"the feature encoding has missing or unknown fields: {', '.join(sorted(odd))}")
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in saved.items()})
