"""What a job has done so far, and a progress bar that shows it."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

LOG_SECONDS = 10.0
"""How often a line is printed where there is no terminal to redraw."""


@dataclass
class Progress:
    """Passed to a job's `progress` function several times a second."""

    epochs: int
    total_examples: int | None  # over all epochs, if the data knows its size
    epoch: int = 0
    examples: int = 0
    seconds: float = 0.0  # since the first step
    examples_per_second: float = 0.0
    losses: list[float] = field(default_factory=list)
    rows: dict[str, int] = field(default_factory=dict)  # of each hash table
    # For each one with a policy: the ids that are "waiting", and the rows "admitted", "expired" and "evicted" so far.
    turnover: dict[str, dict[str, int]] = field(default_factory=dict)
    evaluations: dict[int, dict[str, float]] = field(default_factory=dict)  # the metrics, by step
    # The mean trainer's seconds in "reading", "computing", "waiting" (for the others, or the update) and "network".
    phases: dict[str, float] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)  # the bytes of each table, over all servers
    traffic: dict[str, int] = field(default_factory=dict)  # the bytes of tensors that servers "received" and "sent"
    staleness: float = 0.0  # the steps between a trainer's getting parameters and its update, of late and on average
    saved_at: float | None = None  # the `time.time()` of the last checkpoint that this job wrote
    best_step: int | None = None  # once a job with early stopping has ended, the step whose state it gives
    restarts: int = 0  # how often a lost process has sent the job back to a checkpoint

    @property
    def seconds_left(self) -> float | None:
        known = self.total_examples is not None and self.examples_per_second
        return max(0, (self.total_examples or 0) - self.examples) / self.examples_per_second if known else None

    def __str__(self) -> str:
        recent, left = self.losses[-50:], self.seconds_left
        parts = [
            f"epoch {self.epoch + 1}/{self.epochs}",
            f"{self.examples_per_second:,.0f} examples/s",
            f"loss {sum(recent) / len(recent):.4f}" if recent else "starting",
            f"{sum(self.rows.values()):,} rows" if self.rows else "",
            *(f"{count:,} {key}" for key, count in sum(map(Counter, self.turnover.values()), Counter[str]()).items()),
            f"{self.restarts} restart{'s' * (self.restarts > 1)}" if self.restarts else "",
            "" if left is None else f"{int(left) // 60}:{int(left) % 60:02} left",
        ]
        return "  ".join(filter(None, parts))


@contextmanager
def progress_bar() -> Iterator[Callable[[Progress], None]]:
    """A `progress` function that draws a bar on standard error, or without a terminal, prints a line now and then."""
    from rich.console import Console
    from rich.progress import BarColumn, TextColumn
    from rich.progress import Progress as Bar

    console, latest, next_line = Console(stderr=True), None, time.monotonic() + LOG_SECONDS
    columns = BarColumn(bar_width=16), TextColumn("{task.description}", markup=False)
    with Bar(*columns, console=console, disable=not console.is_terminal, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("starting", total=None)

        def show(progress: Progress) -> None:
            nonlocal latest, next_line
            latest = progress
            bar.update(task, description=str(progress), completed=progress.examples, total=progress.total_examples)
            if bar.disable and time.monotonic() >= next_line:
                print(progress, file=sys.stderr, flush=True)
                next_line = time.monotonic() + LOG_SECONDS

        yield show
    if bar.disable and latest:
        print(latest, file=sys.stderr, flush=True)
