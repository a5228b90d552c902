"""Running commands on a Ray cluster, and watching them, through its Jobs API."""

import asyncio
import json
import logging
import secrets
import shlex
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from ray._private.utils import get_dashboard_dependency_error
from ray.job_submission import JobStatus, JobSubmissionClient

from psfluid.cluster.environment import environment
from psfluid.cluster.monitoring import STATUS_FILE
from psfluid.version import __version__

STOP_SECONDS = 120
"""How long a stopped job has to save a checkpoint. Ray would give it 3."""
SURVEY_SECONDS = 300

_PACKAGE = Path(__file__).parents[1]
_MARK = "installed: "
# It reads psfluid's version from the package that Python would import, which need not have been installed by pip.
_SURVEY = f"""
import importlib.metadata, importlib.util, json, runpy
found = {{each.metadata["Name"]: each.version for each in importlib.metadata.distributions() if each.metadata["Name"]}}
spec = importlib.util.find_spec("psfluid")
found["psfluid"] = spec and spec.origin and runpy.run_path(spec.origin.replace("__init__", "version"))["__version__"]
print({_MARK!r} + json.dumps(found))
"""

_log = logging.getLogger(__name__)


@contextmanager
def jobs_api(address: str) -> Iterator["Jobs"]:
    """The jobs of the cluster whose dashboard is at `address`. Whatever goes wrong on the way is a ConnectionError."""
    if get_dashboard_dependency_error():
        raise ValueError("Ray's Jobs API needs more packages: pip install 'psfluid[cluster]'")
    if not address.startswith(("http://", "https://")):
        raise ValueError(f"the address must be that of Ray's dashboard, such as http://127.0.0.1:8265, not {address!r}")
    import aiohttp

    for handler in logging.getLogger("ray").handlers:  # its modules set their own loggers' levels
        handler.setLevel(logging.WARNING)
    try:
        with environment({"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}):  # Ray would prefer them to `address`
            yield Jobs(JobSubmissionClient(address))
    except (RuntimeError, aiohttp.ClientError) as error:
        raise ConnectionError(f"the Ray cluster at {address}: {error}") from error


def shipment(installed: Mapping[str, str | None]) -> dict[str, Any]:
    """The runtime environment that brings this psfluid to a cluster with these versions of packages."""
    versions = {canonicalize_name(name): version for name, version in installed.items()}
    if versions.get(canonicalize_name("psfluid")) == __version__:
        return {}
    unmet = []
    for needed in map(Requirement, metadata.requires("psfluid") or ()):
        version = versions.get(canonicalize_name(needed.name))
        if needed.marker is None and not (version and needed.specifier.contains(version, prereleases=True)):
            if needed.name == "ray":
                raise ValueError(f"psfluid needs {needed}, and the cluster runs Ray {version}")
            unmet.append(str(needed))
    return {"py_modules": [str(_PACKAGE)], "excludes": ["__pycache__"]} | ({"pip": unmet} if unmet else {})


class Jobs:
    """One cluster's jobs."""

    def __init__(self, client: JobSubmissionClient) -> None:
        self._client = client

    def run(
        self,
        command: Sequence[str],
        upload: Path | None,
        excludes: Sequence[str],
        folder: str | None,
        show: Callable[[str], None],
    ) -> int:
        """Run `command` in a copy of `upload` less `excludes`, or in the cluster's `folder`. Return its exit status.

        `show` gets its output as it comes. A KeyboardInterrupt stops the job, and is raised once that has ended.
        """
        runtime_env = shipment(self._installed())
        if runtime_env:
            packages = ", ".join(runtime_env.get("pip", ()))
            _log.info("Sending psfluid %s to the cluster%s", __version__, packages and f", which installs {packages}")
        runtime_env["env_vars"] = {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)}
        if upload:
            runtime_env["working_dir"] = str(upload)
            runtime_env["excludes"] = [*runtime_env.get("excludes", ()), *excludes]
        words = ["python", "-m", *command] if command[0] == "psfluid" else command  # a shipped one has no script
        entrypoint = (f"cd {shlex.quote(folder)} && " if folder else "") + f"exec {shlex.join(words)}"
        job, output = f"psfluid-{secrets.token_hex(4)}", _Output(show)
        try:
            self._client.submit_job(entrypoint=entrypoint, submission_id=job, runtime_env=runtime_env)
            _log.info("Submitted the job %s", job)
            asyncio.run(output.follow(self._client, job))
        except KeyboardInterrupt:
            with suppress(RuntimeError):  # it may not have arrived
                self._client.stop_job(job)
                _log.info("Stopping the job %s. Interrupt again to leave without waiting for it", job)
                asyncio.run(output.follow(self._client, job))
            raise
        return self._exit_status(job)

    def statuses(self) -> list[tuple[str, str, dict[str, Any] | None]]:
        """The name and command of each job that has not ended, and its readings if it is training."""
        jobs = sorted(self._client.list_jobs(), key=lambda job: job.start_time or 0)
        running = [job for job in jobs if not job.status.is_terminal()]
        return [(job.submission_id or str(job.job_id), job.entrypoint, self._readings(job)) for job in running]

    def _readings(self, job: Any) -> dict[str, Any] | None:
        # Ray's own functions for logs need the GCS's port as well as the dashboard's.
        def logs(path: str, **query: str) -> Any:
            reply = self._client._do_request("GET", f"/api/v0/logs{path}", params=node | query)
            reply.raise_for_status()
            return reply.json()

        if not job.driver_info:
            return None
        node = {"node_id": job.driver_node_id} if job.driver_node_id else {"node_ip": job.driver_info.node_ip_address}
        file = STATUS_FILE.format(job.job_id)
        return logs("/file", filename=file) if any(logs("", glob=file)["data"]["result"].values()) else None

    def _installed(self) -> dict[str, str | None]:
        """The head's packages, which a short job lists."""
        job = self._client.submit_job(entrypoint=shlex.join(["python", "-c", _SURVEY]))
        deadline = time.monotonic() + SURVEY_SECONDS
        while not self._client.get_job_status(job).is_terminal():
            if time.monotonic() > deadline:
                self._client.stop_job(job)
                raise TimeoutError(f"the cluster started no job in {SURVEY_SECONDS} seconds")
            time.sleep(0.1)
        log, info = self._client.get_job_logs(job), self._client.get_job_info(job)
        self._client.delete_job(job)
        if info.status is not JobStatus.SUCCEEDED:
            raise RuntimeError(f"it cannot run `python`: {info.message}")
        return json.loads(log.rpartition(_MARK)[2].partition("\n")[0])

    def _exit_status(self, job: str) -> int:
        info = self._client.get_job_info(job)
        if info.status is JobStatus.SUCCEEDED:
            return 0
        if not info.status.is_terminal():
            raise RuntimeError(f"the connection ended, but the job {job} goes on")
        if info.status is JobStatus.STOPPED or not info.driver_exit_code:
            raise RuntimeError(f"the job {job} is {info.status}: {info.message}")
        return info.driver_exit_code if info.driver_exit_code > 0 else 128 - info.driver_exit_code


class _Output:
    """Shows a job's output once, though Ray sends it from the start each time that it is asked."""

    def __init__(self, show: Callable[[str], None]) -> None:
        self._show, self._shown = show, 0

    async def follow(self, client: JobSubmissionClient, job: str) -> None:
        seen = 0
        async for text in client.tail_job_logs(job):
            self._show(text[max(0, self._shown - seen) :])
            seen += len(text)
            self._shown = max(self._shown, seen)
