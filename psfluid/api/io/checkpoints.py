"""Bringing a checkpoint of `fluid.train` into one process."""

from psfluid.api.executor import global_scope
from psfluid.ps.store.checkpoint import Checkpoint, by_merit, first_good
from psfluid.ps.store.folders import Location
from psfluid.runtime.scope import Scope

__all__ = ["load_checkpoint"]


def load_checkpoint(checkpoint_dir: Location, scope: Scope | None = None, step: int | None = None) -> int:
    """Give `scope` a checkpoint's parameters and optimizer state, and return its step.

    Without `step` it is the best one if the job had early stopping, and otherwise the newest that is whole.
    """
    candidates = by_merit(checkpoint_dir)
    if step is not None:
        opened = [one for one in candidates if isinstance(one, Checkpoint)]
        if not (candidates := [one for one in opened if one.record.step == step]):
            steps = ", ".join(map(str, sorted({one.record.step for one in opened})))
            raise ValueError(f"there is no checkpoint of step {step}; those that are kept are of the steps {steps}")
    checkpoint, values = first_good(candidates, Checkpoint.values)
    for name, value in values.items():
        (scope or global_scope()).put(name, value)
    return checkpoint.record.step
