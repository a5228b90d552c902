"""Each test runs a driver in a process of its own, as a user with an empty home and no Ray settings would."""

import ipaddress
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest
import yaml

PRELUDE = """
import json, os, signal, sys, time
from psfluid.cluster.ray_session import ray_session

def say(value):
    print("said", json.dumps(value), flush=True)

def pause(value=None):
    say(value)
    sys.stdin.readline()

def in_actors(function, session, count=1):
    import ray

    @ray.remote(num_cpus=1, runtime_env=session.runtime_env)
    class Actor:
        def call(self):
            return function()

    global actors
    actors = [Actor.remote() for _ in range(count)]
    return ray.get([actor.call.remote() for actor in actors], timeout=120)
"""


class Driver:
    def __init__(self, root):
        self.root = root
        self.home, self.temp, self.work, self.scripts = folders = [root / name for name in "htws"]
        for folder in folders:
            folder.mkdir()
        self.process = None

    def start(self, body, **variables):
        script = self.scripts / "driver.py"
        script.write_text(PRELUDE + textwrap.dedent(body))
        # .ci/loopback sets these, which would hide it if psfluid did not.
        env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "NO_GCE_CHECK"))}
        env |= {"HOME": str(self.home), "TMPDIR": str(self.temp), **variables}
        with open(self.root / "stderr", "w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, script],
                env=env,
                cwd=self.work,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                start_new_session=True,
            )

    @property
    def stderr(self):
        return (self.root / "stderr").read_text()

    def hear(self):
        line = self.process.stdout.readline()
        assert line.startswith("said "), line + self.stderr
        return json.loads(line.removeprefix("said "))

    def resume(self):
        self.process.stdin.write("\n")
        self.process.stdin.flush()

    def ray_processes(self):
        """Every live process that the driver started, orphans too."""
        found = []
        for process in psutil.process_iter(["name", "status"]):
            try:
                if os.getsid(process.pid) == self.process.pid != process.pid and process.info["status"] != "zombie":
                    found.append(process)
            except ProcessLookupError:
                continue
        return found

    def head(self):
        return next((process for process in self.ray_processes() if process.info["name"] == "gcs_server"), None)

    def assert_no_trace(self):
        assert self.ray_processes() == []
        assert [*self.home.iterdir(), *self.temp.iterdir(), *self.work.iterdir()] == []

    def finish(self):
        stdout, _ = self.process.communicate(timeout=60)
        assert self.process.returncode == 0, self.stderr
        return stdout


@pytest.fixture
def driver(tmp_path_factory):
    driver = Driver(tmp_path_factory.mktemp("ray"))  # short, because it holds sockets
    yield driver
    for process in [*driver.ray_processes(), driver.process]:
        process.kill()
    driver.process.wait()


def test_ray_is_imported_only_when_a_session_starts(driver):
    driver.start('say("ray" in sys.modules)')
    assert driver.hear() is False


