"""A server's part in a checkpoint.

A base is all the rows of the tables, read a piece at a time while training changes them. A cut is taken while the
trainers rest: all other state, and the rows that have changed since the base began or the last cut, which override it.
"""

import json
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from enum import IntEnum
from functools import cached_property, partial
from itertools import chain, starmap, zip_longest
from typing import Any

import numpy as np

from psfluid.ps.changes import Changes, sources_of
from psfluid.ps.cuts import Rows
from psfluid.ps.message import Message
from psfluid.ps.protocol import VECTOR
from psfluid.ps.shard import Shard
from psfluid.ps.snapshots import Snapshot, can_snapshot
from psfluid.ps.store.archive import LOCK, OWNER, prefix_of
from psfluid.ps.store.checkpoint import has_room
from psfluid.ps.store.chunks import ChunkWriter
from psfluid.ps.store.folders import Folder, folder_at
from psfluid.tables.hashed import HashTable
from psfluid.tables.ledger import LEDGER
from psfluid.tables.slots import Slots
from psfluid.tables.table import spans

Piece = tuple[str, np.ndarray | None, np.ndarray | None]
"""A variable, with (None, a slice of a tensor), (ids, their rows) or (ids that have no row, None)."""


class Order(IntEnum):
    """What the driver asks for with the verb `save`."""

    REPORT = 0  # how the writing stands
    HELP = 1  # the same, after writing a piece
    TRACK = 2  # the state is a checkpoint's, so note what changes from now on
    BASE = 3
    CUT = 4
    HELD_CUT = 5  # the trainers rest until it is written, so it needs no copy


