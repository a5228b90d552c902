"""Feeds that do not say which axis holds the examples, and statistics that do not add up: exact, or refused."""

import numpy as np
import pytest

import psfluid as fluid
from support.device import StrictPlace
from support.distributed import assert_equals_one_process, assert_same_state, in_one_process, on_cluster

layers = fluid.layers
SIZES = [5, 2], [3, 6]


def trained(loss):
    fluid.optimizer.SGD(0.05).minimize(loss)
    fluid.default_startup_program().random_seed = 3
    return loss


def costs(steps, recurrent=False, weighted=False):
    """Of shape [steps, examples]."""
    words = fluid.data("words", [steps, None, 3])
    hidden = layers.rnn(layers.GRUCell(2), words, time_major=True)[0] if recurrent else layers.fc(words, 2, 2)
    cost = layers.reduce_sum(layers.square(hidden), 2)
    return layers.elementwise_mul(cost, fluid.data("weights", [None]), axis=1) if weighted else cost


def assert_time_major_is_exact(loss, **options):
    rng, program = np.random.default_rng(0), loss.block.program

    def batch(rows):
        feed = {"words": rng.normal(size=(4, rows, 3)), "weights": rng.random(rows)}
        return {name: value.astype("float32") for name, value in feed.items() if program.global_block().has_var(name)}

    batches = [[batch(rows) for rows in trainer] for trainer in SIZES]
    joined = [
        {name: np.concatenate([a[name], b[name]], int(name == "words")) for name in a}
        for a, b in zip(*batches, strict=True)
    ]
    result, state = on_cluster(loss, batches, local=True, **options)
    assert_same_state(state, in_one_process(loss, [joined])[1])
    assert result.examples == 16 or not options


def per_example(cost):
    return trained(layers.mean(layers.reduce_sum(cost, 0)))


def per_step(cost):
    return trained(layers.reduce_sum(layers.reduce_mean(cost, 1)))


@pytest.mark.parametrize("form", [per_example, per_step])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_time_major_feed_of_two_unknown_axes_is_refused(form, weighted):
    with pytest.raises(ValueError, match=r"two axes of unknown length.*declare the number of steps"):
        assert_time_major_is_exact(form(costs(None, weighted=weighted)))


@pytest.mark.parametrize("form", [per_example, per_step])
@pytest.mark.parametrize(
    "shown", [{"steps": 4, "weighted": True}, {"steps": 4, "recurrent": True}, {"steps": None, "recurrent": True}]
)
def test_it_is_exact_where_the_program_shows_the_steps(form, shown):
    assert_time_major_is_exact(form(costs(**shown)))


@pytest.mark.parametrize("steps", [None, 4])
def test_a_mean_over_both_axes_needs_no_telling(steps):
    assert_time_major_is_exact(trained(layers.mean(costs(steps))))


@pytest.mark.parametrize("shown", [{"steps": None, "weighted": True}, {"steps": 4, "recurrent": True}])
def test_a_reduction_weights_time_major_batches_by_their_examples(shown):
    assert_time_major_is_exact(per_example(costs(**shown)), reduction="mean")


@pytest.mark.parametrize("axis", [0, 1])
def test_a_mean_along_one_axis_of_a_lone_half_known_feed_is_refused(axis):
    loss = trained(layers.mean(layers.square(layers.reduce_mean(costs(4), axis))))
    with pytest.raises(
        ValueError, match=r"first axis, of 4, holds the examples or the steps.*declare its length as None"
    ):
        on_cluster(loss, [[], []], local=True)


def test_the_steps_of_a_lone_feed_are_pooled_exactly_once_it_is_declared_as_told():
    pooled = layers.reduce_mean(fluid.data("words", [None, None, 3]), 1)
    rng = np.random.default_rng(0)
    batches = [[{"words": rng.normal(size=(rows, 4, 3)).astype("float32")} for rows in trainer] for trainer in SIZES]
    assert_equals_one_process(trained(layers.mean(layers.square(layers.fc(pooled, 1)))), batches)


def slots(x):
    starts = {"batch_size": 2, "batch_square": 2}
    return layers.data_norm(x, param_attr=starts, slot_dim=2, summary_decay_rate=0.9, epsilon=0.1)


@pytest.mark.parametrize("options", [{}, {"reduction": "mean"}, {"pservers": 2, "place": StrictPlace()}])
def test_data_norm_counts_the_joined_batchs_slots_once(options):
    loss = trained(layers.mean(layers.square(layers.fc(slots(fluid.data("x", [None, 4])), 1))))
    rng = np.random.default_rng(0)
    batches = [
        [{"x": (rng.normal(size=(rows, 4)) * (rng.random((rows, 4)) < 0.5)).astype("float32")} for rows in trainer]
        for trainer in ([5, 9, 1], [3, 1], [])
    ]
    assert_equals_one_process(loss, batches, epochs=2, **options)


def test_data_norm_with_slots_is_refused_in_a_branch():
    x = fluid.data("x", [None, 4])
    loss = trained(layers.mean(layers.fc(layers.cond(layers.ones([1], "int64") > 0, lambda: slots(x), lambda: x), 1)))
    with pytest.raises(ValueError, match="data_norm must see all trainers' batches"):
        on_cluster(loss, [[], []], local=True)
