"""Sharing the rows of files among trainers: splits, shuffling, positions and held-out rows.

Which rows a trainer gets, and in what order, is worked out from row numbers alone.
"""

from __future__ import annotations

import copy
import hashlib
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby, repeat

import numpy as np

from psfluid.data.encoding import Encoding
from psfluid.data.errors import DataError
from psfluid.data.feeds import Feed, ahead, in_batches, regroup
from psfluid.data.files import File, encoded, open_file, spread
from psfluid.data.hashing import salt, uniform
from psfluid.data.layout import locate
from psfluid.data.storage import Paths, Stored, find_files

WINDOW_ROWS = 1 << 16
WINDOW_BYTES = 1 << 26
"""Rows are shuffled among whole splits that add up to about this many rows or bytes, whichever is less."""
MIN_SPLITS = 256
"""Even a small source has this many splits, so that it can be shared evenly."""
SKIPPED = "skipped"
"""The mask of bad rows in the feeds of `stream`."""

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class SortedDataWarning(UserWarning):
    """Files are sorted by label, and cannot be read in another order."""


def stream(paths: Paths, encoding: Encoding, batch_size: int, *, skip_bad_rows: bool = False) -> Iterator[Feed]:
    """Read files once, in order and with no scan. No batch spans two files.

    With `skip_bad_rows`, a bad row keeps its place, and is marked in the boolean vector `feed[SKIPPED]`.
    """
    _check_batch_size(batch_size)

    def batches(file: File) -> Iterator[Feed]:
        chunks = ahead(lambda: encoded(file, encoding, skip_bad_rows=skip_bad_rows), 2)
        return regroup(
            (feed | {SKIPPED: bad} if skip_bad_rows else feed for feed, bad, _ in chunks), repeat(batch_size)
        )

    return (batch for file in _open_all(paths, encoding) for batch in batches(file))


