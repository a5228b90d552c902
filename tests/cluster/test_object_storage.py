"""Checkpoints on a real S3-compatible server, which listens on loopback."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import pytest
from pyarrow import fs

import psfluid as fluid
from psfluid.ps.store.checkpoint import survey
from psfluid.ps.store.folders import folder_at
from support.commands import psfluid
from support.distributed import state_of
from support.saving import Crash, assert_identical, click_loss, clicks, run, steps_in

KEY, SECRET = "test-key", "test-secret"


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` on PATH: micromamba create -p DIR -c conda-forge seaweedfs")
    folder = tmp_path_factory.mktemp("s3")
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    with ExitStack() as stack:
        flags = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = {flag: stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for flag in flags}
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-dir=.", "-s3.config=s3.json", "-s3.port.iceberg=0"]
    command += ["-master.telemetry=false", "-master.raftHashicorp", "-master.volumeSizeLimitMB=64", "-volume.max=50"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock", *(f"-{f}={p}" for f, p in ports.items())]
    address = f"127.0.0.1:{ports['s3.port']}"
    with (
        pytest.MonkeyPatch.context() as patch,
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        for name, value in {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "EC2_METADATA_DISABLED": "true"}.items():
            patch.setenv(f"AWS_{name}", value)
        try:
            files = fs.S3FileSystem(
                endpoint_override=address, scheme="http", region="us-east-1", allow_bucket_creation=True
            )
            deadline = time.monotonic() + 120
            while True:
                try:
                    files.create_dir("jobs")
                    break
                except OSError:
                    if server.poll() is not None or time.monotonic() > deadline:
                        pytest.fail((folder / "log").read_text()[-3000:])
                    time.sleep(0.5)
            yield f"?endpoint_override={address}&scheme=http&region=us-east-1"
        finally:
            server.kill()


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
