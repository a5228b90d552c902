"""A job's checkpoints: which one it resumes from, and which state it ends with. They outlast any one cluster."""

import logging
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from psfluid.cluster import fingerprints
from psfluid.cluster.evaluation import Evaluation
from psfluid.cluster.positions import Bookmark
from psfluid.cluster.stopping import EarlyStopping, Evaluations
from psfluid.cluster.uploads import require_lasting
from psfluid.ir.program import ProgramDesc, VarDesc
from psfluid.ir.types import Kind, VarType
from psfluid.ps.job import Job
from psfluid.ps.store import Stored, StoreError, save
from psfluid.ps.store.archive import Archive
from psfluid.ps.store.checkpoint import LOSSES, Checkpoint, by_merit, first_good, numbers_in, survey
from psfluid.ps.store.folders import Location, folder_at
from psfluid.ps.store.manifest import MANIFEST, Variable

_REMEDY = "Give this job another checkpoint_dir, and to start from these weights, pass this one as warm_start"

_log = logging.getLogger(__name__)


@dataclass
class Checkpoints:
    """Where and when a job saves. A folder that is not `durable` only holds the best state for early stopping."""

    archive: Archive
    source: Any
    program: str  # its fingerprint
    every: int | None = None  # in steps; None goes by time
    stopping: EarlyStopping | None = None
    durable: bool = True
    # Fingerprints of what the evaluations so far were taken on, and of each metric in them.
    eval_data: str | None = None
    metrics: dict[str, str] = field(default_factory=dict)
    failure: str | None = None  # why the latest save failed, if it did

    @property
    def data(self) -> str | None:
        """The data's fingerprint, if it has one."""
        return getattr(self.source, "fingerprint", None)

    def adapted(self, job: Job, epochs: int) -> Job:
        """`job`, as one that saves here and goes on from what is here. Another job's checkpoints are refused."""
        job = replace(job, checkpoint_dir=self.archive.folder.location)
        found = list(survey(job.checkpoint_dir).values())
        if not found:
            return job
        newest = next((one for one in found if isinstance(one, Checkpoint)), None) or first_good(found, id)[0]
        self._require_own(newest, job, epochs)
        return replace(job, seed=newest.record.seed, given=frozenset(job.split.state), unseen=newest.initial)

    def is_empty(self) -> bool:
        return not numbers_in(self.archive.folder)

    def newest(self) -> tuple[Checkpoint, dict[str, Any]] | None:
        """The newest checkpoint that is whole, with its state. None if nothing has been saved yet."""
        found = list(survey(self.archive.folder.location).values())
        if not found:
            self.archive.kept = []
            self.archive.sweep()
            return None
        checkpoint, values = first_good(found, lambda one: (one.load(LOSSES), one.mapped())[1])
        self.archive.kept = [one for one in found[found.index(checkpoint) :] if isinstance(one, Checkpoint)]
        self.eval_data, self.metrics = checkpoint.record.eval_data, checkpoint.record.metrics
        if self.archive.kept == found:  # damaged ones stay until there is a newer one
            self.archive.sweep()
        return checkpoint, values

    def best(self, evaluations: Evaluations, last_step: int) -> Checkpoint | None:
        """The checkpoint that early stopping ends with, or None if the state of the last step is the one."""
        ranked = self.stopping.ranked(evaluations) if self.stopping else []
        saved = {one.record.step: one for one in reversed(self.archive.kept)}
        step = next((one for one in ranked if one == last_step or (one in saved and _is_whole(saved[one]))), last_step)
        if ranked and step != ranked[0]:
            _log.warning("Step %d was the best, but has no whole checkpoint. Falling back to step %d", ranked[0], step)
        return None if step == last_step else saved[step]

    def note(self, evaluation: Evaluation) -> None:
        """Record what an evaluation has just measured."""
        self.eval_data, self.metrics = evaluation.fingerprint, self.metrics | evaluation.definitions

    def require_comparable(self, evaluation: Evaluation) -> None:
        """Refuse to add to stored evaluations that measured something else, since early stopping would compare them."""
        where = f"the checkpoint in {self.archive.folder.name()}"
        if evaluation.fingerprint != self.eval_data:
            advice = "If it is a function that draws its rows at random, seed it"
            raise ValueError(f"{where} has metrics of other eval_data, which cannot be compared. {advice}. {_REMEDY}")
        for name, definition in evaluation.definitions.items():
            if self.metrics.get(name, definition) != definition:
                raise ValueError(f"{where} has another metric called {name!r}: give this one a new name")

    def require_saved(self, trained: Mapping[str, Any]) -> None:
        """Raise OSError if the job's last save failed. The error may end the process, so first try another folder."""
        if not (self.durable and self.failure):
            return
        try:
            rescue = f"There is a copy for warm_start in {_temporary_copy(trained)}"
        except (OSError, StoreError) as error:
            rescue = f"No copy could be written to the temporary folder either ({error})"
        raise OSError(f"training has stopped, but its last state is in no checkpoint. {self.failure}. {rescue}")

    def _require_own(self, checkpoint: Checkpoint, job: Job, epochs: int) -> None:
        where, record, state = f"the checkpoint in {checkpoint.directory}", checkpoint.record, job.split.state
        differences = [f"it has {name!r}, which this Program lacks" for name in checkpoint.state if name not in state]
        for name, var in state.items():
            stored = checkpoint.state.get(name)
            if problem := _mismatch(var, stored) if stored else f"it lacks {name!r}":
                differences.append(problem)
        if differences:
            more = f"; and {len(differences) - 8} more" if len(differences) > 8 else ""
            raise ValueError(f"{where} is of another model: {'; '.join(differences[:8])}{more}. {_REMEDY}")
        if record.program != self.program:
            what = "its operators, optimizer settings, initializers or random_seed differ"
            raise ValueError(f"{where} is of another Program: {what}. {_REMEDY}")
        if record.data != self.data:
            raise ValueError(f"{where} was trained on other data, or on other batches of it. {_REMEDY}")
        bookmark = Bookmark.of(record, job.shape.trainers)
        begun = record.epoch + (bookmark.position is not None or bookmark.replay is not None)
        if begun > epochs:
            raise ValueError(f"{where} has reached epoch {begun}, which is beyond epochs={epochs}. {_REMEDY}")


