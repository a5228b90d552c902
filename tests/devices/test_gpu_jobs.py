"""GPUs through Ray, and the command that checks a real one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import psfluid as fluid
from support.device import StrictPlace
from support.distributed import click_batches, click_model, on_cluster

ROOT = Path(__file__).parents[2]


def model():
    with fluid.device_guard("gpu"):
        loss = fluid.layers.mean(click_model())
    fluid.optimizer.Adam(0.01).minimize(loss)
    fluid.default_startup_program().random_seed = 1
    return loss


def test_the_gpu_checks_run_without_ray_pytest_or_pyarrow():
    absent = ["ray", "pytest", "greenlet", "rich", "typer", "ml_dtypes", "tensorboardX", "threadpoolctl", "pyarrow"]
    program = f"""
import importlib.util, runpy, sys
sys.modules.update(dict.fromkeys({absent[:-1]}))
importlib.util.find_spec = lambda name, find=importlib.util.find_spec: None if name in {absent} else find(name)
runpy.run_path("tests/devices/gpu_checks.py", run_name="__main__")"""
    command = [sys.executable, "-c", program, "--stand-in", "trainers/*", "twins/gather", "conformance/control/*"]
    done = subprocess.run(command, cwd=ROOT, env={**os.environ, "PYTHONPATH": "tests"}, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.endswith(" passed, 0 failed\n"), done.stdout + done.stderr


def test_a_job_that_needs_more_gpus_than_the_cluster_has_says_so():
    with pytest.raises(ValueError, match=r"1 trainer\(s\) with 1 CPU, 100 GPU each.*room for 0 trainer"):
        on_cluster(model(), click_batches([4]), place=fluid.CUDAPlace(99))


def test_each_trainer_has_a_gpu_of_its_own_and_servers_need_none(tmp_path, monkeypatch):
    loss, batches = model(), click_batches([4, 6], [5, 3])

    def data(rank, trainers, epoch):
        (tmp_path / str(rank)).write_text(os.environ["CUDA_VISIBLE_DEVICES"])
        return batches[rank]

    want, _ = on_cluster(loss, batches, local=True, place=StrictPlace())
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')  # Ray's GPUs are only bookkeeping
    got = fluid.train(loss, data, scope=fluid.Scope(), place=StrictPlace())
    np.testing.assert_allclose(got.losses, want.losses, rtol=1e-5)
    assert sorted((tmp_path / str(rank)).read_text() for rank in range(2)) == ["0", "1"]
