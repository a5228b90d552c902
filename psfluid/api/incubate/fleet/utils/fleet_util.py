"""Fleet's helpers for logging and for metrics over all trainers. Those that manage PSLib's models are left out."""

import logging
from typing import Any

import numpy as np

from psfluid.api.executor import global_scope
from psfluid.api.incubate.fleet.parameter_server.distribute_transpiler import fleet
from psfluid.kernels.ranking import area_under_curve
from psfluid.runtime.scope import Scope

_log = logging.getLogger(__name__)


class FleetUtil:
    """In either `mode` it works with the parameter-server `fleet`, which is the only one."""

    def __init__(self, mode: str = "pslib") -> None:
        if mode not in ("pslib", "transpiler"):
            raise ValueError(f'mode must be "pslib" or "transpiler", not {mode!r}')

    def rank0_print(self, s: Any) -> None:
        if fleet.worker_index() == 0:
            print(s, flush=True)

    def rank0_info(self, s: Any) -> None:
        if fleet.worker_index() == 0:
            _log.info(s)

    def rank0_error(self, s: Any) -> None:
        if fleet.worker_index() == 0:
            _log.error(s)

    def set_zero(self, var_name: str, scope: Scope | None = None, place: Any = None, param_type: str = "int64") -> None:
        """Clear a metric's state."""
        tensor = _tensor(scope, var_name)
        tensor.set(np.zeros(tensor.shape(), param_type), place)

    def get_global_auc(
        self, scope: Scope | None = None, stat_pos: str = "_generated_var_2", stat_neg: str = "_generated_var_3"
    ) -> float:
        """The AUC of all trainers' histograms, which `layers.auc` keeps. All trainers must call it."""
        counts = np.stack([np.ravel(_tensor(scope, name)) for name in (stat_pos, stat_neg)])
        fleet.all_reduce_worker(counts, counts)
        return area_under_curve(*counts).item() if counts.any(axis=1).all() else 0.5

    def print_global_auc(
        self,
        scope: Scope | None = None,
        stat_pos: str = "_generated_var_2",
        stat_neg: str = "_generated_var_3",
        print_prefix: str = "",
    ) -> None:
        """Have the first trainer print `get_global_auc`. All trainers must call it."""
        self.rank0_print(f"{print_prefix} global auc = {self.get_global_auc(scope, stat_pos, stat_neg)}")


def _tensor(scope: Scope | None, name: str) -> Any:
    if (var := (scope or global_scope()).find_var(name)) is None:
        raise ValueError(f"the Scope has no variable {name!r}")
    return var.get_tensor()
