"""A trainer's loop over its data. It is the same in a Ray actor and in the driver's own thread."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from psfluid.cluster import fingerprints
from psfluid.cluster.evaluation import Evaluation, Measurements
from psfluid.cluster.positions import Bookmark, Standing
from psfluid.ir.tensors import LoDTensor
from psfluid.ps.client import Dial
from psfluid.ps.geo import GeoWorker
from psfluid.ps.job import Job
from psfluid.ps.pairing import PairingWorker
from psfluid.ps.phases import COMPUTING, READING, WAITING
from psfluid.ps.worker import Feed, Source, Worker
from psfluid.runtime.place import Place

SIGN_SECONDS = 0.5
"""How often a trainer that skips batches shows the servers that it is not stuck."""


class TrainerLoop:
    """The driver calls its methods on all trainers at once."""

    def __init__(
        self, job: Job, dial: Dial, rank: int, data: Source, place: Place | None, give_way: Callable | None = None
    ) -> None:
        """`give_way` is called before each read, for trainers that take turns in one thread. Those never pair."""
        self._give_way = give_way or (lambda: None)
        kind = GeoWorker if job.shape.mode == "geo" else PairingWorker if job.pairs and not give_way else Worker
        self.worker = kind(job, dial, rank, place)
        self._data = data
        self._epoch = -1
        self._batches: Iterator[Feed] = iter(())
        self._upcoming: list[Feed] = []
        self._taken, self._first_digest = 0, ""  # of this epoch's batches

    def train(self, epoch: int) -> bool:
        """Train until this trainer's epoch ends or the servers ask for a pause. Returns whether it has ended."""
        worker, lap = self.worker, self.worker.stopwatch.lap
        worker.stopwatch.restart()
        if epoch != self._epoch:
            self._open(epoch)
        lap(READING)
        worker.begin(self._upcoming)
        while self._upcoming and not worker.paused:
            for feed in self._upcoming:
                worker.compute(feed)
            self._taken += len(self._upcoming)
            lap(COMPUTING)
            self._give_way()
            lap(WAITING)
            self._upcoming = self._read()
            lap(READING)
            worker.push(self._upcoming)
        worker.rest()
        lap(WAITING)
        return not self._upcoming

    def standing(self) -> Standing:
        """Where this trainer is, for a checkpoint."""
        return Standing(self.worker.steps, self._taken, self._digest())

    def resume(self, bookmark: Bookmark, step: int) -> bool:
        """Go to where the job was at the checkpoint of `step`. Returns whether the batches are as they were then."""
        rank, matches = self.worker.rank, True
        self.worker.steps, self.worker.steps_before = bookmark.steps[rank], step
        if bookmark.position is not None:
            self._open(bookmark.epoch, bookmark.position)
        elif bookmark.replay is not None:
            batches, digest = bookmark.replay[rank]
            self._open(bookmark.epoch)
            self._skip(batches)
            matches = (self._taken, self._digest()) == (batches, digest)
        self.worker.rest()  # so that the servers know who is still reading
        return matches

    def prepare(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation

    def measure(self) -> Measurements:
        """Run the test Program on this trainer's share of the evaluation data."""
        batches = batches_of(self._evaluation.data, self.worker.rank, self.worker.job.shape.trainers, 0)
        with self.worker.rounding.suspended():
            found = self._evaluation.measure(self.worker, batches)
        self.worker.rest()  # so that the servers know who is still reading
        return found

    def conclude(self, totals: dict[str, np.ndarray]) -> dict[str, float]:
        with self.worker.rounding.suspended():
            return self._evaluation.conclude(self.worker, totals)

    def finish(self) -> None:
        self.worker.leave()

    def _open(self, epoch: int, *position: np.ndarray) -> None:
        job = self.worker.job
        self._batches = batches_of(self._data, self.worker.rank, job.shape.trainers, epoch, *position)
        if job.shape.mode in ("async", "geo"):  # there each batch is a step, and an empty one has nothing to learn from
            counted = next(op.reads for op in job.split.trainer.main.ops if job.split.examples in op.writes)
            self._batches = (feed for feed in self._batches if not all(_is_empty(feed.get(n)) for n in counted))
        self._epoch, self._taken, self._upcoming = epoch, 0, self._read()
        self._first_digest = fingerprints.of_batches(self._upcoming[:1]) if job.checkpoint_dir else ""

    def _skip(self, count: int) -> None:
        self._batches, signed_at = itertools.chain(self._upcoming, self._batches), time.monotonic()
        for _ in itertools.islice(self._batches, count):
            self._taken += 1
            if time.monotonic() - signed_at > SIGN_SECONDS:
                self.worker.begin()
                signed_at = time.monotonic()
        self._upcoming = self._read()

    def _digest(self) -> str:
        return self._first_digest + fingerprints.of_batches(self._upcoming[:1])

    def _read(self) -> list[Feed]:
        count = self.worker.batches_per_push
        batches = itertools.islice(self._batches, count)
        return list(batches if count == 1 else map(_copied, batches))  # a reader may reuse its arrays


def _copied(feed: Feed) -> Feed:
    return {name: value.copy() if type(value) is np.ndarray else deepcopy(value) for name, value in feed.items()}


def _is_empty(value: Any) -> bool:
    """Whether a fed value has no example. A sequence of no length is one."""
    if isinstance(value, LoDTensor):
        return len(value.lod[0]) == 1 if value.lod else _is_empty(value.data)
    return not value if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))[:1] == (0,)


def batches_of(source: Source, rank: int, trainers: int, epoch: int, *position: Any) -> Iterator[Feed]:
    """A source's batches, each checked to be a feed."""
    for batch in source(rank, trainers, epoch, *position):
        if not isinstance(batch, Mapping):
            raise TypeError(f"data must give dicts from names to arrays, but gave a {type(batch).__name__}")
        yield batch
