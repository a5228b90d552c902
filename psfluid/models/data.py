"""The rows that a run trains on and those that it is measured on."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from psfluid.data.encoding import Encoding
from psfluid.data.feeds import Feed, row_count
from psfluid.data.inference import infer_encoding
from psfluid.data.layout import folded
from psfluid.data.source import FileSource
from psfluid.data.storage import Paths
from psfluid.models.model import Model
from psfluid.models.programs import Sizes
from psfluid.models.rows import SCORING_ROWS
from psfluid.models.settings import MAX_HELD_OUT, Settings

_KINDS = {"ignore": "ignored", "lists": "list"}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InMemory:
    """Batches that were read once, so that an evaluation reads no file."""

    batches: list[Feed]

    def __call__(self, rank: int, trainers: int, epoch: int) -> list[Feed]:
        return self.batches[rank::trainers]


class Data:
    """Infers an encoding, scans the files, and holds rows out unless there are `eval_files`."""

    def __init__(self, files: Paths, eval_files: Paths | None, settings: Settings) -> None:
        if eval_files and settings.hold_out:
            raise ValueError("with files to measure on, no rows are held out: give --eval or --hold-out, not both")
        self.encoding = _encoding(files, settings)
        _log.info("%s", self.encoding)
        self.train = self._open(files, settings, shuffle=True)
        self.skipped, self.is_held_out = self.train.skipped, not eval_files
        self.eval: FileSource | None = None
        if eval_files:
            self.eval = self._open(eval_files, settings, shuffle=False)
        elif share := settings.hold_out_for(self.train.rows):
            self.train, self.eval = self.train.hold_out(share)
        if not self.train.rows:
            raise ValueError("too few rows: none is left to train on once some are held out")
        self.unseen_rows = self.eval.rows if self.eval else 0
        self.unseen = _checked(self.eval) if self.eval and self.eval.rows else None
        self.sizes = _sizes(self.train)
        self.train.batch_size = settings.batch_size_for(self.train.rows)

    def _open(self, files: Paths, settings: Settings, shuffle: bool) -> FileSource:
        source = FileSource(
            files, self.encoding, SCORING_ROWS, shuffle, settings.seed, skip_bad_rows=settings.skip_bad_rows
        )
        if source.skipped:
            count = f"{source.skipped:,} bad row{'s' * (source.skipped > 1)}"
            _log.warning("Skipped %s. The first: %s", count, source.first_skipped)
        return source


def _encoding(files: Paths, settings: Settings) -> Encoding:
    if not settings.warm_start:
        return infer_encoding(
            files, **settings.kinds, columns=settings.columns, task=settings.task, format=settings.format
        )
    # The tables are keyed by the ids that the earlier encoding gives.
    encoding = Model.load(settings.warm_start).encoding
    kinds = {folded(column.name): column.kind for column in encoding.columns}
    for flag, names in settings.kinds.items():
        for name in [names] if flag in ("label", "weight") else names.split(","):
            if name and (kind := kinds.get(folded(name), "ignored")) != _KINDS.get(flag, flag):
                raise ValueError(f"--{flag} names {name!r}, but the warm start has that column as {kind}")
    if settings.task not in (None, encoding.task):
        raise ValueError(f"the task is {settings.task}, but that of the warm start is {encoding.task}")
    names = tuple(name.strip() for name in settings.columns.split(",")) if settings.columns else encoding.layout.names
    return replace(
        encoding, layout=replace(encoding.layout, names=names, format=settings.format or encoding.layout.format)
    )


def _checked(source: FileSource) -> Callable[[int, int, int], Iterable[Feed]]:
    """Read a source through, since a bad line must not wait until training is over, and keep it if it is small."""
    is_small = source.rows <= 2 * MAX_HELD_OUT
    batches = [feed for feed in source(0, 1, 0) if is_small]
    return InMemory(batches) if is_small else source


def _sizes(source: FileSource) -> Sizes:
    """Only lists and weights call for a look at the rows."""
    encoding = source.encoding
    if not encoding.list_columns and not encoding.of_kind("weight"):
        return Sizes(source.rows, encoding.id_columns)
    feed = next(source(0, 1, 0))
    items = len(feed["lists"].data) / row_count(feed) if encoding.list_columns else 0
    weight = float(feed["weight"].mean(dtype=float)) if "weight" in feed else 1.0
    return Sizes(source.rows, max(1, encoding.id_columns + items), weight or 1.0)
