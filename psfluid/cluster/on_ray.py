"""A job's servers and trainers as Ray actors."""

import os
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

import ray

from psfluid.cluster.actors import ParameterServer, Trainer, Wiring
from psfluid.cluster.cluster import POLL_SECONDS
from psfluid.cluster.placement import PLACEMENT_SECONDS, Placement
from psfluid.cluster.preflight import admit
from psfluid.cluster.pulse import Pulse
from psfluid.cluster.ray_session import RaySession, ray_session
from psfluid.ir.devices import devices_of
from psfluid.kernels.threads import cores
from psfluid.ps.job import Job
from psfluid.ps.message import Connection, Disconnected, TrainerGone
from psfluid.ps.protocol import DRIVER
from psfluid.ps.transport import Token
from psfluid.ps.worker import Source
from psfluid.runtime.place import CPUPlace, CUDAPlace, Place

PLACEMENT_TRIES = 3
RESET_SECONDS = 3.0
"""A survivor that is busy for longer, say in a reader, is replaced too."""


@contextmanager
def ray_cluster(
    job: Job, sources: Sequence[Source], place: Place | None, address: str | None, wiring: Wiring
) -> Iterator["RayCluster"]:
    """A cluster that is yet to start, and trains on the first of `sources`. No actor outlives the `with`."""
    if wiring.tls:
        wiring.tls.check()
    shape, gpus = job.shape, _gpus_of_each_trainer(job, place)
    with (
        ray_session(address, shape.trainers + shape.servers) as session,
        closing(Placement(shape.servers, shape.trainers, gpus)) as placement,
    ):
        if not session.embedded:
            admit(placement, sources, job.checkpoint_dir)
        cluster = RayCluster(session, placement, sources[0], place, wiring)
        try:
            yield cluster
            cluster.stop()
        finally:
            cluster.kill()


