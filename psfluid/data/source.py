"""Sharing the rows of files among trainers: splits, shuffling, positions and held-out rows.

Which rows a trainer gets, and in what order, is worked out from row numbers alone. Only the reader touches a file.
"""

from __future__ import annotations

import copy
import heapq
import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, Protocol

import numpy as np

from psfluid.data.errors import DataError
from psfluid.data.feeds import Feed, regroup
from psfluid.data.hashing import salt, uniform

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

WINDOW_ROWS = 1 << 16
"""Rows are shuffled among whole splits that add up to about this many."""
MIN_SPLITS = 256
"""Even a small source has this many splits, so that it can be shared evenly."""


class ScannedFile(Protocol):
    """What a source needs to know of a file."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns' names; the files of one source must agree on them."""

    @property
    def bounds(self) -> np.ndarray:
        """The first row of each split, and then the number of rows."""

    @property
    def seekable(self) -> bool:
        """If not, the file's splits are asked for together and in ascending order."""


class Reader(Protocol):
    """A file format with its feature encoding. The feeds that it gives may have any number of rows."""

    def scan(self, path: str, min_splits: int) -> ScannedFile:
        """Check a file and cut it into splits."""

    def read(self, splits: Sequence[tuple[Any, int]]) -> Iterator[Feed]:
        """The rows of each (scanned file, split number), in order."""

    def stream(self, path: str) -> Iterator[Feed]:
        """The rows of a file in order, with no scan."""


def stream(paths: Paths, reader: Reader, batch_size: int) -> Iterator[Feed]:
    """Read files once, in order and with no scan. No batch spans two files."""
    _check_batch_size(batch_size)
    return (batch for path in _listed(paths) for batch in regroup(reader.stream(path), repeat(batch_size)))


