"""Batches that are split over several places."""

import numpy as np
import pytest

import psfluid as fluid
from support.programs import fresh, read, started, tensor

X = np.arange(10, dtype="float32").reshape(5, 2)


def parallel(places, **options):
    return fluid.CompiledProgram(fluid.default_main_program()).with_data_parallel(
        places=fluid.cpu_places(places), **options
    )


def regression():
    loss = fluid.layers.mean(fluid.layers.fc(fluid.data("x", [None, 2]), 1, 1, fluid.initializer.Constant(1.0)))
    fluid.optimizer.SGD(0.1).minimize(loss)
    return loss


@pytest.mark.parametrize(
    ("places", "losses", "gradient"),
    [(1, [9], [4, 5]), (2, [5, 15], [4.5, 5.5]), (3, [3, 11, 17], [14 / 3, 17 / 3]), (8, [1, 5, 9, 13, 17], [4, 5])],
)
def test_each_place_has_a_loss_and_gradients_are_averaged(places, losses, gradient):
    loss = regression()
    got, grads = started().run(parallel(places), {"x": X}, [loss, "fc_0.w_0@GRAD"])
    assert got.tolist() == losses
    np.testing.assert_allclose(grads.ravel(), gradient * len(losses), rtol=1e-6)
    np.testing.assert_allclose(read("fc_0.w_0").ravel(), 1 - 0.1 * np.array(gradient), rtol=1e-6)


def test_a_feed_for_each_place_and_summed_gradients():
    loss, strategy = regression(), fluid.BuildStrategy()
    strategy.gradient_scale_strategy = fluid.BuildStrategy.GradientScaleStrategy.One
    compiled, executor = parallel(2, build_strategy=strategy), started()
    (losses,) = executor.run(compiled, [{"x": X[:1]}, {"x": X[1:]}], [loss], return_merged=False)
    assert [part.tolist() for part in losses] == [[1], [11]]
    np.testing.assert_allclose(read("fc_0.w_0").ravel(), [0.5, 0.3], rtol=1e-6)
    with pytest.raises(ValueError, match="3 feeds but 2"):
        executor.run(compiled, [{"x": X}] * 3)


@pytest.mark.parametrize("height", [9, None])
def test_equal_parts_train_as_the_whole_batch_does(height):
    def losses(places):
        with fresh():
            fluid.default_startup_program().random_seed = 1
            rows = fluid.embedding(fluid.data("ids", [None, 1], "int64", 1), [height, 3], is_sparse=True)
            pooled = fluid.layers.sequence_pool(fluid.layers.fc(rows, 2), "sum")
            loss = fluid.layers.mean(fluid.layers.square(pooled))
            fluid.optimizer.Adam(fluid.layers.exponential_decay(0.1, 1, 0.5)).minimize(loss)
            executor, compiled = started(), parallel(places)
            feed = {"ids": tensor(np.array([[1], [2], [1], [8], [1], [3]]), [[2, 0, 1, 3]])}
            runs = [executor.run(compiled, feed, [loss, rows], return_numpy=False) for _ in range(4)]
            assert runs[0][1].lod() == [[0, 2, 2, 3, 6]]
            return [np.mean(loss) for loss, _ in runs]

    np.testing.assert_allclose(losses(2), losses(1), rtol=1e-4)


def test_each_place_keeps_its_own_forward_state_until_it_is_reset():
    total = fluid.layers.create_global_var([1], 0, "float32", persistable=True)
    fluid.layers.assign(total + fluid.layers.reduce_sum(fluid.data("x", [None, 2])), total)
    executor, compiled = started(), parallel(2)
    assert [executor.run(compiled, {"x": X}, [total])[0].tolist() for _ in range(2)] == [[15, 30], [30, 60]]
    assert read(total.name) == 30
    executor.run(fluid.default_startup_program())
    assert executor.run(compiled, {"x": X}, [total])[0].tolist() == [15, 30]


def test_parallel_executor(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "2")
    loss = regression()
    started()
    executor = fluid.ParallelExecutor(use_cuda=False, loss_name=loss.name)
    assert executor.device_count == 2 and executor.run([loss.name], {"x": X})[0].tolist() == [5, 15]


def test_settings_that_would_change_the_result_are_refused():
    with pytest.raises(NotImplementedError, match="num_iteration_per_run"):
        parallel(2, exec_strategy=fluid.ExecutionStrategy(num_iteration_per_run=2))


def test_what_a_loop_keeps_for_its_gradient_stays_with_its_place():
    def weights(places):
        with fresh():
            w = fluid.layers.create_parameter([2], "float32", "w", default_initializer=fluid.initializer.Constant(0.5))
            start = [fluid.layers.zeros([1], "int64"), fluid.data("x", [None, 2]) / 8]
            _, out = fluid.layers.while_loop(lambda i, h: i < 3, lambda i, h: [i + 1, fluid.layers.tanh(h * w)], start)
            fluid.optimizer.SGD(1.0).minimize(fluid.layers.mean(out))
            started()
            fluid.Executor(check_nan_inf=True).run(parallel(places), {"x": X[:4]})
            return read(w.name)

    assert (weights(1) < 0.5).all()
    np.testing.assert_allclose(weights(2), weights(1), rtol=1e-6)


def test_places_draw_their_own_random_numbers():
    fluid.default_main_program().random_seed = 1
    dropped = fluid.layers.dropout(fluid.data("x", [None, 64]), 0.5)
    ((first, second),) = started().run(parallel(2), {"x": np.ones((2, 64), "float32")}, [dropped])
    assert (first != second).any()
