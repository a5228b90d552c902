"""Real processes that are killed, frozen and interrupted."""

import ctypes
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
from greenlet import getcurrent

from psfluid.cluster import janitor
from psfluid.cluster.watching import Watch
from psfluid.ir.text import OperatorError
from psfluid.ps.message import Disconnected
from psfluid.ps.store.checkpoint import survey
from psfluid.ps.transport import GrpcConnection
from support.faults import assert_all_end, descendants, is_alive, titled, until
from support.saving import Crash, assert_identical, click_loss, clicks, run

BATCHES = (24, 21)
TESTS = Path(__file__).resolve().parents[1]


@pytest.fixture(autouse=True)
def prompt_workers(monkeypatch):
    """Ray gives its workers a low priority, so that on a loaded machine they could miss a ping of a few seconds."""
    monkeypatch.setenv("RAY_worker_niceness", "0")
    monkeypatch.setenv("RAY_kill_worker_timeout_milliseconds", "500")  # how long it waits for a frozen one to exit


def undisturbed(**options):
    return run(click_loss(dropout=0.2), clicks(BATCHES), **options)


def with_events(folder, events):
    """A source that calls `events[rank, batch]` before it gives that batch, and only once in a job."""
    plain = clicks(BATCHES)

    def source(rank, trainers, epoch):
        for index, batch in enumerate(plain(rank, trainers, epoch)):
            if (rank, index) in events and not (mark := folder / f"event-{rank}-{index}").exists():
                mark.touch()
                events[rank, index]()
            yield batch

    return source


def to_self(number):
    return lambda: os.kill(os.getpid(), number)


def to_server(number):
    driver = os.getpid()
    return lambda: titled("ParameterServer", psutil.Process(driver))[0].send_signal(number)


def newest_step(folder):
    return next(iter(survey(folder).values())).record.step


def test_each_role_is_killed_and_frozen_and_the_result_is_the_same(tmp_path, caplog, monkeypatch):
    events = {
        (0, 2): to_server(signal.SIGKILL),  # before any checkpoint
        (1, 7): to_self(signal.SIGKILL),
        (0, 11): lambda: ctypes.PyDLL(None).sleep(4),  # busy, with the GIL held
        (0, 15): to_self(signal.SIGSTOP),
        (1, 19): to_server(signal.SIGSTOP),
    }
    before, tokens, connect = descendants(), {}, GrpcConnection.__init__

    def note_token(line, address, peer, token, *rest, **options):
        tokens[token] = None
        connect(line, address, peer, token, *rest, **options)

    monkeypatch.setattr(GrpcConnection, "__init__", note_token)
    options = {"checkpoint_dir": tmp_path / "saves", "checkpoint_steps": 4, "silence_seconds": 3}
    got = run(click_loss(dropout=0.2), with_events(tmp_path, events), local=False, **options)
    assert_identical(got, undisturbed())
    assert got[0].restarts == len(tokens) - 1 == 4
    said = [message for message in caplog.messages if message.startswith("Restart")]
    # The newest checkpoint may still be being written, but the one before it is whole.
    expected = [("server 0", "start"), ("trainer 1", "start|4"), ("trainer 0", "8|12"), ("server 0", "12|16")]
    for number, (message, (who, where)) in enumerate(zip(said, expected, strict=True), 1):
        assert message.startswith(f"Restart {number} of at most 5: {who} died or froze")
        assert re.search(where, message.partition("Going back")[2])
    assert descendants() <= before


@pytest.mark.slow
def test_a_frozen_trainer_ends_a_job_without_checkpoints_and_is_not_left_behind(tmp_path):
    before, data = descendants(), with_events(tmp_path, {(1, 5): to_self(signal.SIGSTOP)})
    with pytest.raises(ConnectionError, match=r"trainer 1 died or froze .* With a checkpoint_dir"):
        run(click_loss(), data, local=False, silence_seconds=3)
    assert descendants() <= before


def failing(error):
    def source(rank, trainers, epoch):
        yield from clicks((5,))(rank, trainers, epoch)
        raise error

    return source


def test_restarts_are_limited_and_need_checkpoints(tmp_path):
    data, seen = failing(Disconnected("the line broke")), []
    with pytest.raises(ConnectionError, match=r"the line broke .* With a checkpoint_dir"):
        run(click_loss(), data)
    with pytest.raises(ConnectionError, match=r"the line broke .* max_restarts=2"):
        run(click_loss(), data, checkpoint_dir=tmp_path, max_restarts=2, progress=lambda now: seen.append(now.restarts))
    assert set(seen) == {0, 1, 2}


