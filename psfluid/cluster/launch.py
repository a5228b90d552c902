"""Starting the roles of a Fluid cluster script on Ray, each as the child process of an actor."""

import os
import queue
import random
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import IO, Any

import numba
import ray

from psfluid.cluster.cluster import POLL_SECONDS
from psfluid.cluster.on_ray import await_placement
from psfluid.cluster.placement import Placement
from psfluid.cluster.preflight import admit
from psfluid.cluster.ray_session import LOOPBACK, RaySession, ray_session
from psfluid.ps.job import Shape

LAST_WORDS_SECONDS = 3.0  # for the other roles, once one has failed
SERVERS_EXIT_SECONDS = 15.0  # once all trainers have ended well

_PORTS = range(20000, 32000)  # above Ray's workers', and below those that the system gives to outgoing connections
_FORWARDED = ("PADDLE_", "FLAGS_", "PSFLUID_", "CPU_NUM", "NUM_THREADS")  # to roles on other hosts
_BACKLOG_LINES = 10_000

# A role's whole process group ends when the pipe from its actor closes, however the actor ends.
_TETHERED = 'exec 3<&0 </dev/null; ( (read _ <&3; kill -KILL 0) >/dev/null 2>&1 & ); exec "$@" 3<&-'


@dataclass(frozen=True)
class Command:
    """What every role runs, and where it was asked for."""

    arguments: Sequence[str]  # Python's
    adapt: Callable[[Mapping[str, str]], Mapping[str, str]]  # makes a role's environment, on its own host
    folder: str
    hostname: str
    environment: Mapping[str, str]