class FileSource:
    """The rows of some files, each given once an epoch to one of any number of trainers.

    Building a source scans its files. It is then small and picklable, and has `rows` rows in an epoch.
    """

    def __init__(self, paths: Paths, reader: Reader, batch_size: int, shuffle: bool = True, seed: int = 1) -> None:
        _check_batch_size(batch_size)
        self.paths = [os.path.abspath(path) for path in _listed(paths)]  # trainers have their own working directory
        self.reader, self.batch_size, self.shuffle, self.seed = reader, batch_size, shuffle, seed
        self._files = [reader.scan(path, max(16, MIN_SPLITS // len(self.paths))) for path in self.paths]
        for path, file in zip(self.paths, self._files, strict=True):
            if odd := set(file.columns) ^ set(self._files[0].columns):
                raise DataError(path, f"only one of this file and {self.paths[0]} has {', '.join(sorted(odd))}", 1, 1)
        # Rows and splits are numbered through all the files.
        sizes = [np.diff(file.bounds) for file in self._files]
        self._first_splits = np.cumsum([0, *map(len, sizes)])
        self._bounds = np.concatenate([[0], *sizes]).cumsum()
        # Each row draws a fixed number in [0, 1), and the source has the rows whose draws fall in this band.
        self._band = (0.0, 1.0)
        self._counts = np.diff(self._bounds)

    @property
    def rows(self) -> int:
        """How many rows an epoch has, over all trainers."""
        return int(self._counts.sum())

    def __call__(self, rank: int, trainers: int, epoch: int, position: np.ndarray | None = None) -> Iterator[Feed]:
        """One trainer's batches of one epoch, less the rows consumed at `position`. Only the last may be short."""
        position = self._checked(position)
        windows = [w for w in self._windows(rank, trainers, epoch) if (self._counts[w] > position[w]).any()]
        splits = [self._locate(split) for window in windows for split in window]
        feeds = regroup(self.reader.read(splits), [int(self._sizes(window).sum()) for window in windows])
        orders = (self._order(window, epoch, position)[0] for window in windows)
        ordered = (
            {name: array.take(order, axis=0) for name, array in feed.items()}
            for feed, order in zip(feeds, orders, strict=True)
        )
        return regroup(ordered, repeat(self.batch_size))

    def position(self, epoch: int, taken: Sequence[int], start: np.ndarray | None = None) -> np.ndarray:
        """The rows consumed of each split, once each trainer has taken `taken[rank]` rows, beginning at `start`.

        Any number of trainers can go on from a position; the same number get the batches that they would have got.
        """
        start = self._checked(start)
        position = start.copy()
        for rank, rows in enumerate(taken):
            for window in self._windows(rank, len(taken), epoch):
                left = int((self._counts[window] - start[window]).sum())
                if rows < left:
                    np.add.at(position, self._order(window, epoch, start)[1][:rows], 1)
                    break
                position[window] = self._counts[window]
                rows -= left
        return position

    def hold_out(self, fraction: float) -> tuple[FileSource, FileSource]:
        """Two sources: the rest, and about `fraction` of the rows, unshuffled. The files and the seed decide which."""
        if not 0 < fraction < 1:
            raise ValueError(f"the fraction to hold out must lie between 0 and 1, not {fraction}")
        low, high = self._band
        cut = low + fraction * (high - low)
        rest, held = copy.copy(self), copy.copy(self)
        rest._band, held._band, held.shuffle = (cut, high), (low, cut), False
        ranges = zip(self._bounds[:-1], self._bounds[1:], strict=True)
        held._counts = np.array([np.count_nonzero(held._has(np.arange(*bounds))) for bounds in ranges])
        rest._counts = self._counts - held._counts
        return rest, held

    def _windows(self, rank: int, trainers: int, epoch: int) -> list[np.ndarray]:
        """A trainer's splits in the order of reading, grouped into the windows that are shuffled together."""
        if not 0 <= rank < trainers:
            raise ValueError(f"there is no rank {rank} among {trainers} trainers")
        splits = np.flatnonzero(self._counts)
        if self.shuffle:
            splits = splits[np.argsort(uniform(splits, salt("splits", self.seed, epoch)), kind="stable")]
        splits = splits[_deal(self._counts[splits], trainers) == rank]
        # The splits of a file that cannot seek move up to the first of them, and ascend.
        files = self._file_of(splits)
        _, first, inverse = np.unique(files, return_index=True, return_inverse=True)
        seekable = np.array([file.seekable for file in self._files])[files]
        splits = splits[np.lexsort((splits, np.where(seekable, np.arange(len(splits)), first[inverse])))]
        window_of = (self._sizes(splits).cumsum() - 1) // WINDOW_ROWS
        return np.split(splits, np.flatnonzero(np.diff(window_of)) + 1)

    def _order(self, window: np.ndarray, epoch: int, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The indexes of a window's rows in the order in which they are given, and the split of each.

        Rows are sorted by a hash of their number. A split's rows thus come in one order whatever shares their
        window, which is why a count says which of them are consumed.
        """
        sizes = self._sizes(window)
        starts = sizes.cumsum() - sizes
        rows = np.arange(sizes.sum()) + np.repeat(self._bounds[window] - starts, sizes)
        order = np.flatnonzero(self._has(rows))
        if self.shuffle:
            order = order[np.argsort(uniform(rows[order], salt("rows", self.seed, epoch)))]
        splits = np.repeat(window, sizes)[order]
        fresh = np.ones(len(order), bool)
        for split in window[position[window] > 0]:
            fresh[np.flatnonzero(splits == split)[: position[split]]] = False
        return order[fresh], splits[fresh]

    def _has(self, rows: np.ndarray) -> np.ndarray:
        draws = uniform(rows, salt("hold out", self.seed))
        return (self._band[0] <= draws) & (draws < self._band[1])

    def _sizes(self, splits: np.ndarray) -> np.ndarray:
        return self._bounds[splits + 1] - self._bounds[splits]

    def _file_of(self, splits: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._first_splits, splits, side="right") - 1

    def _locate(self, split: np.ndarray) -> tuple[ScannedFile, int]:
        file = int(self._file_of(split))
        return self._files[file], int(split - self._first_splits[file])

    def _checked(self, position: np.ndarray | None) -> np.ndarray:
        position = np.zeros_like(self._counts) if position is None else np.asarray(position)
        if position.shape != self._counts.shape or ((position < 0) | (position > self._counts)).any():
            raise ValueError("the position belongs to another source: its splits differ from those of these files")
        return position


def _deal(sizes: np.ndarray, trainers: int) -> np.ndarray:
    """The rank that gets each split in turn: the one with the fewest rows so far."""
    loads = [(0, rank) for rank in range(trainers)]
    ranks = []
    for size in sizes.tolist():
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + size, rank))
        ranks.append(rank)
    return np.array(ranks, np.int64)


def _listed(paths: Paths) -> list[str]:
    listed = [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not listed:
        raise ValueError("no files were given")
    return listed


def _check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}")
