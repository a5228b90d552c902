"""Jobs on a real Ray head with a second node, over the Jobs API."""

import json
import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import requests

import psfluid as fluid
from psfluid.ps.store.checkpoint import survey
from support.service import (
    JOB,
    PATIENCE,
    assert_same_result,
    eventually,
    finish,
    free_port,
    local_result,
    result_in,
    started,
    submitted,
)

BIN, MONITORING = Path(sys.executable).parent, Path(__file__).resolve().parents[2] / "deploy" / "monitoring"
SLOTS = 3


def end(process):
    """Ray's own way takes ten seconds a node."""
    for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
        with suppress(psutil.NoSuchProcess):
            child.kill()
    process.kill()


@pytest.fixture(scope="module")
def cluster():
    """Two nodes with room for three servers or trainers each, on loopback."""
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ray")))  # a short path, for sockets
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")  # or Ray asks the clouds
        (home / "token").write_text(token := secrets.token_hex(32))
        port, dashboard = free_port(), free_port()
        env = os.environ | {
            "HOME": str(home),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "RAY_API_SERVER_ADDRESS": (url := f"http://127.0.0.1:{dashboard}"),
            "RAY_AUTH_TOKEN": token,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",  # or Ray refuses a second node
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_metrics_report_interval_ms": "1000",
            "RAY_worker_niceness": "0",
        }

        def get(path):
            with suppress(requests.ConnectionError):
                reply = requests.get(url + path, headers={"Authorization": f"Bearer {token}"}, timeout=PATIENCE)
                return reply.json() if reply.ok else None

        def listed(what):
            reply = get(f"/api/v0/{what}?detail=1&limit=1000")
            return reply["data"]["result"]["result"] if reply else []

        def add_node(**variables):
            count = len(listed("nodes")) + 1
            head = ["--head", f"--port={port}", f"--dashboard-port={dashboard}", f"--temp-dir={home}"]
            own = head if count == 1 else [f"--address=127.0.0.2:{port}"]
            own.append(f"--node-ip-address=127.0.0.{count + 1}")  # for 127.0.0.1, Ray would take the outward address
            common = [f"--num-cpus={SLOTS}", '--resources={"TPU": 0}', "--object-store-memory=80000000"]
            ports = [f"--dashboard-agent-listen-port={free_port()}", "--min-worker-port=0", "--max-worker-port=0"]
            node = stack.enter_context(
                started(BIN / "ray", "start", "--block", *own, *common, *ports, env=env | variables, cwd=home)
            )
            stack.callback(end, node)
            eventually(lambda: len(listed("nodes")) == count, node)

        add_node(), add_node()
        yield SimpleNamespace(env=env, url=url, home=home, get=get, listed=listed, add_node=add_node)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return local_result(tmp_path_factory.mktemp("local"))


def run(cluster, *command, status=0, **options):
    with started(*command, **{"env": cluster.env} | options) as process:
        return finish(process, status)


def alive(cluster, role):
    return [actor for actor in cluster.listed("actors") if (actor["class_name"], actor["state"]) == (role, "ALIVE")]


