"""A real S3-compatible server, which listens on loopback."""

import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack

import pytest
from pyarrow import fs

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
