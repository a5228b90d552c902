"""A script's parameter server."""

import secrets
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from threadpoolctl import threadpool_limits

from psfluid.api.distributed.meeting import HELLO, agreed_seed, greeting, host_and_port, job_token
from psfluid.api.distributed.plan import Plan
from psfluid.cluster import transfer
from psfluid.ps.client import Client
from psfluid.ps.core import Core
from psfluid.ps.message import Message
from psfluid.ps.protocol import DRIVER
from psfluid.ps.starting import require_initializers
from psfluid.ps.transport import GrpcConnection, LocalHub, Server

ARRIVAL_SECONDS = 600.0
"""How long after the first trainer the last may come."""

LINGER_SECONDS = 10.0
"""How long a server stays for silent trainers once the job has ended: to save a model, or to learn why it failed."""


def serve(plan: Plan, endpoints: Sequence[str], index: int, given: Mapping[str, Any]) -> None:
    """Be server `index`, with these starting values, until every trainer has left. Raises if one is lost."""
    token, seed = job_token(endpoints), plan.job.seed or secrets.randbits(63)
    if index:  # all take the first server's seed
        with GrpcConnection(endpoints[0], DRIVER - index, token, shared_memory=False) as first:
            first.send(Message(HELLO))
            seed = agreed_seed(first.receive(), plan.outline, endpoints[0])
    job = replace(plan.job, seed=seed, given=frozenset(given))
    require_initializers(job)
    core = Core(job, index)
    hubs = [LocalHub(core if server == index else _Elsewhere()) for server in range(len(endpoints))]
    transfer.load(Client(job, lambda server, peer: hubs[server].connect(peer), DRIVER), given)

    host, port = host_and_port(endpoints[index])
    service = _Host(core, greeting(seed, plan.outline))
    with threadpool_limits(1):
        server = Server(service, host, token, port=port, max_bytes=core.checker.max_bytes)
        try:
            while not service.is_over():
                service.hung_up.wait(1)
                service.hung_up.clear()
        finally:
            server.stop()


class _Elsewhere:
    """Stands for another server, which loads its own part."""

    def handle(self, peer: int, message: Message) -> Iterator[tuple[int, Message]]:
        yield peer, Message("loaded")

    def lost(self, peer: int) -> Iterable[tuple[int, Message]]:
        return ()


class _Host:
    """The core, and what a driver would otherwise do: greet roles, and watch them come and go."""

    def __init__(self, core: Core, greeting: Message) -> None:
        self._core, self._greeting = core, greeting
        self.hung_up = threading.Event()
        self._connected: set[int] = set()
        self._awaited = frozenset(core.present)
        self._lost: list[tuple[int, float]] = []  # who, and when
        self._first_came: float | None = None
        self._last_heard = time.monotonic()

    def handle(self, peer: int, message: Message) -> Iterable[tuple[int, Message]]:
        self._connected.add(peer)
        self._last_heard = time.monotonic()
        if peer in self._awaited:
            self._awaited -= {peer}
            self._first_came = self._first_came or self._last_heard
        return [(peer, self._greeting)] if message.kind == HELLO else self._core.handle(peer, message)

    def lost(self, peer: int) -> Iterable[tuple[int, Message]]:
        self._connected.discard(peer)
        if peer in self._core.present:
            self._lost.append((peer, time.monotonic()))
        self.hung_up.set()
        return self._core.lost(peer)

    def is_over(self) -> bool:
        """Whether the job has ended well. Raises if it cannot."""
        now = time.monotonic()
        for rank, when in self._lost[:1]:
            if not self._connected or now - when > LINGER_SECONDS:
                raise ConnectionError(f"trainer {rank} is gone, so the job cannot go on")
        if self._awaited and now - (self._first_came or now) > ARRIVAL_SECONDS:
            missing = ", ".join(map(str, sorted(self._awaited)))
            raise TimeoutError(f"trainer {missing} has not come within {ARRIVAL_SECONDS:g} seconds of the first")
        return not self._core.present and (not self._connected or now - self._last_heard > LINGER_SECONDS)
