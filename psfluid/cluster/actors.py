"""The Ray actors. Their classes' names are what `ps` and Ray's dashboard show."""

import gc
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ray._private.utils import detect_fate_sharing_support_linux, set_kill_on_parent_death_linux

from psfluid.cluster.pulse import Mute
from psfluid.cluster.ray_session import RaySession
from psfluid.cluster.trainer import TrainerLoop
from psfluid.ir.types import VarType
from psfluid.kernels.index import IdSet
from psfluid.kernels.threads import cores, limit_threads
from psfluid.ps.core import Core
from psfluid.ps.job import Job
from psfluid.ps.lending import lent_gradients, lent_parameters
from psfluid.ps.message import Disconnected, Service, TrainerGone
from psfluid.ps.transport import GrpcConnection, Server, Tls, Token
from psfluid.ps.transport.shared_memory import LentArrays, lent_arrays
from psfluid.ps.worker import Source
from psfluid.runtime.place import Place


@dataclass(frozen=True)
class Wiring:
    """How a job's processes are connected."""

    shared_memory: bool
    tls: Tls | None
    silence_seconds: float

    def serve(
        self, service: Service, host: str, token: Token, max_bytes: int, lent: LentArrays | None = None
    ) -> Server:
        silence = self.silence_seconds
        return Server(service, host, token, tls=self.tls, max_bytes=max_bytes, silence_seconds=silence, lent=lent)

    def dial(self, address: str, peer: int, token: Token, lent: LentArrays | None = None) -> GrpcConnection:
        silence = self.silence_seconds
        return GrpcConnection(
            address, peer, token, self.shared_memory, tls=self.tls, silence_seconds=silence, has_started=True, lent=lent
        )

    def lend(self, types: Mapping[str, VarType]) -> LentArrays | None:
        return lent_arrays(types) if self.shared_memory else None


class Role:
    """A process that may serve in several generations: `reset` undoes its `start`."""

    def __init__(self) -> None:
        if detect_fate_sharing_support_linux():  # a worker ends itself when its node goes, which a frozen one cannot
            set_kill_on_parent_death_linux()

    def ready(self) -> None:
        """Returns once the actor has been placed."""

    def offer_pulse(self, session: RaySession, wiring: Wiring, token: Token) -> str:
        """Return the address at which the driver can watch this process."""
        self._pulse = wiring.serve(Mute(), session.host(), token, max_bytes=0)
        return self._pulse.address


class ParameterServer(Role):
    """Holds one shard, and serves it over gRPC."""

    _serving: tuple[Server, Core] | None = None

    def start(self, job: Job, index: int, session: RaySession, wiring: Wiring, token: Token) -> str:
        """Make the starting values, and return the address."""
        # While a server updates in sync, the trainers wait for it, so on the job's own machine it has their cores.
        has_machine = session.embedded and job.shape.mode != "async"
        limit_threads(max(1, cores() // job.shape.servers) if has_machine else 1, blas=1)
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray shows every GPU to an actor that asked for none
        core = Core(job, index, clock=time.perf_counter)
        if lent := wiring.lend(lent_parameters(job, index)):
            core.shard.move_into(lent.arrays)
        self._serving = wiring.serve(core, session.host(), token, core.checker.max_bytes, lent), core
        return self._serving[0].address

    def reset(self) -> None:
        if self._serving:
            self._serving[0].stop(grace_seconds=0)
            self._serving[1].saver.cancel()
            self._serving = None
            gc.collect()  # there may be no room for two shards


class Trainer(Role):
    """Runs forward and backward on its share of the data."""

    _loop: TrainerLoop | None = None

    def warm(self) -> None:
        """Load Numba, which lookups need, while the servers fill their tables."""
        IdSet(np.zeros(1))

    def start(
        self,
        job: Job,
        rank: int,
        data: Source,
        place: Place | None,
        addresses: list[str],
        wiring: Wiring,
        token: Token,
        threads: int | None,
    ) -> None:
        if threads:
            limit_threads(threads, threads)
        lent = wiring.lend(lent_gradients(job))
        self._loop = TrainerLoop(
            job, lambda server, peer: wiring.dial(addresses[server], peer, token, lent), rank, data, place
        )
        self._loop.worker.rooms = lent.arrays if lent else {}

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self._loop, method)(*arguments)
        except (Disconnected, TrainerGone) as error:
            return error  # the driver reads only the first, and Ray would print the others if they were raised

    def reset(self) -> None:
        if self._loop:
            self._loop.worker.close()
            self._loop = None
            gc.collect()  # its Scope looks into the old servers' memory, and would keep that alive
