"""A job's connection to Ray: the cluster that the caller names or has joined, else an embedded one."""

import logging
import os
import signal
import sys
import sysconfig
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from psfluid.cluster.environment import environment

if TYPE_CHECKING:
    from ray.job_config import JobConfig

LOOPBACK = "127.0.0.1"
_SET_BY_RAY = ("PYTHONBREAKPOINT", "RAY_CLIENT_MODE")  # on import or on connecting, and never put back


@dataclass(frozen=True)
class RaySession:
    """What a job needs to know about its cluster. It can be passed to an actor."""

    embedded: bool
    """Whether this session started the cluster."""

    runtime_env: dict[str, Any]
    """For each actor's `options`. Empty on an embedded cluster, whose ready workers an actor would otherwise forgo."""

    def host(self) -> str:
        """The address that the calling actor should bind: loopback, unless the cluster spans hosts.

        Ask once all of the job's actors are placed, since a cluster may grow to hold them.
        """
        import ray

        if self.embedded or sum(node["Alive"] for node in ray.nodes()) == 1:
            return LOOPBACK
        return ray.util.get_node_ip_address()


@contextmanager
def ray_session(address: str | None, actors: int, env: Mapping[str, str] | None = None) -> Iterator[RaySession]:
    """Be connected to a Ray cluster for the length of a job, and leave things as they were found.

    The cluster is the one that this process has joined, else the one at `address` or RAY_ADDRESS, else an embedded one
    with room for `actors` one-CPU actors. An actor given the session's `runtime_env` starts with the variables `env`.
    """
    env = dict(env or {})
    target = address or os.environ.get("RAY_ADDRESS") or "local"  # Ray's word for a new cluster
    with ExitStack() as stack:
        stack.enter_context(environment({name: os.environ.get(name) for name in _SET_BY_RAY}))
        import ray

        embedded = target == "local" and not ray.is_initialized()
        if embedded:
            from psfluid.cluster.embedded_ray import SameImports, embedded_ray

            node = stack.enter_context(embedded_ray(actors, env))
            stack.enter_context(_connection(node.address, SameImports()))
            stack.callback(node.await_output)
        elif ray.is_initialized():
            _require_joined(address)
        else:
            job = ray.job_config.JobConfig(_py_driver_sys_path=_own_import_path()[::-1])  # workers reverse it
            stack.enter_context(_connection(target, job))
        yield RaySession(embedded, runtime_env={"env_vars": env} if env and not embedded else {})


def _own_import_path() -> list[str]:
    """This process's `sys.path` less its Python installation, since a cluster's nodes have their own."""
    installation = tuple(sysconfig.get_path(part) for part in ("stdlib", "purelib", "platlib"))
    return [os.path.abspath(entry) for entry in sys.path if not entry.startswith(installation)]


def _require_joined(address: str | None) -> None:
    """Refuse to run a job on the joined cluster when the caller named another."""
    import ray
    from ray._private.services import canonicalize_bootstrap_address as canonical

    if not address or address == "auto" or "://" in address:
        return
    current = ray.get_runtime_context().gcs_address
    if canonical(address) != canonical(current):
        raise ValueError(
            f"address is {address!r}, but this process has already joined the Ray cluster at {current}: "
            "leave the address out to use that cluster, or call ray.shutdown() first"
        )


@contextmanager
def _connection(address: str, job: "JobConfig") -> Iterator[None]:
    """Be the driver of `job` on the cluster at `address`."""
    import ray

    with _handler_restored(signal.SIGTERM):  # Ray replaces it for good
        try:
            with _interrupt_deferred():
                ray.init(address, job_config=job, logging_level=logging.ERROR)
            yield
        finally:
            with _interrupt_deferred():
                ray.shutdown()


@contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """Hold a first Ctrl-C until the end: a process that Ray left half connected aborts when it next connects."""
    held = False

    def hold(*_: object) -> None:
        nonlocal held
        held = True
        signal.signal(signal.SIGINT, handler)  # a second one gets through

    try:
        with _handler_restored(signal.SIGINT) as handler:
            if handler is not None:
                signal.signal(signal.SIGINT, hold)
            yield
    finally:
        if held:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def _handler_restored(number: signal.Signals) -> Iterator[Any]:
    """Yield the signal's handler and put it back at exit. It is None where it could not be, as off the main thread."""
    handler = signal.getsignal(number) if threading.current_thread() is threading.main_thread() else None
    try:
        yield handler
    finally:
        if handler is not None:
            signal.signal(number, handler)
