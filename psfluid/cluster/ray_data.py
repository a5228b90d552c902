"""A `ray.data.Dataset` as the data of `fluid.train`."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from psfluid.data.encoding import Encoding
from psfluid.data.feeds import Feed, ahead, in_batches, regroup
from psfluid.data.tensors import as_feed
from psfluid.ir.types import VarType

WINDOW_ROWS = 1 << 16


class RayDataSource:
    """The rows of a Dataset, each given once an epoch to one of any number of trainers.

    `columns` is an Encoding, or else the types of the variables that the columns of the same names feed.

    The Dataset runs once, here, and its blocks stay in Ray's object store, which spills to disk. `streaming_split`
    would instead make every trainer wait for the others, compete with them for CPUs, and never replay an epoch.
    """

    def __init__(
        self,
        dataset: Any,
        columns: Encoding | Mapping[str, VarType],
        batch_size: int = 256,
        shuffle: bool = True,
        seed: int = 1,
    ) -> None:
        if batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, not {batch_size}")
        self.batch_size, self.shuffle, self.seed = batch_size, shuffle, seed
        dataset = dataset.materialize()
        self._blocks = dataset.to_arrow_refs()
        self._sizes = np.array([rows for b in dataset.iter_internal_ref_bundles() for rows in _row_counts(b)], np.int64)
        self.rows = int(self._sizes.sum())
        if not self.rows:
            raise ValueError("the Dataset has no rows")
        first = ray.get(self._blocks[self._sizes.argmax()]).slice(0, 1)
        if not isinstance(columns, Encoding):
            columns = {name: columns[name] for name in first.schema.names if name in columns}
            if not columns:
                raise ValueError(f"no column of the Dataset is named as a feed: it has {', '.join(first.schema.names)}")
        self._columns = columns
        self._feed(first)  # a wrong column is reported before any trainer starts

    def __call__(self, rank: int, trainers: int, epoch: int) -> Iterator[Feed]:
        """One trainer's batches of one epoch. Shares differ by at most one row."""

        def windows() -> Iterator[tuple[Feed, np.ndarray]]:
            random = np.random.default_rng([self.seed, epoch, rank])
            first, last = (self.rows * at // trainers for at in (rank, rank + 1))
            sizes = [min(WINDOW_ROWS, last - start) for start in range(first, last, WINDOW_ROWS)]
            for feed, size in zip(
                regroup(map(self._feed, self._tables(first, last, epoch)), sizes), sizes, strict=True
            ):
                yield feed, random.permutation(size) if self.shuffle else np.arange(size)

        return in_batches(ahead(windows, 1), self.batch_size)

    def _tables(self, first: int, last: int, epoch: int) -> Iterator[pa.Table]:
        """A stretch of an epoch's rows. Short slices of the blocks are shuffled, so a sorted Dataset is mixed well."""
        step = WINDOW_ROWS // 32
        slices = [
            (at, start, min(step, size - start))
            for at, size in enumerate(self._sizes)
            for start in range(0, size, step)
        ]
        if self.shuffle:
            np.random.default_rng([self.seed, epoch]).shuffle(slices)
        for block, start, size in slices:
            low, high = max(0, first), min(size, last)
            if low < high:
                yield ray.get(self._blocks[block]).slice(start + low, high - low)
            first, last = first - size, last - size

    def _feed(self, table: pa.Table) -> Feed:
        columns = self._columns
        return columns.encode(table) if isinstance(columns, Encoding) else as_feed(table, columns)


def _row_counts(bundle: Any) -> list[int]:
    return [metadata.num_rows for metadata in bundle.metadata]
