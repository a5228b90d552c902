"""A run's folder. Until the run succeeds it changes only `checkpoints/`, which records whose they are."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from psfluid.cluster.uploads import require_lasting
from psfluid.models.files import complete_or_absent
from psfluid.models.model import Model
from psfluid.ps.store import check_writable
from psfluid.ps.store.checkpoint import numbers_in
from psfluid.ps.store.folders import folder_at
from psfluid.ps.store.manifest import MANIFEST

METRICS, REPORT, EVENTS, CHECKPOINTS = "metrics.json", "report.html", "tensorboard", "checkpoints"
EVENT_FILE = "events.out.tfevents.psfluid"

_RUN = "psfluid-run.json"
_RESULTS = (MANIFEST, METRICS, REPORT)

_log = logging.getLogger(__name__)


class AlreadyTrainedError(FileExistsError):
    """The folder holds the finished results of this very run."""


def digest(identity: Mapping[str, Any]) -> str:
    """What metrics.json keeps of a run's identity, which may have credentials in it."""
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


class Output:
    """A folder that this run has to itself."""

    def __init__(self, directory: Path, overwrite: bool, checkpoint_dir: str | None) -> None:
        self.directory, self._overwrite = directory, overwrite
        self._work = directory / CHECKPOINTS
        self.checkpoint_dir = checkpoint_dir or os.fspath(self._work)
        self.live_events = self._work / EVENT_FILE
        self._is_own = False  # whether what is in `checkpoints/` is this run's

    def refuse_if_taken(self) -> None:
        """Raise unless the folder is free, or may be replaced, or may hold this very run."""
        run = self._unfinished()
        if (
            run is None
            and self._work.exists()
            and any(not p.name.startswith(".psfluid-") for p in self._work.iterdir())
        ):
            raise FileExistsError(f"{self._work} was not made by `psfluid train`: move it, or choose another output")
        # Results beside a run that found none are its own: it was killed as it wrote them.
        if not self._overwrite and (run is None or run["replaces"]) and not self._finished():
            check_writable(self.directory)
            if taken := self._results():
                raise FileExistsError(f"{taken[0]} exists: choose another directory, or overwrite it")

    def begin(self, identity: Mapping[str, Any]) -> None:
        """Go on with the checkpoints of a run with this identity, or else start anew."""
        run = self._unfinished()
        if not self._overwrite and self._finished() == digest(identity):
            raise AlreadyTrainedError(f"{self.directory} already holds the model that these data and settings give")
        if run and self._has_checkpoints(run["identity"].get("checkpoint_dir")):
            differences = ", ".join(name for name, value in identity.items() if run["identity"].get(name) != value)
            if not differences:
                self._is_own = True
                return
            if not self._overwrite:
                raise FileExistsError(
                    f"{self.directory} holds an unfinished run, which differs from this one in: {differences}. "
                    "Repeat its command to resume it, choose another directory, or overwrite it"
                )
        if not self._overwrite:
            check_writable(self.directory)
        self._clear()
        self._is_own = True
        run = {"identity": identity, "replaces": bool(self._results())}
        with complete_or_absent(self._work / _RUN) as file:
            file.write(json.dumps(run, indent=1).encode())

    def finish(self, model: Model, texts: Mapping[str, str]) -> None:
        """Put the model and some files in place, and remove the checkpoints. All is written before any is moved."""
        with ExitStack() as drafts:
            for name, text in texts.items():
                file = drafts.enter_context(complete_or_absent(self.directory / name))
                file.write(text.encode(errors="backslashreplace"))
                file.flush()
            model.save(self.directory, overwrite=True)
        (self.directory / EVENTS).mkdir(exist_ok=True)
        self.live_events.replace(self.directory / EVENTS / EVENT_FILE)
        self._clear()

    def give_up(self) -> None:
        """Leave nothing behind, unless there is something to resume from."""
        if self._is_own and self._has_checkpoints(self.checkpoint_dir):
            advice = "The checkpoints are kept: the same command with --output %s resumes, and others need --overwrite"
            _log.warning(advice, self.directory)
        elif self._is_own:
            self._clear()

    def _has_checkpoints(self, elsewhere: str | None) -> bool:
        return bool(numbers_in(folder_at(elsewhere or self._work)))

    def _results(self) -> list[Path]:
        return [self.directory / name for name in _RESULTS if os.path.lexists(self.directory / name)]

    def _finished(self) -> str | None:
        """The digest of the run whose results are all here, unless another has begun to replace them."""
        if self._unfinished() is None and len(self._results()) == len(_RESULTS):
            with suppress(OSError, ValueError, AttributeError):  # a stranger's file
                return json.loads((self.directory / METRICS).read_bytes()).get("fingerprint")
        return None

    def _unfinished(self) -> dict[str, Any] | None:
        record = self._work / _RUN
        return json.loads(record.read_bytes()) if record.exists() else None

    def _clear(self) -> None:
        """Manifests go first and the record last, so that a kill leaves neither a damaged nor a stranger's folder."""
        for path in sorted(self._work.iterdir(), key=lambda path: (path.name == _RUN, path.name)):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()


@contextmanager
def claimed(directory: str | os.PathLike[str], overwrite: bool, checkpoint_dir: str | None) -> Iterator[Output]:
    """Lock a run's folder. The folders that this makes are removed again if they stay empty."""
    if "://" in os.fspath(directory):
        raise ValueError(f"the output must be a folder on a disk, not {directory}")
    require_lasting(directory)
    check_writable(directory, overwrite=True)
    output, work = Output(Path(directory), overwrite, checkpoint_dir), Path(directory, CHECKPOINTS)
    made = [work, *takewhile(lambda path: not path.exists(), work.parents)]
    work.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        descriptor = os.open(work, os.O_RDONLY)
        stack.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BlockingIOError(f"another run is using {directory}") from None
        try:
            output.refuse_if_taken()
            yield output
        except BaseException:
            output.give_up()
            raise
        finally:
            for folder in made:
                with suppress(OSError):
                    folder.rmdir()
