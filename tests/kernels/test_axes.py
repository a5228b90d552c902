import itertools

import numpy as np
import pytest

from psfluid.kernels.axes import descending_order, extreme, extreme_index, multiplied, running_totals, top_indices
from psfluid.kernels.sums import summed

SHAPES = [(7,), (3, 1), (5, 9), (2, 70), (30, 11, 10), (0, 4)]


def arrays(dtype):
    """Few distinct values, so that there are ties; as views, and with some NaN."""
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        x = rng.integers(-4, 5, shape).astype(dtype)
        yield from (x, x[..., ::-1])
        if dtype != "int64":
            yield np.where(rng.random(shape) < 0.1, np.nan, x)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_reductions_agree_with_numpy(dtype):
    for x in arrays(dtype):
        for axes in (c for n in range(x.ndim) for c in itertools.combinations(range(x.ndim), n + 1)):
            np.testing.assert_array_equal(summed(x, axes), x.sum(axes, keepdims=True), strict=True)
            if x.size < 100:  # so that it does not overflow
                np.testing.assert_allclose(multiplied(x, axes), x.prod(axes, keepdims=True), rtol=1e-5, strict=True)
            if x.size:
                np.testing.assert_array_equal(extreme(x, axes), x.max(axes, keepdims=True), strict=True)
                np.testing.assert_array_equal(extreme(x, axes, False), x.min(axes, keepdims=True), strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "int64"])
def test_running_totals_are_sums_of_prefixes_or_suffixes(dtype):
    for x, exclusive, reverse in itertools.product(arrays(dtype), (False, True), (False, True)):
        for axis in range(x.ndim):
            got = np.moveaxis(running_totals(x, axis, exclusive, reverse), axis, 0)
            terms = np.moveaxis(x, axis, 0)
            for i, total in enumerate(got):
                covered = terms[i + exclusive :] if reverse else terms[: i + 1 - exclusive]
                np.testing.assert_array_equal(total, covered.sum(0), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_the_first_extreme_is_found(dtype):
    for x in arrays(dtype):
        for axis in (axis for axis, length in enumerate(x.shape) if length):
            np.testing.assert_array_equal(extreme_index(x, axis), x.argmax(axis, keepdims=True), strict=True)
            np.testing.assert_array_equal(extreme_index(x, axis, False), x.argmin(axis, keepdims=True), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_rankings_put_nan_first_and_break_ties_by_position(dtype):
    for x in arrays(dtype):
        want = np.argsort(-np.nan_to_num(x, nan=99), kind="stable")
        np.testing.assert_array_equal(descending_order(x, -1), want)
        for count in {1, min(3, x.shape[-1]), x.shape[-1]}:
            np.testing.assert_array_equal(top_indices(x, count), want[..., :count], strict=True)
