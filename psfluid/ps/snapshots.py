"""Rows as they were at one moment, to be read while training goes on. Only those that it reaches first are copied."""

import threading
from collections.abc import Callable, Iterator

import numpy as np

from psfluid.kernels.index import IdSet
from psfluid.kernels.rows import take_rows
from psfluid.tables.hashed import HashTable
from psfluid.tables.table import spans


def can_snapshot(table: object) -> bool:
    """Whether its rows stay where they are. A policy drops and moves rows that no one has pushed."""
    return isinstance(table, np.ndarray) or (isinstance(table, HashTable) and table.store.ledger is None)


class Snapshot:
    """The rows of some ascending local `ids`. `table` gives the table as it is now, which changes only under `lock`."""

    def __init__(self, table: Callable[[], np.ndarray | HashTable], ids: np.ndarray, lock: threading.Lock) -> None:
        self._table, self._ids, self._lock = table, ids, lock
        self._unread = np.zeros(len(table()), bool)  # by place in the table
        self._kept: list[tuple[np.ndarray, np.ndarray]] = []
        self._spans = list(spans(len(ids), self._matrix().shape[1] * self._matrix().itemsize))
        for start, stop in self._spans:
            self._unread[self._located(ids[start:stop])[1]] = True

    def keep(self, ids: np.ndarray) -> None:
        """Copy those rows of these ids that are still to be read, since they are about to change."""
        with self._lock:
            if piece := self._take(IdSet(ids).ids):
                self._kept.append(piece)

    def pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """(ids, rows) of each row once, in no order. Copies go first, as soon as they fill a piece."""
        for start, stop in self._spans:
            yield from self._copies(at_least=self._spans[0][1])
            with self._lock:
                piece = self._take(self._ids[start:stop])
            if piece:
                yield piece
        yield from self._copies(at_least=1)

    def _copies(self, at_least: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        while sum(len(ids) for ids, _ in self._kept) >= at_least:
            parts, count = [], 0
            while self._kept and count < self._spans[0][1]:
                parts.append(self._kept.pop())
                count += len(parts[-1][0])
            ids, rows = zip(*parts, strict=True)
            yield np.concatenate(ids), np.concatenate(rows)

    def _take(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        ids, places = self._located(ids)
        chosen = np.flatnonzero(self._unread[places])
        self._unread[places] = False
        return (ids[chosen], take_rows(self._matrix(), places[chosen])) if len(chosen) else None

    def _located(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those of `ids` that had a row at the start, and their places."""
        table = self._table()
        if isinstance(table, np.ndarray):
            return ids, ids
        slots = table.store.find(ids)
        there = slots.view(np.uint64) < len(self._unread)  # unsigned, -1 is huge
        return ids[there], slots[there]

    def _matrix(self) -> np.ndarray:
        table = self._table()
        return table if isinstance(table, np.ndarray) else table.matrix