class FileSource:
    """The rows of some files, each given once an epoch to one of any number of trainers.

    Building a source scans its files. It is then small and picklable, and has `rows` rows in an epoch.
    With `skip_bad_rows` the scan parses every row: `skipped` counts the bad ones, and `first_skipped` explains one.
    """

    def __init__(
        self,
        paths: Paths,
        encoding: Encoding,
        batch_size: int,
        shuffle: bool = True,
        seed: int = 1,
        *,
        skip_bad_rows: bool = False,
    ) -> None:
        _check_batch_size(batch_size)
        self.encoding, self.batch_size, self.shuffle, self.seed = encoding, batch_size, shuffle, seed
        self._files = _open_all(paths, encoding)
        self.paths = [file.stored.name for file in self._files]
        cuts = _each(lambda file: file.scan(max(16, MIN_SPLITS // len(self._files))), self._files)
        self._identities = _each(lambda file: _identity(file.stored), self._files)
        # Rows, splits and runs are numbered through all the files.
        self._first_splits = np.cumsum([0, *(len(cut.runs) for cut in cuts)])
        self._bounds = np.concatenate([[0], *(np.diff(cut.bounds) for cut in cuts)]).cumsum()
        self._runs = np.concatenate([np.diff(cut.runs, prepend=-1) > 0 for cut in cuts]).cumsum()
        total = int(self._bounds[-1])
        if not total:
            raise DataError(self.paths[0], "there are no rows")
        self._window_rows = max(1, min(WINDOW_ROWS, WINDOW_BYTES * total // max(1, sum(cut.size for cut in cuts))))
        if total <= self._window_rows:  # one window is read in the order of the files, whatever splits it has
            self._runs = np.arange(len(self._runs)) + 1
        self._scattered = self._runs[-1] == len(self._runs)
        self.first_skipped: DataError | None = None
        self._bad = self._find_bad_rows() if skip_bad_rows else np.empty(0, np.int64)
        self.skipped = len(self._bad)
        # Each row draws a fixed number in [0, 1), and the source has the rows whose draws fall in this band.
        self._band = (0.0, 1.0)
        self._counts = np.diff(self._bounds) - np.diff(np.searchsorted(self._bad, self._bounds))
        if shuffle and not self._scattered and encoding.of_kind("label"):
            self._report_sorting()

    @property
    def rows(self) -> int:
        """How many rows an epoch has, over all trainers."""
        return int(self._counts.sum())

    @property
    def local_files(self) -> list[str]:
        """The paths that every trainer's node must have."""
        return [file.stored.path for file in self._files if not file.stored.root]

    @property
    def fingerprint(self) -> str:
        """A digest of what decides the batches: the files' names, bytes and splits, and the settings."""
        settings = self._identities, self.encoding.to_json(), self.batch_size, self.shuffle, self.seed, self._band
        return hashlib.sha256(repr(settings).encode() + self._bounds.tobytes() + self._bad.tobytes()).hexdigest()

    def __call__(self, rank: int, trainers: int, epoch: int, position: np.ndarray | None = None) -> Iterator[Feed]:
        """One trainer's batches of one epoch, less the rows consumed at `position`. Only the last may be short."""
        start = self._checked(position)
        windows = [w for w in self._windows(rank, trainers, epoch) if (self._counts[w] > start[w]).any()]

        def read() -> Iterator[tuple[Feed, np.ndarray]]:
            chunks = self._read((split for window in windows for split in window.tolist()), self.encoding)
            feeds = regroup(chunks, [int(self._sizes(window).sum()) for window in windows])
            for window in windows:
                yield next(feeds), self._order(window, epoch, start)[0]

        return in_batches(ahead(read, 1), self.batch_size)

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

    def _read(self, splits: Iterable[int], encoding: Encoding) -> Iterator[Feed]:
        for at, chosen in groupby(splits, lambda split: int(self._first_splits.searchsorted(split, "right")) - 1):
            numbers = [split - int(self._first_splits[at]) for split in chosen]
            yield from (feed for feed, _, _ in encoded(self._files[at], encoding, numbers, bool(self.skipped)))

    def _find_bad_rows(self) -> np.ndarray:
        found, rows = [], 0
        for file in self._files:
            for _, bad, error in encoded(file, self.encoding, skip_bad_rows=True):
                found.append(rows + np.flatnonzero(bad))
                rows, self.first_skipped = rows + len(bad), self.first_skipped or error
        if self.first_skipped and sum(map(len, found)) == rows:
            raise self.first_skipped
        return np.concatenate(found)

    def _report_sorting(self) -> None:
        """Warn if where a row lies in the files says most of what there is to say about its label."""
        splits = np.array(spread(range(len(self._runs)), 24))
        labels_only = replace(self.encoding, columns=self.encoding.of_kind("label"))
        feeds = regroup(self._read(splits.tolist(), labels_only), self._sizes(splits).tolist())
        labels = [feed["label"].ravel() for feed in feeds]
        means = np.concatenate([np.full(len(part), part.mean()) for part in labels])
        if means.var() > 0.5 * np.concatenate(labels).var():
            problem = "the rows are sorted by label, and compressed text and large Parquet row groups are read in order"
            advice = "the model will be poor: shuffle the rows, or use uncompressed text"
            warnings.warn(f"{self.paths[0]}: {problem}, so {advice}", SortedDataWarning, stacklevel=3)

    def _windows(self, rank: int, trainers: int, epoch: int) -> list[np.ndarray]:
        """A trainer's splits in the order of reading, grouped into the windows that are shuffled together."""
        if not 0 <= rank < trainers:
            raise ValueError(f"there is no rank {rank} among {trainers} trainers")
        splits = np.flatnonzero(self._counts)
        if self.shuffle:
            # Steps of the golden ratio make every stretch of the order an even sample of the files; noise varies it.
            key, runs = salt("splits", self.seed, epoch), self._runs[splits]
            noise = uniform(np.zeros(1, np.int64), key) + uniform(runs, key) * min(1, 16 / self._runs[-1])
            splits = splits[np.argsort((runs * _GOLDEN_RATIO + noise) % 1, kind="stable")]
        # A trainer gets one stretch of that order, and so opens few of the runs that cannot seek.
        splits = splits[_parts(self._counts[splits], trainers) == rank]
        sizes = self._sizes(splits)
        window_of = _parts(sizes, -(-int(sizes.sum()) // self._window_rows))
        windows = np.split(splits, np.flatnonzero(np.diff(window_of)) + 1)
        return list(map(np.sort, windows)) if self._scattered else windows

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
        if (classes := len(self._runs) // MIN_SPLITS) > 2:
            # The lowest draws go to few splits, from all over, so that a small slice is quick to read.
            splits = self._bounds.searchsorted(rows, "right") + self.seed
            draws = (np.floor(splits * _GOLDEN_RATIO % 1 * classes) + draws) / classes
        inside = (self._band[0] <= draws) & (draws < self._band[1])
        return inside & (self._bad.take(self._bad.searchsorted(rows), mode="clip") != rows) if self.skipped else inside

    def _sizes(self, splits: np.ndarray) -> np.ndarray:
        return self._bounds[splits + 1] - self._bounds[splits]

    def _checked(self, position: np.ndarray | None) -> np.ndarray:
        position = np.zeros_like(self._counts) if position is None else np.asarray(position)
        if position.shape != self._counts.shape or ((position < 0) | (position > self._counts)).any():
            raise ValueError("the position belongs to another source: its splits differ from those of these files")
        return position


def _parts(sizes: np.ndarray, count: int) -> np.ndarray:
    """Cut a series into `count` stretches of about one size: the stretch in which each member's middle lies."""
    return (2 * sizes.cumsum() - sizes) * count // max(1, 2 * int(sizes.sum()))


def _open_all(paths: Paths, encoding: Encoding) -> list[File]:
    files = _each(lambda file: open_file(file, encoding.layout, encoding.needed), find_files(paths))
    for file in files:
        locate(encoding.needed, file.names, file.stored.name)
    return files


def _each(function: Callable, items: Sequence) -> list:
    """Map in a few threads, since a file is mostly waited for, or scanned without the GIL."""
    if len(items) == 1:
        return [function(items[0])]
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, items))


def _identity(file: Stored) -> tuple[str, int, int]:
    return os.path.basename(file.path), file.size, file.checksum()


def _check_batch_size(batch_size: int) -> None:
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, not {batch_size}")
