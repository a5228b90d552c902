"""A private Ray cluster on this machine: on loopback, in touch with nothing else, and gone without a trace.

`ray.init` would start every process in one environment, and several that a job never uses, so the node is built here
from Ray's own parts. Importing this module imports Ray.
"""

import os
import secrets
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
from ray._private import ray_constants, ray_logging
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.job_config import JobConfig

from psfluid.cluster import janitor
from psfluid.cluster.environment import environment

_EXIT_SECONDS = 10
_RELAY_SECONDS = 0.5  # Ray looks for new output every 0.1 s
_NO_TELEMETRY: dict[str, Any] = {"enable_metrics_collection": False, "task_events_report_interval_ms": 0}
# Settings that this process read when it imported Ray, and so cannot be turned off through its environment.
_IMPORTED_SWITCHES = [
    (ray_constants, "ENABLE_RAY_CLUSTER"),
    (ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV"),
    (ray_logging, "RAY_DEDUP_LOGS"),  # it drops the lines of one actor that differ from another's only in numbers
]


@contextmanager
def embedded_ray(cpus: int, env: Mapping[str, str]) -> Iterator["Head"]:
    """Run a one-node cluster with `cpus` logical CPUs, whose workers start with `env` on top of this environment."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="psfluid-")))
        stack.enter_context(_isolation())
        node = Head(folder, env)
        stack.callback(node.kill)
        node.start(cpus)
        raylet = node.all_processes[ray_constants.PROCESS_TYPE_RAYLET][0].process.pid
        command = [sys.executable, "-P", janitor.__file__, str(os.getpid()), str(raylet), str(folder)]
        stack.callback(stack.enter_context(subprocess.Popen(command, start_new_session=True)).kill)
        yield node


class SameImports(JobConfig):
    """A job whose workers find each module where this process does. Ray alone would try the working directory first."""

    def _serialize(self) -> Any:
        # A worker puts each entry in front of the one before.
        self._py_driver_sys_path = [os.path.abspath(entry) for entry in reversed(sys.path)]
        return super()._serialize()


class Head(Node):
    """Ray's head node, less the dashboard and the autoscaler, with all its files in `folder`."""

    def __init__(self, folder: Path, worker_env: Mapping[str, str]) -> None:
        # Ray's constructor starts processes. It runs in `start`, so that an interrupted start leaves a node to kill.
        self._folder, self._worker_env = folder, worker_env
        self.all_processes = {}

    def start(self, cpus: int) -> None:
        params = RayParams(
            num_cpus=cpus,
            resources={"TPU": 0},  # Ray would ask Google's metadata address about any device that looks like one
            object_store_memory=ray_constants.OBJECT_STORE_MINIMUM_MEMORY_BYTES,
            include_dashboard=False,
            dashboard_agent_listen_port=0,  # not the fixed port that another cluster may need
            no_monitor=True,
            temp_dir=str(self._folder),
            # A socket's path holds about 100 bytes, and Ray's own names take 60 of them.
            plasma_store_socket_name=str(self._folder / "store"),
            raylet_socket_name=str(self._folder / "raylet"),
            _system_config=dict(_NO_TELEMETRY),
        )
        super().__init__(params, head=True, shutdown_at_exit=False, spawn_reaper=True)

    def start_head_processes(self) -> None:
        """Give the head, but not the workers, a home whose bootstrap file answers Ray's "which cloud is this?"."""
        home = self._folder / "home"
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        with environment({"HOME": str(home), "PYTHONUSERBASE": site.getuserbase()}):
            super().start_head_processes()

    def start_api_server(self, **_: Any) -> None:
        """Start nothing: with the dashboard off, all that its process does is gather usage statistics."""

    def start_raylet(self, *args: Any, **kwargs: Any) -> None:
        """Keep the node's agent minimal where ray[default] is installed too: nothing reads what it would gather."""
        with environment(self._worker_env), patch("ray._private.utils.get_dashboard_dependency_error", ImportError):
            super().start_raylet(*args, **kwargs)

    def await_output(self) -> None:
        """Give what the workers have just printed the time to reach the driver's terminal."""
        printed = max((log.stat().st_mtime for log in Path(self.get_logs_dir_path()).glob("worker-*")), default=0)
        time.sleep(_RELAY_SECONDS - min(abs(time.time() - printed), _RELAY_SECONDS))

    def kill(self) -> None:
        """End the node's processes and all that they started, and wait until they are gone."""
        started = [info.process for infos in self.all_processes.values() for info in infos]
        parents = [psutil.Process(process.pid) for process in started if process.poll() is None]
        for parent in parents:
            parent.suspend()  # or the raylet could start a worker after they are listed
        doomed = [process for parent in parents for process in (*parent.children(recursive=True), parent)]
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        while any(map(_is_alive, doomed)) and time.monotonic() < deadline:
            time.sleep(0.01)
        for child in started:
            child.wait()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def _isolation() -> Iterator[None]:
    """Keep Ray to this machine and behind a token of its own, in this process and in those that it starts."""
    variables = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for "this node is 127.0.0.1"
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload the working directory
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # without one, Ray writes ~/.ray/auth_token
        "RAY_REDIS_ADDRESS": None,
        "RAY_GCS_SERVER_PORT": None,
    }
    with ExitStack() as stack:
        for module, switch in _IMPORTED_SWITCHES:
            stack.callback(setattr, module, switch, getattr(module, switch))
            setattr(module, switch, False)
        forget_token = AuthenticationTokenLoader.instance().reset_cache  # a process keeps the first one that it reads
        stack.callback(forget_token)
        stack.enter_context(environment(variables))
        forget_token()
        yield
