"""DistributeTranspiler over real gRPC. Each role is a thread, with its own Programs and Scope."""

import threading
import tracemalloc
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import psfluid as fluid
from psfluid.api.distributed import server as serving
from psfluid.api.distributed.meeting import job_token
from psfluid.ps.message import ServerError
from support.roles import SECONDS, free_ports

L = fluid.layers


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("PSFLUID_TOKEN", raising=False)
    monkeypatch.setattr(serving, "LINGER_SECONDS", 0.0)


def model(total=L.mean, optimizer=lambda: fluid.optimizer.Adam(0.05), seed=3, height=50, width=4, frozen=False):
    m = SimpleNamespace(main=fluid.Program(), startup=fluid.Program(), scope=fluid.Scope(), exe=fluid.Executor())
    m.startup.random_seed = seed
    with fluid.program_guard(m.main, m.startup), fluid.unique_name.guard():
        ids, label = fluid.data("ids", [None, 1], "int64"), fluid.data("label", [None, 1], "int64")
        m.inputs = [ids, label]
        rows = L.embedding(ids, [height, 4], is_sparse=True, param_attr=fluid.ParamAttr("table", trainable=not frozen))
        bias = fluid.ParamAttr("bias", fluid.initializer.Normal())
        m.chance = L.fc(L.fc(rows, width, act="tanh"), 1, act="sigmoid", bias_attr=bias)
        m.loss = total(L.log_loss(m.chance, L.cast(label, "float32")))
        m.auc, _, m.auc_states = L.auc(m.chance, label)
        m.test = m.main.clone(for_test=True)
        optimizer().minimize(m.loss)
    m.run = lambda program, feed=None, fetch=None: m.exe.run(program, feed, fetch, scope=m.scope)
    m.value = lambda name: np.array(m.scope.find_var(name).get_tensor())
    m.parameters = lambda: {p.name: m.value(p.name) for p in m.main.all_parameters()}
    return m


def batch(seed, rows=8):
    ids = np.random.default_rng(seed).integers(50, size=(rows, 1))
    return {"ids": ids, "label": ids % 2}


def joined(*feeds):
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def alone(feeds, **settings):
    m = model(**settings)
    m.run(m.startup)
    for feed in feeds:
        m.run(m.main, feed)
    return m


def in_thread(function, *arguments):
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


class Job:
    def __init__(self, trainers=2, servers=2, config=None, **settings):
        self.endpoints = [f"127.0.0.1:{port}" for port in free_ports(servers)]
        self.trainers, self.config, self.settings = trainers, fluid.DistributeTranspilerConfig(**config or {}), settings
        self.servers = [in_thread(self.serve, self.role(0), endpoint) for endpoint in self.endpoints]

    def role(self, rank, **changes):
        m = model(**self.settings | changes)
        m.rank, m.transpiler = rank, fluid.DistributeTranspiler(self.config)
        m.transpiler.transpile(rank, m.main, ",".join(self.endpoints), self.trainers)
        return m

    def serve(self, m, endpoint):
        program, startup = m.transpiler.get_pserver_programs(endpoint)
        m.run(startup)
        m.run(program)

    def run(self, script):
        """Each trainer's result, once the servers have ended well."""

        def play(m):
            m.run(m.startup)
            try:
                return script(m)
            finally:
                m.exe.close()

        futures = [in_thread(play, m) for m in list(map(self.role, range(self.trainers)))]
        return [future.result(SECONDS) for future in futures + self.servers][: self.trainers]


def training_on(data, program=lambda m: m.main):
    def script(m):
        for feed in data[m.rank]:
            m.run(program(m), feed)
        return m.parameters()

    return script


def assert_same(found, expected):
    for name, value in expected.parameters().items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-6, err_msg=name)


def sgd(rate):
    return lambda: fluid.optimizer.SGD(rate)


def test_uneven_data_equals_one_process():
    data = [[batch(i) for i in range(7)], [batch(10 + i, 5) for i in range(3)], []]
    steps = [joined(*(own[i] for own in data if i < len(own))) for i in range(7)]
    assert_same(Job(trainers=3).run(training_on(data))[0], alone(steps))


