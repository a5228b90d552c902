"""Following a job by its servers' status, and noticing when it stalls."""

import time
from collections.abc import Callable

from psfluid.cluster.progress import Progress
from psfluid.ir.types import Kind
from psfluid.ps.client import Client
from psfluid.ps.message import Message
from psfluid.ps.meter import MEMORY, STALENESS, TRAFFIC, summed
from psfluid.ps.phases import phases_of
from psfluid.ps.protocol import COUNT, ROWS, under
from psfluid.tables.ledger import LEDGER


class Watch:
    """Keeps `progress` up to date with one generation's servers, which count from where it stands at `begin`."""

    def __init__(
        self, client: Client, progress: Progress, report: Callable[[Progress], None], stall_seconds: float | None
    ) -> None:
        self._client, self._progress, self._report, self._stall_seconds = client, progress, report, stall_seconds
        state = client.job.split.state
        self._hashed = [n for n in client.job.split.tables if state[n].parameter and state[n].type.kind is Kind.TABLE]
        self._seconds_before, self._phases_before = progress.seconds, progress.phases
        self._first: tuple[float, int] | None = None  # the time and the examples when a step was first seen
        self._fetches = 0.0
        self.begin()
        self.expect()

    def begin(self) -> None:
        """Training is about to start."""
        self._began, self._examples_before = time.monotonic(), self._progress.examples

    def expect(self, work: str = "step") -> None:
        """The trainers are being given work, so time without any of it counts as a stall from now on."""
        self._work, self._moved_at = work, time.monotonic()

    def poll(self, **orders: float) -> None:
        """Ask the servers how the job stands, giving them `orders`, and report it."""
        replies, now = self._client.ask("status", numbers=orders).replies, time.monotonic()
        status = replies[0]
        self._note_servers(replies)
        if len(status.tensors["losses"]):
            self._note_steps(status, now)
        # Trainers that evaluate or replay take no steps, but they do fetch parameters.
        if len(status.tensors["losses"]) or status.numbers["fetches"] != self._fetches:
            self._moved_at, self._fetches = now, status.numbers["fetches"]
        elif self._stall_seconds is not None and now - self._moved_at > self._stall_seconds:
            awaited = ", ".join(f"trainer {rank}" for rank in status.tensors["awaited"])
            raise TimeoutError(
                f"no {self._work} in {self._stall_seconds:g} seconds: the servers are waiting for {awaited}. "
                "If a batch can take that long, raise stall_seconds"
            )
        self._report(self._progress)

    def _note_servers(self, replies: list[Message]) -> None:
        progress, numbers = self._progress, [reply.numbers for reply in replies]
        progress.memory, progress.traffic = summed(MEMORY, numbers), summed(TRAFFIC, numbers)
        progress.staleness = numbers[0].get(STALENESS, progress.staleness)
        phases = phases_of(numbers, self._client.job.shape.trainers)
        progress.phases = {name: seconds + self._phases_before.get(name, 0.0) for name, seconds in phases.items()}
        progress.rows = {name: sum(int(part[ROWS + name]) for part in numbers) for name in self._hashed}
        for name in self._hashed:
            if (counts := [under(name + LEDGER + COUNT, part) for part in numbers])[0]:
                progress.turnover[name] = {key: sum(int(part[key]) for part in counts) for key in counts[0]}

    def _note_steps(self, status: Message, now: float) -> None:
        progress = self._progress
        progress.losses += status.tensors["losses"].tolist()
        progress.examples = self._examples_before + int(status.numbers["examples"])
        # The first step also compiles, so it is left out of the rate once there is another.
        start, before = self._first or (self._began, self._examples_before)
        self._first = self._first or (now, progress.examples)
        progress.seconds = self._seconds_before + now - self._began
        progress.examples_per_second = (progress.examples - before) / (now - start)
