"""Seeing a job through, on a cluster that has been started."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any

from psfluid.cluster import transfer
from psfluid.cluster.cluster import Cluster
from psfluid.cluster.evaluation import Evaluation
from psfluid.cluster.progress import Progress
from psfluid.ir.types import Kind
from psfluid.ps.client import Client
from psfluid.ps.job import Job
from psfluid.ps.protocol import COUNT, DRIVER, ROWS, under
from psfluid.tables.ledger import LEDGER


class Driver:
    """Loads the servers, runs the epochs, and keeps `progress` up to date."""

    def __init__(
        self,
        job: Job,
        cluster: Cluster,
        progress: Progress,
        report: Callable[[Progress], None],
        stall_seconds: float | None,
        evaluation: Evaluation | None = None,
        eval_steps: int | None = None,
    ) -> None:
        self._evaluation, self._eval_steps = evaluation, eval_steps
        self._job, self._cluster, self._client = job, cluster, Client(job, cluster.dial, DRIVER)
        self._progress, self._report, self._stall_seconds = progress, report, stall_seconds
        self._hashed = [
            name
            for name in job.split.tables
            if job.split.state[name].parameter and job.split.state[name].type.kind is Kind.TABLE
        ]
        self._first: tuple[float, int] | None = None  # the time and the examples when a step was first seen
        self._began = self._last_step_at = time.monotonic()

    def run(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Train from the `given` values, and return the trained state."""
        with closing(self._client):
            transfer.load(self._client, given)
            if self._evaluation:
                self._cluster.call("prepare", self._evaluation)
            self._began = time.monotonic()
            for epoch in range(self._progress.epochs):
                self._progress.epoch = epoch
                while not self._stretch():
                    self._evaluate()
                if not self._eval_steps:
                    self._evaluate()
            self._evaluate()
            self._cluster.call("finish")
            return transfer.collect(self._client)

    def _stretch(self) -> bool:
        """Train up to the next evaluation, or to the end of the epoch. Returns whether that has come."""
        step, every = len(self._progress.losses), self._eval_steps
        self._last_step_at = time.monotonic()
        self._poll(pause_at=(step // every + 1) * every if every else math.inf)
        ended = all(self._cluster.call("train", self._progress.epoch, poll=self._poll))
        self._poll()
        if ended and every and len(self._progress.losses) // every > step // every:
            self._evaluate()
        return ended

    def _evaluate(self) -> None:
        step = len(self._progress.losses)
        if self._evaluation and step not in self._progress.evaluations:
            self._progress.evaluations[step] = self._evaluation.run(self._cluster.call)
            self._report(self._progress)

    def _poll(self, **orders: float) -> None:
        replies, now, progress = self._client.ask("status", numbers=orders).replies, time.monotonic(), self._progress
        status = replies[0]
        progress.rows = {name: sum(int(reply.numbers[ROWS + name]) for reply in replies) for name in self._hashed}
        for name in self._hashed:
            if (counts := [under(name + LEDGER + COUNT, reply.numbers) for reply in replies])[0]:
                progress.turnover[name] = {key: sum(int(part[key]) for part in counts) for key in counts[0]}
        if len(status.tensors["losses"]):
            progress.losses += status.tensors["losses"].tolist()
            progress.examples, self._last_step_at = int(status.numbers["examples"]), now
            # The first step also compiles, so it is left out of the rate once there is another.
            start, before = self._first or (self._began, 0)
            self._first = self._first or (now, progress.examples)
            progress.seconds, progress.examples_per_second = (
                now - self._began,
                (progress.examples - before) / (now - start),
            )
        elif self._stall_seconds is not None and now - self._last_step_at > self._stall_seconds:
            awaited = ", ".join(f"trainer {rank}" for rank in status.tensors["awaited"])
            raise TimeoutError(
                f"no step in {self._stall_seconds:g} seconds: the servers are waiting for {awaited}. "
                "If a batch can take that long, raise stall_seconds"
            )
        self._report(progress)
