"""The driver's part in a checkpoint: it tells the servers what to write, and writes the manifest last."""

import json
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from psfluid.cluster.checkpoints import Checkpoints
from psfluid.cluster.positions import Bookmark
from psfluid.cluster.progress import Progress
from psfluid.ir.types import FLOAT64
from psfluid.ps.client import Client
from psfluid.ps.protocol import VECTOR
from psfluid.ps.saving import Order
from psfluid.ps.store.archive import prefix_of
from psfluid.ps.store.checkpoint import LOSSES, RECORD, Checkpoint, Record
from psfluid.ps.store.chunks import ChunkWriter
from psfluid.ps.store.manifest import Chunk, Manifest, StoreError, Variable, parse_chunks

LEAST_SECONDS = 30.0
COST_SHARE = 0.02
"""By default, saves are this far apart at least, and far enough to take no more than this share of the time."""
MOST_CUTS, MOST_GROWTH = 32, 2
"""A new base is written after this many cuts, or once the stored rows are this many times the live ones."""

Report = dict[str, Any]

_log = logging.getLogger(__name__)


class Saving:
    """One cluster's saves, one at a time. One that fails is logged, costs no checkpoint, and does not stop training."""

    def __init__(self, checkpoints: Checkpoints, client: Client, progress: Progress) -> None:
        self._checkpoints, self._archive = checkpoints, checkpoints.archive
        self._client, self._progress = client, progress
        # The chunks that the next cut adds to: of each table that it patches, and of the losses. None calls for a base.
        self._chain: dict[str, tuple[Chunk, ...]] | None = None
        self._cuts, self._is_worn = 0, False
        self._under_way: Callable[[list[Report]], None] | None = None  # what to do once the servers have written
        self._latest: tuple[int, int, int] | None = None  # the last cut's step, epoch and number of evaluations
        self._base_seconds = self._cut_seconds = 0.0
        self._cut_at = time.monotonic()

    def start(self, resumed: Checkpoint | None) -> None:
        """Begin, with the servers loaded: from `resumed`, if the job has been."""
        self._checkpoints.failure = None
        if resumed is None:
            self._begin_base()
            return
        record, stored = resumed.record, resumed.variables
        self._latest = record.step, record.epoch, len(record.evaluations)
        patched = json.loads(self._order(Order.TRACK)[0].tensors[VECTOR].tobytes())["patched"]
        if all(name in stored and stored[name].is_table for name in patched):  # another mode may cut tensors otherwise
            self._chain = {name: stored[name].chunks + stored[name].patches for name in [*patched, LOSSES]}
            self._cuts, self._is_worn = record.cuts, not self._archive.has_spare()

    def is_due(self) -> bool:
        """Whether it is time for a checkpoint, in a job that goes by time."""
        wait = max(LEAST_SECONDS, (self._base_seconds + self._cut_seconds) / COST_SHARE)
        by_time = self._checkpoints.durable and self._checkpoints.every is None
        return by_time and self._under_way is None and time.monotonic() - self._cut_at >= wait

    def poll(self) -> None:
        """See to what the servers have finished, while training runs."""
        self._check(Order.REPORT)
        if self._is_worn and self._under_way is None:
            self._begin_base()

    def cut(self, bookmark: Bookmark, held: bool = False) -> None:
        """Take a checkpoint, with all trainers at rest. If `held`, or if it is too large to copy, wait for it."""
        progress = self._progress
        if self._latest == (latest := (len(progress.losses), bookmark.epoch, len(progress.evaluations))):
            if not held:
                return
            self.wait()
            if self._latest:  # it has not failed
                return
        self.wait()
        if self._chain is None or self._is_worn:
            self._begin_base()
            self.wait()
        began = self._cut_at = time.monotonic()
        if self._chain is None:
            return
        save, self._latest, record = secrets.randbits(53), latest, self._record(bookmark)
        replies = self._order(Order.HELD_CUT if held else Order.CUT, save)
        self._cut_seconds = time.monotonic() - began
        self._under_way = lambda reports: self._publish(record, save, reports)
        if held or any(reply.numbers.get("held") for reply in replies):
            self.wait()

    def wait(self) -> None:
        """Until what is under way has been written."""
        while self._under_way:
            self._check(Order.HELP)

    def _begin_base(self) -> None:
        self._chain, self._cuts, self._is_worn = None, 0, False
        self._order(Order.BASE, secrets.randbits(53))
        self._under_way = self._take_base

    def _take_base(self, reports: list[Report]) -> None:
        self._chain = _chunks_in(reports)
        self._base_seconds = max(report["seconds"] for report in reports)

    def _order(self, order: Order, save: int = 0) -> list[Any]:
        return self._client.ask("save", numbers={"order": order, "save": save}).replies

    def _check(self, order: Order) -> None:
        if self._under_way is None:
            return
        replies = self._order(order)
        if any(reply.kind != "saved" for reply in replies):
            return
        reports = [json.loads(reply.tensors[VECTOR].tobytes()) for reply in replies]
        finish, self._under_way = self._under_way, None
        try:
            if errors := [report["error"] for report in reports if "error" in report]:
                raise OSError(errors[0])
            finish(reports)
        except (OSError, StoreError) as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._chain, self._latest, self._is_worn = None, None, False
        kept = self._archive.kept
        last = f"The last good one is of step {kept[0].record.step}" if kept else "There is none yet"
        self._checkpoints.failure = (
            f"A checkpoint could not be saved in {self._archive.folder.name()} ({error}). {last}"
        )
        _log.warning("%s", self._checkpoints.failure)
        try:
            self._archive.sweep()
        except OSError as also:
            _log.warning("Nor could its files be removed: %s", also)

    def _record(self, bookmark: Bookmark) -> Record:
        """The driver's side of it. The servers add the rest."""
        checkpoints, progress = self._checkpoints, self._progress
        return Record(
            step=len(progress.losses),
            examples=progress.examples,
            epoch=bookmark.epoch,
            trainer_steps=list(bookmark.steps),
            position=None if bookmark.position is None else bookmark.position.tolist(),
            replay=None if bookmark.replay is None else list(bookmark.replay),
            evaluations=list(progress.evaluations.items()),
            best_step=checkpoints.stopping.best_step(progress.evaluations) if checkpoints.stopping else None,
            seed=self._client.job.seed,
            program=checkpoints.program,
            data=checkpoints.data,
            rows={},
            stores=[],
            ledgers={},
            cuts=self._cuts + 1,
            eval_data=checkpoints.eval_data,
            metrics=checkpoints.metrics,
        )

    def _publish(self, record: Record, save: int, reports: list[Report]) -> None:
        assert self._chain is not None
        job, first, began = self._client.job, reports[0], time.monotonic()
        rows = {name: sum(report["rows"][name] for report in reports) for name in first["rows"]}
        record = replace(record, rows=rows, stores=first["stores"], ledgers=first["ledgers"])
        writer, chunks = ChunkWriter(self._archive.folder.write, prefix_of(save, 0)), _chunks_in(reports)
        saved = sum(chunk.count for chunk in self._chain.get(LOSSES, ()))
        chunks[LOSSES] = tuple(writer.tensor(np.array(self._progress.losses[saved : record.step], FLOAT64)))
        chain = {name: self._chain.get(name, ()) + chunks.get(name, ()) for name in [*first["patched"], LOSSES]}
        variables = {LOSSES: Variable(FLOAT64, (record.step,), False, chain[LOSSES])}
        for name in dict.fromkeys([*job.split.state, *rows]):
            type, found = job.types[name], chain.get(name, chunks.get(name, ()))
            variables[name] = Variable(
                type.dtype, type.shape, name in rows, *(((), found) if name in rows else (found,))
            )
        self._archive.add(Manifest(variables, {RECORD: writer.file(record.encode())}))
        self._checkpoints.failure = None
        self._chain, self._cuts, self._progress.saved_at = chain, record.cuts, time.time()
        stored = sum(chunk.count for name in first["patched"] for chunk in chain[name])
        is_bloated = stored > MOST_GROWTH * sum(rows[name] for name in first["patched"])
        self._is_worn = is_bloated or record.cuts >= MOST_CUTS or not self._archive.has_spare()
        self._cut_seconds += max(report["seconds"] for report in reports) + time.monotonic() - began


def _chunks_in(reports: list[Report]) -> dict[str, tuple[Chunk, ...]]:
    """Each variable's new chunks, in the order of the servers, which is that of a tensor's slices."""
    names = {name: None for report in reports for name in report["chunks"]}
    return {name: parse_chunks([c for report in reports for c in report["chunks"].get(name, ())]) for name in names}
