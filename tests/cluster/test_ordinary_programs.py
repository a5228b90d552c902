"""Things that real scripts do, each of which asks something of the split."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ps.job import MODES
from support.distributed import (
    assert_equals_one_process,
    assert_same_state,
    click_batches,
    click_model,
    in_one_process,
    on_cluster,
    source_of,
)

layers, optimizer = fluid.layers, fluid.optimizer
UNEVEN = [5, 9, 2], [3, 1], []


def trained(loss):
    optimizer.SGD(0.05).minimize(loss)
    fluid.default_startup_program().random_seed = 3
    return loss


def padded_batches(*sizes, steps=4):
    rng = np.random.default_rng(0)

    def batch(rows):
        return {"words": rng.normal(size=(rows, steps, 3)).astype("float32"), "lengths": rng.integers(1, 5, rows)}

    return [[batch(rows) for rows in trainer] for trainer in sizes]


def step_costs(recurrent=False):
    """Of shape [examples, steps], both unknown."""
    words, lengths = fluid.data("words", [None, None, 3]), fluid.data("lengths", [None], "int64")
    hidden = layers.rnn(layers.GRUCell(2), words)[0] if recurrent else layers.fc(words, 2, num_flatten_dims=2)
    mask = layers.sequence_mask(lengths, layers.shape(words)[1], "float32")
    return layers.reduce_sum(layers.square(hidden), 2) * mask


OVER_STEPS = {
    "sum of means": lambda cost: layers.reduce_sum(layers.reduce_mean(cost, 0)),
    "mean of sums": lambda cost: layers.mean(layers.reduce_sum(cost, 0)),
    "steps first": lambda cost: layers.mean(layers.reduce_sum(cost, 1)),
    "time-major": lambda cost: layers.reduce_sum(layers.reduce_mean(layers.transpose(cost, [1, 0]), 1)),
    "time-major, steps first": lambda cost: layers.mean(layers.reduce_sum(layers.transpose(cost, [1, 0]), 0)),
    "not bare": lambda cost: layers.sqrt(layers.reduce_sum(layers.reduce_mean(cost, 0))),
}


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("form", OVER_STEPS)
def test_the_batch_is_told_from_the_steps_of_padded_sequences(form, recurrent):
    loss, batches = trained(OVER_STEPS[form](step_costs(recurrent))), padded_batches(*UNEVEN)
    result = assert_equals_one_process(loss, batches, eval_data=source_of(batches))
    everything = [[{name: np.concatenate([f[name] for t in batches for f in t]) for name in batches[0][0]}], [], []]
    assert result.metrics == pytest.approx(
        on_cluster(loss, batches, local=True, eval_data=source_of(everything))[0].metrics
    )


def test_trainers_may_pad_to_different_lengths():
    loss = trained(OVER_STEPS["sum of means"](step_costs()))
    long, other = padded_batches([5, 2], [3, 4], steps=6)
    short = [{**feed, "words": feed["words"][:, :4]} for feed in other]
    assert_same_state(on_cluster(loss, [long, short], local=True)[1], in_one_process(loss, [long, other])[1])


def test_a_function_of_each_steps_mean_is_refused():
    loss = trained(layers.reduce_sum(layers.square(layers.reduce_mean(step_costs(), 0))))
    with pytest.raises(ValueError, match="reduce_mean: cannot be distributed"):
        on_cluster(loss, padded_batches(*UNEVEN), local=True)


def test_a_mean_over_the_steps_of_a_fixed_batch_stays_with_its_trainer():
    def outcome(size):
        with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.unique_name.guard():
            pooled = layers.reduce_mean(fluid.data("words", [size, None, 3]), 1)
            target = layers.cast(fluid.data("lengths", [size], "int64"), "float32")
            loss = trained(layers.mean(layers.square(layers.reshape(layers.fc(pooled, 1), [-1]) - target)))
            return on_cluster(loss, padded_batches([4, 4], [4]), local=True)[1]

    assert_same_state(outcome(4), outcome(None))


@pytest.mark.parametrize(
    "fix", [lambda cost: layers.reshape(cost, [4, 1]), lambda cost: cost * layers.ones([4, 1], "float32")]
)
def test_a_program_may_fix_the_size_of_a_batch_midway(fix):
    def outcome(change):
        with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.unique_name.guard():
            loss = trained(layers.sqrt(layers.reduce_sum(change(click_model()))))
            return on_cluster(loss, click_batches([4, 4], [4]), local=True)[1]

    assert_same_state(outcome(fix), outcome(lambda cost: cost))


def test_a_maximum_over_a_fixed_batch_is_refused():
    cost = layers.fc(fluid.data("x", [4, 2]), 1)
    with pytest.raises(ValueError, match="reduce_max: cannot be distributed"):
        on_cluster(trained(layers.mean(cost / layers.reduce_max(cost))), click_batches([4], [4]), local=True)


def shared_norm(x):
    return layers.batch_norm(
        x, param_attr="scale", bias_attr="bias", moving_mean_name="mean", moving_variance_name="var"
    )


TWICE = {
    "two towers": lambda x: shared_norm(x) + shared_norm(x * 1.0),
    "in a loop": lambda x: layers.while_loop(
        lambda i, _: i < 2, lambda i, _: [i + 1, shared_norm(x)], [layers.zeros([1], "int64"), x * 1.0]
    )[1],
    "in a branch": lambda x: layers.cond(layers.ones([1], "int64") > 0, lambda: TWICE["two towers"](x), lambda: x),
}


@pytest.mark.parametrize("form", TWICE)
def test_moving_statistics_merge_wherever_batch_norm_runs(form):
    loss = trained(layers.mean(layers.fc(TWICE[form](fluid.data("x", [None, 1])), 1)))
    batches = [[{"x": np.array([[centre - 1], [centre + 1]], "float32")}] for centre in (10, 30)]
    assert on_cluster(loss, batches, local=True)[1]["mean"] == pytest.approx(20 * (1 - 0.9**2))


@pytest.mark.parametrize("mode", MODES)
def test_a_persistable_loss_or_prediction_is_not_state(mode):
    cost = click_model()
    loss, batches = trained(layers.mean(cost)), click_batches(*UNEVEN)
    _, want = on_cluster(loss, batches, local=True, mode=mode)
    cost.persistable = loss.persistable = True
    assert_same_state(on_cluster(loss, batches, local=True, mode=mode, eval_data=source_of(batches))[1], want)


def test_a_penalty_on_noisy_weights_is_averaged_over_the_trainers():
    w = layers.create_parameter([1], "float32", "w", default_initializer=fluid.initializer.Constant(1.0))
    noisy = w * layers.uniform_random([1], min=2.0, max=2.0 + 1e-6)
    loss = trained(layers.mean(fluid.data("x", [None, 1]) * w) + noisy)
    _, state = on_cluster(loss, [[{"x": np.full((rows, 1), x, "float32")}] for rows, x in ((1, 4), (3, 8))], local=True)
    assert state["w"] == pytest.approx(1 - 0.05 * (7 + 2))


@pytest.mark.parametrize("sizes", [([0],), ([0], []), ([0], [0])])
@pytest.mark.parametrize("mode", MODES)
def test_the_mean_of_nothing_never_reaches_a_server(mode, sizes):
    w = layers.create_parameter([2], "float32", "w", default_initializer=fluid.initializer.Constant(1.0))
    loss = trained(layers.reduce_max(w) * layers.mean(fluid.data("x", [None, 1])))
    batches = [[{"x": np.zeros((rows, 1), "float32")} for rows in trainer] for trainer in sizes]
    with np.errstate(invalid="ignore"):
        assert on_cluster(loss, batches, local=True, mode=mode, reduction="mean")[1]["w"].tolist() == [1, 1]


@pytest.mark.parametrize("total", [layers.reduce_sum, layers.mean])
@pytest.mark.parametrize("factor", [None, 1.0])
def test_hybrid_tables_get_the_gradient_of_sync_however_the_loss_is_written(total, factor):
    ids = fluid.data("ids", [None, 3], "int64")
    loss = total(fluid.embedding(ids, [50, 2], is_sparse=True) * layers.unsqueeze(fluid.data("x", [None, 2]), [1]))
    loss = trained(loss if factor is None else loss * factor)
    batches = [[{"ids": f["ids"], "x": f["x"]} for f in trainer] for trainer in click_batches([4], [4], [4])]
    assert_equals_one_process(loss, batches, mode="hybrid", pservers=2)


@pytest.mark.parametrize("mode", MODES)
def test_a_reader_may_refill_the_same_arrays(mode):
    cost, rate = click_model(), fluid.data("rate", [1])
    loss, label = layers.mean(cost), fluid.default_main_program().global_block().var("y")
    optimizer.SGD(rate).minimize(loss)
    fluid.default_startup_program().random_seed = 3
    batches = [
        [{**feed, "rate": np.full(1, 0.1 / (step + 1), "float32")} for step, feed in enumerate(trainer)]
        for trainer in click_batches([6] * 3, [6] * 3)
    ]

    def refilling(rank, trainers, epoch):
        arrays = {name: value.copy() for name, value in batches[rank][0].items()}
        for feed in batches[rank]:
            for name, value in feed.items():
                arrays[name][...] = value
            yield arrays

    options = {"local": True, "mode": mode, "geo_steps": 2, "metrics": {"auc": fluid.evaluation.auc(cost, label)}}
    got, want = (
        fluid.train(loss, data, scope=fluid.Scope(), eval_data=data, **options)
        for data in (refilling, source_of(batches))
    )
    assert (got.losses, got.metrics) == (want.losses, want.metrics)


def test_a_variable_may_be_overwritten_with_a_value_of_another_shape():
    cost = click_model()
    layers.assign(layers.reduce_sum(cost, 0, keep_dim=True), cost)
    assert_equals_one_process(trained(layers.mean(layers.sqrt(cost))), click_batches(*UNEVEN))


@pytest.mark.parametrize("mode", MODES)
def test_a_python_function_sees_each_batch_once(mode):
    cost, seen = click_model(), []
    layers.py_func(lambda x: seen.append(len(np.array(x))), cost, None)
    on_cluster(trained(layers.mean(cost)), click_batches(*UNEVEN), local=True, mode=mode, pservers=2)
    assert sorted(seen) == [1, 2, 3, 5, 9]
