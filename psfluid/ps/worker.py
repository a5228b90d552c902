"""A trainer's side of a step: compute on a batch, then trade the results for new parameters."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from psfluid.ir.devices import HOST, devices_of
from psfluid.ir.program import ProgramDesc
from psfluid.ir.tensors import SelectedRows
from psfluid.ir.text import OperatorError
from psfluid.kernels.device import on_host
from psfluid.kernels.index import IdSet
from psfluid.kernels.sums import is_finite
from psfluid.ops.values import downloaded, plain
from psfluid.passes.split import PEERS
from psfluid.ps.client import Answer, Client, Dial
from psfluid.ps.job import Job
from psfluid.ps.merging import is_ignored
from psfluid.ps.message import Disconnected, Message, TrainerGone
from psfluid.ps.phases import COMPUTING, EXCHANGING, Stopwatch
from psfluid.ps.prefetch import Prefetch
from psfluid.ps.protocol import SIDE_LINE, VECTOR
from psfluid.ps.remote import RemoteTable
from psfluid.ps.rounding import Rounding
from psfluid.runtime.keys import Keys
from psfluid.runtime.place import CPUPlace, Place
from psfluid.runtime.runner import Runner
from psfluid.runtime.scope import Scope

Feed = Mapping[str, Any]
Source = Callable[[int, int, int], Iterable[Feed]]
"""Gives one trainer's batches of one epoch, as `source(rank, trainers, epoch)`."""


