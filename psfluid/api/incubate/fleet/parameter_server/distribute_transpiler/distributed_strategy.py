"""Fleet's strategies. Each is a consistency mode, and some settings of Fluid's engine that cannot change a result."""

from typing import Any, ClassVar

from psfluid.api.compiled import BuildStrategy, ExecutionStrategy
from psfluid.api.transpiler import DistributeTranspilerConfig, ServerRuntimeConfig


class TrainerRuntimeConfig:
    """Settings of Fluid's communicator, which have no effect."""

    def __init__(self) -> None:
        self.runtime_configs: dict[str, Any] = {}

    def get_communicator_flags(self) -> dict[str, str]:
        return {name: str(value) for name, value in self.runtime_configs.items()}


class DistributedStrategy:
    """Each `set_` method takes an object like the one that its `get_` method returns, or a dict of fields to change."""

    _mode: ClassVar[dict[str, bool]] = {}  # the fields of the program config that make it this strategy

    def __init__(self) -> None:
        self._program_config = DistributeTranspilerConfig()
        self._trainer_runtime_config, self._server_runtime_config = TrainerRuntimeConfig(), ServerRuntimeConfig()
        self._execute_strategy, self._build_strategy = ExecutionStrategy(), BuildStrategy()
        self.set_program_config({})

    def get_program_config(self) -> DistributeTranspilerConfig:
        return self._program_config

    def set_program_config(self, config: Any) -> None:
        self._program_config = _updated(_updated(self._program_config, config), self._mode)

    def get_trainer_runtime_config(self) -> TrainerRuntimeConfig:
        return self._trainer_runtime_config

    def set_trainer_runtime_config(self, config: Any) -> None:
        own = self._trainer_runtime_config
        changes = {"runtime_configs": own.runtime_configs | config} if isinstance(config, dict) else config
        self._trainer_runtime_config = _updated(own, changes)

    def get_server_runtime_config(self) -> ServerRuntimeConfig:
        return self._server_runtime_config

    def set_server_runtime_config(self, config: Any) -> None:
        self._server_runtime_config = _updated(self._server_runtime_config, config)

    def get_execute_strategy(self) -> ExecutionStrategy:
        return self._execute_strategy

    def set_execute_strategy(self, config: Any) -> None:
        self._execute_strategy = _updated(self._execute_strategy, config)

    def get_build_strategy(self) -> BuildStrategy:
        return self._build_strategy

    def set_build_strategy(self, config: Any) -> None:
        self._build_strategy = _updated(self._build_strategy, config)

    def set_debug_opt(self, opt_info: dict[str, Any] | None) -> None:
        if opt_info and (opt_info.get("dump_fields") or opt_info.get("dump_param")):
            raise NotImplementedError("psfluid does not support dump_fields or dump_param: use fetch_list")


class SyncStrategy(DistributedStrategy):
    """One update from the merged gradients of all trainers."""

    _mode: ClassVar = {"sync_mode": False, "completely_not_async": True}


class AsyncStrategy(DistributedStrategy):
    """An update from each push, as it comes."""

    _mode: ClassVar = {"sync_mode": False, "runtime_split_send_recv": True}


class HalfAsyncStrategy(DistributedStrategy):
    """An update from each push, and no trainer gets ahead of another."""

    _mode: ClassVar = {"sync_mode": False, "half_async": True}


class GeoStrategy(DistributedStrategy):
    """Trainers take `update_frequency` steps of their own between exchanges."""

    _mode: ClassVar = {"sync_mode": False, "geo_sgd_mode": True}

    def __init__(self, update_frequency: int = 100) -> None:
        super().__init__()
        self._program_config.geo_sgd_need_push_nums = update_frequency


class StrategyFactory:
    """Makes the strategies."""

    create_sync_strategy = SyncStrategy
    create_async_strategy = AsyncStrategy
    create_half_async_strategy = HalfAsyncStrategy
    create_geo_strategy = GeoStrategy


def _updated(current: Any, config: Any) -> Any:
    kind = type(current)
    if isinstance(config, kind):
        return config
    if not isinstance(config, dict):
        raise TypeError(f"expected a {kind.__name__} or a dict, not {type(config).__name__}")
    for name, value in config.items():
        if not hasattr(current, name):
            raise ValueError(f"{kind.__name__} has no field {name!r}")
        setattr(current, name, value)
    return current
