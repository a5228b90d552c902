"""bfloat16 on the wire."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ps.job import MODES, Job, Shape
from psfluid.ps.message import Message
from psfluid.ps.rounding import narrowed, widened
from support.distributed import (
    assert_same_state,
    click_batches,
    click_model,
    joined,
    on_cluster,
    source_of,
    state_of,
)

ROUNDING = {"local": True, "wire_dtype": "bfloat16"}


def rounded(array):
    """To nearest even, worked out on the bits."""
    bits = np.asarray(array, "float32").view("uint32")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view("float32")


def trained(optimizer, cost=None):
    fluid.default_startup_program().random_seed = 7
    loss = fluid.layers.mean(click_model() if cost is None else cost)
    optimizer.minimize(loss)
    return loss


def started(loss):
    scope = fluid.Scope()
    fluid.Executor().run(loss.block.program.startup, scope=scope)
    return scope


def test_values_are_rounded_to_nearest_even():
    values = np.array([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -1e-30, 1e38, np.nan], "float32")
    sent = narrowed(Message("push", tensors={"a": values, "b": values}), frozenset("a"))
    assert sent.tensors["a"].nbytes == values.nbytes / 2
    arrived = widened(sent, frozenset("a")).tensors
    np.testing.assert_array_equal(arrived["a"], np.r_[1, 1 + 2**-6, 1 + 2**-7, rounded(values[3:])])
    np.testing.assert_array_equal(arrived["b"], values)


@pytest.mark.parametrize("computed_ids", [False, True])
def test_rounded_gradients_of_rounded_parameters_update_exact_ones(computed_ids):
    cost = click_model()
    if computed_ids:  # their rows need a pull of their own
        ids = fluid.layers.cast(fluid.layers.less_than(cost, cost * 0 + 0.7), "int64")
        cost += fluid.layers.reshape(fluid.embedding(ids, [2, 3], is_sparse=True) ** 2, [-1, 3])
    loss, batches = trained(fluid.optimizer.SGD(2**-10), cost), click_batches([8, 8, 8])
    program = loss.block.program
    want, losses = state_of(program, started(loss)), []
    names = [parameter.name for parameter in program.all_parameters()]
    for feed in batches[0]:
        scope = started(loss)
        for name in names:
            scope.put(name, rounded(want[name]))
        value, *gradients = fluid.Executor().run(program, feed, [loss, *(f"{n}@GRAD" for n in names)], scope=scope)
        losses.append(value.item())
        for name, gradient in zip(names, gradients, strict=True):
            want[name] = want[name] - rounded(gradient) * np.float32(2**-10)
    result, got = on_cluster(loss, batches, pservers=3, **ROUNDING)
    assert_same_state(got, want, rtol=0, atol=0)
    assert result.losses == losses


@pytest.mark.parametrize("mode", MODES)
def test_only_trained_parameters_and_their_gradients_are_rounded(mode):
    layers, ids = fluid.layers, fluid.data("ids", [None, 1], "int64")
    frozen = layers.embedding(ids, [9, 2], is_sparse=True, param_attr=fluid.ParamAttr("frozen", trainable=False))
    rows = layers.embedding(ids, [9, 2], is_sparse=True, param_attr="table")
    normal = layers.batch_norm(layers.data_norm(rows + frozen), param_attr="scale", bias_attr="shift")
    layers.auc(layers.softmax(normal), ids)
    wide = layers.fc(layers.cast(normal, "float64"), 2)
    loss = trained(fluid.optimizer.Adam(layers.exponential_decay(0.1, 1, 0.9)), wide)
    program, shape = loss.block.program, Shape(mode=mode, wire_dtype="bfloat16")
    job = Job(shape.split(program.ir, loss.name), shape, program.startup.ir, 1)
    pushed = "@CHANGE" if mode == "geo" else "@GRAD"
    names = {name.partition("/")[2] for name in job.rounded}
    assert names == {name + suffix for name in ("table", "scale", "shift") for suffix in ("", pushed)}


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_sends_fewer_bytes_and_evaluates_the_exact_model(mode):
    loss = trained(fluid.optimizer.Adam(0.01, grad_clip=fluid.clip.GradientClipByGlobalNorm(0.1)), click_model(None))
    batches, traffic, results = click_batches([9] * 4, [5] * 3, height=None), {}, {}
    for dtype in ("float32", "bfloat16"):
        options = {"mode": mode, "pservers": 2, "geo_steps": 2, "local": True, "wire_dtype": dtype}
        seen, scope = [], fluid.Scope()
        results[dtype] = fluid.train(
            loss, source_of(batches), scope=scope, eval_data=source_of(batches), progress=seen.append, **options
        )
        traffic[dtype] = seen[-1].traffic
    assert all(traffic["bfloat16"][way] < traffic["float32"][way] for way in ("received", "sent"))
    np.testing.assert_allclose(results["bfloat16"].losses, results["float32"].losses, rtol=0.01)
    test, feed = loss.block.program.clone(for_test=True), joined([*batches[0], *batches[1]])
    (exact,) = fluid.Executor().run(test, feed, [loss], scope=scope)
    assert results["bfloat16"].metrics["loss"] == pytest.approx(exact.item(), rel=5e-7)


def test_starting_values_come_back_exact():
    loss = trained(fluid.optimizer.SGD(0.0))
    scope = started(loss)
    want = state_of(loss.block.program, scope)
    fluid.train(loss, source_of(click_batches([4], [4])), scope=scope, pservers=2, **ROUNDING)
    assert_same_state(state_of(loss.block.program, scope), want, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["sync", "geo"])
def test_pausing_and_resuming_change_nothing(mode, tmp_path):
    loss, batches = trained(fluid.optimizer.Adam(0.01)), click_batches([6] * 4, [3] * 4)
    options = {"mode": mode, "geo_steps": 2, **ROUNDING}
    _, want = on_cluster(loss, batches, epochs=2, **options)
    for epochs in (1, 2):
        _, got = on_cluster(loss, batches, epochs=epochs, checkpoint_dir=tmp_path, checkpoint_steps=3, **options)
    assert_same_state(got, want, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:invalid value encountered in divide")
def test_a_trainer_with_an_empty_batch_weighs_nothing():
    loss, (batches, empty) = trained(fluid.optimizer.SGD(0.1)), click_batches([6, 6], [0, 0])
    assert_same_state(on_cluster(loss, [batches, empty], **ROUNDING)[1], on_cluster(loss, [batches], **ROUNDING)[1])


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", [True, False])
def test_every_transport_gives_the_same_bits(shared_memory):
    loss, batches = trained(fluid.optimizer.Adam(0.01)), click_batches([6] * 4, [3] * 3)
    _, got = on_cluster(loss, batches, pservers=2, wire_dtype="bfloat16", shared_memory=shared_memory)
    assert_same_state(got, on_cluster(loss, batches, pservers=2, **ROUNDING)[1], rtol=0, atol=0)


def test_another_dtype_is_refused():
    with pytest.raises(ValueError, match="wire_dtype must be float32 or bfloat16, not 'float16'"):
        fluid.train(trained(fluid.optimizer.SGD(0.1)), source_of([[], []]), wire_dtype="float16")