def test_a_source_that_shuffles_without_a_seed_recovers_aloud(tmp_path, caplog):
    seeds = count()

    def unseeded(rank, trainers, epoch):
        return with_break(clicks(BATCHES, seed=next(seeds))(rank, trainers, epoch))

    def with_break(batches):
        for index, batch in enumerate(batches):
            if index == 14 and next(breaks, False):
                raise Disconnected("the line broke")
            yield batch

    breaks = iter([True])
    result, _ = run(click_loss(), unseeded, checkpoint_dir=tmp_path, checkpoint_steps=4)
    assert (result.restarts, len(result.losses), result.examples) == (1, BATCHES[0], 4 * sum(BATCHES))
    assert "The job goes on, but the data gives trainer 0 other batches in epoch 0" in caplog.text


class Impatient(Watch):
    """A local job has no deadline, so this gives it one."""

    def __init__(self, client, progress, report, _):
        super().__init__(client, progress, report, 20)


@pytest.mark.parametrize("work", ["batch of eval_data", "replayed batch"])
def test_a_reader_that_is_stuck_outside_training_is_named_and_a_slow_one_is_not(tmp_path, monkeypatch, work):
    monkeypatch.setattr("psfluid.cluster.driver.Watch", Impatient)
    monkeypatch.setattr("psfluid.cluster.watching.time", SimpleNamespace(monotonic=count().__next__))
    monkeypatch.setattr("psfluid.cluster.local.POLL_SECONDS", 0)
    monkeypatch.setattr("psfluid.cluster.trainer.SIGN_SECONDS", 0)

    def slow(turns):
        def source(rank, trainers, epoch):
            for batch in clicks(BATCHES)(rank, trainers, epoch):
                for _ in range(rank * turns):
                    getcurrent().parent.switch()
                yield batch

        return source

    if work == "replayed batch":
        with pytest.raises(Crash):
            run(click_loss(), clicks(BATCHES, crash_at=(0, 18)), checkpoint_dir=tmp_path, checkpoint_steps=8)

    def job(source):
        if work == "replayed batch":
            return run(click_loss(), source, checkpoint_dir=tmp_path)
        return run(click_loss(), clicks(), eval_data=source)

    with pytest.raises(TimeoutError, match=rf"no {work} in 20 seconds: the servers are waiting for trainer 1\."):
        job(slow(10**6))
    assert job(slow(10))[0].losses


def test_the_janitor_spares_the_children_of_a_process_that_got_the_raylets_pid(tmp_path, monkeypatch):
    script = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'input()'])"
    with ExitStack() as stack:
        raylet, stranger = (
            stack.enter_context(subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE)) for _ in "ab"
        )
        owners = [psutil.Process(raylet.pid), psutil.Process(stranger.pid)]
        until(lambda: all(owner.children() for owner in owners))
        (agent,), (bystander,) = (owner.children() for owner in owners)
        parents = iter([1234, 1234, 1234])

        def lose_raylet(_):
            raylet.kill()
            raylet.wait()

        lookup = Mock(wraps=psutil.Process, side_effect=lambda _: owners[raylet.returncode is not None])
        lookup.is_running = psutil.Process.is_running
        monkeypatch.setattr(janitor, "psutil", SimpleNamespace(**vars(psutil) | {"Process": lookup}))
        monkeypatch.setattr(janitor, "os", SimpleNamespace(getppid=lambda: next(parents, 1)))
        monkeypatch.setattr(janitor, "time", SimpleNamespace(sleep=lose_raylet))
        janitor.main(1234, raylet.pid, str(tmp_path / "ray"))
        assert_all_end([agent])
        assert is_alive(bystander)
        stranger.communicate(b"\n")


def test_a_readers_own_connection_error_is_not_retried(tmp_path, caplog):
    with pytest.raises(ConnectionResetError, match="the database"):
        run(click_loss(), failing(ConnectionResetError("the database")), checkpoint_dir=tmp_path)
    assert "Restart" not in caplog.text


