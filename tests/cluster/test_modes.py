"""What each mode promises beyond its rule, and the faults that parameter servers are known for."""

import itertools

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ps.core import Core
from psfluid.ps.job import MODES, Job, Shape
from psfluid.ps.shard import Shard
from support.distributed import (
    assert_equals_one_process,
    assert_same_state,
    click_batches,
    click_model,
    on_cluster,
)

layers, optimizer, clip = fluid.layers, fluid.optimizer, fluid.clip
UNEVEN = [5, 9, 2, 7, 3, 3, 6], [3, 1, 8], []
COUNTER = "@LR_DECAY_COUNTER@"


@pytest.fixture
def cores(monkeypatch):
    """The servers of the local clusters that a test starts."""
    made, start = [], Core.__init__
    monkeypatch.setattr(Core, "__init__", lambda self, *args: made.append(self) or start(self, *args))
    return made


def scheduled(**options):
    return optimizer.Adam(
        layers.linear_lr_warmup(layers.exponential_decay(0.05, 3, 0.5), 2, 0.01, 0.05), epsilon=1e-4, **options
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("height", [50, None])
def test_with_one_trainer_every_mode_is_one_process(mode, height):
    loss = layers.mean(click_model(height))
    scheduled(lazy_mode=True, grad_clip=clip.GradientClipByGlobalNorm(0.3)).minimize(loss)
    assert_equals_one_process(loss, click_batches(UNEVEN[0], height=height), 2, mode=mode, pservers=3, geo_steps=3)


@pytest.mark.parametrize(("mode", "steps"), [("sync", 7), ("hybrid", 7), ("async", 10), ("geo", 10)])
def test_a_schedule_advances_once_a_step_on_every_server(mode, steps, cores):
    loss = layers.mean(click_model())
    scheduled().minimize(loss)
    result, _ = on_cluster(loss, click_batches(*UNEVEN), local=True, mode=mode, pservers=3, epochs=2, geo_steps=2)
    assert (len(result.losses), result.examples) == (2 * steps, 2 * sum(map(sum, UNEVEN)))
    assert [core.shard.state[COUNTER].item() for core in cores] == [2 * steps - 1] * 3  # it starts at -1


def test_async_trainers_take_turns_and_each_push_is_a_step_on_its_own_batch():
    w = layers.create_parameter([1], "float32", name="w", default_initializer=fluid.initializer.Constant(0.0))
    loss = layers.mean(layers.square(fluid.data("y", [None, 1]) - w))
    optimizer.SGD(0.25).minimize(loss)
    batches = [[{"y": np.full((rows, 1), y, "float32")}] * 2 for rows, y in ((1, 4), (3, 8))]
    result, state = on_cluster(loss, batches, local=True, mode="async")
    # Trainer 0 reads w = 0 and makes it 2, as trainer 1, also from 0, makes it 6; then they go on from 2 and from 6.
    assert result.losses == [16, 64, 4, 4]
    assert state["w"] == 8


def test_geo_averages_dense_changes_and_each_row_over_the_trainers_that_touched_it():
    zero = fluid.initializer.Constant(0.0)
    ids, y = fluid.data("ids", [None, 1], "int64"), fluid.data("y", [None, 1])
    rows = layers.embedding(ids, [None, 1], param_attr=fluid.ParamAttr("table", zero))
    loss = layers.reduce_sum((rows + layers.create_parameter([1], "float32", "w", default_initializer=zero)) * y)
    optimizer.SGD(1.0).minimize(loss)
    batches = [[{"ids": np.array([[0], [own]]), "y": np.full((2, 1), -own, "float32")}] * 2 for own in (1, 3)]
    _, state = on_cluster(loss, batches, local=True, mode="geo", pservers=2)
    assert state["table ids"].tolist() == [0, 1, 3]
    assert state["table"].ravel().tolist() == [(2 + 6) / 2, 2, 6]
    assert state["w"] == (4 + 12) / 2


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "make", [lambda: optimizer.Lamb(0.05), lambda: scheduled(grad_clip=clip.GradientClipByGlobalNorm(0.1))]
)
def test_norms_over_several_servers_give_the_result_of_one(mode, make):
    loss = layers.mean(click_model())
    make().minimize(loss)
    fluid.default_startup_program().random_seed = 1
    # One trainer has data, since with more the order of asynchronous pushes would depend on the number of servers.
    batches = click_batches(*(UNEVEN if mode in ("sync", "geo") else [[], UNEVEN[0]]))
    (_, one), (_, three) = (on_cluster(loss, batches, local=True, mode=mode, pservers=n) for n in (1, 3))
    assert_same_state(three, one)
    result, _ = on_cluster(loss, click_batches(*UNEVEN, [2] * 5), local=True, mode=mode, pservers=3)
    assert result.examples == sum(map(sum, UNEVEN)) + 10


def test_global_norm_clipping_with_three_servers_and_a_sparse_table():
    loss = layers.mean(click_model())
    optimizer.SGD(1.0, grad_clip=clip.GradientClipByGlobalNorm(0.05)).minimize(loss)
    assert_equals_one_process(loss, click_batches(*UNEVEN), pservers=3)


