"""Fluid's DistributeTranspiler. It rewrites nothing: it tells Programs which part of a job they play when run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from psfluid.api.program import Program, default_main_program, default_startup_program
from psfluid.ps.job import Shape

if TYPE_CHECKING:
    from psfluid.api.distributed.parts import Script

NO_COLLECTIVE = "psfluid does not support collective (NCCL) training: use parameter servers"


class PSDispatcher:
    """A `split_method`. It has no effect, since every variable is cut evenly over all servers."""

    def __init__(self, pserver_endpoints: Sequence[str]) -> None:
        self.eps = pserver_endpoints


class RoundRobin(PSDispatcher):
    """Fluid's default."""


class HashName(PSDispatcher):
    """Fluid's placement by name."""


@dataclass
class DistributeTranspilerConfig:
    """The first fields choose the consistency mode. The rest tune Fluid's engine, and cannot change a result."""

    sync_mode: bool = True
    completely_not_async: bool = False
    half_async: bool = False
    geo_sgd_mode: bool = False
    geo_sgd_need_push_nums: int = 100
    mode: str = "pserver"
    enable_dc_asgd: bool = False

    runtime_split_send_recv: bool = False
    slice_var_up: bool = True
    split_method: Any = None
    min_block_size: int = 8192
    print_log: bool = False
    wait_port: bool = True
    nccl_comm_num: int = 1
    use_hierarchical_allreduce: bool = False
    hierarchical_allreduce_inter_nranks: int = 0
    collective_mode: str | None = None


class ServerRuntimeConfig:
    """The sizes of Fluid's thread pools, which have no effect."""

    _rpc_send_thread_num = _rpc_get_thread_num = _rpc_prefetch_thread_num = 12


class DistributeTranspiler:
    """Call `transpile` on every role, and then run either the trainer's Programs or a server's."""

    def __init__(self, config: DistributeTranspilerConfig | None = None) -> None:
        self.config = config or DistributeTranspilerConfig()
        self._transpiled: Script | None = None

    def transpile(
        self,
        trainer_id: int,
        program: Program | None = None,
        pservers: str = "127.0.0.1:6174",
        trainers: int = 1,
        sync_mode: bool = True,
        startup_program: Program | None = None,
        current_endpoint: str = "127.0.0.1:6174",  # `get_pserver_program` is told again
    ) -> None:
        """Make `program` and `startup_program` those of trainer `trainer_id`. `pservers` is "host:port,host:port"."""
        # These import gRPC, which a script that trains locally never needs.
        from psfluid.api.distributed.meeting import host_and_port
        from psfluid.api.distributed.parts import Script, Training

        if self.config.mode != "pserver":
            raise NotImplementedError(NO_COLLECTIVE)
        if self.config.enable_dc_asgd:
            raise NotImplementedError("psfluid does not support enable_dc_asgd")
        main = program or default_main_program()
        startup = startup_program or main.startup or default_startup_program()
        if not main.loss:
            raise ValueError("the Program trains nothing: call an optimizer's minimize(loss) before transpile")
        endpoints = [endpoint.strip() for endpoint in pservers.split(",")]
        if len(set(map(host_and_port, endpoints))) < len(endpoints):
            raise ValueError(f"each server needs an endpoint of its own, but they are {pservers}")
        shape = self._shape(trainers, len(endpoints), sync_mode)
        if trainer_id not in range(trainers):
            raise ValueError(f"trainer_id must be from 0 to {trainers - 1}, not {trainer_id!r}")
        self.trainer_id, self.trainer_num, self.pserver_endpoints = trainer_id, trainers, endpoints
        self.origin_program, self.startup_program, self.sync_mode = main, startup, sync_mode
        self._transpiled = Script(main, startup, shape, endpoints)
        main.part = startup.part = Training(self._transpiled, trainer_id)

    def get_trainer_program(self, wait_port: bool = True) -> Program:
        """The Program of which each run is one training step. The trainer waits for its servers on first use."""
        return self._script.main

    def get_pserver_program(self, endpoint: str) -> Program:
        """The Program that serves at `endpoint` until all trainers have left. It declares the job's variables."""
        from psfluid.api.distributed.parts import Serving

        script = self._script
        if endpoint not in script.endpoints:
            raise ValueError(f"{endpoint!r} is not one of the servers, which are {', '.join(script.endpoints)}")
        program = Program.wrapping(script.main.ir.copy())
        program.ir.main.ops = []
        program.ir.main.vars = {name: var.copy() for name, var in script.plan.job.split.state.items()}
        program.part = Serving(script, script.endpoints.index(endpoint))
        return program

    def get_startup_program(
        self, endpoint: str, pserver_program: Program | None = None, startup_program: Program | None = None
    ) -> Program:
        """The Program to run before a server's. Values that are loaded after it replace the initializers'."""
        from psfluid.api.distributed.parts import ServerStartup

        program = self.get_pserver_program(endpoint)
        program.part = ServerStartup(self._script)
        return program

    def get_pserver_programs(self, endpoint: str) -> tuple[Program, Program]:
        """A server's Program, and its startup Program."""
        return self.get_pserver_program(endpoint), self.get_startup_program(endpoint)

    @property
    def _script(self) -> "Script":
        if self._transpiled is None:
            raise ValueError("call transpile first")
        return self._transpiled

    def _shape(self, trainers: int, servers: int, sync_mode: bool) -> Shape:
        config = self.config
        if config.geo_sgd_mode:
            return Shape(trainers, servers, "geo", geo_steps=config.geo_sgd_need_push_nums)
        if config.completely_not_async or (sync_mode and config.sync_mode):
            return Shape(trainers, servers)
        # Half-async trainers keep in step, though each push is an update of its own.
        return Shape(trainers, servers, "async", staleness=0 if config.half_async else None)


def memory_optimize(input_program: Program, *settings: Any, **more_settings: Any) -> None:
    """Nothing is left to do: each value is freed after its last use."""


release_memory = memory_optimize
