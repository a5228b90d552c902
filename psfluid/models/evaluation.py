"""How well some scores fit their labels: the figures, and the curves that a report draws."""

import math
from dataclasses import dataclass, field

import numpy as np

from psfluid.data.metrics import log_loss

ROC_POINTS, CALIBRATION_BINS = 200, 10
TITLES = {"auc": "AUC", "log_loss": "log loss", "rmse": "RMSE", "mae": "MAE"}

Curve = list[tuple[float, float]]


@dataclass(frozen=True)
class Evaluation:
    """A model's results on `rows` rows, each counted by its weight. A figure that is not defined is NaN."""

    rows: int
    metrics: dict[str, float]  # "auc" and "log_loss", or "rmse" and "mae"; and "mean_score" and "mean_label"
    skipped: int = 0
    roc: Curve = field(default_factory=list, repr=False)  # the rates of false and of true positives
    calibration: Curve = field(default_factory=list, repr=False)  # the mean score and label of each tenth, by score

    def __str__(self) -> str:
        figures = (f"{TITLES[name]} {shown(value)}" for name, value in self.metrics.items() if name in TITLES)
        return ", ".join([*figures, f"on {self.rows:,} rows"])


def shown(value: float) -> str:
    """A figure, for people."""
    return "undefined" if math.isnan(value) else f"{value:,.4f}" if value == 0 or abs(value) >= 0.01 else f"{value:.3g}"


def measure(task: str, scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, skipped: int = 0) -> Evaluation:
    """Evaluate three vectors of one length."""
    rows, order = len(scores), np.flatnonzero(weights)
    order = order[np.argsort(-scores[order], kind="stable")]
    scores, labels, weights = (vector[order].astype(np.float64) for vector in (scores, labels, weights))
    if not len(order):
        return Evaluation(rows, {}, skipped)

    def mean(values: np.ndarray) -> float:
        return float(np.average(values, weights=weights))

    # Rows with one score are never parted, or the curves would depend on the order of the file.
    last_of_ties = np.flatnonzero(np.append(scores[1:] != scores[:-1], True))
    sums = np.zeros((3, len(last_of_ties) + 1))
    sums[:, 1:] = np.cumsum([weights, weights * scores, weights * labels], axis=1)[:, last_of_ties]
    roc: Curve = []
    if task == "regression":
        metrics = {"rmse": math.sqrt(mean((scores - labels) ** 2)), "mae": mean(np.abs(scores - labels))}
    else:
        metrics = {"auc": math.nan, "log_loss": log_loss(scores, labels, weights)}
        if labels.min() < labels.max():
            false, true = (count / count[-1] for count in (sums[0] - sums[2], sums[2]))
            metrics["auc"] = float(np.trapezoid(true, false))
            roc = [(float(false[at]), float(true[at])) for at in _evenly(false + true, ROC_POINTS)]
    bins = np.diff(sums[:, _evenly(sums[0], CALIBRATION_BINS)]).T[::-1].tolist()
    calibration = [(score / weight, label / weight) for weight, score, label in bins]
    metrics |= {"mean_score": mean(scores), "mean_label": mean(labels)}
    return Evaluation(rows, metrics, skipped, roc, calibration)


def _evenly(ascending: np.ndarray, parts: int) -> np.ndarray:
    """The places that cut a running total into at most `parts` parts of about one size."""
    return np.unique(ascending.searchsorted(np.linspace(0, ascending[-1], parts + 1)).clip(max=len(ascending) - 1))
