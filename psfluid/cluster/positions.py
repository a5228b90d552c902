"""Where the trainers stand in their data, and taking them back there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from psfluid.ps.store.checkpoint import Record


class Standing(NamedTuple):
    """Where one trainer is."""

    steps: int  # in the whole job, which key its random numbers
    batches: int  # in this epoch, or since it resumed at a position
    digest: str  # of its first batch and of its next


class Bookmark(NamedTuple):
    """Where the trainers of a job are to go on. In mid-epoch it has a file source's position, or batches to skip."""

    epoch: int
    steps: Sequence[int]
    position: np.ndarray | None = None
    replay: Sequence[tuple[int, str]] | None = None

    @classmethod
    def of(cls, record: Record, trainers: int) -> "Bookmark":
        """The place of a checkpoint, for this many trainers."""
        steps = record.trainer_steps
        if record.replay is not None and len(steps) != trainers:
            raise ValueError(
                f"the checkpoint was cut in mid-epoch with trainers={len(steps)}, and only a file source can be shared "
                f"anew among {trainers}: resume with trainers={len(steps)}, or pass it as warm_start"
            )
        position = None if record.position is None else np.array(record.position, np.int64)
        return cls(record.epoch, steps if len(steps) == trainers else [max(steps)] * trainers, position, record.replay)

    def moved(self, source: Any, epoch: int, ended: bool, standings: Sequence[Standing]) -> "Bookmark":
        """The place of trainers that set out from this one, and now stand so in `epoch`."""
        steps = [standing.steps for standing in standings]
        if ended:
            return Bookmark(epoch + 1, steps)
        if not hasattr(source, "position"):
            return Bookmark(epoch, steps, replay=[(standing.batches, standing.digest) for standing in standings])
        taken = [standing.batches * source.batch_size for standing in standings]  # only the last batch is short
        return Bookmark(epoch, steps, source.position(epoch, taken, self.position if epoch == self.epoch else None))