@contextmanager
def checkpoints_of(
    job: Job,
    program: ProgramDesc,
    source: Any,
    directory: Location | None,
    every: int | None = None,
    stopping: EarlyStopping | None = None,
) -> Iterator[Checkpoints | None]:
    """Claim a job's folder, which is a temporary one if it has only early stopping. None if it saves nothing."""
    if every is not None and (directory is None or not isinstance(every, int) or every < 1):
        raise ValueError(f"checkpoint_steps needs checkpoint_dir, and must be a whole number, 1 or more, not {every!r}")
    if directory is None and stopping is None:
        yield None
        return
    if directory == "":
        raise ValueError("checkpoint_dir is empty: give a folder, or None")
    if directory is not None:
        require_lasting(directory)
    with ExitStack() as stack:
        archive = Archive(directory or stack.enter_context(tempfile.TemporaryDirectory(prefix="psfluid-best-")))
        archive.claim()
        stack.callback(archive.release)
        fingerprint = fingerprints.of_programs([job.startup, program], job.split.state)
        yield Checkpoints(archive, source, fingerprint, every, stopping, directory is not None)


def warm_values(directory: Location, state: Mapping[str, VarDesc]) -> dict[str, Any]:
    """The parameters among `state` that a saved model or a folder of checkpoints has. The others are logged."""
    parameters = {name: var for name, var in state.items() if var.parameter}
    stored: Stored
    values: dict[str, Any]
    if (folder := folder_at(directory)).exists(MANIFEST):
        stored = Stored(directory)
        values = {name: stored.load(name) for name in parameters if name in stored.variables}
    elif numbers_in(folder):
        stored, values = first_good(by_merit(directory), lambda checkpoint: checkpoint.mapped(parameters))
    else:
        raise StoreError(f"warm_start needs a saved model or checkpoints, and {folder.name()} holds neither")
    if not values:
        has, wanted = (", ".join(list(names)[:8]) for names in (stored.variables, parameters))
        raise ValueError(f"warm_start found none of the parameters ({wanted}) in {folder.name()}, which has {has}")
    for name, value in values.items():
        if problem := _mismatch(parameters[name], stored.variables[name]):
            raise ValueError(f"{folder.name()} cannot be a warm_start: {problem}")
        if getattr(value, "bookkeeping", None):
            value.bookkeeping = None  # sightings belong to the old data
    if missing := [name for name in parameters if name not in values]:
        _log.warning("warm_start did not find these parameters in %s: %s", folder.name(), ", ".join(missing))
    return values


def _temporary_copy(values: Mapping[str, Any]) -> str:
    with ExitStack() as undo:
        folder = tempfile.mkdtemp(prefix="psfluid-unsaved-")
        undo.callback(shutil.rmtree, folder, ignore_errors=True)
        save(folder, values)
        undo.pop_all()
    return folder


def _is_whole(checkpoint: Checkpoint) -> bool:
    try:
        checkpoint.verify()
    except StoreError as error:
        _log.warning("%s", error)
        return False
    return True


def _mismatch(var: VarDesc, stored: Variable) -> str:
    hashed = stored.is_table and stored.shape[0] is None
    found = VarType(stored.shape, stored.dtype, kind=Kind.TABLE if hashed else Kind.TENSOR)
    same = (found.shape, found.dtype) == (var.type.shape, var.type.dtype)
    return "" if same else f"it has {var.name!r} as {found}, and this Program as {var.type}"