@pytest.mark.parametrize("total", [L.reduce_sum, lambda x: L.reduce_sum(x) * 0.5])
def test_a_summed_loss_is_averaged_over_trainers_as_in_fluid(total):
    data = [[batch(1)], [batch(2, 3)]]
    found = Job(total=total, optimizer=sgd(0.2)).run(training_on(data))[0]
    assert_same(found, alone([joined(batch(1), batch(2, 3))], total=total, optimizer=sgd(0.1)))


def test_a_loss_that_does_not_merge_is_averaged():
    settings = {"total": L.reduce_max, "optimizer": sgd(0.2)}
    found = Job(**settings).run(training_on([[batch(1)], [batch(2)]]))[0]
    first, second = (alone([batch(seed)], **settings).parameters() for seed in (1, 2))
    assert_same(found, SimpleNamespace(parameters=lambda: {name: (first[name] + second[name]) / 2 for name in first}))


def test_places_share_a_step():
    def compiled(m):
        return fluid.CompiledProgram(m.main).with_data_parallel(m.loss.name, places=fluid.cpu_places(2))

    def script(m):
        assert m.run(compiled(m), batch(m.rank), [m.loss])[0].shape == (2,)
        return training_on([[batch(2)], [batch(3, 5)]], compiled)(m)

    assert_same(Job().run(script)[0], alone([joined(batch(0), batch(1)), joined(batch(2), batch(3, 5))]))


def test_a_loader_feeds_a_trainer_and_a_schedule_can_be_fetched():
    def optimizer():
        rates.append(L.exponential_decay(0.5, 1, 0.5))
        return fluid.optimizer.SGD(rates[-1])

    def script(m):
        with fluid.program_guard(m.main, m.startup):
            loader = fluid.io.DataLoader.from_generator(m.inputs, 2, iterable=False)
        loader.set_batch_generator(lambda: (list(batch(i).values()) for i in range(3)))
        loader.start()
        seen = [m.run(m.main, None, [rates[0].name])[0].item() for _ in range(3)]
        with pytest.raises(fluid.core.EOFException):
            m.run(m.main)
        return seen

    rates = []
    assert Job(trainers=1, optimizer=optimizer).run(script) == [[0.5, 0.25, 0.125]]


@pytest.mark.parametrize(
    "config",
    [
        {"sync_mode": False},
        {"sync_mode": False, "half_async": True},
        {"geo_sgd_mode": True, "geo_sgd_need_push_nums": 7},
    ],
)
def test_every_mode_learns_while_a_trainer_evaluates(config):
    def script(m):
        losses = []
        for step in range(60 - 25 * m.rank):
            m.run(m.main, batch(2 * step + m.rank, 32))
            if m.rank == 0 and step % 19 == 0:
                losses += m.run(m.test, batch(999, 200), [m.loss])
        return losses

    first, *_, last = Job(config=config).run(script)[0]
    assert last < 0.1 < 0.5 < first


def test_a_clone_and_a_saved_model_read_the_servers(tmp_path, monkeypatch):
    monkeypatch.setattr(serving, "LINGER_SECONDS", 2.0)

    def script(m):
        m.run(m.main, batch(1))
        seen = m.run(m.test, batch(2), [m.chance])
        with fluid.scope_guard(m.scope):
            fluid.io.save_inference_model(tmp_path / "model", ["ids"], [m.chance], m.exe, m.test)
            m.exe.close()
            fluid.io.save_persistables(m.exe, tmp_path / "state", m.main)
        return seen

    (seen,), expected = Job(trainers=1).run(script), alone([batch(1)])
    program, _, targets = fluid.io.load_inference_model(tmp_path / "model", expected.exe)
    saved = expected.exe.run(program, {"ids": batch(2)["ids"]}, targets)
    np.testing.assert_allclose([seen, saved], [expected.run(expected.test, batch(2), [expected.chance])] * 2, rtol=1e-5)
    state = fluid.load_program_state(tmp_path / "state")
    np.testing.assert_allclose(state["table_moment1_0"], expected.value("table_moment1_0"), rtol=1e-4)


