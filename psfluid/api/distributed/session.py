"""A trainer's conversation with its servers, when a script and not a loop of psfluid's decides what comes next."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from psfluid.api.distributed.meeting import HELLO, agreed_seed, job_token
from psfluid.api.distributed.plan import Plan
from psfluid.cluster import transfer
from psfluid.passes.split import PEERS, Merge
from psfluid.ps.client import Client
from psfluid.ps.geo import GeoWorker
from psfluid.ps.merging import merged
from psfluid.ps.message import Message
from psfluid.ps.protocol import SIDE_LINE
from psfluid.ps.remote import RemoteTable
from psfluid.ps.transport import GrpcConnection
from psfluid.ps.worker import Feed, Worker


class _PlacesWorker(Worker):
    """A push is the merge of all that was computed since the last: a batch for each place."""

    averages = True

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.parts: list[tuple] = []

    def fetch_rows(self, feeds: Sequence[Feed]) -> None:
        """Get the rows of batches that were unknown at the last push, in one round trip."""
        if wanted := self._wanted(feeds):
            answer = self._side.ask("pull", want={name: ids.ids for name, ids in wanted.items()})
            for name, ids in wanted.items():
                self._tables[name].hold(ids, answer.rows(name).copy())

    def compute(self, feed: Feed, fetches: Sequence[str] = ()) -> list[Any]:
        values = super().compute(feed, fetches)
        self.parts.append(super()._to_push())
        return values

    def _to_push(self) -> tuple[dict[str, Any], dict[str, float], dict[str, np.ndarray]]:
        if len(self.parts) == 1:
            return self.parts[0]
        values, numbers, _ = zip(*self.parts, strict=True)
        weights, variables = [part["weight"] for part in numbers], self.split.trainer.main.vars
        merges = {
            name: Merge.SUM if variables[name].gradient_of and not self.averages else merge
            for name, merge in self.split.pushed.items()
        }
        return (
            {name: merged(name, merge, [part[name] for part in values], weights) for name, merge in merges.items()},
            {**numbers[0], "weight": sum(weights), "examples": sum(part["examples"] for part in numbers)},
            {},
        )


class Session:
    """Steps, barriers, reads and writes, in any order."""

    def __init__(self, plan: Plan, endpoints: Sequence[str], rank: int) -> None:
        token, self._split = job_token(endpoints), plan.job.split

        def dial(server: int, peer: int) -> GrpcConnection:
            return GrpcConnection(endpoints[server], peer, token)

        # Reads have lines of their own, which outlast `leave`. A stranger on one does the job no harm.
        self._reader = Client(plan.job, dial, rank + 2 * SIDE_LINE)
        for server, endpoint in enumerate(endpoints):
            seed = agreed_seed(self._reader.ask_one(server, Message(HELLO)), plan.outline, endpoint)
        kind = GeoWorker if plan.job.shape.mode == "geo" else _PlacesWorker
        self.worker: Worker = kind(replace(plan.job, seed=seed), dial, rank)
        self.worker.begin()  # from here on the servers notice this trainer's death
        self.has_left = False
        self._started = self._is_current = False
        self._unpushed = 0
        self._last_values: dict[str, np.ndarray] = {}

    def step(self, feeds: Sequence[Feed], fetches: Sequence[str], averages: bool, more: bool) -> list[list[Any]]:
        """Train on a batch for each place. If `more` batches follow, the push waits to bring the next one's rows."""
        worker = self._start()
        self._push_if_due(feeds) if self._unpushed else self._prepare(feeds)
        if isinstance(worker, _PlacesWorker):
            worker.averages, worker.parts = averages, []
        values = [worker.compute(feed, fetches) for feed in feeds]
        self._unpushed += 1
        if not more:
            self._push_if_due()
        return values

    def meet(self) -> None:
        """Wait for all trainers."""
        self._flush()
        self.worker.rest()
        self._is_current = False

    def barrier(self) -> None:
        """Wait for all trainers, once training may have begun for some."""
        self._start()
        self.meet()

    def total(self, vector: np.ndarray) -> np.ndarray:
        """The sum of every trainer's `vector`."""
        self.barrier()
        return self.worker.scope.get(PEERS)(vector)

    def read(self, name: str) -> Any:
        """Some state as the servers have it now. Of a table, no row is read yet."""
        self._flush()
        if name in self._split.by_row and name not in self._split.served:
            return RemoteTable(self._reader, name)
        try:
            return self._reader.ask("dump", numbers={name: -1}).value(name).copy()
        except ConnectionError:
            if name not in self._last_values:
                raise
            return self._last_values[name]

    def write(self, values: Mapping[str, Any]) -> None:
        """Give the servers these values."""
        self._flush()
        transfer.load(self._reader, values)
        self._is_current = False

    def leave(self) -> None:
        """End this trainer's part in the job, and keep the dense state for when the servers have gone."""
        if not self.has_left:
            self._last_values = {name: self.read(name) for name in self._split.state}
            self.has_left = True
            self.worker.leave()

    def _start(self) -> Worker:
        if self.has_left:
            raise RuntimeError("this trainer has left the job, by fleet.stop_worker() or exe.close()")
        if not self._started:  # so that every trainer's first step sees what any has loaded
            self._started = True
            self.meet()
        return self.worker

    def _prepare(self, feeds: Sequence[Feed]) -> None:
        if not self._is_current:
            self.worker.begin(feeds)
            self._is_current = True
        elif isinstance(self.worker, _PlacesWorker):
            self.worker.fetch_rows(feeds)

    def _push_if_due(self, upcoming: Sequence[Feed] = ()) -> None:
        if self._unpushed >= self.worker.batches_per_push:
            self._flush(upcoming)

    def _flush(self, upcoming: Sequence[Feed] = ()) -> None:
        if self._unpushed:
            self._unpushed = 0
            self.worker.push(upcoming)
