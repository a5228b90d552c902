"""The server's logic: requests in, replies out. It has no sockets, threads or clocks; see `protocol` for its verbs."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from psfluid.ir.tensors import SelectedRows
from psfluid.ir.types import Kind
from psfluid.passes.split import Merge
from psfluid.ps import merging
from psfluid.ps.checking import Checker, Turn
from psfluid.ps.job import Job
from psfluid.ps.message import Message
from psfluid.ps.meter import Meter
from psfluid.ps.phases import Tally
from psfluid.ps.protocol import (
    COUNT,
    DRIVER,
    EARLIER,
    IDS,
    NUMBER,
    ROWS,
    SIDE_LINE,
    VALUE,
    VECTOR,
    WANT,
    outside,
    under,
)
from psfluid.ps.rounding import ROUNDED, narrowed, widened
from psfluid.ps.rules import Apply, Effect, Part, Release
from psfluid.ps.saving import Order, Saver
from psfluid.ps.shard import Shard

Replies = Iterator[tuple[int, Message]]


class Core:
    """One server of a job.

    Training goes in stretches. Every trainer takes part in each until it rests, and when all rest the state is one
    consistent cut: that is when epochs end, and when the driver evaluates and saves.
    """

    def __init__(self, job: Job, index: int, threaded: bool = True, clock: Callable[[], float] | None = None) -> None:
        """Unless `threaded`, not even a checkpoint is written by a thread, but by calls of `saver.advance`.

        `clock` decides nothing: it only times how long pushes are held.
        """
        self._tally = Tally(clock)
        self.job, self.shard, self.rule = job, Shard(job, index), job.shape.rule()
        self.checker, self.saver = Checker(self.shard), Saver(self.shard, threaded)
        self._meter = Meter(self.shard)
        self.step, self.examples, self._fetches = 0, 0, 0
        self.present = set(range(job.shape.trainers))  # the trainers that have not left for good
        self.rule.start(self.present)
        self._losses: list[float] | None = None  # kept only for a driver that collects them
        self._pause_at = math.inf
        self._failure: Message | None = None
        self._clocks = dict.fromkeys(self.present, 0)
        self._pushes: dict[int, Message] = {}
        self._answers: dict[int, Message] = {}  # to each trainer's last push, less the tensors
        self._joins: dict[int, np.ndarray] = {}
        self._resting: set[int] = set()
        self._effects: deque[Effect] = deque()
        # An update that has stopped for norms, and the trainers whose totals it still awaits.
        self._update: Generator[np.ndarray, np.ndarray, None] | None = None
        self._owing: set[int] = set()
        self._norms: np.ndarray | None = None
        self._served = [name for name in job.split.served if name not in self.shard.elsewhere]
        self._changing = [name for name in self._served if name in job.split.changing]

    def handle(self, peer: int, message: Message) -> Replies:
        if self._failure and peer != DRIVER:
            return iter([(peer, self._failure)])
        is_repeat = message.kind == "push" and self._is_last_push(peer, message.step)
        turn = Turn(message.step, False, None, None) if is_repeat else self._turn(peer % SIDE_LINE)
        arrived, message = message, widened(message, self.job.rounded) if ROUNDED in message.numbers else message
        earlier = None
        if message.kind == "push" and EARLIER + "weight" in message.numbers and self.job.pairs:
            earlier, message = _unpaired(message)
        try:
            if earlier and not is_repeat:
                self.checker.check(peer, earlier, turn)
                turn = turn._replace(clock=message.step)
            self.checker.check(peer, message, turn)
        except ValueError as problem:
            return iter([(peer, Message("error", error=f"the server refused a request: {problem}"))])
        self._meter.moved("received", arrived)
        if is_repeat:
            return self._on_repeat(peer, message)
        return self._on_pair(peer, earlier, message) if earlier else getattr(self, f"_on_{message.kind}")(peer, message)

    def lost(self, peer: int) -> Replies:
        if peer == DRIVER:  # no one is left to write the manifest
            self.saver.cancel()
        if peer in self.present and not self._failure:
            self._failure = Message("gone", error=f"trainer {peer} is gone")
            waiting = [*self._pushes, *self._resting, *(rank + SIDE_LINE for rank in self._joins)]
            yield from ((other, self._failure) for other in waiting)

    def _is_last_push(self, peer: int, number: int) -> bool:
        return peer in self.present and peer not in self._resting and 0 <= number == self._clocks[peer] - 1

    def _turn(self, rank: int) -> Turn:
        return Turn(
            self._clocks[rank] if rank in self.present else None,
            rank in self._pushes or rank in self._resting or rank in self._joins,
            self._norms if rank in self._owing else None,
            next(iter(self._joins.values()), None),
        )

    def _on_begin(self, peer: int, message: Message) -> Replies:
        self._fetches += 1
        self._meter.served(peer, self.step)
        yield peer, self._parameters(self._served, message)

    def _on_pull(self, peer: int, message: Message) -> Replies:
        yield peer, self._parameters((), message)

    def _on_push(self, rank: int, message: Message) -> Replies:
        if self.job.exchanges_norms:  # the reply with norms ends the life of the request's tensors
            message = replace(message, tensors={name: tensor.copy() for name, tensor in message.tensors.items()})
        self._pushes[rank] = message
        self._tally.pushed(rank, message.numbers)
        self._clocks[rank] += 1
        self._effects.extend(self.rule.push(rank))
        return self._proceed()

    def _on_pair(self, rank: int, earlier: Message, later: Message) -> Replies:
        """The rule of a job that pairs applies each push at once, so it need not hear of one that wants no answer."""
        self._pushes[rank] = earlier
        self._clocks[rank] += 1
        self._effects.append(Apply((rank,)))
        yield from self._proceed()
        yield from self._on_push(rank, later)

    def _on_repeat(self, rank: int, message: Message) -> Replies:
        """A push that has come before changes nothing. If its answer is still to come, that one serves for both."""
        if rank in self._owing and self._norms is not None:
            yield rank, Message("norms", tensors={VECTOR: self._norms})
        elif rank not in self._pushes:  # it must pause just as it was told to, since the other trainers do
            yield rank, replace(self._answers[rank], tensors=self._parameters(self._changing, message).tensors)

    def _on_totals(self, rank: int, message: Message) -> Replies:
        self._owing.discard(rank)
        return self._proceed(message.tensors[VECTOR])

    def _on_join(self, peer: int, message: Message) -> Replies:
        self._joins[peer % SIDE_LINE] = message.tensors[VECTOR]
        return self._proceed()

    def _on_rest(self, rank: int, message: Message) -> Replies:
        self._resting.add(rank)
        self._effects.extend(self.rule.leave(rank))
        return self._proceed()

    def _on_leave(self, rank: int, message: Message) -> Replies:
        self.present.discard(rank)
        self._effects.extend(self.rule.leave(rank))
        yield rank, Message("left")
        yield from self._proceed()

    def _on_load(self, peer: int, message: Message) -> Replies:
        for name in self.shard.types if message.numbers else ():
            if numbers := under(name + NUMBER, message.numbers):
                self.shard.resume(name, numbers)
        for name, values in under(VALUE, message.tensors).items():
            self.shard.write(name, message.tensors.get(IDS + name), values)
        yield peer, Message("loaded")

    def _on_dump(self, peer: int, message: Message) -> Replies:
        """Each number names some state, and gives the row to start a chunk at, or -1 for the whole part."""
        tensors = {}
        for name, start in message.numbers.items():
            if start < 0:
                tensors[VALUE + name] = self.shard.state[name]
            else:
                tensors[IDS + name], tensors[VALUE + name] = self.shard.chunk(name, int(start))
        yield peer, Message("state", self.step, tensors=tensors)

    def _on_save(self, peer: int, message: Message) -> Replies:
        yield peer, self.saver.handle(Order(int(message.numbers["order"])), int(message.numbers["save"]))

    def _on_status(self, peer: int, message: Message) -> Replies:
        self._pause_at = message.numbers.get("pause_at", self._pause_at)
        losses, self._losses = self._losses or [], []
        rows = {ROWS + name: len(self.shard.state[name]) for name in self.job.split.by_row if name in self.shard.state}
        for name, ledger in self.shard.ledgers.items():
            rows[ROWS + name] = len(ledger)
            rows |= {name + NUMBER + key: number for key, number in ledger.numbers.items()}
            rows |= {name + COUNT + key: count for key, count in ledger.counts.items()}
        awaited = self._owing or self.rule.active - self._pushes.keys() - self._joins.keys()
        tensors = {"losses": np.array(losses, np.float64), "awaited": np.array(sorted(awaited), np.int64)}
        numbers = {
            "examples": self.examples,
            "fetches": self._fetches,
            **rows,
            **self._tally.seconds,
            **self._meter.take(),
        }
        yield peer, Message("status", self.step, numbers, tensors)

    def _proceed(self, totals: Any = None) -> Replies:
        """Carry out all that can be, in order."""
        while not self._owing and (self._update or self._effects):
            effect = self._effects[0]
            if isinstance(effect, Apply):
                yield from self._apply(effect, totals)
            else:
                self._effects.popleft()
                yield from self._release(effect)
        if self._joins and self._joins.keys() >= self.rule.active:
            joins, self._joins = self._joins, {}
            reply = Message("joined", tensors={VECTOR: np.sum([joins[rank] for rank in sorted(joins)], axis=0)})
            yield from ((rank + SIDE_LINE, reply) for rank in joins)
        if self._resting and self._resting >= self.present:
            resting, self._resting = self._resting, set()
            self.rule.start(self.present)
            yield from ((rank, Message("rested", self.step)) for rank in sorted(resting))

    def _release(self, effect: Release) -> Replies:
        for rank in effect.ranks:
            push = self._pushes.pop(rank)
            self._tally.answered(rank)
            answer = self._parameters(self._changing, push)
            self._answers[rank] = Message(answer.kind, answer.step, answer.numbers)
            self._meter.served(rank, self.step)
            yield rank, answer

    def _apply(self, effect: Apply, totals: Any) -> Replies:
        pushes = [self._pushes[rank] for rank in effect.ranks]
        if self._update is None:
            self._update, totals = self.shard.update(effect.part, partial(self._merged, effect.part, pushes)), None
        try:
            norms = self._update.send(totals)
        except StopIteration:
            self._update = None
            self._effects.popleft()
            if effect.part is not Part.TABLES:
                self._meter.applied(effect.ranks, self.step)
                self._count(pushes)
        except Exception as error:  # the state may be half updated
            self._failure = Message("error", error=f"a server's update failed: {error}")
            raise
        else:
            self._owing, self._norms = set(effect.ranks), norms
            yield from ((rank, Message("norms", tensors={VECTOR: norms})) for rank in effect.ranks)

    def _merged(self, part: Part, pushes: list[Message], name: str) -> Any:
        if name in self.shard.elsewhere:
            return np.empty(0, self.shard.types[name].dtype)
        values: list[Any] = [push.tensors[VALUE + name] for push in pushes]
        if (type := self.shard.types[name]).kind is Kind.ROWS:
            ids = (push.tensors[IDS + name] for push in pushes)
            values = [SelectedRows(rows, value, type.shape[0], True) for rows, value in zip(ids, values, strict=True)]
        merge = self.job.split.pushed[name]
        value = merging.blended(name, merge, values, [push.numbers["weight"] for push in pushes])
        # The pushes that tables take one by one are to add up to the step's gradient, as those of a sum already do.
        is_share = part is Part.TABLES and merge is Merge.MEAN
        return merging.scaled(value, 1 / len(self.rule.active)) if is_share else value

    def _count(self, pushes: list[Message]) -> None:
        if "losses" in pushes[0].tensors:  # each trainer has taken steps of its own
            losses = [loss for push in pushes for loss in push.tensors["losses"].tolist()]
        else:
            factors = merging.factors(self.job.split.loss_merge, [push.numbers["weight"] for push in pushes])
            loss = sum(factor * push.numbers["loss"] for factor, push in zip(factors, pushes, strict=True) if factor)
            is_empty = not any(push.numbers["weight"] and push.numbers["examples"] for push in pushes)
            losses = [0.0 if is_empty and math.isnan(loss) else loss]  # the mean of nothing is NaN
        self.step += len(losses)
        self.examples += int(sum(push.numbers["examples"] for push in pushes))
        if self._losses is not None:
            self._losses += losses

    def _parameters(self, names: Any, request: Message) -> Message:
        tensors = {VALUE + name: self.shard.state[name] for name in names}
        tensors.update({ROWS + name: self.shard.read(name, ids) for name, ids in under(WANT, request.tensors).items()})
        numbers = {"pause": 1} if self.step >= self._pause_at else {}
        reply = Message("parameters", self.step, numbers, tensors, lends=True)
        return self._meter.moved("sent", narrowed(reply, self.job.rounded) if ROUNDED in request.numbers else reply)


def _unpaired(pair: Message) -> tuple[Message, Message]:
    return (
        Message("push", pair.step - 1, under(EARLIER, pair.numbers), under(EARLIER, pair.tensors)),
        Message("push", pair.step, outside(EARLIER, pair.numbers), outside(EARLIER, pair.tensors)),
    )
