"""Fluid's CompiledProgram and its strategies. Every Program is compiled, so only the places make a difference."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from psfluid.api.environment import cpu_places
from psfluid.api.program import Program
from psfluid.runtime.place import Place


@dataclass(slots=True)
class BuildStrategy:
    """`gradient_scale_strategy` chooses the mean or the sum of the places' gradients. The rest tune Fluid's engine."""

    class ReduceStrategy(Enum):
        AllReduce = 0
        Reduce = 1

    class GradientScaleStrategy(Enum):
        CoeffNumDevice = 0
        One = 1
        Customized = 2

    gradient_scale_strategy: GradientScaleStrategy = GradientScaleStrategy.CoeffNumDevice
    reduce_strategy: ReduceStrategy = ReduceStrategy.AllReduce
    async_mode: bool = False
    cache_runtime_context: bool = False
    debug_graphviz_path: str = ""
    enable_auto_fusion: bool = False
    enable_backward_optimizer_op_deps: bool = True
    enable_inplace: bool = True
    enable_sequential_execution: bool = False
    fuse_all_optimizer_ops: bool = False
    fuse_all_reduce_ops: bool = True
    fuse_bn_act_ops: bool = False
    fuse_broadcast_ops: bool = True
    fuse_elewise_add_act_ops: bool = False
    fuse_relu_depthwise_conv: bool = False
    hierarchical_allreduce_inter_nranks: int = 0
    is_distribution: bool = False
    memory_optimize: bool | None = None
    mkldnn_enabled_op_types: set[str] = field(default_factory=set)
    nccl_comm_num: int = 1
    num_trainers: int = 1
    remove_unnecessary_lock: bool = True
    sync_batch_norm: bool = False
    trainer_id: int = 0
    trainers_endpoints: list[str] = field(default_factory=list)
    use_hierarchical_allreduce: bool = False


@dataclass(slots=True)
class ExecutionStrategy:
    """Settings of Fluid's scheduler. None changes a result but `num_iteration_per_run`, which must stay 1."""

    allow_op_delay: bool = False
    num_iteration_per_drop_scope: int = 100
    num_iteration_per_run: int = 1
    num_threads: int = 0
    use_cuda: bool = True
    use_experimental_executor: bool = True
    use_thread_barrier: bool = False


class CompiledProgram:
    """A Program for `Executor.run`, perhaps with several places to split each batch over."""

    def __init__(self, program_or_graph: Program, build_strategy: BuildStrategy | None = None) -> None:
        if not isinstance(program_or_graph, Program):
            raise TypeError(f"CompiledProgram takes a Program, not {type(program_or_graph).__name__}")
        self._program, self._build_strategy = program_or_graph, build_strategy or BuildStrategy()
        self._places: list[Place] | None = None

    def with_data_parallel(
        self,
        loss_name: str | None = None,  # the Program knows its gradients
        build_strategy: BuildStrategy | None = None,
        exec_strategy: ExecutionStrategy | None = None,
        share_vars_from: Any = None,  # variables are always shared, through the Scope
        places: Place | Sequence[Place] | None = None,
    ) -> "CompiledProgram":
        """Split each batch over `places`, average the gradients, and join the fetches: one loss for each place."""
        if self._places is not None:
            raise ValueError("with_data_parallel was already called on this CompiledProgram")
        chosen = [places] if isinstance(places, Place) else list(places or cpu_places())
        build = self._build_strategy = build_strategy or self._build_strategy
        unsupported = {
            "GradientScaleStrategy.Customized": build.gradient_scale_strategy is build.GradientScaleStrategy.Customized,
            "sync_batch_norm": build.sync_batch_norm and len(chosen) > 1,
            "num_iteration_per_run": exec_strategy and exec_strategy.num_iteration_per_run != 1,
        }
        if asked := [name for name, is_set in unsupported.items() if is_set]:
            raise NotImplementedError(f"psfluid does not support {' or '.join(asked)}")
        self._places = chosen
        return self

    @property
    def averages(self) -> bool:
        """Whether the places' gradients are averaged, and not summed."""
        return self._build_strategy.gradient_scale_strategy is not BuildStrategy.GradientScaleStrategy.One
