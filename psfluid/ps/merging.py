"""Merging what several trainers pushed for one step. Sums go in rank order, so that a rerun gives the same bits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from psfluid.ir.tensors import SelectedRows
from psfluid.kernels.blend import Blend, blend_rows, computed
from psfluid.kernels.index import IdSet
from psfluid.kernels.rows import weighted_sum
from psfluid.passes.split import Merge


def is_ignored(merge: Merge, weight: float) -> bool:
    """Whether a value counts as zero. A trainer that weighs nothing has taken the mean of nothing, which is NaN."""
    return merge is Merge.MEAN and not weight


def factors(merge: Merge, weights: Sequence[float]) -> list[float]:
    """What each trainer's value is multiplied by."""
    if merge is not Merge.MEAN:
        return [1.0] * len(weights)
    total = sum(weights)
    return [weight / total if total else 1 / len(weights) for weight in weights]


def merged(name: str, merge: Merge, values: Sequence[Any], weights: Sequence[float]) -> Any:
    """One value for all of `values`, which are arrays or else SelectedRows whose rows are distinct."""
    return computed(blended(name, merge, values, weights))


def blended(name: str, merge: Merge, values: Sequence[Any], weights: Sequence[float]) -> Any:
    """`merged`, but the last addition of floats is left undone, as a `Blend`."""
    if is_ignored(merge, sum(weights)):
        return scaled(values[0], 0)
    if len(values) == 1:
        return values[0]
    if merge is Merge.SAME:
        if not all(np.array_equal(value, values[0], equal_nan=True) for value in values[1:]):
            raise ValueError(f"the trainers must agree on {name}, which the optimizer reads, but they do not")
        return values[0]
    terms = [(value, factor) for value, factor in zip(values, factors(merge, weights), strict=True) if factor]
    if isinstance(values[0], SelectedRows):
        return _row_means(terms) if merge is Merge.ROW_MEAN else _row_sums(terms)
    if values[0].dtype.char not in "fd":
        total: Any = sum(value if factor == 1 else value * factor for value, factor in terms)
        return (np.rint(total) if total.dtype != values[0].dtype else total).astype(values[0].dtype)
    total, share = terms[0]
    for value, factor in terms[1:]:
        total, share = Blend(computed(total), share, value, factor), 1.0
    return total if share == 1 else total * total.dtype.type(share)


def scaled(value: Any, factor: float) -> Any:
    """An array or SelectedRows times `factor`. Even NaN times 0 is 0."""
    if isinstance(value, SelectedRows):
        return replace(value, values=scaled(value.values, factor))
    return value * factor if factor else np.zeros_like(value)


def _row_sums(terms: Sequence[tuple[SelectedRows, float]]) -> SelectedRows:
    filled = [(term, factor) for term, factor in terms if len(term.rows)]
    if len(filled) < 2 or filled[0][0].values.dtype.char not in "fd":
        return weighted_sum(terms)
    *others, last = filled
    return blend_rows(*(others[0] if len(others) == 1 else (weighted_sum(others), 1.0)), *last)


def _row_means(terms: Sequence[tuple[SelectedRows, float]]) -> SelectedRows:
    total = weighted_sum(terms)
    counts = np.bincount(IdSet(np.concatenate([term.rows for term, _ in terms])).inverse)
    return replace(total, values=total.values / counts.astype(total.values.dtype)[:, None])
