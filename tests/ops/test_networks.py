"""What neither finite differences nor Fluid's recorded values show of networks, sampled losses and metrics."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ir.tensors import SelectedRows
from psfluid.kernels.noise import random_fractions
from psfluid.ops.definition import instantiate
from psfluid.ops.sampled import SAMPLERS, alias_table
from psfluid.passes.split.sides import split
from psfluid.tables.table import Table
from support.distributed import assert_equals_one_process
from support.programs import fresh, read, started

layers = fluid.layers


@pytest.fixture(autouse=True)
def new_programs():
    with fresh():
        yield


@pytest.mark.parametrize("seed", range(40))
def test_an_alias_table_gives_each_class_its_chance(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 30)
    weights = rng.integers(0, 4, size) + np.eye(size)[0] if seed % 2 else rng.pareto(1, size)
    alias, cutoffs = alias_table(weights / weights.sum())
    assert cutoffs.min() >= -1e-6 and cutoffs.max() <= 1 + 1e-6
    drawn = cutoffs + np.bincount(alias, 1 - cutoffs, size)
    np.testing.assert_allclose(drawn / size, weights / weights.sum(), atol=1e-6)


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_noise_is_drawn_with_the_chances_that_the_cost_assumes(sampler):
    nce, custom = instantiate("nce", {"num_total_classes": 4, "sampler": SAMPLERS.index(sampler)}), np.arange(4) / 6
    drawn = nce.noise(random_fractions(1, (200, 500)), *alias_table(custom))
    chances = nce.chances(np.arange(4), custom, np.dtype("float64"))
    np.testing.assert_allclose(np.bincount(drawn.ravel()) / drawn.size, chances, atol=0.006)


class Elsewhere(Table):
    def __init__(self, matrix):
        self.matrix, (self.height, self.dim), self.dtype = matrix, matrix.shape, matrix.dtype

    def read(self, ids):
        return self.matrix[ids]

    def chunks(self):
        raise AssertionError("the whole table was read")


def test_a_tree_reads_and_trains_only_the_rows_on_its_paths():
    rng, tree = np.random.default_rng(0), instantiate("hierarchical_sigmoid", {})
    x, w, bias = rng.random((2, 3)), rng.random((9, 3)), rng.random((9, 1))
    path = np.zeros((2, 1), int), np.array([[1, 7], [4, -1]]), np.array([[0, 1], [1, -1]])
    cost, *kept = tree.kernel(x, Elsewhere(w), Elsewhere(bias), *path)
    np.testing.assert_array_equal(cost, tree.kernel(x, w, bias, *path)[0])
    gradient = instantiate("row_loss_grad", {"is_sparse": True})
    for table in gradient.kernel(x, Elsewhere(w), *kept, np.ones((2, 1)), needs=(True,) * 3)[1:]:
        assert isinstance(table, SelectedRows) and table.rows.tolist() == [1, 7, 4]


def test_data_norm_accumulates_in_training_only_and_no_optimizer_touches_it():
    x = fluid.data("x", [None, 2])
    start = {"batch_size": 2, "batch_sum": 2, "batch_square": 8}
    out = layers.data_norm(x, epsilon=0.5, param_attr=start, summary_decay_rate=0.5)
    fluid.optimizer.SGD(1.0).minimize(layers.mean(layers.fc(out, 1)))
    executor, feed = started(), {"x": np.float32([[1, 2], [3, 6]])}
    for program in (fluid.default_main_program(), fluid.default_main_program().clone(for_test=True)):
        executor.run(program, feed, [out])
        totals = [read(f"dn.batch_{part}").tolist() for part in ("size", "sum", "square_sum")]
        assert totals == [[1 + 2, 1 + 2], [1 + 4, 1 + 8], [4 + 4 + 1, 4 + 26 + 1]]


def test_a_test_program_writes_no_moving_statistics():
    layers.batch_norm(fluid.data("x", [None, 2]))
    [op] = fluid.default_main_program().clone(for_test=True).global_block().ops
    assert not {"batch_norm_0.w_1", "batch_norm_0.w_2"} & set(op.output_arg_names)


@pytest.mark.parametrize("size", [2, 3])
def test_the_first_of_equal_maxima_gets_the_gradient(size):
    pool, x = instantiate("pool2d", {"ksize": [2, 2], "strides": [2, 2]}), np.ones((1, 1, size, size))
    x[0, 0, 0, 0] = 0
    assert np.flatnonzero(pool.backward(x, pool.kernel(x), np.ones((1, 1, 1, 1)))).tolist() == [1]


def test_shuffling_permutes_rows_anew_each_step():
    out, rows = fluid.contrib.layers.shuffle_batch(fluid.data("x", [None, 1]), 3), np.arange(50, dtype="f")[:, None]
    executor = started()
    first, second = (executor.run(feed={"x": rows}, fetch_list=[out])[0] for _ in range(2))
    assert (first != second).any() and (np.sort(first, 0) == rows).all()


@pytest.mark.parametrize("chance", [-0.1, 1.1, np.nan])
def test_auc_refuses_what_is_no_probability_and_keeps_its_counts(chance):
    area, _, states = layers.auc(fluid.data("p", [None, 1]), fluid.data("y", [None, 1], "int64"))
    executor, labels = started(), np.array([[0], [1]])
    executor.run(feed={"p": np.float32([[0], [1]]), "y": labels}, fetch_list=[area])
    with pytest.raises(ValueError, match="needs probabilities"):
        executor.run(feed={"p": np.float32([[0.5], [chance]]), "y": labels}, fetch_list=[area])
    assert read(states[2].name).sum() == read(states[3].name).sum() == 1


IMAGES, ROWS = (2, 4, 4), (4,)


@pytest.mark.parametrize(
    ("shape", "build"),
    [
        (IMAGES, lambda x, y: layers.conv2d(x, 2, 3)),
        (IMAGES, lambda x, y: layers.conv2d_transpose(x, 2, None, 3)),
        (IMAGES, lambda x, y: layers.pool2d(x, 2) * layers.pool2d(x, 2, "avg")),
        (IMAGES, lambda x, y: layers.pool2d(x, 4) * layers.pool2d(x, 4, "avg")),
        (IMAGES, lambda x, y: layers.prelu(layers.batch_norm(layers.layer_norm(x)), "channel")),
        (ROWS, lambda x, y: layers.l2_normalize(layers.dropout(layers.data_norm(x), 0.5), 1)),
        (ROWS, lambda x, y: layers.cos_sim(x, x) + layers.smooth_l1(x, x) + layers.bpr_loss(x, y)),
        (ROWS, lambda x, y: layers.nce(x, y, 5) + layers.hsigmoid(x, y, 5)),
        (ROWS, lambda x, y: fluid.contrib.layers.shuffle_batch(layers.bilinear_tensor_product(x, x, 2))),
    ],
)
def test_an_empty_batch_passes_both_ways(shape, build):
    x, y = fluid.data("x", [None, *shape]), fluid.data("y", [None, 1], "int64")
    x.stop_gradient = False
    out = build(x, y)
    feed = {"x": np.zeros((0, *shape), "float32"), "y": np.zeros((0, 1), "int64")}
    fetches = [out, *fluid.gradients(out, x)]
    value, gradient = started().run(feed=feed, fetch_list=fetches)
    assert value.shape == (0, *out.shape[1:]) and gradient.shape == feed["x"].shape


def batches(rank, trainers, epoch):
    """Two batches for each trainer, of 4 and 5 examples."""
    rng = np.random.default_rng(rank)
    return [{"x": rng.random((4 + rank, 3), "f"), "y": rng.integers(2, size=(4 + rank, 1))} for _ in range(2)]


@pytest.mark.parametrize(("layer", "name"), [(layers.nce, "nce_0"), (layers.hsigmoid, "hierarchical_sigmoid_0")])
def test_sparse_losses_leave_their_tables_on_the_servers(layer, name):
    loss = layers.mean(layer(fluid.data("x", [None, 3]), fluid.data("y", [None, 1], "int64"), 9, is_sparse=True))
    fluid.optimizer.SGD(0.1).minimize(loss)
    assert set(split(fluid.default_main_program().ir, loss.name).tables) == {f"{name}.w_0", f"{name}.b_0"}
    fluid.train(loss, batches, local=True, pservers=2)
    assert read(f"{name}.b_0").any()


def test_totals_count_every_trainers_examples():
    x, y = fluid.data("x", [None, 3]), fluid.data("y", [None, 1], "int64")
    logit, clicks = layers.fc(layers.data_norm(x, summary_decay_rate=1.0), 1), layers.cast(y, "float32")
    _, _, states = layers.auc(layers.sigmoid(logit), y)
    *_, rows = fluid.contrib.layers.ctr_metric_bundle(logit, clicks)
    loss = layers.reduce_sum(layers.sigmoid_cross_entropy_with_logits(logit, clicks, normalize=True))
    fluid.optimizer.SGD(0.1).minimize(loss)
    fluid.train(loss, batches, local=True, trainers=2)
    assert (read(states[2].name) + read(states[3].name)).sum() == read(rows.name) == 18
    assert read("dn.batch_size").tolist() == [1e4 + 18] * 3


@pytest.mark.parametrize("pservers", [1, 2])
def test_state_that_ages_equals_one_processes(pservers):
    x, y = fluid.data("x", [None, 3]), fluid.data("y", [None, 1], "int64")
    normal = layers.data_norm(x, param_attr={"batch_size": 4, "batch_square": 4}, summary_decay_rate=0.7)
    logit = layers.fc(normal, 1, param_attr=fluid.initializer.Uniform(diag_num=2, diag_step=1, diag_val=0.5))
    layers.auc(layers.sigmoid(logit), y, num_thresholds=15, slide_steps=3)
    loss = layers.mean(layers.sigmoid_cross_entropy_with_logits(logit, layers.cast(y, "float32")))
    rising = layers.linear_lr_warmup(0.9, 3, 0.5, 0.9)
    fluid.optimizer.Adam(0.1, beta1=rising).minimize(loss)
    uneven = [batches(0, 3, 0), batches(1, 3, 0), batches(2, 3, 0)[:1]]
    assert_equals_one_process(loss, uneven, epochs=3, pservers=pservers)
