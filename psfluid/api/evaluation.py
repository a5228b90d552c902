"""`fluid.evaluation`: metrics for `fluid.train`, each taken exactly, over every row of the evaluation data.

A `score` is the probability of a 1: one column, or two of which it is the second. A `label` is 0 or 1.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from psfluid.api.variable import Variable
from psfluid.cluster.evaluation import RowMetric
from psfluid.data import metrics

__all__ = ["auc", "grouped_auc", "log_loss"]


def auc(score: Variable, label: Variable) -> RowMetric:
    """The chance that a 1 outscores a 0."""
    return _metric(metrics.auc, score, label, higher_is_better=True)


def grouped_auc(score: Variable, label: Variable, group: Variable) -> RowMetric:
    """The AUC within each group, such as a user, averaged by its rows. Groups with only one class do not count."""
    return _metric(metrics.grouped_auc, score, label, group, higher_is_better=True)


def log_loss(score: Variable, label: Variable) -> RowMetric:
    """The mean negative log-likelihood."""
    return _metric(metrics.log_loss, score, label)


def _metric(function: Callable[..., float], *columns: Variable, higher_is_better: bool = False) -> RowMetric:
    if not all(isinstance(column, Variable) for column in columns):
        raise TypeError(f"{function.__name__} takes Variables of the Program that is trained")
    if columns[0].shape[1:] not in ((), (1,), (2,)):
        raise ValueError(f"the score must have one or two columns, but {columns[0].name!r} is {columns[0].desc.type}")
    names = tuple(var.name for var in columns)
    return RowMetric(function.__name__, functools.partial(_of_last_column, function), names, higher_is_better)


def _of_last_column(function: Callable[..., float], scores: np.ndarray, *others: Any) -> float:
    return function(scores[:, -1] if scores.ndim == 2 else scores, *others)