@pytest.mark.parametrize("options", [{"max_restarts": -1}, {"max_restarts": None}, {"silence_seconds": 0}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        run(click_loss(), clicks(), **options)


@pytest.mark.parametrize("local", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("feed", "value", "error", "message"),
    [
        ("x", np.nan, FloatingPointError, r"gradient of \S+ is NaN or infinite at step 11 of the job, .* trainer 1"),
        ("ids", 207, OperatorError, r"(?s)the id 207 is outside a table of 200 rows.*W = table"),
    ],
)
def test_a_bad_step_is_named_and_costs_no_checkpoint(tmp_path, caplog, local, feed, value, error, message):
    plain = clicks(BATCHES)

    def spoiled(rank, trainers, epoch):
        for index, batch in enumerate(plain(rank, trainers, epoch)):
            if (rank, index) == (1, 10):
                batch[feed][0, 0] = value
            yield batch

    options = {"checkpoint_dir": tmp_path, "checkpoint_steps": 4}
    for is_local in (local, True):  # the second time it has resumed, and still counts from the job's start
        with pytest.raises(error, match=message):
            run(click_loss(200), spoiled, local=is_local, **options)
        assert newest_step(tmp_path) in (4, 8)
    assert "Restart" not in caplog.text
    assert_identical(run(click_loss(200), plain, **options), run(click_loss(200), plain))


def to_driver(*numbers):
    driver = os.getpid()

    def send():
        for number in numbers:
            os.kill(driver, number)
            time.sleep(0.5)  # so that the driver looks

    return send


@pytest.mark.parametrize("local", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_stops(tmp_path, number, local):
    handlers, before = [signal.getsignal(one) for one in (signal.SIGINT, signal.SIGTERM)], descendants()
    data, saves = with_events(tmp_path, {(0, 6): to_driver(number)}), tmp_path / "saves"
    with pytest.raises(KeyboardInterrupt):
        run(click_loss(dropout=0.2), data, checkpoint_dir=saves, local=local)
    assert 6 <= newest_step(saves) < BATCHES[0]
    assert [signal.getsignal(one) for one in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert descendants() <= before
    assert_identical(run(click_loss(dropout=0.2), data, checkpoint_dir=saves), undisturbed())


def test_a_second_signal_stops_at_once(tmp_path):
    data = with_events(tmp_path, {(0, 6): to_driver(signal.SIGTERM, signal.SIGINT)})
    with pytest.raises(KeyboardInterrupt):
        run(click_loss(), data, checkpoint_dir=tmp_path / "saves")
    assert not survey(tmp_path / "saves")


DRIVER = """
import os, signal, sys
from support.saving import click_loss, clicks, run

def data(rank, trainers, epoch):
    for index, batch in enumerate(clicks({batches})(rank, trainers, epoch)):
        if (rank, index) == (1, 14):
            os.kill(os.getpid(), signal.SIGSTOP)
        yield batch

run(click_loss(dropout=0.2), data, local=False, checkpoint_dir=sys.argv[1], checkpoint_steps=4)
"""


def kill_a_driver_with_a_frozen_trainer(folder, root=None):
    """Returns the processes that were running under `root`, which by default is the driver."""
    command = [sys.executable, "-c", DRIVER.format(batches=BATCHES), folder / "saves"]
    with subprocess.Popen(command, cwd=TESTS) as driver:
        root = root or psutil.Process(driver.pid)

        def is_frozen():
            return any(is_alive(one) and one.status() == psutil.STATUS_STOPPED for one in descendants(root))

        try:
            until(lambda: driver.poll() is not None or is_frozen())
            assert driver.poll() is None
            return descendants(root)
        finally:
            driver.kill()


def test_a_killed_driver_leaves_no_process_and_the_same_call_resumes(tmp_path):
    assert_all_end(kill_a_driver_with_a_frozen_trainer(tmp_path))
    assert newest_step(tmp_path / "saves") in (8, 12)
    resumed = run(click_loss(dropout=0.2), clicks(BATCHES), checkpoint_dir=tmp_path / "saves", checkpoint_steps=4)
    assert_identical(resumed, undisturbed())


@pytest.fixture
def nodes(monkeypatch, tmp_path_factory):
    """A Ray cluster on loopback, with a head that runs no actor."""
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # or Ray asks which cloud this is
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    from ray.cluster_utils import Cluster

    from psfluid.cluster.embedded_ray import _isolation

    options = {"object_store_memory": 80 << 20, "resources": {"TPU": 0}, "include_dashboard": False}
    with _isolation():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, **options})
        try:
            monkeypatch.setenv("RAY_ADDRESS", cluster.address)
            yield lambda cpus: cluster.add_node(num_cpus=cpus, **options)
        finally:
            cluster.shutdown()


@pytest.mark.slow
def test_a_worker_node_is_killed_and_the_result_is_the_same(tmp_path, nodes):
    for _ in range(2):
        nodes(3)

    def kill_node():
        (raylet,) = (parent for parent in psutil.Process().parents() if parent.name() == "raylet")
        raylet.kill()
        time.sleep(60)

    options = {"checkpoint_dir": tmp_path / "saves", "checkpoint_steps": 4}
    got = run(click_loss(dropout=0.2), with_events(tmp_path, {(1, 10): kill_node}), local=False, **options)
    assert_identical(got, undisturbed())
    assert got[0].restarts == 1
    assert_all_end(titled("Trainer") + titled("ParameterServer"))

    # A cluster that outlives the driver must end the job's actors itself, the frozen one too.
    running = kill_a_driver_with_a_frozen_trainer(tmp_path / "other", psutil.Process())
    roles = ("ray::Trainer", "ray::Parameter")
    actors = [one for one in filter(is_alive, running) if one.name().startswith(roles)]
    assert actors
    assert_all_end(actors)
