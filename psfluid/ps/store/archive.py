"""A folder of checkpoints, for the one job that writes to it."""

import fcntl
import logging
import re
import secrets
from contextlib import ExitStack
from dataclasses import replace

from psfluid.ps.store.checkpoint import MANIFEST_NAME, Checkpoint, manifest_name, numbers_in
from psfluid.ps.store.chunks import ChunkWriter
from psfluid.ps.store.folders import DRAFT, Disk, Location, folder_at
from psfluid.ps.store.manifest import Manifest
from psfluid.tables.patched import PatchedTable

OWNER, LOCK = "psfluid.owner", "psfluid.lock"
KEEP = 2
"""How many of the newest checkpoints are kept."""

_STATE = "state-"
_OWN_FILE = re.compile(rf"{_STATE}[0-9a-f]{{16}}/[0-9]{{10}}\.(arrow|bin)|{MANIFEST_NAME.pattern}({DRAFT})?")

_log = logging.getLogger(__name__)


def prefix_of(save: int, writer: int) -> str:
    """How the paths start that one writer gives its files in one save."""
    return f"{_STATE}{save:016x}/{writer:04}"


class Archive:
    """A disk's lock keeps a second job out. Object storage has none, so there the later job ousts the earlier."""

    def __init__(self, directory: Location) -> None:
        self.folder = folder_at(directory)
        self.kept: list[Checkpoint] = []  # the newest first
        self._mark, self._lock = secrets.token_hex(16).encode(), ExitStack()

    def claim(self) -> None:
        """Make the folder this job's, until `release`."""
        try:
            if isinstance(self.folder, Disk):
                self.folder.root.mkdir(parents=True, exist_ok=True)
                lock = self._lock.enter_context((self.folder.root / LOCK).open("ab"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            else:
                self.folder.publish(OWNER, self._mark)
        except OSError as error:
            self.release()
            reason = "another job is using it" if isinstance(error, BlockingIOError) else error.strerror or error
            raise type(error)(f"cannot keep checkpoints in {self.folder.name()}: {reason}") from error

    def release(self) -> None:
        self._lock.close()

    def add(self, manifest: Manifest) -> None:
        """Publish a checkpoint whose files are written, and remove those that it makes needless."""
        missing = {file.path for file in manifest.files()}.difference(self.folder.listing(_STATE))
        self._require_ownership()
        if missing:
            raise FileNotFoundError(f"{self.folder.name(min(missing))} is missing")
        number = max(numbers_in(self.folder), default=0) + 1
        self.folder.publish(manifest_name(number), manifest.encode())
        newest = Checkpoint(self.folder.location, number)
        known = [newest, *self.kept]
        # One damaged file must not cost them all, so one is kept that shares none with the newest.
        needed = [*known[:KEEP], *[old for old in known if old.paths.isdisjoint(newest.paths)][:1]]
        best_steps = {checkpoint.record.best_step for checkpoint in needed}
        best = {old.record.step: old for old in reversed(known) if old.record.step in best_steps}
        self.kept = [old for old in known if old in needed or old in best.values()]
        self.sweep()

    def compacted(self, checkpoint: Checkpoint) -> Checkpoint:
        """Rewrite each table of a kept checkpoint as one sorted run, whose rows are quick to find, if there is room."""
        writer = ChunkWriter(self.folder.write, prefix_of(secrets.randbits(53), 0))
        variables = dict(checkpoint.variables)
        try:
            for name, variable in checkpoint.state.items():
                if variable.patches and isinstance(table := checkpoint.load(name), PatchedTable):
                    chunks = tuple(writer.rows(*rows) for rows in table.chunks())
                    variables[name] = replace(variable, chunks=chunks, patches=())
            self._require_ownership()
            self.folder.publish(checkpoint.path, replace(checkpoint.manifest, variables=variables).encode())
        except OSError as error:
            _log.warning(
                "The tables in %s could not be compacted, so reading them is slow: %s", self.folder.name(), error
            )
        at = self.kept.index(checkpoint)
        self.kept[at] = Checkpoint(self.folder.location, checkpoint.number)
        self.sweep()
        return self.kept[at]

    def has_spare(self) -> bool:
        """Whether some checkpoint shares no file with the newest."""
        return any(old.paths.isdisjoint(self.kept[0].paths) for old in self.kept[1:])

    def sweep(self) -> None:
        """Remove the files of checkpoints that are not kept, and of saves that did not finish. None is under way."""
        needed = {path for checkpoint in self.kept for path in (checkpoint.path, *checkpoint.paths)}
        needless = [path for path in self.folder.listing(_STATE) if _OWN_FILE.fullmatch(path) and path not in needed]
        self._require_ownership()  # after the listing, which then has no file of a later job
        self.folder.remove(sorted(needless))  # manifests sort first

    def _require_ownership(self) -> None:
        if not isinstance(self.folder, Disk) and self.folder.read(OWNER) != self._mark:
            raise RuntimeError(f"another job has taken over the checkpoints in {self.folder.name()}")