class Worker:
    """Call `begin`; then `compute` on `batches_per_push` batches and `push`, again and again; then `rest` or `leave`.

    `begin` and `push` take the batches that come next, if they are known, so that their rows come with the reply.
    """

    batches_per_push = 1

    def __init__(self, job: Job, dial: Dial, rank: int, place: Place | None = None, scope: Scope | None = None) -> None:
        self.job, self.split, self.rank = job, job.split, rank
        self.place, self.scope = place or CPUPlace(), scope or Scope()
        self.steps = 0  # the batches that this trainer has computed on
        self.steps_before = 0  # the job's, when these servers started
        self._server_steps = 0  # theirs since, at the last reply
        self.paused = False  # whether the servers have asked trainers to rest
        self.rounding = Rounding(job.rounded, dial)
        self._client, self._side = (Client(job, self.rounding.dial, peer) for peer in (rank, rank + SIDE_LINE))
        self._prefetch = Prefetch(self.split.trainer, self.split.tables)
        self._on_host = on_host(self.place.like) and devices_of(self.split.trainer) <= {HOST}
        self._runners: dict[tuple, Runner] = {}
        self._pushes = 0
        self._changing = [name for name in self.split.served if name in self.split.changing]
        self.stopwatch = Stopwatch()
        self.rooms: Mapping[str, np.ndarray] = {}  # where `compute` had best leave some of the values for `push`
        self._results: dict[str, Any] = {}
        self._tables = {name: RemoteTable(self._side, name) for name in self.split.tables}
        for name, value in {**self._tables, PEERS: self._join}.items():
            self.scope.put(name, value)

    def begin(self, upcoming: Sequence[Feed] = ()) -> None:
        """Fetch the parameters."""
        self._trade("begin", upcoming, self.split.served)

    def compute(self, feed: Feed, fetches: Sequence[str] = ()) -> list[Any]:
        """Run the trainer's block on one batch, and return the values of `fetches`."""
        split = self.split
        names = [split.loss, split.examples, *filter(None, [split.weight]), *self._computed()]
        values = self.run(split.trainer, feed, [*names, *fetches], self.rooms)
        results = values[: len(names)]
        self._results = dict(zip(names, results if self._on_host else downloaded(results), strict=True))
        self.steps += 1
        return values[len(names) :]

    def run(
        self, program: ProgramDesc, feed: Feed, fetches: Sequence[str], rooms: Mapping[str, np.ndarray] | None = None
    ) -> list[Any]:
        """Run any Program on the parameters that this trainer has."""
        key = program, tuple(feed), tuple(fetches)
        if key not in self._runners:
            self._runners[key] = Runner(program, tuple(feed), fetches, self.place, rooms=rooms)
        try:
            return self._runners[key](feed, self.scope, Keys(program.random_seed, self.steps, self.rank))
        except OperatorError as error:
            if isinstance(error.__cause__, Disconnected | TrainerGone):  # no fault of the operator that met it
                raise error.__cause__ from None
            raise

    def push(self, upcoming: Sequence[Feed] = ()) -> None:
        """Send what `compute` found, and wait for the parameters that the next batches are to use."""
        values, numbers, common = self._checked_push()
        self._trade("push", upcoming, self._changing, values=values, numbers=numbers, step=self._pushes, common=common)
        self._pushes += 1

    def rest(self) -> None:
        """Wait until no trainer has data for this stretch."""
        self._forget_rows()
        self._client.ask("rest")

    def leave(self) -> None:
        """Tell the servers that this trainer is done for good, and hang up."""
        self._client.ask("leave")
        self.close()

    def close(self) -> None:
        self._client.close()
        self._side.close()

    def _computed(self) -> Sequence[str]:
        """What the block must compute for the push."""
        return list(self.split.pushed)

    def _checked_push(self) -> tuple[dict[str, Any], dict[str, float], dict[str, np.ndarray]]:
        values, numbers, common = self._to_push()
        for name, value in values.items():
            if not is_ignored(self.split.pushed[name], numbers["weight"]):
                self._require_finite(name, value)
        return values, numbers, common

    def _to_push(self) -> tuple[dict[str, Any], dict[str, float], dict[str, np.ndarray]]:
        split, results = self.split, self._results
        values = {name: v if isinstance(v := results[name], SelectedRows) else plain(v) for name in split.pushed}
        weight = results[split.weight].item() if split.weight else 1.0
        return (
            values,
            {"loss": plain(results[split.loss]).item(), "examples": results[split.examples].item(), "weight": weight},
            {},
        )

    def _trade(self, kind: str, upcoming: Sequence[Feed], served: Sequence[str], **request: Any) -> None:
        wanted = self._wanted(upcoming)
        if kind == "push":
            self.stopwatch.lap(COMPUTING)
            request["numbers"] |= self.stopwatch.take()
        answer = self._client.ask(kind, want={name: ids.ids for name, ids in wanted.items()}, **request)
        if kind == "push":
            self.stopwatch.lap(EXCHANGING)
        # Only the replies to pushes tell all trainers the same at the same step.
        self.paused = kind == "push" and "pause" in answer.replies[0].numbers
        self._server_steps = answer.replies[0].step
        self._take(answer, served, wanted)

    def _wanted(self, upcoming: Sequence[Feed]) -> dict[str, IdSet]:
        return self._prefetch(upcoming)

    def _take(self, answer: Answer, served: Sequence[str], wanted: Mapping[str, IdSet]) -> None:
        for name in served:
            # What changes is replaced with every reply, so it can be used where it arrived.
            self.scope.put(name, answer.value(name) if name in self.split.changing else answer.value(name).copy())
        self._forget_rows()
        for name, ids in wanted.items():
            self._tables[name].hold(ids, answer.rows(name))

    def _forget_rows(self) -> None:
        for table in self._tables.values():
            table.hold()

    def _join(self, vector: np.ndarray) -> np.ndarray:
        return self._side.ask_one(0, Message("join", tensors={VECTOR: vector})).tensors[VECTOR].copy()

    def _require_finite(self, name: str, value: Any) -> None:
        if not is_finite(value.values if isinstance(value, SelectedRows) else value):
            what = f"the gradient of {source}" if (source := self.split.trainer.main.vars[name].gradient_of) else name
            raise FloatingPointError(
                f"{what} is NaN or infinite at step {self.steps_before + self._server_steps + 1} of the job, in "
                f"batch {self.steps} of trainer {self.rank}, and was not sent: check the data, or lower the "
                "learning rate"
            )
