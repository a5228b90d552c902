"""The Ray actors. Their classes' names are what `ps` and Ray's dashboard show."""

import os
from typing import Any

from threadpoolctl import threadpool_limits

from psfluid.cluster.ray_session import RaySession
from psfluid.cluster.trainer import TrainerLoop
from psfluid.ps.core import Core
from psfluid.ps.job import Job
from psfluid.ps.transport import GrpcConnection, Server, Tls, Token
from psfluid.ps.worker import Source
from psfluid.runtime.place import Place


class ParameterServer:
    """Holds one shard, and serves it over gRPC."""

    def ready(self) -> None:
        """Returns once the actor has been placed."""

    def start(self, job: Job, index: int, session: RaySession, token: Token, tls: Tls | None) -> str:
        """Make the starting values, and return the address."""
        threadpool_limits(1)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray shows every GPU to an actor that asked for none
        core = Core(job, index)
        self._server = Server(core, session.host(), token, tls=tls, max_bytes=core.checker.max_bytes)
        return self._server.address

    def stop(self) -> None:
        self._server.stop()


class Trainer:
    """Runs forward and backward on its share of the data."""

    def ready(self) -> None:
        """Returns once the actor has been placed."""

    def start(
        self,
        job: Job,
        rank: int,
        data: Source,
        place: Place | None,
        addresses: list[str],
        token: Token,
        tls: Tls | None,
        shared_memory: bool,
        threads: int | None,
    ) -> None:
        threadpool_limits(threads)

        def dial(server: int, peer: int) -> GrpcConnection:
            return GrpcConnection(addresses[server], peer, token, shared_memory, tls=tls)

        self._loop = TrainerLoop(job, dial, rank, data, place)

    def call(self, method: str, *arguments: Any) -> Any:
        return getattr(self._loop, method)(*arguments)
