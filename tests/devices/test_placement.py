"""Models spread over three test devices give the host's results, with no more copies than they need."""

from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest

import psfluid as fluid
from psfluid import layers
from psfluid.ops.values import plain
from psfluid.runtime import cuda
from psfluid.tables.hashed import HashTable
from support.contract import enforce
from support.device import DeviceArray, DeviceError, StrictHost, StrictPlace, crossings
from support.distributed import assert_same_state, click_batches, on_cluster, state_of
from support.programs import fresh, started, tensor

PLACES = [StrictHost(), StrictPlace(0), StrictPlace(2)]
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(6, 4)).astype("float32"), RNG.normal(size=(6, 1)).astype("float32")


def nowhere(device):
    return nullcontext()


def chain(on):
    hidden = fluid.data("x", [None, 4])
    for device, width in (("gpu:0", 5), ("gpu:1", 3), ("gpu:2", 1)):
        with on(device):
            hidden = layers.fc(hidden, width, act="tanh", name=f"on{device[-1]}")
    with on("gpu:2"):
        return layers.mean(layers.square_error_cost(hidden, fluid.data("y", [None, 1]))), {"x": X, "y": Y}


def shared_weight(on):
    hidden = fluid.data("x", [None, 4])
    for device in ("gpu:1", "gpu:0", "cpu", "gpu"):
        with on(device):
            hidden = layers.dropout(layers.fc(hidden, 4, param_attr="w"), 0.2)
    return layers.mean(layers.square(hidden)), {"x": X}


def loop(on):
    with on("gpu:0"):
        outer = layers.fc(fluid.data("x", [None, 4]), 3)

    def body(step, hidden):
        with on("gpu:1"):
            hidden = layers.fc(hidden + outer, 3, act="tanh")

        def large():
            with on("gpu:2"):
                return layers.fc(hidden * outer, 3)

        return step + 1, layers.cond(step < 2, large, lambda: hidden * 0.5)

    _, last = layers.while_loop(lambda step, _: step < 4, body, [layers.zeros([1], "int64"), outer * 2])
    return layers.mean(layers.square(last)), {"x": X}


def recurrent(on):
    with on("gpu:0"):
        rows = layers.fc(fluid.data("x", [None, 4], lod_level=1), 3)
    rnn = layers.DynamicRNN()
    with rnn.block():
        word, memory = rnn.step_input(rows), rnn.memory(shape=[3])
        with on("gpu:1"):
            hidden = layers.fc([word, memory], 3, act="tanh")
        rnn.update_memory(memory, hidden)
        with on("gpu:2"):
            rnn.output(layers.fc(hidden, 2))
    with on("cpu"):
        return layers.mean(layers.square(layers.sequence_pool(rnn(), "max"))), {"x": tensor(X, [[1, 3, 2]])}


def clicks(on, height=None):
    with on("gpu:0"):
        rows = fluid.embedding(fluid.data("ids", [None, 3], "int64"), [height, 4], True, param_attr="table")
        rows = layers.reshape(rows, [-1, 12])
    with on("gpu:1"):
        hidden = layers.fc([rows, fluid.data("x", [None, 2])], 5, act="tanh")
    with on("gpu:2"):
        cost = layers.sigmoid_cross_entropy_with_logits(layers.fc(hidden, 1), fluid.data("y", [None, 1]))
        return layers.mean(cost), click_batches([8])[0][0]


def sized_clicks(on):
    return clicks(on, 50)


def build(model, on, optimizer=None):
    with fresh():
        fluid.default_main_program().random_seed = fluid.default_startup_program().random_seed = 3
        loss, feed = model(on)
        clip = fluid.clip.GradientClipByGlobalNorm(0.5)
        (optimizer or fluid.optimizer.Adam(0.05, grad_clip=clip)).minimize(loss)
        return loss, feed


def trained(loss, feed, place=None, program=None, steps=3):
    """The losses, the Scope, and the copies of the last step."""
    executor, scope, losses = fluid.Executor(place, enforce), fluid.Scope(), []
    executor.run(loss.block.program.startup, scope=scope)
    for _ in range(steps):
        with crossings() as copies:
            losses += executor.run(program or loss.block.program, feed, [loss.name], scope=scope)
    return losses, scope, copies


def where(scope, name):
    value = plain(scope.get(name))
    return f"gpu:{value.device.id}" if isinstance(value, DeviceArray) else "cpu"


@pytest.mark.parametrize("place", PLACES, ids=lambda place: place.name)
@pytest.mark.parametrize("model", [chain, shared_weight, loop, recurrent, clicks, sized_clicks])
def test_a_spread_model_gives_the_hosts_results(model, place):
    plain_loss, feed = build(model, nowhere)
    want, want_scope, _ = trained(plain_loss, feed)
    loss, _ = build(model, fluid.device_guard)
    got, scope, copies = trained(loss, feed, place)
    np.testing.assert_allclose(got, want, rtol=1e-4)
    assert_same_state(state_of(loss.block.program, scope), state_of(plain_loss.block.program, want_scope))
    assert {"gpu:0", "gpu:1"} <= {copy.target for copy in copies}


