"""How a table of raw columns becomes a model's feeds."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from functools import cache

import numpy as np
import pyarrow as pa

from psfluid.data.feeds import Feed
from psfluid.data.hashing import salt
from psfluid.kernels.text import encode_numbers, hash_cells

VERSION = 1
"""Saved models are keyed by the ids that an encoding gives: raise this whenever any of them would change."""


@dataclass(frozen=True)
class Cells:
    """A table's columns laid end to end by kind, so that one call, and one release of the GIL, covers each kind."""

    rows: int
    numbers: np.ndarray
    """float64, NaN where missing."""
    missing_numbers: int
    strings: pa.StringArray
    """Empty where missing."""
    labels: np.ndarray | None

    @property
    def characters(self) -> np.ndarray:
        """The bytes of all the strings."""
        return np.frombuffer(self.strings.buffers()[2], np.uint8)


@dataclass(frozen=True)
class Encoding:
    """Turns named columns into the feeds "ids", "dense" and "label". The default columns are Criteo's.

    "ids" has the integers' buckets and then the categoricals, each hashed with its column's name.
    A row's feeds depend on that row alone.
    """

    integers: tuple[str, ...] = tuple(f"I{i + 1}" for i in range(13))
    categoricals: tuple[str, ...] = tuple(f"C{i + 1}" for i in range(26))
    label: str = "label"
    buckets_per_octave: int = 2
    """Each doubling of 1 + |x| is cut into this many buckets of equal width."""
    dense_scale: float = 0.25
    """What sign(x) * log(1 + |x|) is multiplied by."""

    def __post_init__(self) -> None:
        if not isinstance(self.buckets_per_octave, int) or not 1 <= self.buckets_per_octave <= 1024:
            raise ValueError(f"buckets_per_octave must be an integer from 1 to 1024, not {self.buckets_per_octave!r}")
        if not 0 < self.dense_scale < math.inf:
            raise ValueError(f"dense_scale must be positive and finite, not {self.dense_scale!r}")

    @property
    def id_columns(self) -> int:
        """The width of the feed "ids"."""
        return len(self.integers) + len(self.categoricals)

    @property
    def dense_columns(self) -> int:
        """The width of the feed "dense"."""
        return len(self.integers)

    def select(self, table: pa.Table) -> Cells:
        """Pick this encoding's columns from a table, in which numbers are float64 and strings are never null."""
        columns = dict(zip(table.column_names, table.columns, strict=True))

        def stack(names: tuple[str, ...], kind: pa.DataType) -> pa.Array:
            return pa.concat_arrays([pa.array([], kind), *(chunk for name in names for chunk in columns[name].chunks)])

        numbers, strings = stack(self.integers, pa.float64()), stack(self.categoricals, pa.string())
        labels = columns[self.label].to_numpy() if self.label in columns else None
        return Cells(table.num_rows, numbers.to_numpy(zero_copy_only=False), numbers.null_count, strings, labels)

    def encode(self, cells: Cells) -> Feed:
        """The feeds of the cells that `select` picked."""
        rows, split = cells.rows, self.dense_columns
        ids = np.empty((rows, self.id_columns), np.int64)
        dense = np.empty((rows, split), np.float32)
        numbers, offsets = cells.numbers.reshape(split, rows), np.frombuffer(cells.strings.buffers()[1], np.int32)
        encode_numbers(numbers, _salts(self.integers), self.buckets_per_octave, self.dense_scale, ids[:, :split], dense)
        hash_cells(cells.characters, offsets, _salts(self.categoricals), ids[:, split:])
        feed: Feed = {"ids": ids, "dense": dense}
        if cells.labels is not None:
            feed["label"] = cells.labels.astype(np.float32).reshape(rows, 1)
        return feed

    def to_json(self) -> str:
        """The text that is saved with a model."""
        return json.dumps({"version": VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> Encoding:
        """Read what `to_json` wrote. No field falls back on its default, which may have changed since."""
        fields = json.loads(text)
        version = fields.pop("version", None) if isinstance(fields, dict) else None
        if version != VERSION:
            raise ValueError(f"the feature encoding has version {version}, but this psfluid reads version {VERSION}")
        if odd := fields.keys() ^ asdict(cls()).keys():
            raise ValueError(f"the feature encoding has missing or unknown fields: {', '.join(sorted(odd))}")
        fields.update(integers=tuple(fields["integers"]), categoricals=tuple(fields["categoricals"]))
        return cls(**fields)


@cache
def _salts(names: tuple[str, ...]) -> np.ndarray:
    return np.array([salt(name) for name in names], np.uint64)
