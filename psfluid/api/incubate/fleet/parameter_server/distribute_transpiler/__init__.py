"""The `fleet` of parameter-server training: a role maker, a DistributeTranspiler and an Executor behind one object."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from psfluid.api import io
from psfluid.api.executor import Executor
from psfluid.api.incubate.fleet.base.role_maker import PaddleCloudRoleMaker, RoleMakerBase
from psfluid.api.incubate.fleet.parameter_server.distribute_transpiler.distributed_strategy import (
    AsyncStrategy,
    DistributedStrategy,
    GeoStrategy,
    HalfAsyncStrategy,
    StrategyFactory,
    SyncStrategy,
    TrainerRuntimeConfig,
)
from psfluid.api.io.files import Location
from psfluid.api.minimizing import Names, Optimizer
from psfluid.api.program import Program
from psfluid.api.transpiler import DistributeTranspiler, DistributeTranspilerConfig
from psfluid.api.variable import Variable

__all__ = [
    "AsyncStrategy",
    "DistributeTranspilerConfig",
    "DistributedStrategy",
    "DistributedTranspiler",
    "GeoStrategy",
    "HalfAsyncStrategy",
    "StrategyFactory",
    "SyncStrategy",
    "TrainerRuntimeConfig",
    "TranspilerOptimizer",
    "fleet",
]


class DistributedTranspiler:
    """Call `init`, minimize with a `distributed_optimizer`, and then play the server's part or the worker's."""

    def __init__(self) -> None:
        self.main_program: Program | None = None
        self.startup_program: Program | None = None
        self._origin_program: Program | None = None
        self._role_maker: RoleMakerBase | None = None
        self._executor = Executor()

    def init(self, role_maker: RoleMakerBase | None = None) -> None:
        """Take this process's role from `role_maker`, or by default from the environment."""
        if not isinstance(role_maker, RoleMakerBase | None):
            raise TypeError(f"fleet.init takes a role maker, not {type(role_maker).__name__}")
        self._role_maker = role_maker or PaddleCloudRoleMaker()
        self._role_maker.generate_role()
        self._role_maker._fleet = self

    def is_worker(self) -> bool:
        return self._role.is_worker()

    def is_server(self) -> bool:
        return self._role.is_server()

    def is_first_worker(self) -> bool:
        return self._role.is_first_worker()

    def worker_index(self) -> int:
        return self._role.worker_index()

    def server_index(self) -> int:
        return self._role.server_index()

    def worker_num(self) -> int:
        return self._role.worker_num()

    def server_num(self) -> int:
        return self._role.server_num()

    def worker_endpoints(self, to_string: bool = False) -> list[str] | str:
        return ",".join(self._role.get_trainer_endpoints()) if to_string else self._role.get_trainer_endpoints()

    def server_endpoints(self, to_string: bool = False) -> list[str] | str:
        return ",".join(self._role.get_pserver_endpoints()) if to_string else self._role.get_pserver_endpoints()

    def split_files(self, files: list[str]) -> list[str]:
        """This worker's run of `files`. The first workers get one more, if they do not divide evenly."""
        if not isinstance(files, list):
            raise TypeError(f"split_files takes a list, not {type(files).__name__}")
        (size, extra), index = divmod(len(files), self.worker_num()), self.worker_index()
        return files[index * size + min(index, extra) :][: size + (index < extra)]

    def distributed_optimizer(self, optimizer: Optimizer, strategy: Any = None) -> "TranspilerOptimizer":
        """`optimizer`, made to set `main_program` and `startup_program`. The default strategy is sync."""
        return TranspilerOptimizer(optimizer, strategy, self)

    def init_server(self, model_dir: Location | None = None) -> None:
        """Start from the initializers, or from what is saved in `model_dir`, which need not hold optimizer state."""
        self._executor.run(self._minimized(self.startup_program))
        if model_dir:
            if not Path(model_dir).is_dir():
                raise ValueError(f"there is no folder {model_dir}")

            def is_wanted(var: Variable) -> bool:
                return io.is_parameter(var) or Path(model_dir, var.name).exists()

            io.load_vars(self._executor, model_dir, self.main_program, predicate=is_wanted)

    def run_server(self) -> None:
        """Serve until every worker has stopped."""
        if not self.is_server():
            raise ValueError("this process is a worker, so it cannot run_server: ask fleet.is_server() first")
        self._executor.run(self._minimized(self.main_program))

    def init_worker(self) -> None:
        """Wait for the servers and for all workers."""
        self._session.meet()

    def barrier_worker(self) -> None:
        """Wait until every other worker is here too, or has stopped. A server does not wait."""
        if self.is_worker():
            self._session.barrier()

    def all_reduce_worker(self, input: Any, output: np.ndarray) -> None:
        """Fill `output` with the sum of every worker's `input`. All workers must call it."""
        output[...] = self._session.total(np.ravel(input)).reshape(output.shape)

    def stop_worker(self) -> None:
        """Leave the job, so that no one waits for this worker."""
        if self.is_worker():
            self._session.leave()

    def save_persistables(self, executor: Executor, dirname: Location, main_program: Program | None = None) -> None:
        """Save the servers' parameters, tables and optimizer state."""
        io.save_persistables(executor, dirname, main_program or self._minimized(self.main_program))

    def save_inference_model(
        self,
        executor: Executor,
        dirname: Location,
        feeded_var_names: Sequence[str],
        target_vars: Sequence[Variable],
        main_program: Program | None = None,
        export_for_deployment: bool = True,
    ) -> None:
        """Save a model that holds the servers' parameters and tables."""
        program = main_program or self._minimized(self.main_program)
        io.save_inference_model(
            dirname, feeded_var_names, target_vars, executor, program, export_for_deployment=export_for_deployment
        )

    @property
    def _role(self) -> RoleMakerBase:
        if self._role_maker is None:
            raise ValueError("call fleet.init(role_maker) first")
        return self._role_maker

    @property
    def _session(self) -> Any:
        if not self.is_worker():
            raise ValueError("this process is a server, and only a worker can do that: ask fleet.is_worker() first")
        return self._minimized(self.main_program).part.session

    @staticmethod
    def _minimized(program: Program | None) -> Program:
        if program is None:
            raise ValueError("call fleet.distributed_optimizer(optimizer).minimize(loss) first")
        return program

    def _transpile(self, config: DistributeTranspilerConfig, program: Program) -> None:
        endpoints, index = self._role.get_pserver_endpoints(), self.worker_index()
        self._origin_program, self._transpiler = program.clone(), DistributeTranspiler(config)
        self._transpiler.transpile(index if self.is_worker() else 0, program, ",".join(endpoints), self.worker_num())
        if self.is_worker():
            self.main_program, self.startup_program = program, self._transpiler.startup_program
        else:
            self.main_program, self.startup_program = self._transpiler.get_pserver_programs(endpoints[index])