class Saver:
    """Writes one base or cut at a time. Unless `threaded`, nothing is written but by `advance` and `Order.HELP`."""

    def __init__(self, shard: Shard, threaded: bool = True) -> None:
        self._shard, self._threaded = shard, threaded
        # One thread for all saves: the allocator keeps what a thread frees, apart from what other threads do.
        self._thread = ThreadPoolExecutor(1, "psfluid-saver")
        self._steps: Iterator[None] | None = None
        self._writing = threading.Lock()
        self._report: dict[str, Any] = {}
        self._held = False

    def handle(self, order: Order, save: int) -> Message:
        """Carry out an order. `save` names the folder for its files. The reply has a report once all is written."""
        if order is Order.HELP:
            self.advance()
        elif order is not Order.REPORT:
            self.cancel()
            self._begin(order, save)
        if self._steps is not None:
            return Message("saving", numbers={"held": self._held})
        return Message("saved", tensors={VECTOR: np.frombuffer(json.dumps(self._report).encode(), np.uint8)})

    def advance(self) -> bool:
        """Write one piece, and return whether there may be more."""
        with self._writing:
            if self._steps is not None:
                began = time.monotonic()
                try:
                    more = next(self._steps, False) is None
                except Exception as error:  # whatever it is, training goes on, and the driver says why nothing is saved
                    more, self._report["error"] = False, f"server {self._shard.index}: {error}"
                self._report["seconds"] += time.monotonic() - began
                self._steps = self._steps if more else None
            return self._steps is not None

    def cancel(self) -> None:
        """Write no more."""
        with self._writing:
            self._steps = None

    @cached_property
    def _sources(self) -> dict[str, list[str]]:
        return sources_of(self._shard.job.split)

    @cached_property
    def _folder(self) -> Folder:
        return folder_at(self._shard.job.checkpoint_dir)

    def _begin(self, order: Order, save: int) -> None:
        shard = self._shard
        if shard.changes is None and not (self._folder.exists(LOCK) or self._folder.exists(OWNER)):
            raise FileNotFoundError(
                f"server {shard.index} does not see the job's {self._folder.name()}: "
                "give a checkpoint_dir on a disk that all machines share, or an s3:// one"
            )
        changes, shard.changes = shard.changes, Changes(self._sources, shard.types, shard.ledgers)
        self._report, self._held = self._describe(), order is Order.HELD_CUT
        if order is Order.TRACK:
            return
        pieces: Iterable[Piece] = self._base()
        if order is not Order.BASE:
            if changes is None:
                raise ValueError("a cut needs a base before it")
            ids = {name: changes.ids(name, self._owner(name)) for name in self._sources}
            ids |= {name: ids[name.removesuffix(LEDGER)] for name in shard.ledgers}
            later = {name: self._snapshot(name, ids[name]) for name in self._sources if can_snapshot(self._table(name))}
            shard.changes.snapshots.update(later)
            pieces = self._cut(ids, later.keys())
            size = sum(len(ids[n]) * self._row_bytes(n) if n in ids else shard.state[n].nbytes for n in shard.state)
            self._held = self._held or not has_room(size * shard.job.shape.servers)  # they may share this machine
            if not self._held:
                # Tables' pieces are copies already. Each is freed as soon as it is written.
                copies = [(name, ids, rows.copy() if ids is None else rows) for name, ids, rows in pieces][::-1]  # type: ignore[union-attr]
                pieces = (copies.pop() for _ in range(len(copies)))
            # The tables take turns, so that the copies of none pile up while another is written.
            turns = chain.from_iterable(zip_longest(*starmap(self._drain, later.items())))
            pieces = chain(pieces, filter(None, turns))
        self._steps = self._write(pieces, save)
        if self._threaded:
            self._thread.submit(self._finish)

    def _finish(self) -> None:
        while self.advance():
            time.sleep(0)  # lets `cancel` have the lock

    def _write(self, pieces: Iterable[Piece], save: int) -> Iterator[None]:
        writer = ChunkWriter(self._folder.write, prefix_of(save, self._shard.index + 1))
        for name, ids, rows in pieces:
            if ids is not None and (ids[1:] < ids[:-1]).any():
                order = ids.argsort()
                ids, rows = ids[order], None if rows is None else rows.take(order, axis=0)
            for chunk in writer.tensor(np.asarray(rows)) if ids is None else [writer.rows(ids, rows)]:
                self._report["chunks"].setdefault(name, []).append(asdict(chunk))
                yield

    def _describe(self) -> dict[str, Any]:
        shard = self._shard
        tables = {name: shard.state[name] for name in shard.state if name in shard.job.split.by_row} | shard.ledgers
        names = {id(table): name for name, table in tables.items()}
        stores = [table.store for table in tables.values() if isinstance(table, HashTable) and not table.offset]
        return {
            "chunks": {},
            "seconds": 0.0,
            "patched": [*self._sources, *shard.ledgers],
            "rows": {name: len(table) for name, table in tables.items()},
            "stores": [[(names[id(c)], asdict(c.initial)) for c in s.columns if id(c) in names] for s in stores],
            "ledgers": {name.removesuffix(LEDGER): ledger.numbers for name, ledger in shard.ledgers.items()},
        }

    def _base(self) -> Iterator[Piece]:
        for name in self._sources:
            table = self._shard.state[name]
            yield from self._scan(name, table.store) if isinstance(table, HashTable) else self._whole(name)
        for name, ledger in self._shard.ledgers.items():
            for slots in ledger.slots:
                yield from self._scan(name, slots)

    def _scan(self, name: str, slots: Slots) -> Iterator[Piece]:
        """From the last slot down: a row moves only to a lower one, so none that stays in the table is missed."""
        for start, stop in reversed(list(spans(slots.size, self._row_bytes(name)))):
            with self._shard.lock:
                ids = slots.keys[start : min(stop, slots.size)].copy()
                rows = self._table(name).read(ids)
            if len(ids):
                yield name, ids, rows

    def _whole(self, name: str) -> Iterator[Piece]:
        for start, stop in spans(len(self._table(name)), self._row_bytes(name)):
            with self._shard.lock:
                rows = self._table(name)[start:stop].copy()
            yield name, self._global(name, np.arange(start, stop)), rows

    def _snapshot(self, name: str, ids: np.ndarray) -> Snapshot:
        return Snapshot(partial(self._table, name), ids, self._shard.lock)

    def _drain(self, name: str, snapshot: Snapshot) -> Iterator[Piece]:
        is_sized = isinstance(self._table(name), np.ndarray)
        return ((name, self._global(name, ids) if is_sized else ids, rows) for ids, rows in snapshot.pieces())

    def _cut(self, changed: dict[str, np.ndarray], left_out: Collection[str]) -> Iterator[Piece]:
        shard = self._shard
        for name in (name for name in [*shard.state, *shard.ledgers] if name not in left_out):
            if name in changed:
                for start, stop in spans(len(changed[name]), self._row_bytes(name)):
                    yield from self._patch(name, changed[name][start:stop])
            elif name in shard.job.split.by_row:
                yield from self._whole(name)
            elif shard.index == 0 or shard.job.types[name].size != 1:  # each server has a copy of a single number
                yield name, None, shard.state[name]

    def _patch(self, name: str, ids: np.ndarray) -> Iterator[Piece]:
        table = self._table(name)
        there = table.store.find(ids) >= 0 if isinstance(table, HashTable) else table.read(ids)[:, 1] >= 0
        if there.any():
            yield name, ids[there], table.read(ids[there])
        if not there.all():
            yield name, ids[~there], None

    def _owner(self, name: str) -> str:
        table, state = self._table(name), self._shard.state
        weights = table.store.columns[0] if isinstance(table, HashTable) else table
        return next((other for other in state if state[other] is weights), name)

    def _table(self, name: str) -> Any:
        return self._shard.ledgers[name] if name in self._shard.ledgers else self._shard.state[name]

    def _row_bytes(self, name: str) -> int:
        type = self._shard.types[name]
        return (type.shape[1] or 1) * type.dtype.itemsize

    def _global(self, name: str, rows: np.ndarray) -> np.ndarray:
        cut = self._shard.job.cuts[name]
        assert isinstance(cut, Rows)
        return cut.ids_of(self._shard.index, rows)
