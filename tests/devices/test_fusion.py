"""Chains of elementwise operators as single kernels, built for the host by g++ and run on the test device."""

import argparse
import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest

import psfluid as fluid
from psfluid import layers
from psfluid.ir.text import OperatorError
from psfluid.kernels.cuda_fusion import Form, Kernel
from psfluid.kernels.device import to_device, to_host
from psfluid.ops.definition import REGISTRY
from psfluid.runtime.profile import Profile
from support import fusion, twins
from support.device import StrictHost, StrictPlace, launches
from support.programs import started, tensor
from support.samples import SAMPLES

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
X = np.random.default_rng(0).normal(size=(6, 4)).astype("float32")


@pytest.fixture(scope="module", autouse=True)
def sources():
    with twins.emulated() as found:
        yield found


@pytest.fixture
def seen():
    with fusion.observed() as found:
        yield found


def on_both(feed, fetches, place=None):
    """The results on the test device, which are the host's."""
    got, want = (
        started(where).run(feed=feed, fetch_list=fetches, return_numpy=False)
        for where in (place or StrictPlace(), fluid.CPUPlace())
    )
    fusion.assert_same(got, want)
    return got


@pytest.mark.parametrize("model", fusion.MODELS)
def test_a_fused_model_trains_as_on_the_host(model):
    fusion.trains(model, StrictPlace())


@pytest.mark.slow
@pytest.mark.parametrize("dtype", twins.FLOATS)
def test_every_operator_that_fuses_gives_the_hosts_results(dtype):
    fused = set().union(*(fusion.sample(key, dtype, StrictPlace()) for key in SAMPLES))
    modules = [f"psfluid.ops.{name}" for name in ("activations", "compare", "elementwise", "functions", "piecewise")]
    wanted = {name for name, op in REGISTRY.items() if op.__module__ in modules}
    wanted = {name for name in wanted if REGISTRY[name.removesuffix("_grad")].pointwise}
    assert wanted - fused == {"assign"}  # which does nothing
    assert {"sigmoid_cross_entropy_with_logits_grad", "log_loss", "huber_loss", "lstm_unit", "dropout_grad"} <= fused


@pytest.mark.slow
def test_nvrtc_compiles_every_fused_kernel(sources):
    pytest.importorskip("cupy")
    for key in SAMPLES:
        fusion.sample(key, "float32", StrictPlace())
    for model in fusion.MODELS:
        fusion.trains(model, StrictPlace())
    assert len(sources) > 100
    for source in sources:
        twins.compile_with_nvrtc(source)


@pytest.mark.parametrize("dtype", twins.FLOATS)
def test_special_values_come_out_as_numpys(dtype):
    fusion.special_values(dtype, StrictPlace())


@pytest.mark.parametrize("dtype", [*twins.NUMBERS, "bool"])
def test_each_ufunc_in_c_is_numpys(dtype):
    fusion.ufuncs(dtype, StrictPlace())


def test_a_chain_with_several_outputs_dtypes_and_a_broadcast_is_one_launch(seen):
    x, bias, rows = fluid.data("x", [None, 2, 2]), fluid.data("bias", [2]), fluid.data("rows", [None])
    small = layers.exp(bias)
    hidden = layers.relu(layers.elementwise_mul(layers.elementwise_add(x, small, axis=1), rows, axis=0))
    positive = layers.greater_than(hidden, x)
    fetches = [hidden, positive, layers.cast(positive, "int64") * 3, layers.cast(hidden, "float64") / 3, small]
    for count in (6, 1, 0):  # `small` is there even when the batch is empty
        with launches() as launched:
            on_both({"x": X[:count].reshape(-1, 2, 2), "bias": X[0, :2], "rows": X[:count, 1]}, fetches)
        assert launched == ["kernel"]
    assert all(seen.launched)


