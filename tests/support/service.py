"""Submitting tests/service/job.py to a cluster, and comparing what it trains with a local run."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

JOB = Path(__file__).resolve().parents[1] / "service" / "job.py"
PATIENCE = 600


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def eventually(ask, *processes):
    """The first true answer, which must come while all of `processes` run."""
    deadline = time.monotonic() + PATIENCE
    while not (answer := ask()):
        for process in processes:
            assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return answer


@contextmanager
def started(*command, **options):
    """A process whose output is kept, and which does not outlive the `with`."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


def finish(process, status=0):
    """Its output, once it has ended with that status."""
    output = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == status, output
    return output


def submitted(*arguments, **options):
    return started(sys.executable, "-m", "psfluid", "submit", *arguments, **{"cwd": JOB.parent} | options)


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def local_result(folder):
    with started(sys.executable, JOB, folder, "local=true") as process:
        finish(process)
    return result_in(folder)


def assert_same_result(got, want):
    assert np.mean(want["losses"][-5:]) < np.mean(want["losses"][:5]) - 0.05
    for name in ("losses", "rows"):
        np.testing.assert_allclose(got[name], want[name], rtol=1e-5, atol=1e-6, err_msg=name)
