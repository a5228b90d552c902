"""Early stopping, as a function of the evaluations so far."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from psfluid.cluster.evaluation import RowMetric

Evaluations = Mapping[int, Mapping[str, float]]


@dataclass(frozen=True)
class EarlyStopping:
    """Stop once `patience` evaluations in a row have not bettered `metric`, and keep the best state."""

    metric: str = "loss"
    patience: int = 3
    higher_is_better: bool | None = None  # needed only for a metric that is a Variable
    min_steps: int = 0  # training never stops before this step

    def __post_init__(self) -> None:
        if not isinstance(self.patience, int) or self.patience < 1:
            raise ValueError(f"patience must be a whole number, 1 or more, not {self.patience!r}")

    def among(self, metrics: Mapping[str, RowMetric | str]) -> "EarlyStopping":
        """This, with its direction settled by a job's metrics."""
        if self.metric not in metrics:
            raise ValueError(f"early stopping watches {self.metric!r}, but the metrics are {', '.join(metrics)}")
        if self.higher_is_better is not None:
            return self
        if isinstance(metric := metrics[self.metric], RowMetric):
            return replace(self, higher_is_better=metric.higher_is_better)
        if self.metric != "loss":
            raise ValueError(f"early stopping needs higher_is_better=True or False for the metric {self.metric!r}")
        return replace(self, higher_is_better=False)

    def ranked(self, evaluations: Evaluations) -> list[int]:
        """The steps, the best first. Of equals the earlier is better, and NaN is the worst."""

        def badness(step: int) -> tuple[float, int]:
            value = evaluations[step][self.metric]
            return math.inf if math.isnan(value) else -value if self.higher_is_better else value, step

        return sorted((step for step in evaluations if self.metric in evaluations[step]), key=badness)

    def best_step(self, evaluations: Evaluations) -> int | None:
        return next(iter(self.ranked(evaluations)), None)

    def is_due(self, evaluations: Evaluations) -> bool:
        """Whether the patience has run out."""
        best = self.best_step(evaluations)
        later = [step for step in evaluations if best is not None and step > best]
        return len(later) >= self.patience and max(later) >= self.min_steps