def test_a_chain_copies_each_activation_and_its_gradient_once():
    _, _, copies = trained(*build(chain, fluid.device_guard, fluid.optimizer.Adam(0.1)), StrictHost())
    assert Counter(copy[:3] for copy in copies) == Counter(
        [
            ("cpu", "gpu:0", (6, 4)),
            ("gpu:0", "gpu:1", (6, 5)),
            ("gpu:1", "gpu:2", (6, 3)),
            ("cpu", "gpu:2", (6, 1)),
            ("gpu:2", "gpu:1", (6, 3)),
            ("gpu:1", "gpu:0", (6, 5)),
            *(("cpu", f"gpu:{index}", (1,)) for index in range(3)),  # the learning rate
            ("gpu:2", "cpu", (1,)),  # the loss
        ]
    )


def test_a_value_goes_to_a_device_once_however_often_a_loop_reads_it():
    with fluid.device_guard("gpu:0"):
        outer = fluid.data("x", [None, 4]) * 2
    with fluid.device_guard("gpu:1"):
        first = outer + outer * outer

    def body(step, total):
        with fluid.device_guard("gpu:1"):
            total = total + outer
        return step + 1, total

    _, total = layers.while_loop(lambda step, _: step < 5, body, [layers.zeros([1], "int64"), first])
    with crossings() as copies:
        (got,) = fluid.Executor(StrictHost()).run(feed={"x": X}, fetch_list=[total])
    np.testing.assert_allclose(got, 12 * X + 4 * X * X, rtol=1e-4, atol=1e-6)
    assert [copy[:2] for copy in copies] == [("cpu", "gpu:0"), ("gpu:0", "gpu:1"), ("gpu:1", "cpu")]


def test_parameters_and_optimizer_state_start_and_stay_on_their_layers_device():
    loss, feed = build(chain, fluid.device_guard)
    for steps in (0, 2):
        scope, executor = fluid.Scope(), fluid.Executor(StrictPlace(1))
        executor.run(loss.block.program.startup, scope=scope)
        for _ in range(steps):
            executor.run(loss.block.program, feed, scope=scope)
        state = [name for name in scope.local_var_names() if name.startswith("on")]
        assert len(state) == 3 * 2 * 5 and all(where(scope, name) == f"gpu:{name[2]}" for name in state)


def test_a_moving_average_stays_with_its_parameter():
    loss, feed = chain(fluid.device_guard)
    fluid.optimizer.SGD(0.1).minimize(loss)
    before = Counter(trained(loss, feed, StrictHost())[2])
    fluid.optimizer.ExponentialMovingAverage(0.9).update()
    added = Counter(trained(loss, feed, StrictHost())[2]) - before
    assert sorted(copy[:3] for copy in added.elements()) == [("cpu", f"gpu:{i}", (1,)) for i in range(3)]  # the decay


def test_a_hash_table_and_its_optimizer_state_stay_on_the_host():
    _, scope, _ = trained(*build(clicks, fluid.device_guard), StrictPlace())
    state = [name for name in scope.local_var_names() if name.startswith("table")]
    assert isinstance(scope.get("table"), HashTable) and {where(scope, name) for name in state} == {"cpu"}


@pytest.mark.parametrize(
    "twin", [fluid.Program.clone, lambda program: fluid.Program.parse_from_string(program.serialize_to_string())]
)
def test_devices_survive_cloning_and_serialization(twin):
    loss, feed = build(loop, fluid.device_guard)
    program = twin(loss.block.program)
    assert program.serialize_to_string() == loss.block.program.serialize_to_string()
    assert " on gpu:2" in str(program.clone(for_test=True))
    assert trained(loss, feed, StrictHost(), program)[2] == trained(loss, feed, StrictHost())[2]


@pytest.mark.parametrize("model", [chain, loop, recurrent, clicks])
def test_a_saved_model_serves_where_there_is_no_gpu(model, tmp_path):
    loss, feed = build(model, fluid.device_guard)
    program, executor = loss.block.program, fluid.Executor(StrictHost())
    with fluid.scope_guard(trained(loss, feed, StrictHost())[1]):
        want = executor.run(program.clone(for_test=True), feed, [loss])
        fluid.io.save_inference_model(tmp_path, list(feed), [loss], executor, program)
    with fluid.scope_guard(fluid.Scope()):
        served, _, targets = fluid.io.load_inference_model(tmp_path, fluid.Executor())
        np.testing.assert_allclose(fluid.Executor().run(served, feed, targets), want, rtol=1e-5)
    assert " on gpu:2" in str(program)


def test_a_program_that_stays_on_the_host_has_no_copies():
    sources = []
    for on in (nowhere, lambda _: fluid.device_guard("cpu")):
        loss, feed = build(loop, on)
        scope = trained(loss, feed, steps=1)[1]
        sources.append(fluid.Executor().source(loss.block.program, feed, [loss], scope))
    assert sources[0] == sources[1] and "copy_" not in sources[0]


