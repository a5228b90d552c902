"""Fluid's older way to split batches over places."""

from typing import Any

from psfluid.api.compiled import BuildStrategy, CompiledProgram, ExecutionStrategy
from psfluid.api.environment import cpu_places, cuda_places
from psfluid.api.executor import Executor, global_scope
from psfluid.api.program import Program, default_main_program
from psfluid.runtime.scope import Scope


class ParallelExecutor:
    """An Executor, a Scope and a data-parallel CompiledProgram in one."""

    def __init__(
        self,
        use_cuda: bool,
        loss_name: str | None = None,
        main_program: Program | None = None,
        share_vars_from: "ParallelExecutor | None" = None,
        exec_strategy: ExecutionStrategy | None = None,
        build_strategy: BuildStrategy | None = None,
        num_trainers: int = 1,
        trainer_id: int = 0,
        scope: Scope | None = None,
    ) -> None:
        if num_trainers != 1 and not (main_program or default_main_program()).part:
            raise NotImplementedError("psfluid does not support num_trainers in ParallelExecutor: use fluid.train")
        places = cuda_places() if use_cuda else cpu_places()
        self.device_count = len(places)
        self._scope: Scope = share_vars_from._scope if share_vars_from else scope or global_scope()
        self._executor = Executor(places[0])
        self._compiled = CompiledProgram(main_program or default_main_program())
        self._compiled.with_data_parallel(loss_name, build_strategy, exec_strategy, places=places)

    def run(self, fetch_list: Any, feed: Any = None, feed_dict: Any = None, return_numpy: bool = True) -> list[Any]:
        """Run once, on a batch to split or on a list with a feed for each place."""
        feed = feed_dict if feed is None else feed
        return self._executor.run(self._compiled, feed, fetch_list, scope=self._scope, return_numpy=return_numpy)

    def drop_local_exe_scopes(self) -> None:
        """Nothing is left to drop: each value is freed after its last use."""
