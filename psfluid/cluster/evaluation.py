"""Measuring a model on data that all trainers share, with every row counted once."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from psfluid.cluster import fingerprints
from psfluid.ir.program import ProgramDesc
from psfluid.kernels.device import to_host
from psfluid.ops.values import plain
from psfluid.passes.prune import for_test
from psfluid.passes.split.totals import split_totals
from psfluid.ps.worker import Feed, Source, Worker


class RowMetric(NamedTuple):
    """A function of every row's values of some variables, such as an AUC of scores and labels."""

    kind: str
    function: Callable[..., float]
    columns: tuple[str, ...]
    higher_is_better: bool = False


@dataclass
class Measurements:
    """What one trainer found."""

    batches: int = 0
    sums: dict[str, Any] = field(default_factory=lambda: defaultdict(float))  # of each total, and of each weight
    columns: dict[str, list[np.ndarray]] = field(default_factory=lambda: defaultdict(list))
    checksums: Counter[str] = field(default_factory=Counter)  # of each feed, if the data has no fingerprint


class Evaluation:
    """Some metrics, each a `RowMetric` or the name of a variable, and the data to take them on."""

    def __init__(
        self, program: ProgramDesc, data: Source, metrics: Mapping[str, RowMetric | str], every: int | None = None
    ) -> None:
        """They are taken after `every` so many steps, or else after each epoch."""
        self.data, self.metrics, self.every, program = data, dict(metrics), every, for_test(program)
        self.fingerprint: str | None = getattr(data, "fingerprint", None)
        """Of the data. That of a function is known once it has been measured on."""
        self.definitions = {
            name: fingerprints.of_values(program, [m])
            if isinstance(m, str)
            else f"{m.kind} of {fingerprints.of_values(program, m.columns)}"
            for name, m in metrics.items()
        }
        """A fingerprint of what each metric computes."""
        self._is_summed = self.fingerprint is None
        self._numbers = [metric for metric in metrics.values() if isinstance(metric, str)]
        self._columns = list({name: None for m in metrics.values() if isinstance(m, RowMetric) for name in m.columns})
        self._totals = split_totals(program, self._numbers, self._columns)

    def run(self, call: Callable[..., list[Any]]) -> dict[str, float]:
        """The value of each metric. `call` calls a method on all trainers."""
        parts: list[Measurements] = call("measure")
        if not any(part.batches for part in parts):
            raise ValueError("eval_data gave no batch")
        if self._is_summed:
            self.fingerprint = fingerprints.of_checksums(part.checksums for part in parts)

        def merged(name: str, weight: str) -> np.ndarray:
            total = sum(part.sums[name] for part in parts)
            return np.atleast_1d(np.divide(total, sum(part.sums[weight] for part in parts) if weight else 1))

        numbers = call("conclude", {name: merged(name, weight) for name, weight in self._totals.weights.items()})[0]
        columns = {
            name: np.concatenate([rows for part in parts for rows in part.columns[name]]) for name in self._columns
        }
        return {
            name: numbers[metric] if isinstance(metric, str) else metric.function(*map(columns.get, metric.columns))
            for name, metric in self.metrics.items()
        }

    def measure(self, worker: Worker, batches: Iterable[Feed]) -> Measurements:
        """A trainer's part of `run`."""
        totals, found = self._totals, Measurements()
        weights = list(filter(None, totals.weights.values()))
        names = [*totals.weights, *weights, *(totals.columns[name] for name in self._columns)]
        for feed in batches:
            worker.begin([feed])
            values = dict(zip(names, _run(worker, totals.batch, feed, names), strict=True))
            found.batches += 1
            if self._is_summed:
                found.checksums.update(
                    {name: fingerprints.checksum(feed[name]) for name in feed if name in totals.batch.main.vars}
                )
            for name in weights:
                found.sums[name] += values[name].item()
            for name, weight in totals.weights.items():
                if factor := values[weight].item() if weight else 1.0:  # the mean of nothing is NaN
                    found.sums[name] += factor * values[name].astype(np.float64)
            for name in self._columns:
                found.columns[name].append(values[totals.columns[name]])
        return found

    def conclude(self, worker: Worker, merged: Mapping[str, np.ndarray]) -> dict[str, float]:
        """The numbers, from the totals over all batches."""
        tail, names = self._totals.tail, [self._totals.numbers[name] for name in self._numbers]
        worker.begin()  # a number may depend on parameters, as a penalty does
        feed = {name: total.astype(tail.main.vars[name].type.dtype) for name, total in merged.items()}
        values = _run(worker, tail, feed, names)
        return {name: float(value.item()) for name, value in zip(self._numbers, values, strict=True)}


def _run(worker: Worker, program: ProgramDesc, feed: Feed, names: Sequence[str]) -> list[np.ndarray]:
    used = {name: value for name, value in feed.items() if name in program.main.vars}
    return [to_host(plain(value)) for value in worker.run(program, used, names)]
