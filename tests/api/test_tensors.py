"""What the recorded cases cannot show: answers that Fluid gets wrong, empty batches, and refusals."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid import layers
from support.programs import fresh, started


@pytest.fixture(autouse=True)
def new_programs():
    with fresh():
        yield


def fed(build, array):
    x = fluid.data("x", [None, *array.shape[1:]], array.dtype)
    x.stop_gradient = False
    out = build(x)
    return started().run(feed={"x": array}, fetch_list=[out])[0]


def gradient_of(build):
    return lambda x: fluid.gradients(build(x), x)[0]


def test_subscripts_agree_with_numpy():
    rng, array = np.random.default_rng(0), np.arange(60.0).reshape(3, 4, 5)
    x, bounds = fluid.data("x", array.shape, array.dtype), [None, -9, -2, -1, 0, 1, 3, 9]

    def item():
        if rng.random() < 0.4:
            return rng.choice([None, -3, -1, 0, 2])
        return slice(*rng.choice(bounds, 2), rng.choice([None, 1, 2, -1, -3]))

    indices = [[item() for _ in range(rng.integers(4))] for _ in range(200)]
    for index in indices[::2]:
        index.insert(rng.integers(len(index) + 1), ...)
    outs = [x[tuple(index)] for index in indices]
    for index, out, got in zip(indices, outs, started().run(feed={"x": array}, fetch_list=outs), strict=True):
        np.testing.assert_array_equal(got, np.atleast_1d(array[tuple(index)]), strict=True, err_msg=str(index))
        assert out.shape == got.shape


@pytest.mark.parametrize("formula", [lambda x: x % 3, lambda x: x // -2, lambda x: 20 % x, lambda x: -20 // x])
def test_integers_divide_as_in_python(formula):
    array = np.array([-7, 7, 2**62 + 1])
    assert fed(formula, array).tolist() == list(map(formula, array.tolist()))


def test_large_integers_stay_exact():
    assert fed(lambda x: layers.fill_constant([1], "int64", 2**62 + 1) - x, np.array([2**62])).tolist() == [1]


def test_only_exact_halves_round_away_from_zero():
    array = np.array([0.49999997, 0.5, -2.5, 2**23 + 1], "float32")
    assert fed(layers.round, array).tolist() == [0, 1, -3, 2**23 + 1]


@pytest.mark.parametrize(
    ("build", "slopes"), [(lambda x: x**0, [0, 0]), (lambda x: 0 ** (x + 1), [0, 0]), (layers.reduce_prod, [2, 0])]
)
def test_gradients_are_finite_at_zero(build, slopes):
    assert fed(gradient_of(build), np.array([0.0, 2.0])).tolist() == slopes


def test_a_global_variable_that_is_not_persistable_restarts_in_each_run():
    counters = [layers.increment(layers.create_global_var([1], 5, "int64", keep)) for keep in (False, True)]
    executor = started()
    executor.run()
    assert [value.item() for value in executor.run(fetch_list=counters)] == [6, 7]


def rows(x):
    return layers.range(0, layers.shape(x)[0], 1, "int64")


@pytest.mark.parametrize(
    "build",
    [
        lambda x: layers.matmul(layers.unsqueeze(x, 1), layers.ones([4, 2], "float32")),
        lambda x: layers.reshape(x, [-1, 2, 2]),
        lambda x: layers.reshape(x, [0, -1]),
        lambda x: layers.expand(x, [2, 3]),
        lambda x: layers.gather(x, rows(x)),
        lambda x: layers.gather_nd(x, layers.where(x > 0)),
        lambda x: layers.scatter(x, rows(x), x),
        lambda x: layers.topk(x, 2)[0],
        lambda x: layers.split(x, 2)[0],
        lambda x: layers.reduce_max(layers.cumsum(layers.gelu(layers.softmax(x))), 1),
    ],
)
def test_an_empty_batch_has_an_empty_gradient(build):
    assert fed(gradient_of(build), np.zeros((0, 4), "float32")).shape == (0, 4)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda x: x[2], "index 2 is outside axis 0"),
        (lambda x: x[0, -4], "index -4 is outside axis 1"),
        (lambda x: x[0, 0, 0], "at most 2 indices"),
        (lambda x: x[[0, 1]], "use layers.gather"),
        (list, "not iterable"),
        (lambda x: x // 0, "divided by zero"),
        (lambda x: layers.gather(x, x[0] - 2), r"index -1 is outside \[0, 2\)"),
        (lambda x: layers.gather_nd(x, x[:, :2] * 2), r"index 2 is outside \[0, 2\)"),
        (lambda x: layers.split(x, 2), "no 2 equal parts"),
        (lambda x: layers.squeeze(x, [0]), "axis 0 has length 2"),
        (lambda x: layers.topk(x, 4), "k must be from 1"),
        (lambda x: layers.matmul(x, layers.ones([2, 2], "int64")), "2 and 3"),
        (lambda x: layers.zeros([-1, 2], "float32"), "must be known"),
        (lambda x: layers.reshape(x, layers.cast(x[0], "float32")), "must hold integers"),
    ],
)
def test_a_mistake_is_named(build, cause):
    with pytest.raises(Exception, match=cause):
        fed(build, np.ones((2, 3), "int64"))
