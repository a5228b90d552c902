"""Seeing a job through lost processes and signals."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from psfluid.cluster.checkpoints import Checkpoints
from psfluid.cluster.cluster import Cluster
from psfluid.cluster.driver import Driver
from psfluid.cluster.progress import Progress
from psfluid.ps.job import Job
from psfluid.ps.message import Disconnected, TrainerGone

_log = logging.getLogger(__name__)


class Supervisor:
    """Runs a job in generations, each with fresh servers and trainers and a new `Driver`, from the last checkpoint.

    Only the loss of a process or of a connection begins a new one. Any other error would just come again.
    """

    def __init__(
        self,
        cluster: Cluster,
        driver_of: Callable[[Job], Driver],
        progress: Progress,
        checkpoints: Checkpoints | None,
        max_restarts: int,
    ) -> None:
        self._cluster, self._driver_of, self._progress = cluster, driver_of, progress
        self._checkpoints = checkpoints if checkpoints and checkpoints.durable else None
        self._max_restarts = max_restarts
        self._driver: Driver | None = None
        self._is_stopping = False

    def run(self, job: Job, given: Mapping[str, Any]) -> dict[str, Any]:
        """Train, and return the trained state. Ctrl-C or SIGTERM raises KeyboardInterrupt once it has saved."""
        with _on_signals(self._stop):
            while True:
                try:
                    trained = self._generation(job, given)
                except (Disconnected, TrainerGone) as error:
                    if self._is_stopping:
                        raise ConnectionError(f"the job could not save before it stopped: {error}") from error
                    job = self._recover(job, error)
                else:
                    if self._is_stopping and self._checkpoints:
                        self._checkpoints.require_saved(trained)
                        raise KeyboardInterrupt
                    return trained

    def _generation(self, job: Job, given: Mapping[str, Any]) -> dict[str, Any]:
        self._cluster.start(job)
        try:
            self._driver = self._driver_of(job)
            return self._driver.run(given)
        finally:
            self._driver = None

    def _recover(self, job: Job, error: Exception) -> Job:
        """The next generation's job, if there is to be one."""
        progress, most = self._progress, self._max_restarts
        loss = f"{self._cluster.blame(error)} after step {len(progress.losses)}"
        if self._checkpoints is None:
            raise ConnectionError(f"{loss}. With a checkpoint_dir, the job would have recovered and gone on") from error
        if progress.restarts >= most:
            raise ConnectionError(
                f"{loss}, and the job has used up max_restarts={most}. Run it again to resume from its last checkpoint"
            ) from error
        progress.restarts += 1
        kept = self._checkpoints.archive.kept
        back = f"the checkpoint of step {kept[0].record.step}" if kept else "the start, as there is no checkpoint yet"
        _log.warning("Restart %d of at most %d: %s. Going back to %s", progress.restarts, most, loss, back)
        return self._checkpoints.adapted(job, progress.epochs)

    def _stop(self, *_: object) -> None:
        if self._is_stopping or self._driver is None or self._checkpoints is None:
            raise KeyboardInterrupt
        self._is_stopping = True
        self._driver.stop()
        _log.warning("Saving a checkpoint, and then stopping. Interrupt again to stop at once")


@contextmanager
def _on_signals(handler: Callable[..., None]) -> Iterator[None]:
    """Handle Ctrl-C and SIGTERM, unless they are ignored, or this is a thread that cannot."""
    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ():
            if (before := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                stack.callback(signal.signal, number, before)
                signal.signal(number, handler)
        yield