def test_each_output_keeps_the_lod_that_it_would_have(seen):
    x, y, z = (fluid.data(name, [None, 4], lod_level=level) for name, level in (("x", 1), ("y", 2), ("z", 0)))
    first = layers.tanh(x * y)
    feed = {"x": tensor(X, [[2, 4]]), "y": tensor(X, [[2, 1], [1, 2, 3]]), "z": X}
    got = on_both(feed, [first, layers.elementwise_add(y, first), layers.elementwise_add(z, first)])
    assert [len(value.lod()) for value in got] == [1, 2, 0] and seen.launched == [True]


def test_rows_that_broadcast_only_when_it_runs_go_one_operator_at_a_time(seen):
    out = layers.tanh(fluid.data("x", [None, 4]) * fluid.data("y", [None, 4]))
    for y in (X, X[:1], np.asfortranarray(X)):
        on_both({"x": X, "y": y}, [out])
    assert seen.launched == [True, False, True]


def test_an_error_names_the_operator_in_the_chain_and_its_line(seen):
    hidden = layers.tanh(fluid.data("x", [None, 4]))
    out = layers.relu(hidden * fluid.data("y", [None, 4]))  # the faulty line
    with pytest.raises(OperatorError, match=r"(?s)^elementwise_mul: .*6 against 5.*# the faulty line"):
        started(StrictPlace()).run(feed={"x": X, "y": X[:5]}, fetch_list=[out])
    assert seen.chains == [["tanh", "elementwise_mul", "relu"]]


def test_watches_see_each_operator(seen):
    out = layers.tanh(layers.log(layers.scale(fluid.data("x", [None, 4]), 2.0)))
    with pytest.raises(OperatorError, match=r"(?s)^log: its output .* NaN.*test_fusion.py"):
        fluid.Executor(StrictPlace(), check_nan_inf=True).run(feed={"x": X}, fetch_list=[out])
    fluid.Executor(StrictPlace(), profile := Profile()).run(feed={"x": abs(X)}, fetch_list=[out])
    assert {"scale", "log", "tanh"} <= {type for type, _ in profile.timings} and not seen.chains


def test_a_chain_stays_on_one_device_and_off_the_host(seen):
    out = fluid.data("x", [None, 4])
    for device in ("gpu:0", "gpu:1", "cpu"):
        with fluid.device_guard(device):
            out = layers.tanh(layers.scale(out, 2.0))
    got = started(StrictHost()).run(feed={"x": X}, fetch_list=[out])[0]
    np.testing.assert_allclose(got, np.tanh(2 * np.tanh(2 * np.tanh(2 * X))), rtol=1e-5)
    assert seen.chains == [["scale", "tanh"]] * 2


def test_what_cannot_be_traced_ends_a_chain(seen):
    hidden = layers.tanh(layers.scale(fluid.data("x", [None, 4]), 2.0))
    halves = layers.cast(layers.cumsum(hidden), "float16")
    on_both({"x": X}, [layers.tanh(layers.scale(layers.cast(halves, "float32"), 2.0))])
    assert seen.chains == [["scale", "tanh"]] * 2


@pytest.mark.parametrize("traceable", [False, True])
def test_a_custom_operator_is_called_at_every_step_unless_it_is_traceable(traceable, seen):
    schedule = {}

    class Reversal:
        on_host = False

        def kernel(self, x):
            return x * schedule["strength"]

        def backward(self, d_out):
            return d_out * -schedule["strength"]

    if traceable:
        Reversal.traceable = True
    x = fluid.data("x", [None, 4])
    x.stop_gradient = False
    out = layers.scale(fluid.operator("reversal")(Reversal)(layers.scale(x, 2.0)), 3.0)
    fetches, executor = [out, *fluid.gradients(out, x)], started(StrictPlace())
    for strength in (1, 1 if traceable else 5):
        schedule["strength"] = strength
        got, gradient = executor.run(feed={"x": X}, fetch_list=fetches)
        np.testing.assert_allclose([got, gradient], [6 * strength * X, np.full_like(X, -6 * strength)], rtol=1e-6)
    fused = {type for chain in seen.chains for type in chain if "reversal" in type}
    assert fused == ({"reversal", "reversal_grad"} if traceable else set())


