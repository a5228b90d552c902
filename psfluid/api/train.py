"""`fluid.train`: one call that distributes a Program."""

import os
import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from psfluid.api.executor import global_scope
from psfluid.api.program import Program, default_startup_program
from psfluid.api.variable import Variable
from psfluid.cluster.checkpoints import checkpoints_of, warm_values
from psfluid.cluster.evaluation import Evaluation, RowMetric
from psfluid.cluster.progress import Progress, progress_bar
from psfluid.cluster.stopping import EarlyStopping
from psfluid.ir.program import VarDesc
from psfluid.ir.types import Kind, fits
from psfluid.ops.values import type_of
from psfluid.passes.split import without_outputs
from psfluid.ps.job import Job, Shape
from psfluid.ps.starting import require_initializers, run_startup
from psfluid.ps.transport.settings import SILENCE_SECONDS
from psfluid.ps.transport.tls import Tls
from psfluid.ps.worker import Source
from psfluid.runtime.place import Place
from psfluid.runtime.scope import Scope


@dataclass(frozen=True)
class Result:
    """What a job did."""

    losses: list[float]  # one per step: the joined batch's in sync and hybrid mode, else one trainer's batch's
    examples: int
    seconds: float
    evaluations: dict[int, dict[str, float]]  # the metrics on `eval_data`, by step
    best_step: int | None = None  # with early stopping, the step whose state is in the Scope
    restarts: int = 0  # how often a lost process sent the job back to a checkpoint
    phases: dict[str, float] = field(default_factory=dict)  # where the mean trainer's seconds went, as in `Progress`

    @property
    def metrics(self) -> dict[str, float]:
        """The trained model's metrics on `eval_data`."""
        return self.evaluations.get(len(self.losses) if self.best_step is None else self.best_step, {})

    def __repr__(self) -> str:
        return f"Result({len(self.losses):,} losses, examples={self.examples:,}, seconds={self.seconds:.1f})"


