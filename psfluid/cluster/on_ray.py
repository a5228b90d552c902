"""A job's servers and trainers as Ray actors."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numba
import ray

from psfluid.cluster.actors import ParameterServer, Trainer
from psfluid.cluster.cluster import POLL_SECONDS
from psfluid.cluster.ray_session import RaySession, ray_session
from psfluid.ir.devices import devices_of
from psfluid.ps.job import Job
from psfluid.ps.message import Connection
from psfluid.ps.transport import GrpcConnection, Tls, Token
from psfluid.ps.worker import Source
from psfluid.runtime.place import CPUPlace, CUDAPlace, Place

PLACEMENT_SECONDS = 300.0


@contextmanager
def ray_cluster(
    job: Job, data: Source, place: Place | None, address: str | None, shared_memory: bool, tls: Tls | None = None
) -> Iterator["RayCluster"]:
    """Start the actors, and see that none outlives the `with`."""
    if tls := tls or Tls.from_environment():
        tls.check()
    with ray_session(address, job.shape.trainers + job.shape.servers) as session:
        cluster = RayCluster(session, shared_memory, tls)
        try:
            cluster.start(job, data, place)
            yield cluster
            cluster.stop()
        finally:
            cluster.kill()


class RayCluster:
    """Ray starts the processes and carries the driver's few calls. Tensors travel over gRPC."""

    def __init__(self, session: RaySession, shared_memory: bool, tls: Tls | None) -> None:
        self._session, self._shared_memory, self._tls = session, shared_memory, tls
        self._token = Token(os.environ.get("PSFLUID_TOKEN") or secrets.token_urlsafe(32))
        self._servers: dict[str, Any] = {}
        self._trainers: dict[str, Any] = {}

    def start(self, job: Job, data: Source, place: Place | None) -> None:
        options = {"num_cpus": 1, "runtime_env": self._session.runtime_env}
        server: Any = ray.remote(ParameterServer).options(**options, scheduling_strategy="SPREAD")
        trainer: Any = ray.remote(Trainer).options(**options, num_gpus=_gpus_of_each_trainer(job, place))
        self._servers.update({f"server {index}": server.remote() for index in range(job.shape.servers)})
        self._trainers.update({f"trainer {rank}": trainer.remote() for rank in range(job.shape.trainers)})
        await_placement(self._servers | self._trainers)
        shared = ray.put(job)
        self._addresses = _gather(
            self._servers, lambda i, actor: actor.start.remote(shared, i, self._session, self._token, self._tls)
        )
        # On its own cluster a job has the machine. On another, Ray has set each actor's threads by its CPUs.
        threads = (
            max(1, numba.config.NUMBA_DEFAULT_NUM_THREADS // job.shape.trainers) if self._session.embedded else None
        )
        settings = ray.put(data), place, self._addresses, self._token, self._tls, self._shared_memory, threads
        _gather(self._trainers, lambda rank, actor: actor.start.remote(shared, rank, *settings))

    def dial(self, server: int, peer: int) -> Connection:
        return GrpcConnection(self._addresses[server], peer, self._token, self._shared_memory, tls=self._tls)

    def call(self, method: str, *arguments: Any, poll: Callable[[], None] = lambda: None) -> list[Any]:
        return _gather(self._trainers, lambda _, actor: actor.call.remote(method, *arguments), poll)

    def stop(self) -> None:
        """Let every actor end of its own accord."""
        _gather(self._servers, lambda _, actor: actor.stop.remote())
        ends = [actor.__ray_terminate__.remote() for actor in (self._servers | self._trainers).values()]
        ray.wait(ends, num_returns=len(ends), timeout=5)

    def kill(self) -> None:
        for actor in (self._trainers | self._servers).values():
            with suppress(ray.exceptions.RayError):
                ray.kill(actor)


def _gpus_of_each_trainer(job: Job, place: Place | None) -> int:
    """A trainer numbers its own GPUs from 0, so it takes one more than the highest number that the job names."""
    places = map((place or CPUPlace()).named, ["", *devices_of(job.split.trainer)])
    each = max((found.device_id + 1 for found in places if isinstance(found, CUDAPlace)), default=0)
    room = sum(int(node["Resources"].get("GPU", 0)) // each for node in ray.nodes() if node["Alive"]) if each else 0
    if each and room < job.shape.trainers:
        raise ValueError(
            f"each of {job.shape.trainers} trainer(s) needs {each} GPU(s) of its own, up to gpu:{each - 1}, and the Ray "
            f"cluster's {ray.cluster_resources().get('GPU', 0):g} GPU(s) are enough for {room}"
        )
    return each


def await_placement(actors: dict[str, Any]) -> None:
    """Wait until Ray has found room for every actor."""
    deadline = time.monotonic() + PLACEMENT_SECONDS

    def check() -> None:
        if time.monotonic() > deadline:
            free, total = (view().get("CPU", 0) for view in (ray.available_resources, ray.cluster_resources))
            gpus = f", and {ray.available_resources().get('GPU', 0):g} free GPUs" * ("GPU" in ray.cluster_resources())
            raise TimeoutError(
                f"the job needs {len(actors)} CPUs, and the Ray cluster has {total:g}, {free:g} of them free{gpus}"
            )

    _gather(actors, lambda _, actor: actor.ready.remote(), check)


def _gather(
    actors: dict[str, Any], call: Callable[[int, Any], Any], poll: Callable[[], None] = lambda: None
) -> list[Any]:
    """Each actor's result. The first failure is raised at once, under the name of the actor."""
    names = {call(index, actor): name for index, (name, actor) in enumerate(actors.items())}
    results, pending = {}, list(names)
    while pending:
        done, pending = ray.wait(pending, timeout=POLL_SECONDS)
        for reference in done:
            try:
                results[reference] = ray.get(reference)
            except ray.exceptions.RayTaskError as failure:
                # The user's own exception, so that it is caught as it would be in one process.
                error = failure.cause
                error.add_note(f"It was raised in {names[reference]}:\n{failure}")
                raise error from None
            except ray.exceptions.RayActorError as failure:
                raise ConnectionError(f"{names[reference]} died") from failure
        poll()
    return [results[reference] for reference in names]
