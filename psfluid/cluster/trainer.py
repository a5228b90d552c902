"""A trainer's loop over its data. It is the same in a Ray actor and in the driver's own thread."""

import itertools
from collections.abc import Iterator, Mapping
from copy import deepcopy

import numpy as np

from psfluid.cluster.evaluation import Evaluation, Measurements
from psfluid.ps.client import Dial
from psfluid.ps.geo import GeoWorker
from psfluid.ps.job import Job
from psfluid.ps.worker import Feed, Source, Worker
from psfluid.runtime.place import Place


class TrainerLoop:
    """The driver calls its methods on all trainers at once."""

    def __init__(self, job: Job, dial: Dial, rank: int, data: Source, place: Place | None) -> None:
        self.worker = (GeoWorker if job.shape.mode == "geo" else Worker)(job, dial, rank, place)
        self._data = data
        self._epoch = -1
        self._batches: Iterator[Feed] = iter(())
        self._upcoming: list[Feed] = []

    def train(self, epoch: int) -> bool:
        """Train until this trainer's epoch ends or the servers ask for a pause. Returns whether it has ended."""
        worker = self.worker
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, batches_of(self._data, worker.rank, worker.job.shape.trainers, epoch)
            self._upcoming = self._read()
        worker.begin(self._upcoming)
        while self._upcoming and not worker.paused:
            for feed in self._upcoming:
                worker.compute(feed)
            self._upcoming = self._read()
            worker.push(self._upcoming)
        worker.rest()
        return not self._upcoming

    def prepare(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation

    def measure(self) -> Measurements:
        """Run the test Program on this trainer's share of the evaluation data."""
        batches = batches_of(self._evaluation.data, self.worker.rank, self.worker.job.shape.trainers, 0)
        return self._evaluation.measure(self.worker, batches)

    def conclude(self, totals: dict[str, np.ndarray]) -> dict[str, float]:
        return self._evaluation.conclude(self.worker, totals)

    def finish(self) -> None:
        self.worker.leave()

    def _read(self) -> list[Feed]:
        count = self.worker.batches_per_push
        batches = itertools.islice(self._batches, count)
        return list(batches if count == 1 else map(deepcopy, batches))  # a reader may reuse its arrays


def batches_of(source: Source, rank: int, trainers: int, epoch: int) -> Iterator[Feed]:
    """A source's batches, each checked to be a feed."""
    for batch in source(rank, trainers, epoch):
        if not isinstance(batch, Mapping):
            raise TypeError(f"data must give dicts from names to arrays, but gave a {type(batch).__name__}")
        yield batch
