"""The Compose cluster on a real Docker engine: pytest -m slow tests/service/test_compose.py"""

import json
import os
import secrets
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.service import (
    assert_same_result,
    eventually,
    finish,
    free_port,
    local_result,
    result_in,
    started,
    submitted,
)

pytestmark = pytest.mark.slow
ROOT = Path(__file__).resolve().parents[2]


class Compose:
    """A project of its own, whose host folder belongs to a user other than root."""

    def __init__(self, data):
        self.data, port = data, free_port()
        if os.getuid() == 0:
            os.chown(data, 4321, 4321)
        self.env = os.environ | {
            "COMPOSE_PROJECT_NAME": f"psfluid-test-{secrets.token_hex(3)}",
            "PSFLUID_DATA": str(data),
            "PSFLUID_PORT": str(port),
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{port}",
        }

    def docker(self, line, status=0):
        done = subprocess.run(["docker", *line.split()], cwd=ROOT, env=self.env, capture_output=True, text=True)
        if done.returncode != status:
            pytest.fail(f"docker {line}:\n{done.stdout[-4000:]}{done.stderr[-2000:]}")
        return done.stdout

    def containers(self, service=""):
        return self.docker(f"compose ps --quiet {service}").split()

    def running(self, service, actor):
        return [one for one in self.containers(service) if f"ray::{actor}" in self.docker(f"top {one}")]

    def folder(self, name):
        (folder := self.data / name).mkdir()
        shutil.chown(folder, self.data.stat().st_uid, self.data.stat().st_gid)
        return folder


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    if not shutil.which("docker") or subprocess.run(["docker", "info"], capture_output=True).returncode:
        pytest.skip("needs a Docker engine")
    compose = Compose(tmp_path_factory.mktemp("data"))
    try:
        compose.docker("compose up -d --build --wait")
        compose.env["RAY_AUTH_TOKEN"] = compose.docker("compose exec -T head cat /secrets/token")
        yield compose
    finally:
        print(compose.docker("compose logs --tail 30"))
        compose.docker("compose --profile * down --volumes --timeout 1")


def test_only_the_dashboard_is_published_and_only_on_loopback(compose):
    ports = "".join(compose.docker(f"port {container}") for container in compose.containers())
    assert ports.split() == ["8265/tcp", "->", f"127.0.0.1:{compose.env['PSFLUID_PORT']}"]


def test_only_the_nodes_user_and_prometheus_can_read_the_token(compose):
    services = json.loads(compose.docker("compose --profile monitoring config --format json"))["services"]
    (group,) = services["prometheus"]["group_add"]
    assert compose.docker("compose exec -T head stat -c %a /secrets /secrets/token").split() == ["2750", "640"]
    nobody = "compose exec -T head setpriv --reuid 65534 --regid 65534"  # the user of Prometheus's image
    assert compose.docker(f"{nobody} --clear-groups cat /secrets/token", status=1) == ""
    assert compose.docker(f"{nobody} --groups {group} cat /secrets/token") == compose.env["RAY_AUTH_TOKEN"]


def test_the_gpu_override_and_the_monitoring_profile_are_valid(compose):
    files = "-f docker-compose.yml -f docker-compose.gpu.yml"
    services = json.loads(compose.docker(f"compose {files} --profile monitoring config --format json"))["services"]
    assert [name for name, service in services.items() if "nvidia" in json.dumps(service)] == ["trainer"]
    assert services["grafana"]["ports"][0]["host_ip"] == "127.0.0.1"


def test_train_prints_its_metrics_and_leaves_a_model_that_the_user_owns(compose):
    assert "AUC 0." in compose.docker("compose run --rm -T train --epochs 1")
    files = list((compose.data / "psfluid-model-1").rglob("*"))
    assert files
    assert {file.stat().st_uid for file in files} == {compose.data.stat().st_uid}


def test_a_folder_that_each_node_has_for_itself_is_refused(compose):
    with submitted("--", "python", "job.py", "/tmp", env=compose.env) as job:
        assert "does not see the checkpoint folder /tmp/checkpoints" in finish(job, 1)


def test_a_job_outlives_a_servers_container_and_equals_a_local_run(compose, tmp_path):
    folder = compose.folder("job")
    (folder / "hold").touch()
    with submitted("--", "python", "job.py", "/data/job", "pservers=2", env=compose.env) as job:
        eventually((folder / "held").exists, job)
        servers = compose.running("server", "ParameterServer")
        assert len(servers) == 2
        trainers = {(folder / f"trainer-{rank}").read_text() for rank in range(2)}
        assert trainers <= {container[:12] for container in compose.containers("trainer")}
        with started(sys.executable, "-m", "psfluid", "status", env=compose.env) as status:
            assert "checkpoint" in finish(status)
        compose.docker(f"kill {servers[0]}")
        (folder / "hold").unlink()
        print(output := finish(job))
    assert "Going back to the checkpoint of step" in output
    assert result_in(folder)["restarts"] >= 1
    assert_same_result(result_in(folder), local_result(tmp_path))


def test_nodes_are_added_with_scale(compose):
    command = "compose run --rm -T train --trainers 7 --output wide"
    compose.docker("compose up -d --wait --scale trainer=3")
    assert "is room for 6 trainer(s), 1 too few" in compose.docker(command, status=1)