class TranspilerOptimizer:
    """An optimizer whose `minimize` also transpiles. `strategy` is one of fleet's, or a DistributeTranspilerConfig."""

    def __init__(self, optimizer: Optimizer, strategy: Any = None, owner: DistributedTranspiler | None = None) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"distributed_optimizer takes an optimizer, not {type(optimizer).__name__}")
        if not isinstance(strategy, DistributedStrategy | DistributeTranspilerConfig | None):
            raise TypeError(
                f"strategy must come from StrategyFactory, or be a DistributeTranspilerConfig: {strategy!r}"
            )
        self._optimizer, self._strategy, self._fleet = optimizer, strategy or SyncStrategy(), owner or fleet
        self.backward, self.apply_gradients = optimizer.backward, optimizer.apply_gradients

    def minimize(
        self,
        loss: Variable,
        scopes: Any = None,  # only PSLib reads them
        startup_program: Program | None = None,
        parameter_list: Names = None,
        no_grad_set: Names = None,
    ) -> Any:
        """The optimizer's own `minimize`, after which `fleet` has this role's Programs."""
        result = self._optimizer.minimize(loss, startup_program, parameter_list, no_grad_set)
        self._fleet._transpile(self._config(), loss.block.program)
        return result

    def _config(self) -> DistributeTranspilerConfig:
        if isinstance(self._strategy, DistributedStrategy):
            return self._strategy.get_program_config()
        config = copy.copy(self._strategy)
        config.half_async |= not config.runtime_split_send_recv  # as fleet reads a bare config
        return config


fleet = DistributedTranspiler()