def test_none_undoes_a_guard_and_an_error_leaves_none_behind():
    x = fluid.data("x", [1])
    with pytest.raises(TypeError), fluid.device_guard("gpu:1"):
        layers.relu(x)
        with fluid.device_guard(None):
            layers.relu(x)
        layers.relu("no variable")
    layers.relu(x)
    assert [op.device for op in fluid.default_main_program().ir.main.ops] == ["gpu:1", "", ""]


@pytest.mark.parametrize("name", ["tpu", "gpu:", "gpu:-1", "gpu:01", "GPU", "cpu:0", 0])
def test_a_name_that_is_no_devices_is_refused(name):
    with pytest.raises(ValueError, match=f"not {name!r}"), fluid.device_guard(name):
        pass


@pytest.mark.parametrize("place", [None, StrictHost()])
def test_a_device_that_does_not_exist_is_an_error_that_names_it(place):
    with fluid.device_guard("gpu:77"):
        layers.fc(fluid.data("x", [None, 4]), 2)
    with pytest.raises(ValueError, match="there is no device gpu:77"):
        started(place)
    with pytest.raises(ValueError, match="there is no device gpu:78"):
        fluid.Executor(fluid.CUDAPlace(78))


def test_a_gpus_number_is_any_whole_number_and_nothing_else():
    assert repr(fluid.CUDAPlace(np.int64(1))) == repr(fluid.CUDAPlace(1))
    for wrong in (True, 1.0, "0", None, -1):
        with pytest.raises(ValueError, match="whole number"):
            fluid.CUDAPlace(wrong)


def test_train_takes_a_place_and_not_its_name():
    with pytest.raises(TypeError, match=r"such as fluid.CUDAPlace\(0\), not 'gpu'"):
        fluid.train(build(chain, nowhere)[0], lambda *_: [], local=True, place="gpu")


def test_scripts_can_ask_about_gpus():
    count = fluid.core.get_cuda_device_count()
    assert fluid.is_compiled_with_cuda() == (count > 0) and count == cuda.device_count()
    if count:
        assert fluid.cuda_places() == [fluid.CUDAPlace(index) for index in range(count)]
    defaults = [] if count else [fluid.cuda_places, lambda: fluid.ParallelExecutor(True)]
    for ask in [lambda: fluid.cuda_places([count]), *defaults]:
        with pytest.raises(ValueError, match=f"there is no device gpu:{count}"):
            ask()


def test_the_test_devices_refuse_what_cupy_does():
    first, second = StrictPlace(0).like, StrictPlace(1).like
    first.device.use()
    for call in (
        lambda: first + second,
        lambda: second + second,  # it is not the current device
        lambda: np.ones(2, like=first),
        lambda: np.maximum.reduce(first),
        lambda: first.max(initial=0),
        lambda: first % first,
        lambda: np.subtract.at(first, first.astype(int), first),
        lambda: np.zeros(1, like=first).__setitem__(np.zeros(2, int, like=first), np.arange(2, like=first)),
    ):
        with pytest.raises(DeviceError):
            call()


@pytest.mark.parametrize("mode", ["sync", "async", "geo"])
@pytest.mark.parametrize("model", [clicks, sized_clicks, loop])
def test_trainers_on_three_devices_give_the_hosts_results(model, mode):
    batches = click_batches([8, 5, 6], [3, 7]) if model is not loop else [[{"x": X[:2]}] * 2, [{"x": X[2:]}] * 2]
    options = {"local": True, "pservers": 2, "mode": mode}
    want, want_state = on_cluster(build(model, nowhere)[0], batches, **options)
    with crossings() as copies:
        got, state = on_cluster(build(model, fluid.device_guard)[0], batches, place=StrictPlace(1), **options)
    np.testing.assert_allclose(got.losses, want.losses, rtol=1e-4)
    assert_same_state(state, want_state)
    assert {copy.target for copy in copies} == {"cpu", "gpu:0", "gpu:1", "gpu:2"}


@pytest.mark.parametrize("height", [None, 50])
def test_only_a_batchs_distinct_rows_cross(height):
    rows = fluid.embedding(fluid.data("ids", [None, 26], "int64"), [height, 16], is_sparse=True)
    loss = layers.mean(layers.square(rows))
    fluid.optimizer.SGD(0.1).minimize(loss)
    ids = np.arange(100 * 26).reshape(100, 26) % 7
    with crossings() as copies:
        fluid.train(loss, lambda *_: [{"ids": ids}], trainers=1, local=True, place=StrictPlace())
    up, down = ([copy.bytes for copy in copies if copy.target == target] for target in ("gpu:0", "cpu"))
    # Up go the rows, and indices to gather them and to sum their gradients. Down come those sums and the loss.
    assert sorted(up) == [7 * 16 * 4, ids.size * 8, ids.size * 8] and sorted(down) == [4, 7 * 16 * 4]
