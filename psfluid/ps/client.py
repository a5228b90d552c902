"""All the servers of a job, spoken to as one: whole tensors and global ids in, whole tensors and rows out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from psfluid.ir.tensors import SelectedRows
from psfluid.kernels.rows import take_rows
from psfluid.ops.values import plain
from psfluid.ps.cuts import Rows
from psfluid.ps.job import Job
from psfluid.ps.message import Connection, Message, Unwritten
from psfluid.ps.protocol import EARLIER, IDS, ROWS, VALUE, VECTOR, WANT

Dial = Callable[[int, int], Connection]
"""Opens a connection, given a server's index and the peer's number."""


class Answer:
    """The replies to one request. Its tensors may be views, which last until the client's next request."""

    def __init__(self, job: Job, replies: list[Message], routes: Mapping[str, list[Any]]) -> None:
        self._job, self.replies, self._routes = job, replies, routes

    def value(self, name: str) -> np.ndarray:
        cut = self._job.cuts[name]
        return cut.whole([self.replies[server].tensors[VALUE + name] for server in cut.sharers])

    def rows(self, table: str) -> np.ndarray:
        """The rows that were wanted, in the order of their ids."""
        parts = [reply.tensors[ROWS + table] for reply in self.replies]
        if len(parts) == 1:
            return parts[0]
        places = np.empty(sum(map(len, parts)), np.int64)
        places[np.concatenate(self._routes[table])] = np.arange(len(places))
        return take_rows(np.concatenate(parts), places)


class Client:
    """One peer's connections, which open on first use. A request is one round trip to all servers at once."""

    def __init__(self, job: Job, dial: Dial, peer: int) -> None:
        self.job, self._dial, self._peer = job, dial, peer
        self._lines: dict[int, Connection] = {}

    def ask(
        self,
        kind: str,
        values: Mapping[str, Any] | None = None,
        want: Mapping[str, np.ndarray] | None = None,
        numbers: Mapping[str, float] | None = None,
        step: int = 0,
        common: Mapping[str, np.ndarray] | None = None,
        earlier: tuple[Mapping[str, Any], Mapping[str, float]] | None = None,
    ) -> Answer:
        """Send each server its part of `values` and of the ids in `want`, and all of `numbers` and `common`.

        A push may bring the values and numbers of the one before it, as `earlier`.
        """
        tensors = [dict(common or {}) for _ in range(self.job.shape.servers)]
        if earlier:
            for name, value in earlier[0].items():
                self._deal(name, value, tensors)
            tensors = [{EARLIER + name: tensor for name, tensor in part.items()} for part in tensors]
            numbers = {**(numbers or {}), **{EARLIER + name: number for name, number in earlier[1].items()}}
        for name, value in (values or {}).items():
            self._deal(name, value, tensors)
        routes = {table: self._deal_ids(table, WANT, ids, tensors) for table, ids in (want or {}).items()}
        requests = [Message(kind, step, numbers or {}, part, lends=kind == "push") for part in tensors]
        # A server that has stopped for norms holds other pushes back. Taking servers in order, no two hold each other.
        in_turn = kind == "push" and self.job.exchanges_norms and self.job.shape.mode != "sync"
        replies = [self.ask_one(*pair) for pair in enumerate(requests)] if in_turn else self.ask_all(requests)
        while replies[0].kind == "norms":
            totals = np.sum([reply.tensors[VECTOR] for reply in replies], axis=0)
            replies = self.ask_all([Message("totals", tensors={VECTOR: totals})] * len(replies))
        return Answer(self.job, replies, routes)

    def ask_all(self, requests: Sequence[Message]) -> list[Message]:
        for server, request in enumerate(requests):
            self._line(server).send(request)
        return [self._line(server).receive() for server in range(len(requests))]

    def ask_one(self, server: int, request: Message) -> Message:
        self._line(server).send(request)
        return self._line(server).receive()

    def chunks(self, table: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """All (ids, rows) of a table, as views that last until the next."""
        for server in range(self.job.shape.servers):
            start = 0
            while len(ids := (reply := self.ask_one(server, Message("dump", 0, {table: start})).tensors)[IDS + table]):
                start += len(ids)
                yield ids, reply[VALUE + table]

    def close(self) -> None:
        while self._lines:
            self._lines.popitem()[1].close()

    def _line(self, server: int) -> Connection:
        if server not in self._lines:
            self._lines[server] = self._dial(server, self._peer)
        return self._lines[server]

    def _deal(self, name: str, value: Any, tensors: list[dict[str, Any]]) -> None:
        cut = self.job.cuts[name]
        if isinstance(value, SelectedRows) and isinstance(cut, Rows):
            for part, index in zip(tensors, self._deal_ids(name, IDS, value.rows, tensors), strict=True):
                part[VALUE + name] = (
                    value.values if isinstance(index, slice) else Unwritten.rows_of(value.values, index)
                )
        else:
            array = plain(value)
            for server in cut.sharers:
                tensors[server][VALUE + name] = cut.part(array, server)

    def _deal_ids(self, name: str, prefix: str, ids: np.ndarray, tensors: list[dict[str, np.ndarray]]) -> list[Any]:
        cut = self.job.cuts[name]
        assert isinstance(cut, Rows)
        route = cut.route(ids)
        for part, index in zip(tensors, route, strict=True):
            part[prefix + name] = cut.local(ids[index])
        return route