class ScriptRole:
    """The actor that runs one role."""

    def ready(self) -> None:
        """Returns once the actor has been placed."""

    def host(self, session: RaySession) -> str:
        return session.host()

    def is_free(self, host: str, port: int) -> bool:
        with suppress(OSError), socket.create_server((host, port)):
            return True
        return False

    def start(self, command: Command, variables: Mapping[str, str]) -> None:
        if not os.path.isdir(command.folder):
            raise FileNotFoundError(f"{socket.gethostname()} lacks {command.folder}: every node must have that folder")
        base = command.environment
        if command.hostname != socket.gethostname():
            base = {**os.environ, **{name: value for name, value in base.items() if name.startswith(_FORWARDED)}}
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _TETHERED, "sh", sys.executable, *command.arguments],
            cwd=command.folder,
            env={**command.adapt(base), **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self._lines: queue.Queue[tuple[str, bytes]] = queue.Queue(_BACKLOG_LINES)
        self._relays = [
            threading.Thread(target=self._relay, args=(stream, getattr(self._process, stream)), daemon=True)
            for stream in ("stdout", "stderr")
        ]
        for relay in self._relays:
            relay.start()

    def news(self) -> tuple[list[tuple[str, bytes]], int | None]:
        """The lines that the role has printed since the last call, by stream, and its exit status if it has ended."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(POLL_SECONDS if self._lines.empty() else 0)
        status = self._process.returncode
        if status is not None:
            self.kill()
            for relay in self._relays:
                relay.join(POLL_SECONDS)
        lines = [self._lines.get() for _ in range(self._lines.qsize())]
        return lines, None if lines else status

    def kill(self) -> None:
        """End the role, and all that it has started."""
        if (process := getattr(self, "_process", None)) and not process.stdin.closed:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.stdin.close()
            process.wait()

    def _relay(self, stream: str, pipe: IO[bytes]) -> None:
        for line in pipe:
            self._lines.put((stream, line))


def launch(
    arguments: Sequence[str],
    trainers: int,
    pservers: int,
    address: str | None = None,
    adapt: Callable[[Mapping[str, str]], Mapping[str, str]] = dict,
) -> int:
    """Run Python with `arguments` as each role, and return the exit status of the first that fails, or 0."""
    Shape(trainers, pservers)  # checks the counts
    command = Command(arguments, adapt, os.getcwd(), socket.gethostname(), dict(os.environ))
    common = {"PYTHONUNBUFFERED": "1", "PSFLUID_TOKEN": os.environ.get("PSFLUID_TOKEN") or secrets.token_urlsafe(32)}
    with ray_session(address, trainers + pservers) as session, closing(Placement(pservers, trainers)) as placement:
        if not session.embedded:
            admit(placement)
        if session.embedded and "OMP_NUM_THREADS" not in command.environment:
            common["OMP_NUM_THREADS"] = str(max(1, numba.config.NUMBA_DEFAULT_NUM_THREADS // trainers))
        role: Any = ray.remote(ScriptRole)
        servers = [role.options(**placement.options(index)).remote() for index in range(pservers)]
        workers = [role.options(**placement.options(pservers + rank)).remote() for rank in range(trainers)]
        actors = {f"server {i}": actor for i, actor in enumerate(servers)}
        actors |= {f"trainer {i}": actor for i, actor in enumerate(workers)}
        try:
            await_placement(actors)
            hosts = ray.get([actor.host.remote(session) for actor in actors.values()])
            variables = role_variables(_endpoints(servers, hosts[:pservers]), hosts[pservers:])
            starts = zip(actors.values(), variables, strict=True)
            ray.get([actor.start.remote(command, common | own) for actor, own in starts])
            return _follow(actors)
        finally:
            ray.wait([actor.kill.remote() for actor in actors.values()], num_returns=len(actors), timeout=5)
            for actor in actors.values():
                ray.kill(actor)


def role_variables(servers: Sequence[tuple[str, int]], trainer_hosts: Sequence[str]) -> list[dict[str, str]]:
    """The environment of each server and then of each trainer, under all the names that scripts read."""
    first_port = servers[0][1]
    # Trainers listen nowhere, but scripts count their endpoints.
    trainers = [(host, first_port + len(servers) + rank) for rank, host in enumerate(trainer_hosts)]
    server_list, trainer_list = (",".join(f"{host}:{port}" for host, port in group) for group in (servers, trainers))

    def variables(role: str, index: int, host: str, port: int) -> dict[str, str]:
        values = {
            "TRAINING_ROLE PADDLE_TRAINING_ROLE": role,
            "PADDLE_TRAINER_ID": index if role == "TRAINER" else 0,
            "PADDLE_PSERVER_ID": index if role == "PSERVER" else 0,
            "PADDLE_TRAINERS_NUM PADDLE_TRAINERS": len(trainers),
            "PADDLE_PSERVERS_NUM PADDLE_PSERVER_NUMS": len(servers),
            "PADDLE_PSERVERS_IP_PORT_LIST PADDLE_PSERVER_ENDPOINTS": server_list,
            "PADDLE_PSERVERS PADDLE_PSERVER_IPS": ",".join(host for host, _ in servers),
            "PADDLE_PORT PADDLE_PSERVER_PORT": port if role == "PSERVER" else first_port,
            "POD_IP PADDLE_CURRENT_IP": host,
            "PADDLE_CURRENT_ENDPOINT": f"{host}:{port}",
            "PADDLE_TRAINER_ENDPOINTS": trainer_list,
            "PADDLE_TRAINER_IPS": ",".join(trainer_hosts),
            "PADDLE_IS_LOCAL": 0,
        }
        return {name: str(value) for names, value in values.items() for name in names.split()}

    groups = {"PSERVER": servers, "TRAINER": trainers}
    return [variables(role, i, *endpoint) for role, group in groups.items() for i, endpoint in enumerate(group)]


def _endpoints(servers: Sequence[Any], hosts: Sequence[str]) -> list[tuple[str, int]]:
    """One port for all, as scripts that read PADDLE_PSERVERS need, except where servers share an outward address."""
    hosts = [f"127.0.{n // 256}.{n % 256}" if host == LOOPBACK else host for n, host in enumerate(hosts, 1)]
    for port in random.sample(_PORTS, 100):
        endpoints = [(host, port + hosts[:index].count(host)) for index, host in enumerate(hosts)]
        if all(ray.get([actor.is_free.remote(*endpoint) for actor, endpoint in zip(servers, endpoints, strict=True)])):
            return endpoints
    raise OSError(f"no port is free on all of {', '.join(hosts)}")


def _follow(actors: Mapping[str, Any]) -> int:
    """Relay the roles' output until the job is over."""
    running = {actor.news.remote(): name for name, actor in actors.items()}
    failure, deadline = 0, float("inf")
    while running and time.monotonic() < deadline:
        for reference in ray.wait(list(running), timeout=POLL_SECONDS)[0]:
            name = running.pop(reference)
            try:
                lines, status = ray.get(reference)
            except ray.exceptions.RayActorError:
                lines, status = [("stderr", b"its Ray actor died")], 1
            for stream, line in lines:
                output = getattr(sys, stream).buffer
                output.write(b"[%s] %s\n" % (name.encode(), line.removesuffix(b"\n")))
                output.flush()
            if status is None:
                running[actors[name].news.remote()] = name
            elif status and not failure:
                failure, deadline = status if status > 0 else 128 - status, time.monotonic() + LAST_WORDS_SECONDS
                print(f"psfluid: {name} failed with status {failure}", file=sys.stderr, flush=True)
        # Servers wait for ever for trainers that ended without ever calling on them.
        if not any(name.startswith("trainer") for name in running.values()):
            deadline = min(deadline, time.monotonic() + SERVERS_EXIT_SECONDS)
    if running and not failure:
        print(f"psfluid: all trainers have ended, so stopping {', '.join(running.values())}", file=sys.stderr)
    return failure
