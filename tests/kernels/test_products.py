"""Products shared among threads, aligned arrays, and sums that an update takes in its own pass."""

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from psfluid.ir.tensors import SelectedRows
from psfluid.kernels import products, rows, threads
from psfluid.kernels.aligned import LINE_BYTES, address_of, aligned_empty
from psfluid.kernels.blend import Blend, blend_rows, computed
from psfluid.kernels.index import IdSet
from psfluid.kernels.update import update_all, update_rows
from psfluid.ops.updates import momentum


@pytest.fixture(params=[2, 3, 6])
def many_threads(request, monkeypatch):
    monkeypatch.setattr(threads, "_limit", request.param)
    monkeypatch.setattr(threads, "BYTES_PER_THREAD", 64)
    monkeypatch.setattr(products, "_ALONE", 0)
    monkeypatch.setattr(products, "_PER_THREAD", 1)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((37, 5), (5, 3)),
        ((1, 5), (5, 90)),
        ((9, 1), (1, 4)),
        ((0, 5), (5, 3)),
        ((4, 0), (0, 3)),
        ((7, 4, 5), (7, 5, 3)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((4, 5), (8, 5, 3)),
    ],
)
@pytest.mark.usefixtures("many_threads")
def test_a_shared_product_is_numpys(left, right):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-9, 9, shape).astype("float32") for shape in (left, right))
    settings = threadpool_info()
    np.testing.assert_array_equal(products.product(a, b), a @ b, strict=True)
    out = np.full_like(a @ b, np.nan)
    assert products.product(np.asfortranarray(a), b, out) is out
    np.testing.assert_array_equal(out, a @ b)
    assert threadpool_info() == settings


@pytest.mark.usefixtures("many_threads")
def test_threads_sum_rows_in_order():
    rng = np.random.default_rng(1)
    terms = [
        (SelectedRows(rng.integers(0, 40, n), rng.random((n, 3), "float32"), 40), w) for n, w in [(90, 0.3), (50, 2)]
    ]
    expected = np.zeros((40, 3), "float32")
    for term, weight in terms:
        np.add.at(expected, term.rows, np.float32(weight) * term.values)
    total = rows.weighted_sum(terms)
    np.testing.assert_array_equal(total.values, expected[total.rows])
    assert sorted(total.rows) == sorted({*terms[0][0].rows, *terms[1][0].rows})


@pytest.mark.usefixtures("many_threads")
def test_an_update_takes_a_blend_as_it_would_the_sum():
    x, y, *state = np.random.default_rng(2).random((4, 7, 11), "float32")
    blend, expected = Blend(x, 0.3, y, 0.7), [array.copy() for array in state]
    np.testing.assert_array_equal(computed(blend), np.float32(0.3) * x + np.float32(0.7) * y)
    update_all(momentum, expected, computed(blend), (0.1, 0.9))
    update_all(momentum, state, blend, (0.1, 0.9))
    np.testing.assert_array_equal(state, expected)


def test_a_moment_decays_to_zero_and_not_to_a_subnormal():
    param, velocity = np.ones(3, "float32"), np.array([1e-30, -1e-30, np.nan], "float32")
    for _ in range(400):
        update_all(momentum, [param, velocity], np.zeros(3, "float32"), (0.1, 0.9))
    np.testing.assert_array_equal(velocity, [0, 0, np.nan])


def test_large_arrays_start_at_a_cache_line():
    arrays = [aligned_empty((5000 + n, 7), np.dtype("float32")) for n in range(8)]
    assert [address_of(array) % LINE_BYTES for array in arrays] == [0] * 8
    assert arrays[3].shape == (5003, 7)


@pytest.mark.usefixtures("many_threads")
def test_an_update_takes_blended_rows_as_it_would_their_sum():
    rng = np.random.default_rng(3)
    x, y = (SelectedRows(rng.permutation(30)[:n], rng.random((n, 9), "float32"), 30) for n in (20, 12))
    total, blend = rows.weighted_sum([(x, 0.3), (y, 0.7)]), blend_rows(x, 0.3, y, 0.7)
    np.testing.assert_array_equal(computed(blend).values, total.values)
    state = list(rng.random((2, 30, 9), "float32"))
    expected = [array.copy() for array in state]
    update_rows(momentum, expected, total.rows, total.values, (0.1, 0.9))
    update_rows(momentum, state, blend.rows, blend.values, (0.1, 0.9))
    np.testing.assert_array_equal(state, expected)


def test_a_set_of_ids_is_reused_for_the_same_ids_alone():
    ids = np.arange(40) % 13
    known = IdSet.of(ids)
    assert IdSet.of(ids.copy()) is known
    ids[-1] = 99
    assert IdSet.of(ids).ids[-1] == 99 and known.find(ids)[-1] == -1
