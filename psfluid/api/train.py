"""`fluid.train`: one call that distributes a Program."""

import os
import secrets
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from psfluid.api.executor import global_scope
from psfluid.api.program import Program, default_startup_program
from psfluid.api.train_inputs import as_source, evaluation_of, starting_values
from psfluid.api.variable import Variable
from psfluid.cluster.checkpoints import checkpoints_of
from psfluid.cluster.evaluation import RowMetric
from psfluid.cluster.hosting import Hosting
from psfluid.cluster.progress import Progress, progress_bar
from psfluid.cluster.stopping import EarlyStopping
from psfluid.passes.split import without_outputs
from psfluid.ps.job import Job, Shape
from psfluid.ps.starting import require_initializers, run_startup
from psfluid.ps.transport.settings import SILENCE_SECONDS
from psfluid.ps.transport.tls import Tls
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
    if not isinstance(loss, Variable):
        raise TypeError(f"loss must be a Variable, not {type(loss).__name__}")
    if not isinstance(epochs, int) or epochs < 0:
        raise ValueError(f"epochs must be a whole number, not {epochs!r}")
    hosting = Hosting(local, address, place, shared_memory, tls, silence_seconds, stall_seconds, max_restarts)
    program, source, scope = loss.block.program, as_source(data, loss.block.program), scope or global_scope()
    job = _job(loss, startup_program, Shape(trainers, pservers, mode, staleness, geo_steps, wire_dtype), reduction)
    evaluation, stopping = evaluation_of(loss, eval_data, metrics, eval_steps, early_stopping)

    rows = getattr(source, "rows", None)
    state = Progress(epochs, None if rows is None else rows * epochs)
    with ExitStack() as stack:
        saves = stack.enter_context(checkpoints_of(job, program.ir, source, checkpoint_dir, checkpoint_steps, stopping))
        given = starting_values(job, scope, warm_start) if saves is None or saves.is_empty() else {}
        unseen = {name: table.initial for name, table in given.items() if hasattr(table, "initial")}
        job = replace(job, given=frozenset(given), unseen=unseen)
        job = saves.adapted(job, epochs) if saves else job
        require_initializers(job)
        report = progress if callable(progress) else stack.enter_context(progress_bar()) if progress else lambda _: None
        trained = hosting.run(job, given, source, evaluation, saves, state, report)
    _fill(scope, job, trained)
    if saves:
        saves.require_saved(trained)
    return Result(
        state.losses, state.examples, state.seconds, state.evaluations, state.best_step, state.restarts, state.phases
    )


def _job(loss: Variable, startup_program: Program | None, shape: Shape, reduction: str | None) -> Job:
    program = loss.block.program
    startup = (startup_program or program.startup or default_startup_program()).ir
    split = shape.split(without_outputs(program.ir, startup), loss.name, reduction)
    return Job(split, shape, startup.copy(), startup.random_seed or secrets.randbits(63))


def _fill(scope: Scope, job: Job, trained: dict[str, Any]) -> None:
    """The Scope is to be as if the startup Program had run there, for Programs that use more than training does."""
    block = job.startup.main
    started = {name for op in block.ops for name in op.writes if block.vars[name].persistable}
    missing = [name for name in started - trained.keys() if scope.get(name) is None]
    for name, value in (run_startup(job, missing) | trained).items():
        scope.put(name, value)
