"""From click logs to a measured, saved model."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from psfluid.api.train import Result, train
from psfluid.cluster.progress import Progress
from psfluid.data.encoding import Encoding
from psfluid.data.feeds import Feed
from psfluid.data.source import FileSource, Paths, stream
from psfluid.kernels.random import Distribution
from psfluid.models.model import SCORING_ROWS, Evaluation, Model
from psfluid.models.programs import Programs, build
from psfluid.models.settings import Settings, held_out_share
from psfluid.ps.store import check_writable
from psfluid.runtime.place import CPUPlace
from psfluid.runtime.scope import Scope
from psfluid.tables.hashed import HashTable


@dataclass(frozen=True)
class Trained:
    """A model, the job that made it, and how it does on rows that it has not seen."""

    model: Model
    result: Result
    evaluation: Evaluation


def train_model(
    files: Paths,
    output: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    eval_files: Paths | None = None,
    overwrite: bool = False,
    progress: bool | Callable[[Progress], None] = False,
) -> Trained:
    """Train on `files`, measure on `eval_files` or else on a held-out slice, and save the model in `output`.

    Saving comes last, so a run that fails or is interrupted leaves `output` as it was.
    """
    settings, encoding, scope = settings or Settings(), Encoding(), Scope()
    check_writable(output, overwrite)
    source, unseen = _read(files, eval_files, encoding, settings)
    programs = build(settings, encoding, source.rows)
    result = train(
        programs.loss,
        source,
        scope=scope,
        epochs=settings.epochs,
        trainers=settings.trainers,
        pservers=settings.pservers,
        mode=settings.mode,
        address=settings.address,
        local=settings.local,
        place=CPUPlace().named(settings.device),
        progress=progress,
    )
    model = _trained_model(programs, scope, encoding)
    evaluation = model.evaluate(unseen)
    if evaluation.rows and math.isnan(evaluation.log_loss):
        raise FloatingPointError("the model's scores are NaN, so it was not saved: lower the learning rate")
    model.save(output, overwrite)
    return Trained(model, result, evaluation)


def _read(
    files: Paths, eval_files: Paths | None, encoding: Encoding, settings: Settings
) -> tuple[FileSource, Iterable[Feed]]:
    """The rows to train on, and the batches to measure on."""
    source = FileSource(files, encoding, SCORING_ROWS, seed=settings.seed)
    if eval_files:
        paths = [eval_files] if isinstance(eval_files, str | os.PathLike) else list(eval_files)
        deque(stream(paths, encoding, SCORING_ROWS), maxlen=0)  # a bad line must not wait until training is over
        unseen = stream(paths, encoding, SCORING_ROWS)
    else:
        source, held_out = source.hold_out(held_out_share(source.rows))
        unseen = held_out(rank=0, trainers=1, epoch=0)
    if not source.rows:
        raise ValueError("too few rows: none is left to train on once some are held out")
    source.batch_size = settings.batch_size_for(source.rows)
    return source, unseen


def _trained_model(programs: Programs, scope: Scope, encoding: Encoding) -> Model:
    """The model as it will be once saved: no optimizer state, and zeros for an id that training never saw."""
    parameters = {name: scope.get(name) for name, var in programs.inference.main.vars.items() if var.persistable}
    for value in parameters.values():
        if isinstance(value, HashTable):
            value.initial = Distribution("constant", 0.0)
    return Model(programs.inference, parameters, encoding)
