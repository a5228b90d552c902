"""`psfluid launch`, on an embedded Ray."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from support.roles import SECONDS, output

# Each role starts a child of its own, and then waits.
IDLE = """
import os, subprocess, sys, time
child = subprocess.Popen(["sleep", "600"])
print("pids", os.getpid(), child.pid, os.environ["POD_IP"], os.getcwd(), *sys.argv[1:], flush=True)
open("%d.started" % os.getpid(), "w").close()
while "--fail" not in sys.argv or os.environ["PADDLE_TRAINER_ID"] == "0" or len(os.listdir()) < 5:
    time.sleep(0.1)
sys.exit(7)
"""


@contextmanager
def launched(folder, *arguments):
    command = [Path(sys.executable).with_name("psfluid"), "launch", "--trainers", "2", "--pservers", "2", *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


def assert_none_is_left(text):
    pids = [int(pid) for pair in re.findall(r"pids (\d+) (\d+)", text) for pid in pair]
    assert len(pids) == 8
    processes = [process for process in psutil.process_iter(["status"]) if process.pid in pids]
    alive = [process for process in processes if process.info["status"] != psutil.STATUS_ZOMBIE]
    assert not psutil.wait_procs(alive, SECONDS / 10)[1]


def test_the_transpiler_example_learns(tmp_path):
    with launched(tmp_path, Path(__file__).parents[2] / "examples/transpiler_ratings.py") as process:
        text = output(process)
    assert "[trainer 1] step 400" in text
    assert "psfluid:" not in text
    assert float(re.search(r"\[trainer 0\] test error (\S+)", text)[1]) < 0.02


def test_the_first_failure_gives_the_status_and_ends_every_role(tmp_path):
    (tmp_path / "idle.py").write_text(IDLE)
    with launched(tmp_path, "idle.py", "--fail", "--trainers") as process:
        text = output(process, 7)
    assert "trainer 1 failed with status 7" in text
    assert re.search(rf"\[server 1\] pids \d+ \d+ 127.0.0.2 {tmp_path} --fail --trainers\n", text)
    assert_none_is_left(text)


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_signal_ends_every_role(tmp_path, number):
    (tmp_path / "idle.py").write_text(IDLE)
    with launched(tmp_path, "idle.py") as process:
        text = "".join(process.stdout.readline() for _ in range(4))
        (os.killpg if number == signal.SIGINT else os.kill)(process.pid, number)
        assert process.wait(SECONDS) == (130 if number == signal.SIGINT else -number)
    assert_none_is_left(text)
