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


def log_loss(scores: ArrayLike, labels: ArrayLike) -> float:
    """The mean negative log-likelihood, in nats, of probabilities of a click. NaN with no rows."""
    scores, clicked = _vectors(scores, labels)
    if ((scores < 0) | (scores > 1)).any():
        raise ValueError("log loss needs probabilities, but a score lies outside 0 to 1")
    likelihoods = np.where(clicked, scores, 1 - scores)
    return float(-np.log(np.maximum(likelihoods, _SMALLEST_PROBABILITY)).mean()) if len(scores) else math.nan


def _vectors(scores: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    scores, labels = np.asarray(scores, np.float64).ravel(), np.asarray(labels).ravel()
    if len(scores) != len(labels):
        raise ValueError(f"there are {len(scores)} scores but {len(labels)} labels")
    if not ((labels == 0) | (labels == 1)).all():
        raise ValueError("labels must be 0 or 1")
    return scores, labels == 1
