"""Products shared among threads, aligned arrays, and sums that an update takes in its own pass."""

import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from psfluid.ir.tensors import SelectedRows
from psfluid.kernels import products, rows, threads
from psfluid.kernels.aligned import LINE_BYTES, address_of, aligned_empty
from psfluid.kernels.blend import Blend, blend_rows, computed
from psfluid.kernels.index import IdSet
from psfluid.kernels.update import update_all, update_rows
from psfluid.ops.activations import Relu
from psfluid.ops.updates import momentum


@pytest.fixture(params=[2, 3, 6])
def many_threads(request, monkeypatch):
    monkeypatch.setattr(threads, "_limit", request.param)
    monkeypatch.setattr(threads, "BYTES_PER_THREAD", 64)
    monkeypatch.setattr(products, "_ALONE", 0)
    monkeypatch.setattr(products, "_PER_THREAD", 1)
    with threadpool_limits(request.param):
        yield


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


@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize(
    "laid_out",
    [np.asfortranarray, lambda x: x.repeat(2, 1)[:, ::2], lambda x: x[::-1].copy()[::-1], lambda x: x.astype("f2")],
    ids=["columns", "gaps", "backwards", "float16"],
)
def test_an_update_reaches_state_of_any_layout(laid_out, by_row):
    start, gradient = np.arange(12, dtype="float32").reshape(4, 3), np.arange(12, 24).reshape(4, 3)
    param = laid_out(start)
    state, gradient = [param, np.ones(param.shape, param.dtype)], gradient.astype(param.dtype)
    if by_row:
        update_rows(momentum, state, np.array([3, 0, 2, 1]), gradient[[3, 0, 2, 1]], (0.5, 2))
    else:
        update_all(momentum, state, gradient, (0.5, 2))
    np.testing.assert_array_equal(state, [start - 0.5 * (gradient + 2), gradient + 2])


def test_a_large_relu_has_a_gradient_in_float16():
    out = np.arange(5000, dtype="float16") % 3
    d_out = np.full_like(out, 7)
    np.testing.assert_array_equal(Relu.backward(None, d_out, out, into=d_out), 7 * (out > 0))


@pytest.mark.parametrize("many_threads", [3], indirect=True)
def test_a_product_keeps_to_the_limit_that_blas_has(many_threads, monkeypatch):
    counts, square = [], np.ones((9, 9), "float32")

    def multiply_meanwhile(task, count):  # as another thread might, while BLAS is held to one
        counts.append(count)
        if len(counts) == 1:
            products.product(square, square)
        assert {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"} == {1}

    monkeypatch.setattr(products, "in_parallel", multiply_meanwhile)
    for limit in (2, 1, 8):
        with threadpool_limits(limit):
            products.product(square, square)
    assert counts == [2, 2, 1, 3]


def test_every_thread_has_the_callers_errstate_and_ends_before_an_error_is_raised():
    together, seen = threading.Barrier(min(3, threads.cores() + 1)), []

    def task(index):
        together.wait()
        if index == 1:
            raise KeyError
        time.sleep(0.05 * index)
        seen.append(np.geterr()["over"])

    with np.errstate(over="ignore"), pytest.raises(KeyError):
        threads.in_parallel(task, together.parties)
    assert seen == ["ignore"] * (together.parties - 1)


def test_a_thread_that_outlives_the_main_one_can_still_share_work():
    script = """
import threading
from psfluid.kernels.threads import in_parallel
threading.Thread(target=lambda: (threading.main_thread().join(), in_parallel(print, 2))).start()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["0", "1"]