def test_a_long_chain_is_cut_into_several(seen):
    out = fluid.data("x", [None, 4])
    for _ in range(70):
        out = layers.sin(out)
    on_both({"x": X}, [out])
    assert list(map(len, seen.chains)) == [32, 32, 6]


def write_through_a_view(x):
    out = x + 1
    np.negative(x, out=out[:, :])
    return out


@pytest.mark.parametrize(
    "function",
    [
        write_through_a_view,
        lambda x: np.negative(x, out=x),
        lambda x: x + len(x),
        lambda x: x / x.size,
        lambda x: x if x.shape[0] == 1 else -x,
        lambda x: x if x > 0 else -x,
        lambda x: x + np.ones(4),
        lambda x: x + np.empty(4, like=x),
        lambda x: x + np.add.reduce(x, 1),
        lambda x: x.sum(0),
        lambda x: x[1:],
        lambda x: x[:, ::2],
        lambda x: np.asarray(x),
        lambda x: x.reshape(-1, 3),
    ],
)
def test_the_tracer_refuses_what_it_could_get_wrong(function):
    with pytest.raises(TypeError):
        Kernel(lambda x: [function(x)], [Form((None, 4), X.dtype)])


def test_slices_reshapes_and_joins_pick_numpys_elements():
    def function(x, y):
        wide = np.concatenate([x[:, 1:, 1:-1], x[:, :-1, :3] * y[-1][:3]], 1)
        return [wide, x[:, 2].reshape(-1, 1, 5) + y.reshape(1, -1, 5), np.concatenate([y, -y, y], -1), y[0] + 2**40]

    like, arrays = StrictPlace().like, (np.arange(60.0).reshape(4, 3, 5), np.arange(10).reshape(2, 5))
    kernel = Kernel(function, [Form((None, 3, 5), arrays[0].dtype), Form((2, 5), arrays[1].dtype)])
    for got, want in zip(kernel([to_device(x, like) for x in arrays], like), function(*arrays), strict=True):
        twins.same(to_host(got), want)


@pytest.mark.parametrize("axis", [1, 2])
def test_short_axes_are_reduced_and_indexed_as_by_numpy(axis):
    def function(x, places):
        shifted = x - x.max(axis, keepdims=True)
        shares = shifted / (shifted * x.min(3 - axis, keepdims=True)).sum(axis, keepdims=True)
        taken = np.take_along_axis(shares, places, axis)
        np.put_along_axis(shares, places, taken - 1, axis)
        return [shares, taken, shifted.sum(-1), x.max(1).min(1)]

    like, rng = StrictPlace().like, np.random.default_rng(0)
    arrays = rng.normal(size=(5, 3, 4)), rng.integers(-3, 3, (5, 1, 4) if axis == 1 else (5, 3, 1))
    kernel = Kernel(function, [Form((None, *x.shape[1:]), x.dtype) for x in arrays])
    for got, want in zip(kernel([to_device(x, like) for x in arrays], like), function(*arrays), strict=True):
        np.testing.assert_allclose(to_host(got), want, rtol=1e-12, strict=True)


