"""How good a model's click probabilities are."""

import math

import numpy as np
from numpy.typing import ArrayLike

_SMALLEST_PROBABILITY = 1e-7  # float32 rounds a sigmoid to 1 about here, and one such row would make the loss infinite


def auc(scores: ArrayLike, labels: ArrayLike) -> float:
    """The exact chance that a click outscores a non-click, a tie counting half.

    NaN if either class is absent or a score is NaN.
    """
    scores, clicked = _vectors(scores, labels)
    clicks, others = np.sort(scores[clicked]), np.sort(scores[~clicked])
    if not len(clicks) or not len(others) or np.isnan(scores).any():
        return math.nan
    below, not_above = np.searchsorted(others, clicks, "left"), np.searchsorted(others, clicks, "right")
    return (int(below.sum()) + int(not_above.sum())) / (2 * len(clicks) * len(others))


def grouped_auc(scores: ArrayLike, labels: ArrayLike, groups: ArrayLike) -> float:
    """The mean of each group's own AUC, weighted by its rows. Groups that lack a class are left out; NaN if all do."""
    (scores, clicked), groups = _vectors(scores, labels), np.asarray(groups).ravel()
    if len(groups) != len(scores):
        raise ValueError(f"there are {len(scores)} scores but {len(groups)} groups")
    order = np.lexsort((scores, groups))
    scores, clicked, groups = scores[order], clicked[order], groups[order]
    new_group = np.r_[True, groups[1:] != groups[:-1]][: len(groups)]
    new_score = new_group | np.r_[True, scores[1:] != scores[:-1]][: len(groups)]
    group, tie = new_group.cumsum() - 1, new_score.cumsum() - 1
    # Mann and Whitney: the clicks' ranks within their group, tied rows sharing the mean of theirs.
    ranks = (np.flatnonzero(new_score) + (np.bincount(tie) + 1) / 2)[tie] - np.flatnonzero(new_group)[group]
    rows, clicks, rank_sums = np.bincount(group), np.bincount(group, clicked), np.bincount(group, ranks * clicked)
    both = (clicks > 0) & (clicks < rows)
    if not both.any() or np.isnan(scores).any():
        return math.nan
    wins, pairs = rank_sums - clicks * (clicks + 1) / 2, clicks * (rows - clicks)
    return float(np.average(wins[both] / pairs[both], weights=rows[both]))


def log_loss(scores: ArrayLike, labels: ArrayLike, weights: np.ndarray | None = None) -> float:
    """The mean negative log-likelihood, in nats, of probabilities of a click. NaN with no rows."""
    scores, clicked = _vectors(scores, labels)
    if ((scores < 0) | (scores > 1)).any():
        raise ValueError("log loss needs probabilities, but a score lies outside 0 to 1")
    likelihoods = np.where(clicked, scores, 1 - scores)
    losses = -np.log(np.maximum(likelihoods, _SMALLEST_PROBABILITY))
    return float(np.average(losses, weights=weights)) if len(scores) else math.nan


def _vectors(scores: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    scores, labels = np.asarray(scores, np.float64).ravel(), np.asarray(labels).ravel()
    if len(scores) != len(labels):
        raise ValueError(f"there are {len(scores)} scores but {len(labels)} labels")
    if not ((labels == 0) | (labels == 1)).all():
        raise ValueError("labels must be 0 or 1")
    return scores, labels == 1