def train(
    loss: Variable,
    data: Any,
    startup_program: Program | None = None,
    scope: Scope | None = None,
    *,
    epochs: int = 1,
    trainers: int = 2,
    pservers: int = 1,
    mode: str = "sync",
    staleness: int | None = None,
    geo_steps: int = 8,
    reduction: str | None = None,
    address: str | None = None,
    local: bool = False,
    shared_memory: bool = True,
    wire_dtype: str = "float32",
    tls: Tls | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_steps: int | None = None,
    warm_start: str | os.PathLike[str] | None = None,
    eval_data: Any = None,
    metrics: Mapping[str, RowMetric | Variable] | None = None,
    eval_steps: int | None = None,
    early_stopping: EarlyStopping | None = None,
    place: Place | None = None,
    progress: bool | Callable[[Progress], None] = False,
    stall_seconds: float = 600.0,
    silence_seconds: float = SILENCE_SECONDS,
    max_restarts: int = 5,
) -> Result:
    """Train the Program of `loss`, to which an optimizer has been added, on `trainers` trainers and `pservers` servers.

    `data` is a file source, a Dataset, or a function `data(rank, trainers, epoch)` that gives feed dicts and is called
    in each trainer. Training starts from a checkpoint, else from the values in `scope`, else from the initializers. If
    it succeeds it leaves the trained parameters and optimizer state in `scope`. docs/training.md has every argument.
    """
    from psfluid.cluster.driver import Driver
    from psfluid.cluster.supervisor import Supervisor

    if not isinstance(loss, Variable):
        raise TypeError(f"loss must be a Variable, not {type(loss).__name__}")
    for name, count in {"epochs": epochs, "max_restarts": max_restarts}.items():
        if not isinstance(count, int) or count < 0:
            raise ValueError(f"{name} must be a whole number, not {count!r}")
    if not isinstance(silence_seconds, int | float) or not 1 <= silence_seconds <= 86_400:
        raise ValueError(f"silence_seconds must be from 1 to 86,400, not {silence_seconds!r}")
    if not isinstance(tls, Tls | None):
        raise TypeError(f"tls must be a fluid.Tls, not a {type(tls).__name__}")
    if not isinstance(place, Place | None):
        raise TypeError(f"place must be a place, such as fluid.CUDAPlace(0), not {place!r}")
    if local and address:
        raise ValueError("local=True runs in this process, so it cannot have an address")
    program, source, scope = loss.block.program, _as_source(data, loss.block.program), scope or global_scope()
    shape = Shape(trainers, pservers, mode, staleness, geo_steps, wire_dtype)
    startup = (startup_program or program.startup or default_startup_program()).ir
    split = shape.split(without_outputs(program.ir, startup), loss.name, reduction)
    job = Job(split, shape, startup.copy(), startup.random_seed or secrets.randbits(63))
    if eval_data is None and (metrics or eval_steps or early_stopping):
        raise ValueError("metrics, eval_steps and early_stopping need eval_data")
    evaluation = None if eval_data is None else _evaluation(program, eval_data, {"loss": loss, **(metrics or {})})
    if not isinstance(early_stopping, EarlyStopping | None):
        raise TypeError(f"early_stopping must be a fluid.EarlyStopping, not {early_stopping!r}")
    stopping = early_stopping.among(evaluation.metrics) if early_stopping and evaluation else None

    sources = [source, evaluation.data] if evaluation else [source]
    rows = getattr(source, "rows", None)
    state = Progress(epochs, None if rows is None else rows * epochs)
    with ExitStack() as stack:
        saves = stack.enter_context(
            checkpoints_of(job, program.ir, source, checkpoint_dir, checkpoint_steps, stopping, *sources[1:])
        )
        given = _starting_values(job, scope, warm_start) if saves is None or saves.is_empty() else {}
        unseen = {name: table.initial for name, table in given.items() if hasattr(table, "initial")}
        job = replace(job, given=frozenset(given), unseen=unseen)
        job = saves.adapted(job, epochs) if saves else job
        require_initializers(job)
        report = progress if callable(progress) else stack.enter_context(progress_bar()) if progress else lambda _: None
        cluster: Any
        if local:
            from psfluid.cluster.local import LocalCluster

            cluster = LocalCluster(source, place)
        else:
            from psfluid.cluster.actors import Wiring
            from psfluid.cluster.monitoring import monitored
            from psfluid.cluster.on_ray import ray_cluster

            wiring = Wiring(shared_memory, tls or Tls.from_environment(), silence_seconds)
            cluster = stack.enter_context(ray_cluster(job, sources, place, address, wiring))
            stack.enter_context(monitored(state))
        # In one thread nothing can hang but the user's own code, and they may be sitting in a debugger.
        stall = None if local else stall_seconds

        def driver_of(job: Job) -> Driver:
            return Driver(job, cluster, state, report, stall, evaluation, eval_steps, saves)

        trained = Supervisor(cluster, driver_of, state, saves, max_restarts).run(job, given)
    _fill(scope, job, trained)
    if saves:
        saves.require_saved(trained)
    return Result(
        state.losses, state.examples, state.seconds, state.evaluations, state.best_step, state.restarts, state.phases
    )


def _fill(scope: Scope, job: Job, trained: dict[str, Any]) -> None:
    """The Scope is to be as if the startup Program had run there, for Programs that use more than training does."""
    block = job.startup.main
    started = {name for op in block.ops for name in op.writes if block.vars[name].persistable}
    missing = [name for name in started - trained.keys() if scope.get(name) is None]
    for name, value in (run_startup(job, missing) | trained).items():
        scope.put(name, value)


def _starting_values(job: Job, scope: Scope, warm_start: str | os.PathLike[str] | None) -> dict[str, Any]:
    warm = {} if warm_start is None else warm_values(warm_start, job.split.state)
    rest = ((var, scope.get(name)) for name, var in job.split.state.items() if name not in warm)
    return warm | {var.name: _checked(var, value) for var, value in rest if value is not None}


def _evaluation(program: Program, data: Any, metrics: Mapping[str, Any]) -> Evaluation:
    for name, metric in metrics.items():
        if not isinstance(metric, RowMetric | Variable):
            raise TypeError(f"the metric {name!r} must be a Variable or come from fluid.evaluation, but is {metric!r}")
    named = {name: metric.name if isinstance(metric, Variable) else metric for name, metric in metrics.items()}
    return Evaluation(program.ir, _as_source(data, program), named)


def _as_source(data: Any, program: Program) -> Source:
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