def test_two_jobs_that_do_not_fit_together_take_turns_and_equal_a_local_run(cluster, expected, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    first.mkdir(), second.mkdir(), (first / "hold").touch()
    plain = [BIN / "ray", "job", "submit", "--", "python", JOB, second, "pservers=2", "joined=true"]
    with submitted("--", "python", "job.py", first, "pservers=2", env=cluster.env) as one:
        eventually((first / "held").exists, one)
        assert len({server["node_id"] for server in alive(cluster, "ParameterServer")}) == 2
        with started(*plain, env=cluster.env) as other:
            notice = next((line for line in other.stdout if "Waiting for other jobs" in line), "")
            assert "has 2 of 6 CPU free" in notice
            assert len(alive(cluster, "ParameterServer") + alive(cluster, "Trainer")) == 4
            (first / "hold").unlink()
            assert "trained for 60 steps" in finish(one)
            finish(other)
    assert_same_result(result_in(first), expected)
    assert_same_result(result_in(second), expected)
    assert {group["state"] for group in cluster.listed("placement_groups")} == {"REMOVED"}


@pytest.fixture
def prometheus(cluster, tmp_path):
    """A function that asks a real Prometheus, which has the shipped configuration but for this cluster's address."""
    if not shutil.which("prometheus"):
        pytest.skip("needs Prometheus on the PATH")
    config = (MONITORING / "prometheus.yml").read_text().replace("http://head:8265", cluster.url)
    (tmp_path / "config").write_text(config.replace("/secrets", str(cluster.home)).replace(": 5s", ": 1s"))
    address = f"127.0.0.1:{free_port()}"
    flags = [
        f"--config.file={tmp_path}/config",
        f"--storage.tsdb.path={tmp_path}/db",
        f"--web.listen-address={address}",
    ]

    def query(expression):
        with suppress(requests.ConnectionError):
            reply = requests.get(f"http://{address}/api/v1/query", params={"query": expression}, timeout=PATIENCE)
            assert reply.status_code in (200, 503), reply.text
            return reply.json()["data"]["result"] if reply.ok else None

    with started("prometheus", *flags, stdout=subprocess.DEVNULL):
        yield query


def test_a_running_job_fills_the_dashboard_and_status_and_saves_on_ctrl_c(cluster, prometheus, tmp_path):
    dashboard = json.loads((MONITORING / "grafana" / "dashboards" / "psfluid.json").read_text())
    queries = {panel["title"]: target["expr"] for panel in dashboard["panels"] for target in panel["targets"]}
    assert len(queries) == sum(len(panel["targets"]) for panel in dashboard["panels"])  # none hides another
    (tmp_path / "slow").touch()
    with submitted("--", "python", JOB, tmp_path, "batches=1000000", "checkpoint_steps=50", env=cluster.env) as job:
        series = {
            title: eventually(lambda query=query: prometheus(query.replace("$run", ".*")), job)
            for title, query in queries.items()
        }
        assert len(series) == 9
        phases = {one["metric"]["phase"] for one in series["Step time by phase"]}
        assert phases == {"reading", "computing", "waiting", "network"}
        assert prometheus(re.fullmatch(r"label_values\((\w+), run\)", dashboard["templating"]["list"][0]["query"])[1])
        assert 0 < max(float(one["value"][1]) for one in series["Rows of each hash table"]) <= 500

        shown = run(cluster, BIN / "psfluid", "status")
        assert re.search(r"psfluid-\w+: .*job.py.*\n  progress +epoch 1 of 1, step", shown)
        assert re.search(r"table: .*B, \d+ rows\n  checkpoint +\d+ s ago\n  restarts +0", shown)
        job.send_signal(signal.SIGINT)
        output = finish(job, 130)
    assert output.count("Saving a checkpoint, and then stopping") == 1
    assert next(iter(survey(tmp_path / "checkpoints").values())).record.step >= 50
    assert [job["status"] for job in cluster.get("/api/jobs/") if str(tmp_path) in job["entrypoint"]] == ["STOPPED"]


def test_another_psfluid_is_shipped_and_the_jobs_exit_status_comes_back(cluster, tmp_path):
    shutil.copytree(Path(fluid.__file__).parent, tmp_path / "psfluid", ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "psfluid" / "version.py").write_text('__version__ = "99.0"\n')
    script = "import sys, psfluid.version as own; print('runs', own.__version__, 'in', own.__file__); sys.exit(7)"
    with submitted("--", "python", "-c", script, env=cluster.env, cwd=tmp_path) as job:
        assert re.search(r"runs 99.0 in .*/py_modules_files/", finish(job, 7))


def test_words_reach_the_job_as_typed_and_hidden_files_stay_at_home(cluster, tmp_path):
    (tmp_path / ".env").write_text("KEY=secret")
    (tmp_path / "show.py").write_text("import os, sys; print('has', os.listdir(), sys.argv[1:])")
    words = ["$HOME", "a b; echo 'c'", "`id`", ""]
    with submitted("--", "python", "show.py", *words, env=cluster.env, cwd=tmp_path) as job:
        assert f"has ['show.py'] {words}" in finish(job)


REFUSALS = """
import os, sys, ray, psfluid as fluid
from psfluid.cluster import preflight
from psfluid.data.generate import generate_click_log
from psfluid.data.inference import infer_encoding
from psfluid.data.source import FileSource

here = os.path.abspath("here")  # early: both nodes unpack the upload at one path, which may replace this folder
os.chdir(sys.argv[1])  # Numba cannot compile in a folder that is gone
ray.init()
loss = fluid.layers.mean(fluid.layers.fc(fluid.data("x", [None, 1]), 1))
fluid.optimizer.SGD(0.1).minimize(loss)

def refusal(data=lambda *_: [], **options):
    try:
        fluid.train(loss, data, **options)
    except (ValueError, OSError) as error:
        print("refused:", error)

refusal(checkpoint_dir=here)
refusal(trainers=5, pservers=2)
generate_click_log(log := f"{sys.argv[1]}/log.tsv", 100)
source = FileSource(log, infer_encoding(log), 10)
os.remove(log)
refusal(source)
refusal(eval_data=source)
preflight.__version__ = "99.0"
refusal()
"""


def test_a_job_that_cannot_run_says_why_before_it_takes_any_room(cluster, tmp_path):
    (tmp_path / "refusals.py").write_text(REFUSALS)
    groups = len(cluster.listed("placement_groups"))
    command = [BIN / "ray", "job", "submit", "--working-dir", tmp_path, "--", "python", "refusals.py", tmp_path]
    vanishing, too_big, data, eval_data, version = re.findall("^refused: (.*)", run(cluster, *command), re.MULTILINE)
    assert "has 6 CPU on 2 node(s), which is room for 6 servers and trainers together, 1 too few" in too_big
    assert re.match(rf"the node .* \(127.0.0.\d\) cannot read {tmp_path}/log.tsv", data)
    assert f"cannot read {tmp_path}/log.tsv" in eval_data
    assert "would vanish with the job" in vanishing
    assert re.match(r"this job has psfluid 99.0, but the node .* has \d", version)
    assert len(cluster.listed("placement_groups")) == groups


def test_a_wrong_token_is_one_plain_error(cluster):
    output = run(cluster, BIN / "psfluid", "status", status=1, env=cluster.env | {"RAY_AUTH_TOKEN": "0" * 64})
    assert output.startswith("error: ")
    assert "token" in output
    assert "Traceback" not in output


@pytest.mark.slow
def test_a_cluster_that_can_grow_is_waited_for(cluster, tmp_path):
    """It is the last test, since its nodes stay."""
    cluster.add_node(RAY_NODE_TYPE_NAME="workers")  # as KubeRay and Ray's autoscaler start theirs
    script = (
        "import ray; from psfluid.cluster import placement, preflight; ray.init(); "
        "preflight.admit(placement.Placement(2, 8)); print('has', 'room')"
    )
    with submitted("--", "python", "-c", script, env=cluster.env, cwd=tmp_path) as job:
        notice = next((line for line in job.stdout if "Waiting for the cluster to add nodes" in line), "")
        assert "room for 9 servers and trainers together, 1 too few" in notice
        cluster.add_node(RAY_NODE_TYPE_NAME="workers")
        assert "has room" in finish(job)
