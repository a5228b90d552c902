"""Seeing a job through, on a cluster that has been started."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from psfluid.cluster import transfer
from psfluid.cluster.checkpoints import Checkpoints
from psfluid.cluster.cluster import Cluster
from psfluid.cluster.evaluation import Evaluation
from psfluid.cluster.positions import Bookmark
from psfluid.cluster.progress import Progress
from psfluid.cluster.saving import Saving
from psfluid.cluster.watching import Watch
from psfluid.ps.client import Client
from psfluid.ps.job import Job
from psfluid.ps.protocol import DRIVER
from psfluid.ps.store.checkpoint import LOSSES, Checkpoint

_log = logging.getLogger(__name__)


class Driver:
    """Loads the servers, and runs the epochs, pausing them to evaluate and to save.

    It needs servers and trainers that are freshly started, and begins at the newest good one of `checkpoints`.
    """

    def __init__(
        self,
        job: Job,
        cluster: Cluster,
        progress: Progress,
        report: Callable[[Progress], None],
        stall_seconds: float | None,
        evaluation: Evaluation | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> None:
        self._evaluation, self._eval_steps = evaluation, evaluation.every if evaluation else None
        self._job, self._cluster, self._client = job, cluster, Client(job, cluster.dial, DRIVER)
        self._progress, self._report = progress, report
        self._watch = Watch(self._client, progress, report, stall_seconds)
        self._checkpoints, self._stopping = checkpoints, checkpoints.stopping if checkpoints else None
        self._saving = Saving(checkpoints, self._client, progress) if checkpoints else None
        self._durable = bool(checkpoints and checkpoints.durable)
        self._must_stop = False
        # Where this cluster set out. Its servers count steps from there.
        self._bookmark, self._steps_before = Bookmark(0, ()), 0

    def run(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Train from a checkpoint, or else from the `given` values, and return the trained state."""
        progress = self._progress
        with closing(self._client):
            resumed = self._start(given)
            if self._evaluation:
                self._cluster.call("prepare", self._evaluation)
            self._watch.begin()
            self._check_evaluations()
            epoch = self._bookmark.epoch
            if resumed and self._is_done(epoch):
                _log.warning(
                    "The job in %s has finished, at step %d: nothing is trained", resumed.directory, self._step
                )
            while not self._is_done(epoch):
                progress.epoch, before = epoch, self._step
                ended = self._stretch()
                epoch += ended
                is_last = epoch == progress.epochs
                evaluated = (_crossed(before, self._step, self._eval_steps) or is_last) if self._eval_steps else ended
                if evaluated:
                    self._evaluate()
                stops = self._must_stop  # a signal that comes from here on is for the next round, which saves for it
                self._save(before, ended, held=self._is_done(epoch) or stops)
                if stops:
                    self._interrupt()
            self._evaluate()
            self._cluster.call("finish")
            return self._result()

    def stop(self) -> None:
        """Make `run` pause, save if the job has a checkpoint_dir, and raise KeyboardInterrupt. It only sets a flag."""
        self._must_stop = True

    @property
    def _step(self) -> int:
        return len(self._progress.losses)

    def _start(self, given: Mapping[str, Any]) -> Checkpoint | None:
        """Take the servers, the trainers and the progress to the newest checkpoint, or to the beginning."""
        progress = self._progress
        checkpoint, values = (self._checkpoints and self._checkpoints.newest()) or (None, given)
        progress.losses, progress.evaluations, progress.examples = [], {}, 0
        if checkpoint:
            record = checkpoint.record
            _log.info("Resuming from step %d, in %s", record.step, checkpoint.directory)
            self._bookmark, self._steps_before = Bookmark.of(record, self._job.shape.trainers), record.step
            progress.losses = np.asarray(checkpoint.load(LOSSES)).tolist()
            progress.evaluations, progress.examples = dict(record.evaluations), record.examples
        progress.epoch = max(0, min(self._bookmark.epoch, progress.epochs - 1))
        transfer.load(self._client, values)
        if checkpoint:
            self._replay()
        if self._saving:
            self._saving.start(checkpoint)
        return checkpoint

    def _replay(self) -> None:
        """Take the trainers to the bookmark. Other batches may mean another job, unless this one did the saving."""
        matches = self._call("replayed batch", "resume", self._bookmark, self._step)
        if all(matches):
            return
        problem = (
            f"the data gives trainer {matches.index(False)} other batches in epoch {self._bookmark.epoch} than it did "
            "before the checkpoint"
        )
        if self._progress.saved_at is None:
            raise ValueError(
                f"{problem}, so the job cannot resume. Seed its shuffling from (rank, epoch). To read new data from "
                "its start, pass the checkpoint as warm_start"
            )
        _log.warning(
            "The job goes on, but %s, so in that epoch some rows may be seen twice and others not at all. To recover "
            "exactly, seed its shuffling from (rank, epoch)",
            problem,
        )

    def _check_evaluations(self) -> None:
        """Evaluations that another run stored must be of the same thing. A function's rows show only by being read."""
        if self._evaluation and self._checkpoints and self._progress.evaluations and self._progress.saved_at is None:
            if self._evaluation.fingerprint is None:
                self._evaluation.run(partial(self._call, "batch of eval_data"))
                if self._evaluation.fingerprint != self._checkpoints.eval_data and not self._stopping:
                    _log.warning("eval_data gives other rows than it did, so the earlier metrics are dropped")
                    self._progress.evaluations, self._checkpoints.metrics = {}, {}
                    return
            self._checkpoints.require_comparable(self._evaluation)

    def _interrupt(self) -> None:
        """End as a signal asked, or with an error if the save for it has failed."""
        if self._checkpoints and self._checkpoints.failure:
            self._checkpoints.require_saved(transfer.collect(self._client))
        raise KeyboardInterrupt

    def _call(self, work: str, method: str, *arguments: Any) -> list[Any]:
        """Call all trainers, and give up if they stall. `work` is what the error says that there was none of."""
        self._watch.expect(work)
        return self._cluster.call(method, *arguments, poll=self._watch.poll)

    def _is_done(self, epoch: int) -> bool:
        stopped = self._stopping is not None and self._stopping.is_due(self._progress.evaluations)
        return stopped or epoch >= self._progress.epochs

    def _stretch(self) -> bool:
        """Train up to the next evaluation or checkpoint, or to the end of the epoch. Returns whether that has come."""
        periods = filter(None, [self._eval_steps, self._checkpoints.every if self._checkpoints else None])
        pause_at = min(((self._step // every + 1) * every for every in periods), default=math.inf)
        self._watch.expect()
        self._watch.poll(pause_at=pause_at - self._steps_before)
        ended = all(self._cluster.call("train", self._progress.epoch, poll=self._poll))
        self._watch.expect()
        self._watch.poll()
        return ended

    def _poll(self) -> None:
        if self._saving:
            self._saving.poll()
        if self._must_stop or (self._saving and self._saving.is_due()):
            self._watch.poll(pause_at=0)
        else:
            self._watch.poll()

    def _save(self, before: int, ended: bool, held: bool) -> None:
        """Take a checkpoint, if one is called for after the stretch from step `before`. If `held`, wait for it."""
        if self._saving is None or self._checkpoints is None:
            return
        is_best = self._stopping is not None and self._stopping.best_step(self._progress.evaluations) == self._step
        is_due = held or self._saving.is_due() or _crossed(before, self._step, self._checkpoints.every)
        if (is_due and self._durable) or (is_best and not held):
            standings, source = self._cluster.call("standing"), self._checkpoints.source
            bookmark = self._bookmark.moved(source, self._progress.epoch, ended, standings)
            self._saving.cut(bookmark, held)
            if held and self._checkpoints.failure:  # no later save will make up for it
                self._saving.cut(bookmark, held)

    def _evaluate(self) -> None:
        known = self._progress.evaluations.get(self._step, {})  # a resumed job may have more metrics
        if self._evaluation and not self._evaluation.metrics.keys() <= known.keys():
            found = self._evaluation.run(partial(self._call, "batch of eval_data"))
            self._progress.evaluations[self._step] = known | found
            if self._checkpoints:
                self._checkpoints.note(self._evaluation)
            self._report(self._progress)

    def _result(self) -> dict[str, Any]:
        if self._saving is None or self._checkpoints is None:
            return transfer.collect(self._client)
        self._saving.wait()
        best = self._checkpoints.best(self._progress.evaluations, self._step)
        if self._stopping:
            self._progress.best_step = best.record.step if best else self._step
        kept = self._checkpoints.archive.kept
        checkpoint = best or next((one for one in kept[:1] if one.record.step == self._step), None)
        if checkpoint and not checkpoint.fits_in_memory():
            return self._checkpoints.archive.compacted(checkpoint).values()
        return best.values() if best else transfer.collect(self._client)


def _crossed(before: int, step: int, every: int | None) -> bool:
    """Whether a multiple of `every` lies after `before`, up to `step`."""
    return every is not None and every > 0 and step // every > before // every
