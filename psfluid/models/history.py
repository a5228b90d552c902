"""Following a job: its curves, kept for the report and written for TensorBoard as they grow."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from tensorboardX import RecordWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from psfluid.cluster.progress import Progress
from psfluid.models.evaluation import Curve

MAX_POINTS = 200
"""Of a curve that is kept."""


class History:
    """Call it with each `Progress`. It logs the mean loss of every `every` steps."""

    def __init__(self, events: Path, every: int) -> None:
        self._writer, self._every = RecordWriter(str(events.absolute())), every
        self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        self._logged = 0  # steps
        self._evaluated: set[int] = set()
        self._sizes: dict[int, dict[str, int]] = {}

    def __call__(self, progress: Progress) -> None:
        step, losses = len(progress.losses), progress.losses
        if progress.rows:
            self._sizes[step] = progress.rows
        if len(self._sizes) > 2 * MAX_POINTS:
            self._sizes = dict(_thinned(sorted(self._sizes.items())))
        ends = range(self._logged + self._every, step + 1, self._every)
        for end in ends:
            self._log(end, {"train/loss": sum(losses[end - self._every : end]) / self._every})
            self._logged = end
        if ends:
            rows = {f"rows/{table}": count for table, count in progress.rows.items()}
            phases = {f"seconds/{phase}": seconds for phase, seconds in progress.phases.items()}
            self._log(step, {"train/examples_per_second": progress.examples_per_second, **rows, **phases})
        for at in sorted(progress.evaluations.keys() - self._evaluated):
            self._log(at, {f"eval/{name}": value for name, value in progress.evaluations[at].items()})
            self._evaluated.add(at)
        if ends:
            self._writer.flush()

    def growth(self) -> dict[str, Curve]:
        """Each table's rows, by step."""
        sizes = _thinned(sorted(self._sizes.items()))
        return {table: [(step, rows[table]) for step, rows in sizes] for table in (sizes[0][1] if sizes else ())}

    def close(self) -> None:
        self._writer.close()

    def _log(self, step: int, scalars: Mapping[str, float]) -> None:
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()])
        self._writer.write(Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())


def smoothed(losses: Sequence[float], points: int = 60) -> Curve:
    """The mean loss of stretches of steps, each at its last step."""
    parts = np.array_split(np.asarray(losses), max(1, min(points, len(losses))))
    ends = np.cumsum([len(part) for part in parts]).tolist()
    return [(end, float(part.mean())) for end, part in zip(ends, parts, strict=True) if len(part)]


def _thinned(points: list) -> list:
    """About `MAX_POINTS` of some pairs, evenly spaced by their step, with the first and the last."""
    steps = np.array([step for step, _ in points])
    chosen = np.unique(steps.searchsorted(np.linspace(steps[0], steps[-1], MAX_POINTS))) if points else steps
    return [points[at] for at in chosen]
