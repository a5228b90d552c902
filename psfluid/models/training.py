"""From a team's logs to a measured, saved model."""

import hashlib
import math
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from psfluid.api.train import Result, train
from psfluid.cluster.progress import Progress, progress_bar
from psfluid.cluster.stopping import EarlyStopping
from psfluid.data.encoding import Encoding
from psfluid.data.storage import Paths
from psfluid.kernels.random import Distribution
from psfluid.models.data import Data
from psfluid.models.evaluation import Evaluation
from psfluid.models.files import as_json
from psfluid.models.history import History
from psfluid.models.model import Model
from psfluid.models.networks import file_of
from psfluid.models.output import METRICS, REPORT, claimed, digest
from psfluid.models.programs import Programs, build
from psfluid.models.report import render
from psfluid.models.settings import MAX_EPOCHS, Settings
from psfluid.models.summary import summarize
from psfluid.ps.store import Stored
from psfluid.runtime.place import CPUPlace
from psfluid.runtime.scope import Scope
from psfluid.tables.table import Table

_PASSED_ON = (
    *("trainers", "pservers", "mode", "staleness", "geo_steps", "wire_dtype", "local", "address"),
    *("warm_start", "checkpoint_steps", "stall_seconds", "max_restarts"),
)
"""The settings that are arguments of `fluid.train`."""
_FREE = ("pservers", "local", "address", "device", "checkpoint_steps", "stall_seconds", "max_restarts")
"""The settings in which a run may differ from the one that it resumes."""


@dataclass(frozen=True)
class Trained:
    """A model, the job that made it, and how it does on rows that it was not trained on."""

    model: Model
    result: Result
    evaluation: Evaluation
    summary: dict[str, Any]  # as in metrics.json


def train_model(
    files: Paths,
    output: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    eval_files: Paths | None = None,
    overwrite: bool = False,
    progress: bool | Callable[[Progress], None] = False,
) -> Trained:
    """Train on `files`, measure on `eval_files` or else on a held-out slice, and save the results in `output`.

    A run that fails or is interrupted leaves at most its checkpoints there, from which the same call goes on.
    If that call has already succeeded, it raises AlreadyTrainedError, unless it may `overwrite`.
    """
    settings = settings or Settings()
    with claimed(output, overwrite, settings.checkpoint_dir) as folder, ExitStack() as stack:
        data, scope = Data(files, eval_files, settings), Scope()
        programs = build(settings, data.encoding, data.sizes)
        identity = _identity(settings, data)
        folder.begin(identity)
        history = History(folder.live_events, every=math.ceil(settings.steps_for(data.train.rows) / 100))
        stack.enter_context(closing(history))
        show = progress if callable(progress) else stack.enter_context(progress_bar()) if progress else lambda _: None
        schedule = _schedule(settings, data, programs)
        is_open_ended = schedule["epochs"] != (settings.epochs or 1)

        def report(state: Progress) -> None:
            history(state)
            show(replace(state, total_examples=data.train.rows * (state.epoch + 1)) if is_open_ended else state)

        result = train(
            programs.loss,
            data.train,
            scope=scope,
            checkpoint_dir=folder.checkpoint_dir,
            place=CPUPlace().named(settings.device),
            progress=report,
            **schedule,
            **{name: getattr(settings, name) for name in _PASSED_ON},
        )
        stack.close()
        model = _trained_model(programs, scope, data.encoding)
        evaluation = model.evaluate_feeds(data.unseen(0, 1, 0) if data.unseen else ())
        if not np.isfinite(evaluation.metrics.get("mean_score") or model.score(next(data.train(0, 1, 0)))).all():
            raise FloatingPointError("the model's scores are not finite, so it was not saved: lower the learning rate")
        summary = summarize(settings, data, result, history, model, evaluation) | {"fingerprint": digest(identity)}
        folder.finish(model, {METRICS: as_json(summary), REPORT: render(summary)})
    return Trained(Model.load(output), result, evaluation, summary)


def _schedule(settings: Settings, data: Data, programs: Programs) -> dict[str, Any]:
    """The arguments of `fluid.train` that say when to measure and when to stop."""
    schedule: dict[str, Any] = {"epochs": settings.epochs or 1}
    if data.unseen:
        eval_steps = settings.eval_steps_for(data.train.rows, data.unseen_rows)
        schedule |= {"eval_data": data.unseen, "metrics": programs.metrics, "eval_steps": eval_steps}
    if data.unseen and not settings.keep_last:
        # The rate is high early in an epoch, so noise must not stop a run before it has seen all of the data.
        least = settings.steps_for(data.train.rows) * (settings.epochs or 1)
        stopping = EarlyStopping("loss", settings.patience or 2, min_steps=0 if settings.patience else least)
        schedule |= {"epochs": settings.epochs or MAX_EPOCHS, "early_stopping": stopping}
    return schedule


def _identity(settings: Settings, data: Data) -> dict[str, Any]:
    """All that decides a run's result."""
    file = file_of(settings.model)
    return {
        **{
            name: str(value) if isinstance(value, os.PathLike) else value
            for name, value in asdict(settings).items()
            if name not in _FREE
        },
        "the model's file": file and hashlib.sha256(file.read_bytes()).hexdigest(),
        "the warm start": settings.warm_start and [f.path for f in Stored(settings.warm_start).manifest.files()],
        "the training batches": data.train.fingerprint,
        "the evaluation rows": data.eval and data.eval.fingerprint,
    }


def _trained_model(programs: Programs, scope: Scope, encoding: Encoding) -> Model:
    """The model as it will be once saved: no optimizer state, and zeros for an id that training never saw."""
    parameters = {name: scope.get(name) for name, var in programs.inference.main.vars.items() if var.persistable}
    for value in parameters.values():
        if isinstance(value, Table) and hasattr(value, "initial"):
            value.initial = Distribution("constant", 0.0)
    return Model(programs.inference, parameters, encoding)
