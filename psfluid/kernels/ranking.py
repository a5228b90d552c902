"""The area under a ROC curve, from histograms of the chances that a model gives."""

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels.device import on_host, to_host
from psfluid.kernels.index import frozen
from psfluid.kernels.jit import compiled
from psfluid.kernels.segments import compilable

_NOT_CHANCES = "AUC needs probabilities, but one is not from 0 to 1"


def histograms(chances: Array, labels: Array, bins: int) -> Array:
    """`[3, bins]`: of the examples whose label is below 0, 0, and above it."""
    if compilable(chances):
        return _histograms(frozen(chances), frozen(labels), bins)
    if not to_host(((chances >= 0) & (chances <= 1)).all()):
        raise ValueError(_NOT_CHANCES)
    places = (np.sign(labels) + 1) * bins + (chances * (bins - 1)).astype(np.int64)
    return np.bincount(places, minlength=3 * bins).reshape(3, bins)


@compiled
def _histograms(chances: np.ndarray, labels: np.ndarray, bins: int) -> np.ndarray:
    counts, scale = np.zeros((3, bins), np.int64), chances.dtype.type(bins - 1)
    for i in range(len(chances)):
        if not 0 <= chances[i] <= 1:
            raise ValueError(_NOT_CHANCES)
        counts[(labels[i] >= 0) + (labels[i] > 0), min(int(chances[i] * scale), bins - 1)] += 1
    return counts


def added(stat: Array, batch: Array, window: int) -> Array:
    """Add the histogram `batch` to `stat`, and return that of all that it then holds.

    With a `window`, `stat` is a ring of so many histograms, their sum, and a count of steps; the oldest is replaced.
    """
    flat, bins = stat.reshape(-1), len(batch)
    total = flat[window * bins : (window + 1) * bins]
    if not window:
        return np.add(total, batch, out=total)
    ring = flat[: window * bins].reshape(window, bins)
    ring[flat[-1] % window] = batch
    flat[-1] += 1
    return ring.sum(0, out=total)


def area_under_curve(positives: Array, negatives: Array) -> Array:
    """The chance that a positive is in a higher bin than a negative, a tie counting half. 0 without both."""
    if on_host(positives):
        return _area(positives, negatives)
    up_to = negatives.cumsum()
    wins = positives.astype(np.float64) @ (2 * up_to - negatives).astype(np.float64)
    return wins / np.maximum(2.0 * up_to[-1:] * positives.sum(), 1)


@compiled
def _area(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    wins, below, seen = 0.0, 0, 0
    for i in range(len(positives)):
        wins += positives[i] * (below + 0.5 * negatives[i])
        below, seen = below + negatives[i], seen + positives[i]
    return np.full(1, wins / max(float(below) * seen, 0.5))
