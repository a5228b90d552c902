import itertools

import numpy as np
import pytest

import psfluid as fluid
from psfluid.data import metrics
from psfluid.ps.job import MODES
from support.distributed import assert_equals_one_process, click_batches, click_model, joined, source_of

layers, evaluation = fluid.layers, fluid.evaluation


def pairwise_auc(scores, labels):
    return np.mean([(a > b) + (a == b) / 2 for a in scores[labels == 1] for b in scores[labels == 0]])


def pairwise_grouped_auc(scores, labels, groups):
    mixed = [rows for group in set(groups) if len(set(labels[rows := groups == group])) == 2]
    return np.average([pairwise_auc(scores[rows], labels[rows]) for rows in mixed], weights=list(map(sum, mixed)))


@pytest.mark.parametrize("seed", range(5))
def test_grouped_auc_against_counting_pairs(seed):
    scores, labels, groups = np.random.default_rng(seed).integers([[4], [2], [25]], size=(3, 80))
    assert metrics.grouped_auc(scores, labels, groups) == pytest.approx(pairwise_grouped_auc(scores, labels, groups))


def test_grouped_auc_without_a_group_that_has_both_classes():
    assert np.isnan(metrics.grouped_auc([0.1, 0.2], [0, 1], [7, 8]))
    assert np.isnan(metrics.grouped_auc([], [], []))


@pytest.mark.parametrize(("mode", "local"), [*((mode, True) for mode in MODES), ("async", False)])
def test_metrics_are_those_of_all_rows_at_once(mode, local):
    cost, block = click_model(), fluid.default_main_program().global_block()
    y, user = block.var("y"), fluid.data("user", [None, 1], "int64")
    loss = layers.mean(layers.dropout(cost, 0.3)) + 0.1 * layers.reduce_sum(layers.square(block.var("fc_0.w_0")))
    score = layers.sigmoid(block.var("fc_1.tmp_1"))
    both = layers.concat([1 - score, score], 1)
    numbers = {
        "loss": loss,
        "root": layers.sqrt(layers.mean(layers.square(score - y))),
        "of clicks": layers.reduce_sum(cost * y) / layers.reduce_sum(y),
        "clicks": layers.reduce_sum(y),
        "accuracy": layers.accuracy(both, layers.cast(y, "int64")),
    }
    test = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.Adagrad(0.1).minimize(loss)
    held = [
        [{**batch, "user": batch["ids"][:, :1] % 4} for batch in part]
        for part in click_batches([9, 1, 30], [], [17], seed=1)
    ]
    asked = {
        "auc": evaluation.auc(both, y),
        "gauc": evaluation.grouped_auc(score, y, user),
        "log": evaluation.log_loss(score, y),
    }
    result = fluid.train(
        loss,
        source_of(click_batches([5, 4], [3], [2])),
        trainers=3,
        pservers=2,
        mode=mode,
        local=local,
        eval_data=source_of(held),
        metrics={**numbers, **asked, "cost": cost},
    )
    feed = joined([*itertools.chain(*held)])
    scores, costs, *values = (
        value.ravel() for value in fluid.Executor().run(test, feed, [score, cost, *numbers.values()])
    )
    labels, users = feed["y"].ravel(), feed["user"].ravel()
    want = {name: value.item() for name, value in zip(numbers, values, strict=True)}
    want |= {"auc": pairwise_auc(scores, labels), "gauc": pairwise_grouped_auc(scores, labels, users)}
    assert result.metrics == pytest.approx(want | {"log": costs.mean(), "cost": costs.mean()}, rel=1e-5)


@pytest.mark.parametrize(("eval_steps", "steps"), [(None, [5, 10]), (4, [4, 8, 10]), (5, [5, 10])])
def test_evaluating_on_the_way_changes_nothing(eval_steps, steps):
    loss = layers.mean(click_model(None))
    fluid.optimizer.Adagrad(0.1, initial_accumulator_value=0.1).minimize(loss)
    held = source_of(click_batches([6], [3], height=None, seed=1))
    result = assert_equals_one_process(
        loss, click_batches([4] * 5, [2] * 3, height=None), 2, eval_data=held, eval_steps=eval_steps
    )
    assert list(result.evaluations) == steps


def test_evaluation_data_without_a_batch_is_an_error():
    loss = layers.mean(click_model())
    fluid.optimizer.SGD(0.1).minimize(loss)
    with pytest.raises(ValueError, match="eval_data gave no batch"):
        fluid.train(loss, source_of(click_batches([2], [2])), local=True, eval_data=lambda *_: [])