@pytest.mark.parametrize(("name", "apart", "together"), [("mlp", 46, 29), ("ctr", 125, 52)])
def test_launches_in_a_step_of_a_benchmark(name, apart, together, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    workloads, models = map(importlib.import_module, ("workloads", "fluid18"))
    whole = workloads.WORKLOADS[name]
    monkeypatch.setitem(workloads.WORKLOADS, name, whole._replace(batch=8, pool=1, table=whole.table and (1000, 10)))
    loss, optimizer = models.build(fluid, argparse.Namespace(workload=name))
    optimizer.minimize(loss)
    feed = models.to_feed(fluid, workloads.batches(name)[0])
    feed |= {"ids": np.array(feed["ids"]) % 1000} if whole.table else {}

    def count():
        executor = started(StrictPlace())
        with launches() as launched:
            executor.run(feed=feed, fetch_list=[loss])
        return len(launched)

    assert count() == together
    with fusion.switched_off():
        assert count() == apart


def test_a_recurrent_layer_launches_few_kernels_for_each_time_step():
    x = fluid.data("x", [None, 12], lod_level=1)
    x.stop_gradient = False
    for layer, each_step in ((layers.dynamic_lstm(x, 12)[0], 2 + 4), (layers.dynamic_gru(x, 4), 6 + 10)):
        gradient, counts = fluid.gradients(layer, x), []
        executor = started(StrictPlace())
        for length in (3, 4):
            with launches() as launched:
                feed = {"x": tensor(np.ones((length, 12), "float32"), [[length]])}
                executor.run(feed=feed, fetch_list=gradient, use_prune=True)
            counts.append(len(launched))
        assert counts[1] - counts[0] == each_step


@pytest.mark.parametrize("axis", [1, -1])
def test_new_lengths_compile_nothing(axis, sources, seen):
    def with_classes(lengths, count):
        return np.insert(lengths, axis % 3, count).tolist()

    x = fluid.data("x", with_classes([-1, -1], 3))
    x.stop_gradient = False
    label = fluid.data("label", with_classes([-1, -1], 1), "int64")
    loss = layers.softmax_with_cross_entropy(layers.tanh(x * 2), label, axis=axis)
    fetches, rng, counts = [loss, *fluid.gradients(loss, x)], np.random.default_rng(0), set()
    for lengths in ([2, 5], [4, 7], [1, 1], [2, 0]):
        logits = rng.normal(size=with_classes(lengths, 3)).astype("float32")
        on_both({"x": logits, "label": rng.integers(3, size=with_classes(lengths, 1))}, fetches)
        counts.add(len(sources))
    assert len(counts) == 1 and seen.launched == [True] * 16


def test_a_convolution_launches_as_much_for_a_batch_as_for_one_image():
    out = layers.conv2d(fluid.data("x", [None, 32, 32, 32]), 1, 3, bias_attr=False)
    executor, counts = started(StrictPlace()), []
    for count in (1, 8):
        with launches() as launched:
            executor.run(feed={"x": np.ones((count, 32, 32, 32), "float32")}, fetch_list=[out])
        counts.append(len(launched))
    assert counts[0] == counts[1]


STEPS = (
    lambda a, b, row: layers.tanh(a),
    lambda a, b, row: layers.leaky_relu(a - b),
    lambda a, b, row: a * b + row,
    lambda a, b, row: layers.elementwise_max(a, layers.sigmoid(row)),
    lambda a, b, row: layers.elementwise_mul(a, layers.reduce_sum(b, 1), axis=0),
    lambda a, b, row: layers.softmax(a),
    lambda a, b, row: layers.sums([a, b, a]),
    lambda a, b, row: layers.concat([a[:, 2:], b[:, 1:3]], 1),
    lambda a, b, row: layers.reshape(layers.softmax(layers.reshape(a, [-1, 2, 2]), axis=1), [-1, 4]),
    lambda a, b, row: layers.cast(a > b, "float64") * a,
    lambda a, b, row: layers.cumsum(a, 0),
    lambda a, b, row: a / layers.reduce_sum(layers.exp(layers.sin(b))),
    lambda a, b, row: layers.assign(layers.cos(a), layers.scale(b)),
)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 30))])
def test_a_random_graph_and_its_gradient_are_the_hosts(seed, seen):
    rng = np.random.default_rng(seed)
    x, row = fluid.data("x", [None, 4], "float64", lod_level=1), fluid.data("row", [4], "float64")
    x.stop_gradient = row.stop_gradient = False
    values = [x, x * row]
    for step in rng.choice(STEPS, 12):
        values.append(step(*(values[k] for k in rng.integers(len(values), size=2)), row))
    gradients = fluid.gradients(layers.sums(values[1::3]), [x, row])
    feed = {"x": tensor(rng.normal(size=(5, 4)), [[2, 3]]), "row": rng.normal(size=4)}
    on_both(feed, [*values[2::2], *gradients])
    assert any(seen.launched)
