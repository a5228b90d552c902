"""What users give to `fluid.train`, checked and put in the form that a job takes."""

import os
from collections.abc import Mapping
from typing import Any

from psfluid.api.program import Program
from psfluid.api.variable import Variable
from psfluid.cluster.checkpoints import warm_values
from psfluid.cluster.evaluation import Evaluation, RowMetric
from psfluid.cluster.stopping import EarlyStopping
from psfluid.ir.program import VarDesc
from psfluid.ir.types import Kind, fits
from psfluid.ops.values import type_of
from psfluid.ps.job import Job
from psfluid.ps.worker import Source
from psfluid.runtime.scope import Scope


def evaluation_of(
    loss: Variable, data: Any, metrics: Mapping[str, Any] | None, every: int | None, stopping: EarlyStopping | None
) -> tuple[Evaluation | None, EarlyStopping | None]:
    """What to measure, if there is `data` for it, and when to stop by that."""
    if data is None:
        if metrics or every or stopping:
            raise ValueError("metrics, eval_steps and early_stopping need eval_data")
        return None, None
    if not isinstance(stopping, EarlyStopping | None):
        raise TypeError(f"early_stopping must be a fluid.EarlyStopping, not {stopping!r}")
    program, metrics = loss.block.program, {"loss": loss, **(metrics or {})}
    for name, metric in metrics.items():
        if not isinstance(metric, RowMetric | Variable):
            raise TypeError(f"the metric {name!r} must be a Variable or come from fluid.evaluation, but is {metric!r}")
    named = {name: metric.name if isinstance(metric, Variable) else metric for name, metric in metrics.items()}
    return Evaluation(program.ir, as_source(data, program), named, every), stopping.among(named) if stopping else None


def as_source(data: Any, program: Program) -> Source:
    """Any kind of data, as a function from (rank, trainers, epoch) to feeds."""
    if hasattr(data, "to_arrow_refs"):  # a ray.data.Dataset
        from psfluid.cluster.ray_data import RayDataSource

        computed = {name for op in program.ir.main.ops for name in op.writes}
        inputs = {name: var for name, var in program.ir.main.vars.items() if name not in computed}
        return RayDataSource(data, {name: var.type for name, var in inputs.items() if not var.persistable})
    source = data.source() if hasattr(data, "source") else data
    if not callable(source):
        kinds = "a file source, a Dataset, or a function (rank, trainers, epoch) that gives feed dicts"
        raise TypeError(f"data must be {kinds}, not a {type(data).__name__}")
    return source


def starting_values(job: Job, scope: Scope, warm_start: str | os.PathLike[str] | None) -> dict[str, Any]:
    """The state that `warm_start` has, and whatever else of it `scope` has."""
    warm = {} if warm_start is None else warm_values(warm_start, job.split.state)
    rest = ((var, scope.get(name)) for name, var in job.split.state.items() if name not in warm)
    return warm | {var.name: _checked(var, value) for var, value in rest if value is not None}


def _checked(var: VarDesc, value: Any) -> Any:
    found, declared = type_of(value), var.type
    hashed = declared.kind is Kind.TABLE
    if not (
        found
        and fits(found.shape, declared.shape)
        and found.dtype == declared.dtype
        and hashed == (found.kind is Kind.TABLE)
    ):
        raise ValueError(f"{var.name!r} is declared as {declared}, but the Scope holds {found}")
    return value