def test_auc_state_is_each_trainers_own_to_reset():
    def script(m):
        for step in range(3):
            m.run(m.main, batch(step))
        if m.rank == 0:
            for state in m.auc_states:
                m.scope.var(state.name).get_tensor().set(np.zeros(state.shape, "int64"), fluid.CPUPlace())
        m.run(m.main, batch(3), [m.auc])
        return sum(m.value(state.name).sum() for state in m.auc_states[2:])

    assert Job().run(script) == [8, 32]


def test_values_set_before_training_reach_every_trainer():
    table = np.random.default_rng(0).normal(size=(50, 4)).astype("float32")

    def prepare(m):
        m.scope.find_var("table").get_tensor().set(table)
        m.scope.find_var("bias").get_tensor().set(np.ones(1, "float32"))

    def script(m):
        if m.rank == 1:
            prepare(m)
        m.run(m.main, batch(m.rank))
        prepare(m)  # too late to set the bias back
        return training_on([[batch(2)], [batch(3)]])(m)

    expected = alone([], frozen=True)
    prepare(expected)
    for first in (0, 2):
        expected.run(expected.main, joined(batch(first), batch(first + 1)))
    assert_same(Job(frozen=True).run(script)[0], expected)


def test_servers_agree_without_a_seed():
    def script(m):
        replies = m.main.part.session._reader.ask("dump", numbers={"bias": -1}).replies
        return {reply.tensors["value/bias"].item() for reply in replies}

    first, second = (Job(trainers=1, servers=3, seed=0).run(script)[0] for _ in range(2))
    assert len(first) == len(second) == 1
    assert first != second


def test_a_trainer_never_allocates_a_table():
    job = Job(trainers=1, servers=1, height=2_000_000, optimizer=sgd(0.1))
    m = job.role(0)
    m.run(m.startup)
    m.run(m.main, batch(0))
    twin = model(height=2_000_000, optimizer=sgd(0.1))
    tracemalloc.start()
    try:
        m.run(m.startup)
        m.run(twin.startup)
        m.run(m.main, batch(1))
        m.run(m.test, batch(2), [m.loss])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        m.exe.close()
    assert peak < 2_000_000 * 4
    job.servers[0].result(SECONDS)


def test_a_trainer_with_another_program_is_refused_and_does_no_harm():
    job = Job(trainers=1)
    stranger = job.role(0, width=5)
    with pytest.raises(ValueError, match=r"differs .* this has fc_0.b_0: float32\[5\], the server has .*\[4\]"):
        stranger.run(stranger.startup)
    assert_same(job.run(training_on([[batch(1)]]))[0], alone([batch(1)]))


def test_a_trainer_that_never_comes_is_named(monkeypatch):
    monkeypatch.setattr(serving, "ARRIVAL_SECONDS", 0.5)
    job = Job(servers=1)
    m = job.role(0)
    m.run(m.startup)
    with pytest.raises((ConnectionError, ServerError)):
        m.run(m.main, batch(0))
    with pytest.raises(TimeoutError, match="trainer 1 has not come"):
        job.servers[0].result(SECONDS)
    m.main.part.session.has_left = True


def test_roles_that_start_at_once_share_a_private_token(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(job_token, [["127.0.0.2:1", "localhost:2"]] * 8))) == 1
    (file,) = (tmp_path / ".psfluid").iterdir()
    assert file.stat().st_mode & 0o777 == 0o600
    file.chmod(0o644)
    with pytest.raises(PermissionError, match="only you can read"):
        job_token(["127.0.0.1:1"])


def test_only_loopback_is_allowed_without_a_token(monkeypatch):
    with pytest.raises(PermissionError, match="set PSFLUID_TOKEN"):
        job_token(["127.0.0.1:1", "0.0.0.0:2"])
    monkeypatch.setenv("PSFLUID_TOKEN", "secret")
    assert job_token(["0.0.0.0:2"]) == "secret"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trainer_id": 1}, "trainer_id must be from 0 to 0"),
        ({"pservers": "127.0.0.1"}, "host:port"),
        ({"pservers": "127.0.0.1:1,127.0.0.1:1"}, "an endpoint of its own"),
        ({"program": fluid.Program()}, "minimize"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        fluid.DistributeTranspiler().transpile(**{"trainer_id": 0, "program": model().main} | arguments)
