"""A read-only table on disk whose later chunks override the earlier ones, as a checkpoint's do."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from psfluid.tables.table import CHUNK_BYTES, Table

_SAMPLES_PER_WINDOW = 1024


class Patch(NamedTuple):
    """Ascending ids. `open` checks and returns them with their rows, or with None if they no longer have any."""

    first_id: int
    last_id: int
    open: Callable[[], tuple[np.ndarray, np.ndarray | None]]


class PatchedTable(Table):
    """The last patch that has an id decides its row. An absent id reads as zeros."""

    def __init__(self, dim: int, dtype: np.dtype, height: int | None, patches: Sequence[Patch]) -> None:
        self.dim, self.dtype, self.height = dim, np.dtype(dtype), height
        self._patches = [patch._replace(open=cache(patch.open)) for patch in patches]

    def verify(self) -> None:
        """Open every patch now."""
        for patch in self._patches:
            patch.open()

    def read(self, ids: np.ndarray) -> np.ndarray:
        wanted, inverse = np.unique(ids, return_inverse=True)
        found = np.zeros((len(wanted), self.dim), self.dtype)
        for patch in self._patches:
            start, stop = wanted.searchsorted(patch.first_id), wanted.searchsorted(patch.last_id, "right")
            if start < stop:
                stored, rows = patch.open()
                at = stored.searchsorted(wanted[start:stop])
                hits = np.flatnonzero(stored[at] == wanted[start:stop])
                found[start + hits] = 0 if rows is None else rows[at[hits]]
        return found[inverse]

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield every (ids, rows) in ascending order of id, merging one window of ids at a time."""
        opened = [patch.open() for patch in self._patches]
        if not opened:
            return
        stride = max(1, CHUNK_BYTES // (self.dim * self.dtype.itemsize + 8) // _SAMPLES_PER_WINDOW)
        borders = np.sort(np.concatenate([ids[::stride] for ids, _ in opened]))[::_SAMPLES_PER_WINDOW]
        edges = np.array([np.append(ids.searchsorted(borders), len(ids)) for ids, _ in opened])
        for starts, stops in zip(edges.T[:-1], edges.T[1:], strict=True):
            if parts := [(*opened[i], slice(starts[i], stops[i])) for i in np.flatnonzero(starts < stops)]:
                ids, rows = self._merged(parts)
                if len(ids):
                    yield ids, rows

    def _merged(self, parts: list[tuple[np.ndarray, np.ndarray | None, slice]]) -> tuple[np.ndarray, np.ndarray]:
        ids = np.concatenate([ids[span] for ids, _, span in parts])
        has_row = np.repeat([rows is not None for _, rows, _ in parts], [span.stop - span.start for *_, span in parts])
        order = ids.argsort(kind="stable")
        last = order[np.append(ids[order][1:] != ids[order][:-1], True)]
        last = last[has_row[last]]
        none = np.empty((0, self.dim), self.dtype)
        rows = np.concatenate([none, *(rows[span] for _, rows, span in parts if rows is not None)])
        return ids[last], rows.take((has_row.cumsum() - 1)[last], axis=0)
