"""Where a job's processes run, and the wiring that takes it from its start to its end there."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from psfluid.cluster.checkpoints import Checkpoints
from psfluid.cluster.cluster import Cluster
from psfluid.cluster.evaluation import Evaluation
from psfluid.cluster.progress import Progress
from psfluid.ps.job import Job
from psfluid.ps.transport.tls import Tls
from psfluid.ps.worker import Source
from psfluid.runtime.place import Place


@dataclass(frozen=True)
class Hosting:
    """The arguments of `fluid.train` that say where a job runs and how long it bears with faults."""

    local: bool
    address: str | None
    place: Place | None
    shared_memory: bool
    tls: Tls | None
    silence_seconds: float
    stall_seconds: float
    max_restarts: int

    def __post_init__(self) -> None:
        if not isinstance(self.max_restarts, int) or self.max_restarts < 0:
            raise ValueError(f"max_restarts must be a whole number, not {self.max_restarts!r}")
        if not isinstance(self.silence_seconds, int | float) or not 1 <= self.silence_seconds <= 86_400:
            raise ValueError(f"silence_seconds must be from 1 to 86,400, not {self.silence_seconds!r}")
        if not isinstance(self.tls, Tls | None):
            raise TypeError(f"tls must be a fluid.Tls, not a {type(self.tls).__name__}")
        if not isinstance(self.place, Place | None):
            raise TypeError(f"place must be a place, such as fluid.CUDAPlace(0), not {self.place!r}")
        if self.local and self.address:
            raise ValueError("local=True runs in this process, so it cannot have an address")

    def run(
        self,
        job: Job,
        given: Mapping[str, Any],
        source: Source,
        evaluation: Evaluation | None,
        saves: Checkpoints | None,
        progress: Progress,
        report: Callable[[Progress], None],
    ) -> dict[str, Any]:
        """Start a cluster, train on it from `saves` or else from the `given` values, and return the trained state."""
        from psfluid.cluster.driver import Driver
        from psfluid.cluster.supervisor import Supervisor

        # In one thread nothing can hang but the user's own code, and they may be sitting in a debugger.
        stall = None if self.local else self.stall_seconds
        with ExitStack() as stack:
            cluster = self._cluster(stack, job, [source, evaluation.data] if evaluation else [source], progress)

            def driver_of(job: Job) -> Driver:
                return Driver(job, cluster, progress, report, stall, evaluation, saves)

            return Supervisor(cluster, driver_of, progress, saves, self.max_restarts).run(job, given)

    def _cluster(self, stack: ExitStack, job: Job, sources: list[Source], progress: Progress) -> Cluster:
        if self.local:
            from psfluid.cluster.local import LocalCluster

            return LocalCluster(sources[0], self.place)
        from psfluid.cluster.actors import Wiring
        from psfluid.cluster.monitoring import monitored
        from psfluid.cluster.on_ray import ray_cluster

        wiring = Wiring(self.shared_memory, self.tls or Tls.from_environment(), self.silence_seconds)
        cluster = stack.enter_context(ray_cluster(job, sources, self.place, self.address, wiring))
        stack.enter_context(monitored(progress))
        return cluster