@pytest.mark.parametrize("first", ["", "import ray"])
def test_the_embedded_cluster_is_closed_to_the_outside(driver, first):
    driver.start(f"""
        {first}
        def settings():
            return dict(os.environ), repr(signal.getsignal(signal.SIGTERM))

        before = settings()
        with ray_session(None, actors=1) as session:
            import ray
            from ray._private import ray_constants

            hosts = in_actors(lambda: [session.host(), ray.util.get_node_ip_address()], session)
            switches = [ray_constants.ENABLE_RAY_CLUSTER, ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV]
            pause([session.embedded, hosts, switches, ray.get_runtime_context().gcs_address])
        pause([before, settings(), ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV])
    """)
    embedded, hosts, switches, address = driver.hear()
    assert (embedded, hosts, switches) == (True, [["127.0.0.1", "127.0.0.1"]], [False, False])

    env = driver.head().environ()
    assert env["RAY_USAGE_STATS_ENABLED"] == "0"
    assert env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
    assert env["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] == "0"
    assert yaml.safe_load(Path(env["HOME"], "ray_bootstrap_config.yaml").read_text()) == {"provider": {"type": "local"}}
    assert list(driver.home.iterdir()) == []

    processes = [psutil.Process(driver.process.pid), *driver.ray_processes()]
    bound = {socket.laddr.ip.removeprefix("::ffff:") for process in processes for socket in process.net_connections()}
    assert bound and all(ipaddress.ip_address(ip).is_loopback for ip in bound)

    knock = [sys.executable, "-c", f"import ray; ray._raylet.GcsClient({address!r}).internal_kv_get(b'key')"]
    stranger = subprocess.run(knock, env=env | {"RAY_AUTH_TOKEN": "wrong"}, capture_output=True, text=True, timeout=60)
    assert "AuthenticationError" in stranger.stderr

    driver.resume()
    before, after, uv_hook = driver.hear()
    assert after == before
    assert uv_hook is True
    driver.assert_no_trace()
    driver.finish()
    assert driver.stderr == ""


def test_actors_live_in_the_drivers_world(driver):
    added, exported = driver.root / "added", driver.root / "exported"
    for folder, module in [
        (driver.scripts, "beside"),
        (driver.work, "beside"),
        (added, "added"),
        (exported, "exported"),
    ]:
        folder.mkdir(exist_ok=True)
        (folder / f"{module}.py").touch()
    driver.start(
        """
        sys.path.append("../added")

        def world():
            import added, beside, exported, site

            files = [os.path.realpath(module.__file__) for module in (added, beside, exported)]
            return [files, os.getcwd(), os.path.expanduser("~"), site.getusersitepackages()]

        with ray_session(None, actors=3, env={"ONLY_IN_ACTORS": "yes"}) as session:
            say(world())
            say(in_actors(lambda: [*world(), os.environ["ONLY_IN_ACTORS"]], session, count=3))
            import ray

            say([ray.cluster_resources()["CPU"], session.runtime_env, "ONLY_IN_ACTORS" in os.environ])
        """,
        PYTHONPATH=str(exported),
    )
    world = driver.hear()
    assert world[1:3] == [str(driver.work), str(driver.home)]
    assert driver.hear() == [[*world, "yes"]] * 3
    assert driver.hear() == [3, {}, False]
    driver.finish()


def test_what_actors_print_reaches_the_terminal_up_to_the_last_line(driver):
    driver.start("""
        with ray_session(None, actors=2) as session:
            in_actors(lambda: (time.sleep(1), print("goodbye from", os.getpid())), session, count=2)
    """)
    assert driver.finish().count("goodbye from") == 2


def test_one_process_outlives_errors_and_interrupts_with_nothing_left(driver):
    driver.start("""
        import subprocess

        def spawn():
            subprocess.Popen(["sleep", "600"])

        def fail():
            raise KeyError

        signal.signal(signal.SIGINT, signal.default_int_handler)
        for body in (lambda: say("not interrupted"), pause, fail):
            try:
                with ray_session(None, actors=1) as session:
                    in_actors(spawn, session)
                    body()
            except BaseException as error:
                pause(type(error).__name__)
    """)

    def ends_with(error):
        assert driver.hear() == error
        driver.assert_no_trace()
        driver.resume()

    while not any(process.info["name"] == "raylet" for process in driver.ray_processes()):
        assert driver.process.poll() is None, driver.stderr
        time.sleep(0.05)
    os.killpg(driver.process.pid, signal.SIGINT)  # Ctrl-C while Ray starts
    ends_with("KeyboardInterrupt")
    driver.hear()
    os.killpg(driver.process.pid, signal.SIGINT)  # and while the job runs
    ends_with("KeyboardInterrupt")
    ends_with("KeyError")
    driver.finish()


def test_an_interrupt_while_connecting_leaves_the_process_able_to_connect_again(driver):
    driver.start("""
        import ray

        def interrupted(*args):
            ray._raylet.CoreWorker = connect
            worker = connect(*args)
            signal.raise_signal(signal.SIGINT)
            return worker

        signal.signal(signal.SIGINT, signal.default_int_handler)
        connect, ray._raylet.CoreWorker = ray._raylet.CoreWorker, interrupted
        for _ in range(2):
            try:
                with ray_session(None, actors=1):
                    say("connected")
            except KeyboardInterrupt:
                say("interrupted")
    """)
    assert [driver.hear(), driver.hear()] == ["interrupted", "connected"]
    driver.finish()
    driver.assert_no_trace()


def test_another_cluster_is_joined_only_when_asked_and_is_left_running(driver):
    (driver.root / "added").mkdir()
    (driver.root / "added" / "added.py").touch()
    driver.start("""
        import ray
        from psfluid.cluster.embedded_ray import embedded_ray

        def greet(session):
            return [__import__("added").__name__, os.environ["GREETING"], session.host()]

        def look(address):
            with ray_session(address, actors=1, env={"GREETING": "hello"}) as session:
                [seen] = in_actors(lambda: greet(session), session)
                ray.kill(actors[0])
                there = ray.get_runtime_context().gcs_address == other.address
            say([session.embedded, there, ray.is_initialized(), seen])

        sys.path.append("../added")
        with embedded_ray(1, {}) as other:
            look(None)
            look(other.address)
            os.environ["RAY_ADDRESS"] = other.address
            with ray_session(None, actors=1):
                del os.environ["RAY_ADDRESS"]
                look(None)
                try:
                    look("127.0.0.1:2000")
                except ValueError as error:
                    say(str(error))
    """)
    seen = ["added", "hello", "127.0.0.1"]
    assert driver.hear() == [True, False, False, seen]
    assert driver.hear() == [False, True, False, seen]
    assert driver.hear() == [False, True, True, seen]
    assert "has already joined the Ray cluster at 127.0.0.1:" in driver.hear()
    driver.finish()
    driver.assert_no_trace()
