"""A whole cluster in the caller's thread: no Ray, no sockets, and a debugger steps through all of it."""

import contextvars
import time
from collections.abc import Callable
from typing import Any

from greenlet import getcurrent, greenlet

from psfluid.cluster.cluster import POLL_SECONDS
from psfluid.cluster.trainer import TrainerLoop
from psfluid.ps.core import Core
from psfluid.ps.job import Job
from psfluid.ps.message import Connection
from psfluid.ps.transport.local import LocalHub
from psfluid.ps.worker import Source
from psfluid.runtime.place import Place


class LocalCluster:
    """Trainers are coroutines that take turns in rank order: each runs until it has sent a push or must wait."""

    def __init__(self, data: Source, place: Place | None) -> None:
        self._data, self._place = data, place

    def start(self, job: Job) -> None:
        self._hubs = [LocalHub(Core(job, index), _give_way) for index in range(job.shape.servers)]
        # Unless trainers give way between batches, in async mode the first would finish before the second began.
        self._trainers = [
            TrainerLoop(job, self.dial, rank, self._data, self._place, _give_way) for rank in range(job.shape.trainers)
        ]

    def blame(self, error: Exception) -> str:
        return str(error)

    def dial(self, server: int, peer: int) -> Connection:
        return self._hubs[server].connect(peer)

    def call(self, method: str, *arguments: Any, poll: Callable[[], None] = lambda: None) -> list[Any]:
        results: list[Any] = [None] * len(self._trainers)

        def task(rank: int) -> greenlet:
            def run() -> None:
                results[rank] = getattr(self._trainers[rank], method)(*arguments)

            coroutine = greenlet(run)
            coroutine.gr_context = contextvars.copy_context()  # such as the caller's np.errstate
            return coroutine

        tasks, next_poll = list(map(task, range(len(results)))), 0.0
        try:
            while tasks := [task for task in tasks if not task.dead]:
                for running in tasks:
                    running.switch()
                if time.monotonic() >= next_poll:
                    poll()
                    next_poll = time.monotonic() + POLL_SECONDS
        finally:
            for running in filter(None, tasks):  # those that have started and not ended
                running.throw()
        return results


def _give_way() -> None:
    if scheduler := getcurrent().parent:
        scheduler.switch()
    else:
        raise RuntimeError("the driver would wait for ever for a local server")
