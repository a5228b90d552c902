"""Measures of a model. Those that accumulate do so in a test too, which is what they are for."""

from typing import ClassVar

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import FLOAT32, VarType, fits, product
from psfluid.kernels.device import filled
from psfluid.kernels.ranking import added, area_under_curve, histograms
from psfluid.ops.activations import sigmoid
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import floating, integral, same_shape


@operator("accuracy", ("Indices", "Label"), ("Accuracy", "Correct", "Total"))
class Accuracy(Op):
    """The share of the rows of Indices that hold their Label."""

    differentiable = False

    def infer(self, indices: VarType, label: VarType) -> tuple[VarType, VarType, VarType]:
        require(integral(indices, "Indices").rank == 2, "the predictions must be a matrix")
        require(fits((product(integral(label, "Label").shape[1:]),), (1,)), "there must be one label for each row")
        count = VarType((1,), np.dtype(np.int32))
        return VarType((1,), FLOAT32), count, count

    def kernel(self, indices: Array, label: Array) -> tuple[Array, Array, Array]:
        require(label.size == len(indices), f"there are {len(indices)} predictions but {label.size} labels")
        correct = (indices == label.reshape(-1, 1)).any(1).sum(dtype=np.int32, keepdims=True)
        return correct.astype(FLOAT32) / max(len(indices), 1), correct, filled(1, len(indices), np.int32, label)


def tally(chances: Array, labels: Array, bins: int) -> tuple[Array, Array]:
    """Histograms of the chances of the positive and of the negative examples. A label below 0 is neither."""
    require(labels.size == len(chances), f"there are {len(chances)} predictions but {labels.size} labels")
    chances = chances.astype(np.promote_types(chances.dtype, FLOAT32), copy=False)  # float16 cannot count the bins
    counts = histograms(chances, labels.reshape(-1).astype(np.int64, copy=False), bins)
    return counts[2], counts[1]


@operator("auc", ("Predict", "Label", "StatPos", "StatNeg"), ("AUC", "StatPosOut", "StatNegOut"))
class Auc(Op):
    """The area under the ROC curve of Predict's last column, over the last `slide_steps` batches, or with 0 all.

    Each Stat is a histogram of `num_thresholds + 1` bins. For a window it is a ring of them, their sum, and a count of
    steps.
    """

    differentiable = False
    consumes = ("StatPos", "StatNeg")
    merges: ClassVar[dict[str, str]] = {"StatPosOut": "sum", "StatNegOut": "sum"}
    num_thresholds: int = 4095
    slide_steps: int = 0

    def infer(self, predict: VarType, label: VarType, *stats: VarType) -> tuple[VarType, ...]:
        require(floating(predict, "Predict").rank == 2 and (predict.shape[1] or 1) <= 2, "Predict has 1 or 2 columns")
        require(self.num_thresholds > 0 and self.slide_steps >= 0, "it needs thresholds, and slide_steps of 0 or more")
        size = (self.slide_steps + 1) * (self.num_thresholds + 1) + bool(self.slide_steps)
        require(all((product(stat.shape) or size) >= size for stat in stats), f"each Stat needs {size} counts")
        return VarType((1,), np.dtype(np.float64)), *stats

    def kernel(
        self, predict: Array, label: Array, stat_pos: Array, stat_neg: Array, *, needs: tuple[bool, ...]
    ) -> tuple[Array | None, Array, Array]:
        positives, negatives = tally(predict[:, -1], label, self.num_thresholds + 1)
        totals = added(stat_pos, positives, self.slide_steps), added(stat_neg, negatives, self.slide_steps)
        return area_under_curve(*totals) if needs[0] else None, stat_pos, stat_neg


@operator("sliding_auc", ("Predict", "Label", "StatPos", "StatNeg"), ("AUC", "StatPosOut", "StatNegOut"))
class SlidingAuc(Auc):
    """`auc` for a window, from which each step drops the oldest batch."""

    ages = ("Predict", "Label")


@operator("ctr_metric_bundle", ("X", "Label", "Totals*"), ("Out*",))
class CtrMetricBundle(Op):
    """Add to six Totals this batch's absolute errors, squared errors, X, sigmoid(X), labels and rows."""

    differentiable = False
    merges: ClassVar[dict[str, str]] = {"Out": "sum"}

    def infer(self, x: VarType, label: VarType, totals: list[VarType]) -> list[VarType]:
        same_shape(floating(x).shape, label.shape)
        require(len(totals) == 6, "there must be six Totals")
        return totals

    def kernel(self, x: Array, label: Array, totals: list[Array]) -> list[Array]:
        require(x.shape == label.shape, "the prediction and the label must have the same shape")
        error = x - label
        sums = [part.sum(dtype=totals[0].dtype) for part in (np.abs(error), error * error, x, sigmoid(x), label)]
        return [total + more for total, more in zip(totals, [*sums, len(x)], strict=True)]