class RayCluster:
    """Ray starts the processes and carries the driver's few calls. Tensors travel over gRPC."""

    def __init__(
        self, session: RaySession, placement: Placement, data: Source, place: Place | None, wiring: Wiring
    ) -> None:
        self._placement = placement
        self._session, self._data, self._place, self._wiring = session, data, place, wiring
        self._servers = [f"server {index}" for index in range(placement.servers.count)]
        self._trainers = [f"trainer {rank}" for rank in range(placement.trainers.count)]
        self._roles: dict[type, Any] = {role: ray.remote(role) for role in (ParameterServer, Trainer)}  # sent once
        self._actors: dict[str, Any] = {}
        self._pulses: dict[str, Pulse] = {}
        self._token = Token("")

    def start(self, job: Job) -> None:
        """Survivors are used again, since starting a process takes longer than all the rest."""
        chosen = None if self._token else os.environ.get("PSFLUID_TOKEN")
        self._token = token = Token(chosen or secrets.token_urlsafe(32))  # a new one shuts the last generation out
        self._replace([name for name in self._servers + self._trainers if not self._is_alive(name)])
        self._replace(self._reset(list(self._pulses)))
        self._await_room()
        self._watch({name: actor for name, actor in self._actors.items() if name not in self._pulses})
        shared, session, wiring = ray.put(job), self._session, self._wiring
        count = len(self._servers)
        self._addresses = self._ask(
            self._servers + self._trainers * bool(job.split.tables),
            lambda i, actor: (
                actor.start.remote(shared, i, session, wiring, token) if i < count else actor.warm.remote()
            ),
        )[:count]
        # On its own cluster a job has the machine. On another, Ray has set each actor's threads by its CPUs.
        threads = max(1, cores() // job.shape.trainers) if session.embedded else None
        settings = ray.put(self._data), self._place, self._addresses, wiring, token, threads
        self._ask(self._trainers, lambda rank, actor: actor.start.remote(shared, rank, *settings))

    def blame(self, error: Exception) -> str:
        # Each line pings every third of the silence, so another may have given up that much before the pulse does.
        deadline = time.monotonic() + self._wiring.silence_seconds / 2
        while not (lost := self._lost()) and not isinstance(error, _Died) and time.monotonic() < deadline:
            time.sleep(0.005)
        return f"{' and '.join(lost)} died or froze" if lost else str(error)

    def dial(self, server: int, peer: int) -> Connection:
        return self._wiring.dial(self._addresses[server], peer, self._token)

    def call(self, method: str, *arguments: Any, poll: Callable[[], None] = lambda: None) -> list[Any]:
        return self._ask(self._trainers, lambda _, actor: actor.call.remote(method, *arguments), poll)

    def stop(self) -> None:
        """Let every actor end of its own accord. The job is done, so it no longer matters if one cannot."""
        self._reset([name for name in self._servers if self._is_alive(name)])
        while self._pulses:
            self._pulses.popitem()[1].close()
        ends = [actor.__ray_terminate__.remote() for actor in self._actors.values()]
        ray.wait(ends, num_returns=len(ends), timeout=5)

    def kill(self) -> None:
        for name in reversed(list(self._actors)):
            self._dismiss(name)

    def _spawn(self, name: str) -> Any:
        """Ask Ray for a process, in the slot that is kept for it."""
        role = self._roles[ParameterServer if name in self._servers else Trainer]
        options = self._placement.options((self._servers + self._trainers).index(name))
        return role.options(**options, runtime_env=self._session.runtime_env).remote()

    def _replace(self, names: list[str]) -> None:
        for name in names:
            self._dismiss(name)
            self._actors[name] = self._spawn(name)

    def _dismiss(self, name: str) -> None:
        if name in self._actors:
            with suppress(ray.exceptions.RayError):
                ray.kill(self._actors.pop(name))
        if name in self._pulses:
            self._pulses.pop(name).close()

    def _reset(self, names: list[str]) -> list[str]:
        """Returns those that fail to. The servers hang up, which frees the trainers that wait for them."""
        resets = {name: self._actors[name].reset.remote() for name in names}
        ray.wait(list(resets.values()), num_returns=len(resets), timeout=RESET_SECONDS)
        return [name for name, reset in resets.items() if not _has_succeeded(reset)]

    def _await_room(self) -> None:
        """Ray may send a replacement to a node whose death it has yet to notice, and that is no new fault."""
        for _ in range(PLACEMENT_TRIES - 1):
            with suppress(_Died):
                return await_placement(self._actors, self._require_pulses)
            self._require_pulses()
            self._replace([name for name in self._actors if name not in self._pulses])
        return await_placement(self._actors, self._require_pulses)

    def _watch(self, new: dict[str, Any]) -> None:
        session, wiring, token = self._session, replace(self._wiring, shared_memory=False), self._token
        deadline = time.monotonic() + PLACEMENT_SECONDS

        def check() -> None:
            if time.monotonic() > deadline:
                raise _Died(f"{' or '.join(new)} froze while starting")

        addresses = _gather(new, lambda _, actor: actor.offer_pulse.remote(session, wiring, token), check)
        for (name, actor), address in zip(new.items(), addresses, strict=True):
            try:
                self._pulses[name] = Pulse(wiring.dial(address, DRIVER, token))
            except Disconnected as error:
                if _has_succeeded(actor.ready.remote(), wiring.silence_seconds):  # so a restart would not help
                    raise ConnectionError(f"the driver cannot reach {name}: {error}") from None
                raise _Died(f"{name} died or froze") from error

    def _is_alive(self, name: str) -> bool:
        return name in self._pulses and not self._pulses[name].has_stopped()

    def _lost(self) -> list[str]:
        return sorted(name for name, pulse in self._pulses.items() if pulse.has_stopped())

    def _require_pulses(self) -> None:
        if lost := self._lost():
            raise Disconnected(f"{lost[0]} does not answer")

    def _ask(
        self, names: list[str], call: Callable[[int, Any], Any], poll: Callable[[], None] = lambda: None
    ) -> list[Any]:
        def watch() -> None:
            self._require_pulses()
            poll()

        return _gather({name: self._actors[name] for name in names}, call, watch)


class _Died(Disconnected):
    """The end of a process that it names."""


def _has_succeeded(reference: Any, seconds: float = 0) -> bool:
    try:
        ray.get(reference, timeout=seconds)
    except ray.exceptions.RayError:
        return False
    return True


def _gpus_of_each_trainer(job: Job, place: Place | None) -> int:
    """A trainer numbers its own GPUs from 0, so it takes one more than the highest number that the job names."""
    places = map((place or CPUPlace()).named, ["", *devices_of(job.split.trainer)])
    return max((found.device_id + 1 for found in places if isinstance(found, CUDAPlace)), default=0)


def await_placement(actors: dict[str, Any], poll: Callable[[], None] = lambda: None) -> None:
    """Wait until Ray has found room for every actor."""
    deadline = time.monotonic() + PLACEMENT_SECONDS

    def check() -> None:
        poll()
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
    results, pending, next_poll = {}, list(names), time.monotonic() + POLL_SECONDS
    while pending:
        ray.wait(pending, timeout=max(0, next_poll - time.monotonic()))
        done, pending = ray.wait(pending, num_returns=len(pending), timeout=0)
        for reference in done:
            try:
                results[reference] = ray.get(reference)
            except ray.exceptions.RayTaskError as failure:
                # The user's own exception, so that it is caught as it would be in one process.
                error = failure.cause
                error.add_note(f"It was raised in {names[reference]}:\n{failure}")
                raise error from None
            except ray.exceptions.RayActorError as failure:
                raise _Died(f"{names[reference]} died") from failure
            if isinstance(results[reference], Disconnected | TrainerGone):
                raise results[reference]
        if not pending or time.monotonic() >= next_poll:  # not for each result, since a poll asks every server
            poll()
            next_poll = time.monotonic() + POLL_SECONDS
    return [results[reference] for reference in names]
