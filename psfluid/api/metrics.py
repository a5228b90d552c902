"""`fluid.metrics`: measures that Python accumulates from what is fetched."""

import copy
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psfluid.kernels.ranking import area_under_curve
from psfluid.ops.metrics import tally

__all__ = ["Accuracy", "Auc", "ChunkEvaluator", "CompositeMetric", "EditDistance", "MetricBase", "Precision", "Recall"]


class MetricBase:
    """`update` adds a batch, and `eval` gives the result. Public attributes are the state that `reset` clears."""

    def __init__(self, name: str | None = None) -> None:
        self._name = type(self).__name__ if name is None else str(name)

    def __str__(self) -> str:
        return self._name

    def _states(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}

    def reset(self) -> None:
        """Forget every batch."""
        for key, value in self._states().items():
            if isinstance(value, np.ndarray):
                setattr(self, key, np.zeros_like(value))
            else:
                setattr(self, key, type(value)() if isinstance(value, int | float | np.generic) else None)

    def get_config(self) -> dict[str, Any]:
        """The name, and a copy of the state."""
        return {"name": self._name, "states": copy.deepcopy(self._states())}

    def update(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError

    def eval(self) -> Any:
        raise NotImplementedError


class CompositeMetric(MetricBase):
    """Several metrics of the same predictions and labels."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self._metrics: list[MetricBase] = []

    def add_metric(self, metric: MetricBase) -> None:
        if not isinstance(metric, MetricBase):
            raise ValueError(f"{metric!r} is not a metric")
        self._metrics.append(metric)

    def reset(self) -> None:
        for metric in self._metrics:
            metric.reset()

    def update(self, preds: ArrayLike, labels: ArrayLike) -> None:
        for metric in self._metrics:
            metric.update(preds, labels)

    def eval(self) -> list[Any]:
        return [metric.eval() for metric in self._metrics]


def _outcomes(preds: ArrayLike, labels: ArrayLike) -> tuple[int, int, int]:
    """True positives, false positives and false negatives, with predictions rounded."""
    said, true = np.rint(preds).ravel() == 1, np.ravel(labels) == 1
    if len(said) != len(true):
        raise ValueError(f"there are {len(said)} predictions but {len(true)} labels")
    return int((said & true).sum()), int((said & ~true).sum()), int((~said & true).sum())


def _share(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


class Precision(MetricBase):
    """Of the examples predicted to be 1, the share that are."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.tp = self.fp = 0

    def update(self, preds: ArrayLike, labels: ArrayLike) -> None:
        tp, fp, _ = _outcomes(preds, labels)
        self.tp, self.fp = self.tp + tp, self.fp + fp

    def eval(self) -> float:
        return _share(self.tp, self.tp + self.fp)


class Recall(MetricBase):
    """Of the examples that are 1, the share predicted to be."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.tp = self.fn = 0

    def update(self, preds: ArrayLike, labels: ArrayLike) -> None:
        tp, _, fn = _outcomes(preds, labels)
        self.tp, self.fn = self.tp + tp, self.fn + fn

    def eval(self) -> float:
        return _share(self.tp, self.tp + self.fn)


class Accuracy(MetricBase):
    """The mean of batches' accuracies, weighted by their sizes."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.value = self.weight = 0.0

    def update(self, value: Any, weight: Any) -> None:
        if np.size(weight) != 1 or weight < 0:
            raise ValueError(f"weight must be one number, and not negative, but it is {weight}")
        self.value, self.weight = self.value + value * weight, self.weight + weight

    def eval(self) -> Any:
        if not self.weight:
            raise ValueError("there is no accuracy before any example")
        return self.value / self.weight


class ChunkEvaluator(MetricBase):
    """Precision, recall and F1, from the counts that `layers.chunk_eval` gives."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.num_infer_chunks = self.num_label_chunks = self.num_correct_chunks = 0

    def update(self, num_infer_chunks: Any, num_label_chunks: Any, num_correct_chunks: Any) -> None:
        self.num_infer_chunks += num_infer_chunks
        self.num_label_chunks += num_label_chunks
        self.num_correct_chunks += num_correct_chunks

    def eval(self) -> tuple[float, float, float]:
        correct, inferred, labelled = self.num_correct_chunks, self.num_infer_chunks, self.num_label_chunks
        return _share(correct, inferred), _share(correct, labelled), _share(2 * correct, inferred + labelled)


class EditDistance(MetricBase):
    """The mean distance and the share of sequences with any error, from what `layers.edit_distance` gives."""

    def __init__(self, name: str | None = None) -> None:
        super().__init__(name)
        self.total_distance, self.seq_num, self.instance_error = 0.0, 0, 0

    def update(self, distances: np.ndarray, seq_num: Any) -> None:
        self.total_distance += np.sum(distances)
        self.seq_num += seq_num
        self.instance_error += seq_num - np.sum(np.equal(distances, 0))

    def eval(self) -> tuple[float, float]:
        if not self.seq_num:
            raise ValueError("there is no edit distance before any sequence")
        return self.total_distance / self.seq_num, self.instance_error / self.seq_num


class Auc(MetricBase):
    """The area under the ROC curve of the predictions' last column, which is binned by `num_thresholds`."""

    def __init__(self, name: str | None = None, curve: str = "ROC", num_thresholds: int = 4095) -> None:
        if curve != "ROC":
            raise NotImplementedError(f"Auc has only the ROC curve, not {curve!r}")
        super().__init__(name)
        self.stat_pos, self.stat_neg = np.zeros((2, num_thresholds + 1), np.int64)

    def update(self, preds: ArrayLike, labels: ArrayLike) -> None:
        chances = np.asarray(preds, np.float64)
        chances = chances if chances.ndim == 1 else chances[:, -1]
        positives, negatives = tally(chances, np.asarray(labels) != 0, len(self.stat_pos))
        self.stat_pos += positives
        self.stat_neg += negatives

    def eval(self) -> float:
        return area_under_curve(self.stat_pos, self.stat_neg).item()
