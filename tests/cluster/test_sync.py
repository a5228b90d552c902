"""Sync training gives what one process gives on the joined batches."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ps.store import checkpoint
from psfluid.tables.mapped import MappedTable
from support.device import StrictPlace
from support.distributed import (
    assert_equals_one_process,
    assert_same_state,
    click_batches,
    click_model,
    in_one_process,
    on_cluster,
    source_of,
    state_of,
)
from support.programs import read, started

layers, optimizer = fluid.layers, fluid.optimizer
UNEVEN = [5, 9, 2, 7], [3, 1, 8]
OPTIMIZERS = {
    "sgd": lambda: optimizer.SGD(0.3),
    "momentum": lambda: optimizer.Momentum(0.1, 0.9),
    "adagrad": lambda: optimizer.Adagrad(0.1, initial_accumulator_value=0.01),
    "adam": lambda: optimizer.Adam(0.05, epsilon=1e-4),
    "lazy adam": lambda: optimizer.Adam(0.05, epsilon=1e-4, lazy_mode=True),
}


def trained(cost, kind="adam"):
    OPTIMIZERS[kind]().minimize(cost)
    return cost


@pytest.mark.parametrize("shared_memory", [True, False])
def test_two_trainers_and_two_servers_on_ray_with_unequal_batches(shared_memory):
    cost = click_model()
    wide = fluid.embedding(fluid.default_main_program().global_block().var("ids") * -7, [None, 1])
    loss = trained(layers.mean(cost + layers.square(layers.reduce_sum(wide, 1))))
    result = assert_equals_one_process(
        loss, click_batches(*UNEVEN), 2, local=False, pservers=2, shared_memory=shared_memory
    )
    assert result.examples == 2 * sum(map(sum, UNEVEN))


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize(("height", "is_sparse"), [(50, True), (50, False), (None, True)])
@pytest.mark.parametrize("pservers", [1, 3])
def test_every_optimizer_and_kind_of_table(kind, height, is_sparse, pservers):
    loss = trained(layers.mean(click_model(height, is_sparse)), kind)
    assert_equals_one_process(loss, click_batches(*UNEVEN, height=height), epochs=2, pservers=pservers)


def weights():
    return layers.abs(fluid.default_main_program().global_block().var("x")[:, :1])


def penalty():
    return layers.reduce_sum(layers.square(fluid.default_main_program().global_block().var("fc_0.w_0")))


LOSSES = {
    "sum": lambda cost: layers.reduce_sum(cost) * 0.1,
    "bare sum": layers.reduce_sum,
    "weighted mean": lambda cost: layers.reduce_sum(cost * weights()) / layers.reduce_sum(weights()),
    "mean, sum and penalty": lambda cost: layers.mean(cost) + 0.01 * layers.reduce_sum(cost) + 0.1 * penalty(),
    "root of a mean": lambda cost: layers.sqrt(layers.mean(cost)),
    "variance": lambda cost: layers.mean(layers.square(cost - layers.mean(cost))),
    "axis by axis": lambda cost: layers.reduce_sum(layers.reduce_mean(layers.concat([cost, cost * cost], 1), 0)),
}


@pytest.mark.parametrize("form", LOSSES)
def test_each_term_of_the_loss_is_weighted_in_its_own_way(form):
    loss = trained(LOSSES[form](click_model()), "sgd")
    assert_equals_one_process(loss, click_batches(*UNEVEN, [4, 4]), pservers=2)


@pytest.mark.parametrize(
    ("form", "culprit"),
    [(layers.reduce_max, "reduce_max"), (lambda cost: layers.mean(cost / layers.reduce_max(cost)), "reduce_max")],
)
def test_a_loss_that_does_not_merge_is_refused_by_operator_unless_told_how(form, culprit):
    loss = trained(form(click_model()))
    with pytest.raises(ValueError, match=rf"(?s){culprit}: cannot be distributed.*reduction=.*test_sync.py"):
        on_cluster(loss, click_batches(*UNEVEN), local=True)
    assert len(on_cluster(loss, click_batches(*UNEVEN), local=True, reduction="mean")[0].losses) == 4


def test_reduction_weights_trainers_by_their_examples():
    cost = click_model()
    loss = trained(layers.reduce_sum(cost) / layers.cast(layers.shape(cost)[0], "float32"))
    assert_equals_one_process(loss, click_batches(*UNEVEN), reduction="mean")


def test_trainers_with_seven_three_and_no_batches_take_seven_steps():
    result = assert_equals_one_process(trained(layers.mean(click_model())), click_batches([4] * 7, [2] * 3, []))
    assert (len(result.losses), result.examples) == (7, 34)


def test_an_empty_batch_weighs_nothing():
    with np.errstate(invalid="ignore"):
        assert_equals_one_process(trained(layers.mean(click_model())), click_batches([4, 0, 3], [2, 5, 0]))


def test_a_rerun_gives_the_same_bits():
    loss = trained(layers.mean(layers.dropout(click_model(None), 0.2)))
    fluid.default_main_program().random_seed = fluid.default_startup_program().random_seed = 3
    (a, first), (b, second) = (on_cluster(loss, click_batches(*UNEVEN, [6]), local=True, pservers=2) for _ in range(2))
    assert a.losses == b.losses
    assert_same_state(first, second, rtol=0, atol=0)


def test_trainers_on_a_device():
    loss = trained(LOSSES["weighted mean"](click_model(None)))
    assert_equals_one_process(loss, click_batches(*UNEVEN), pservers=2, place=StrictPlace())


@pytest.mark.parametrize("height", [50, None])
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_second_job_goes_on_from_the_scope_on_another_cluster(height, on_disk, monkeypatch):
    if on_disk:
        monkeypatch.setattr(checkpoint, "MEMORY_SHARE", 0)
    loss, batches = trained(layers.mean(click_model(height))), click_batches(*UNEVEN, height=height)
    fluid.default_startup_program().random_seed = 5
    for pservers in (3, 2):
        fluid.train(loss, source_of(batches), local=True, pservers=pservers)
    assert isinstance(fluid.global_scope().get("table"), MappedTable) == on_disk
    assert_same_state(state_of(loss.block.program, fluid.global_scope()), in_one_process(loss, batches, 2)[1])


def test_new_rows_of_a_table_in_the_scope_start_as_they_would_there():
    loss, batches = trained(layers.mean(click_model(None))), click_batches([5], height=None)
    executor, test = started(), loss.block.program.clone(for_test=True)
    (before,) = executor.run(test, batches[0][0], [loss])
    assert fluid.train(loss, source_of(batches), local=True, trainers=1, pservers=2).losses == pytest.approx(before)
    assert executor.run(feed=batches[0][0], fetch_list=[loss])[0] < before


def test_a_job_that_fails_leaves_the_scope_as_it_was():
    loss, batches = trained(layers.mean(click_model())), click_batches(*UNEVEN)
    started()
    before = read("table")
    batches[1][2]["ids"][0, 0] = 50
    with pytest.raises(ValueError, match=r"(?s)the id 50 is outside a table of 50 rows.*W = table"):
        fluid.train(loss, source_of(batches), local=True, pservers=2)
    np.testing.assert_array_equal(read("table"), before)


def test_a_gradient_that_is_not_finite_is_never_sent():
    loss, batches = trained(layers.mean(click_model())), click_batches(*UNEVEN)
    batches[1][2]["x"][0, 0] = np.nan
    with pytest.raises(FloatingPointError, match=r"gradient of \S+ is NaN .* step 3 of the job, .* of trainer 1"):
        fluid.train(loss, source_of(batches), local=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainers": 0}, "trainers must be"),
        ({"mode": "eventual"}, "mode must be one of"),
        ({"staleness": 2}, "staleness bounds"),
        ({"startup_program": fluid.Program()}, "does not initialize"),
        ({"data": [{}]}, "data must be"),
        ({"data": lambda *_: [[1]]}, "must give dicts"),
        ({"data": lambda *_: [{"x": np.ones((1, 2), "float32")}]}, "'ids', 'y', which was not fed"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fluid.train(trained(layers.mean(click_model())), **{"data": lambda *_: [], "local": True, **options})


def test_a_program_without_an_optimizer_is_refused():
    with pytest.raises(ValueError, match="minimize"):
        fluid.train(layers.mean(click_model()), lambda *_: [], local=True)
