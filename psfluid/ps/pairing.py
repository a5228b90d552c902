"""Two async pushes in one message, for batches so small that the round trip costs more than they do."""

from collections.abc import Sequence
from typing import Any

from psfluid.ir.tensors import SelectedRows
from psfluid.ps.lending import LEAST_BYTES
from psfluid.ps.phases import COMPUTING, EXCHANGING
from psfluid.ps.worker import Feed, Worker

MAX_BYTES = LEAST_BYTES // 2
"""A larger push pays for its bytes, and not for the round trip. No pair has a lent gradient, which has but one room."""


class PairingWorker(Worker):
    """Both batches of a pair see the same parameters. The servers apply their pushes one by one, and answer once."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._unsent = 0
        self._earlier: tuple[dict[str, Any], dict[str, float]] | None = None

    def compute(self, feed: Feed, fetches: Sequence[str] = ()) -> list[Any]:
        if self._unsent:
            self._earlier = self._checked_push()[:2]
            self._pushes += 1
        self._unsent += 1
        return super().compute(feed, fetches)

    def _trade(self, kind: str, upcoming: Sequence[Feed], served: Sequence[str], **request: Any) -> None:
        earlier, batches, self._earlier, self._unsent = self._earlier, self._unsent, None, 0
        super()._trade(kind, upcoming, served, earlier=earlier, **request)
        if kind == "push":
            size = sum([(v.values if isinstance(v, SelectedRows) else v).nbytes for v in request["values"].values()])
            is_short = request["numbers"][COMPUTING] / batches < self.stopwatch.seconds[EXCHANGING]
            self.batches_per_push = 2 if is_short and size <= MAX_BYTES else 1
