"""Checkpoints on a real S3-compatible server, which listens on loopback."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ps.store.checkpoint import survey
from psfluid.ps.store.folders import folder_at
from support.commands import psfluid
from support.distributed import state_of
from support.s3 import KEY, SECRET
from support.saving import Crash, assert_identical, click_loss, clicks, run, steps_in


def test_a_job_crashes_falls_back_and_resumes(endpoint, caplog):
    loss, address = click_loss(optimizer=lambda: fluid.optimizer.SGD(0.1)), f"s3://jobs/resume{endpoint}"
    folder, options = folder_at(address), {"epochs": 2, "pservers": 2}
    saves = {"checkpoint_dir": address, "checkpoint_steps": 3, **options}
    folder.write("notes.txt", b"mine")
    with pytest.raises(Crash):
        run(loss, clicks(crash_at=(1, 7)), **saves)
    newest, before, *_ = survey(address).values()
    folder.write(min(newest.paths - before.paths), b"damaged")
    assert psfluid("inspect", address, "--verify").exit_code == 1
    got = run(loss, clicks(), **saves)
    assert_identical(got, run(loss, clicks(), **options))
    assert f"Falling back to the checkpoint of step {before.record.step}" in caplog.text
    scope = fluid.Scope()
    assert fluid.io.load_checkpoint(address, scope) == 18
    np.testing.assert_equal(state_of(loss.block.program, scope), got[1])
    named = {path for one in survey(address).values() for path in (one.path, *one.paths)}
    assert set(folder.listing("state-")) == named | {"notes.txt", "psfluid.owner"}
    assert psfluid("inspect", address, "--verify").exit_code == 0
    assert run(loss, clicks(), warm_start=address)[0].losses[0] < got[0].losses[0]


def test_a_later_job_ousts_the_earlier(endpoint):
    loss, address, later = click_loss(), f"s3://jobs/shared{endpoint}", []

    def intrude(_):
        later[:] = later or [run(loss, clicks(), checkpoint_dir=address)]

    with pytest.raises(RuntimeError, match="another job has taken over the checkpoints in s3://jobs/shared"):
        run(loss, clicks(seed=1), checkpoint_dir=address, progress=intrude)
    assert steps_in(address) == [9]
    assert_identical(run(loss, clicks(), checkpoint_dir=address), later[0])


def test_wrong_keys_and_keys_in_the_address_are_refused(endpoint, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(OSError, match="cannot keep checkpoints in s3://jobs/job"):
        run(click_loss(), clicks(), checkpoint_dir=f"s3://jobs/job{endpoint}")
    with pytest.raises(ValueError, match="AWS_SECRET_ACCESS_KEY") as refusal:
        run(click_loss(), clicks(), checkpoint_dir=f"s3://{KEY}:{SECRET}@jobs/job{endpoint}")
    assert SECRET not in str(refusal.value)