def test_two_tables_each_with_the_optimizer_that_was_asked_for():
    cost, ids = click_model(), fluid.default_main_program().global_block().var("ids")
    own = fluid.ParamAttr("second", optimizer=optimizer.RowwiseAdagrad(0.1))
    third = fluid.embedding(ids, [None, 2], param_attr="third")
    loss = layers.mean(cost) + layers.mean(
        layers.square(fluid.embedding(ids, [50, 2], True, param_attr=own) + third - 1)
    )
    optimizer.Adam(0.05, epsilon=1e-4).minimize(loss)
    assert_equals_one_process(loss, click_batches(*UNEVEN), pservers=3)


@pytest.mark.parametrize("mode", MODES)
def test_moving_statistics_reflect_every_trainer(mode):
    x = fluid.data("x", [None, 1])
    loss = layers.mean(layers.square(layers.batch_norm(x, momentum=0.9, moving_mean_name="mean")))
    optimizer.SGD(0.01).minimize(loss)
    batches = [[{"x": np.array([[centre - 1], [centre + 1]], "float32")}] * 80 for centre in (0, 100)]
    assert on_cluster(loss, batches, local=True, mode=mode, pservers=2)[1]["mean"] == pytest.approx(50, abs=6)


@pytest.mark.parametrize("mode", MODES)
def test_counters_and_histograms_see_every_row_once(mode):
    cost, y = click_model(), fluid.default_main_program().global_block().var("y")
    _, _, states = layers.auc(
        layers.concat([1 - layers.sigmoid(cost), layers.sigmoid(cost)], 1), layers.cast(y, "int64")
    )
    clicks = layers.create_global_var([1], 0, "int64", persistable=True, name="clicks")
    layers.assign(clicks + layers.reduce_sum(layers.cast(y, "int64")), clicks)
    loss = layers.mean(cost)
    optimizer.SGD(0.1).minimize(loss)
    batches = click_batches(*UNEVEN)
    _, state = on_cluster(loss, batches, local=True, mode=mode, pservers=2)
    labels = np.concatenate([batch["y"] for batch in itertools.chain(*batches)])
    assert state["clicks"] == state[states[2].name].sum() == labels.sum()
    assert state[states[3].name].sum() == len(labels) - labels.sum()


def test_a_rate_that_is_fed_must_be_the_same_for_all_trainers():
    loss = layers.mean(click_model())
    optimizer.SGD(fluid.data("rate", [1])).minimize(loss)
    rate = {"rate": np.array([0.5], "float32")}
    batches = [[batch | rate for batch in trainer] for trainer in click_batches([3, 2], [4, 5])]
    assert len(on_cluster(loss, batches, local=True)[0].losses) == 2
    batches[1][1]["rate"] = rate["rate"] * 2
    with pytest.raises(RuntimeError, match="the trainers must agree on rate"):
        on_cluster(loss, batches, local=True)


def test_an_operator_that_servers_cannot_run_on_a_part_is_refused_by_name():
    loss, sgd = layers.mean(click_model()), optimizer.SGD(0.1)
    sgd.apply_gradients([(p, layers.softmax(g)) for p, g in sgd.backward(loss) if p.name == "fc_0.w_0"])
    with pytest.raises(ValueError, match=r"(?s)softmax: cannot be distributed.*test_modes.py"):
        on_cluster(loss, click_batches(*UNEVEN), local=True)


def test_state_that_trainers_would_disagree_on_is_refused_by_operator():
    cost, worst = click_model(), layers.create_global_var([1], 0, "float32", persistable=True, name="worst")
    layers.assign(layers.reduce_max(cost), worst)
    optimizer.SGD(0.1).minimize(loss := layers.mean(cost))
    with pytest.raises(ValueError, match="assign: cannot be distributed: it gives worst another value on each trainer"):
        on_cluster(loss, click_batches(*UNEVEN), local=True)


def test_a_parameter_that_is_most_of_the_model_is_shared_evenly():
    loss = layers.mean(layers.fc(layers.fc(fluid.data("x", [None, 900]), 100), 100))
    optimizer.Adam().minimize(loss)
    shape = Shape(servers=3)
    job = Job(shape.split(loss.block.program.ir, loss.name), shape, fluid.default_startup_program().ir, seed=1)
    sizes = [sum(part.nbytes for part in Shard(job, index).state.values()) for index in range(3)]
    assert max(sizes) < 1.01 * min(sizes)


def test_eight_trainers_and_four_servers_equal_one_process():
    loss = layers.mean(click_model(None))
    optimizer.Adagrad(0.1, initial_accumulator_value=0.01).minimize(loss)
    assert_equals_one_process(
        loss, click_batches(*[[1 + rank, 3, 2][: 1 + rank % 3] for rank in range(8)], height=None), pservers=4
    )


def test_a_trainer_holds_no_table_and_makes_one_round_trip_a_step(cores, monkeypatch):
    loss, kinds, handle = layers.mean(click_model()), [], Core.handle
    optimizer.Adam().minimize(loss)
    monkeypatch.setattr(Core, "handle", lambda self, peer, m: kinds.append((peer, m.kind)) or handle(self, peer, m))
    on_cluster(loss, click_batches([3] * 5, [2] * 5), local=True)
    assert [kind for peer, kind in kinds if peer > 0] == ["begin", *["push"] * 5, "rest", "leave"]
    assert cores[0].job.split.tables == ("table",)
    assert "table" not in cores[0].job.split.served
