"""What is decided before any cluster is asked: outputs, uploads, shipments and fit. And what servers count."""

import itertools
import random
from importlib import metadata

import numpy as np
import pytest

import psfluid as fluid
from psfluid.cli.submit import named_here, require_lasting_outputs
from psfluid.cluster import jobs
from psfluid.cluster.placement import SERVER, TRAINER, misfit, needs_of
from psfluid.version import __version__
from support.commands import psfluid, psfluid_process
from support.service import free_port


@pytest.mark.parametrize(
    "command",
    [
        "psfluid train",
        "python -m psfluid train --train /data/a",
        "python -u -m psfluid train",
        "/usr/local/bin/psfluid train",
        "psfluid train --output -",
        "psfluid export /data/model --output -",
        "psfluid predict /data/model /data/a --output s3://bucket/scores.csv",
        "psfluid train --output model",
        "psfluid train --output=./model",
        "psfluid train --output /data/model --checkpoint-dir saves",
        "psfluid predict /data/model /data/a --output scores.csv",
    ],
)
def test_an_output_that_would_vanish_is_refused(command):
    result = psfluid("submit", "--address", f"http://127.0.0.1:{free_port()}", "--", *command.split())
    assert result.exit_code == 1
    assert "would vanish with the job" in result.stderr


@pytest.mark.parametrize(
    "command",
    [
        "psfluid train --output /data/model --checkpoint-dir s3://bucket/saves",
        "psfluid predict /data/model /data/a --output -",
        "python a.py --output s3://bucket/model",
    ],
)
def test_a_lasting_output_is_taken(command):
    assert require_lasting_outputs(command.split()) is None


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("python a.py --rate=0.1", ["a.py"]),
        ("psfluid train --train /data/a --model a.py:network", ["a.py"]),
        ("psfluid train --train=train", ["train"]),
        ("psfluid train --train train/*.csv", ["train/*.csv"]),
        ("psfluid train --train /data/a --output /data/b", []),
    ],
)
def test_this_folder_is_uploaded_only_for_a_command_that_names_something_in_it(command, named, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train").mkdir(), (tmp_path / "train" / "a.csv").touch(), (tmp_path / "a.py").touch()
    assert list(named_here(command.split())) == named


def test_a_cluster_that_is_not_there_and_a_missing_extra_are_named(monkeypatch):
    address = f"http://127.0.0.1:{free_port()}"
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")  # a process keeps the first token that it reads, so this needs its own
    assert f"Failed to connect to Ray at address: {address}" in psfluid_process("status", "--address", address).stderr
    assert "that of Ray's dashboard" in psfluid("status", "--address", "127.0.0.1:6379").stderr
    monkeypatch.setattr(jobs, "get_dashboard_dependency_error", ImportError)
    assert "pip install 'psfluid[cluster]'" in psfluid("submit", "--address", address, "--", "true").stderr


def test_a_cluster_is_sent_only_what_it_lacks():
    here = {each.metadata["Name"]: each.version for each in metadata.distributions()}
    assert jobs.shipment(here | {"psfluid": __version__}) == {}
    assert jobs.shipment(here | {"psfluid": None}).keys() == {"py_modules", "excludes"}
    bare = here | {"psfluid": None, "numba": None, "numpy": "1.26.4"}
    assert [line.partition(">")[0] for line in jobs.shipment(bare)["pip"]] == ["numba", "numpy"]
    with pytest.raises(ValueError, match=r"the cluster runs Ray 2\.9\.0"):
        jobs.shipment(bare | {"ray": "2.9.0"})


def fits(servers, trainers, gpus, nodes):
    """By trying every way to deal the servers out."""

    def most(node, marker):
        return node.get(marker, 0) if any(marker in other for other in nodes) else 99

    for dealt in itertools.product(*(range(min(node["CPU"], most(node, SERVER)) + 1) for node in nodes)):
        room = [
            min(node["CPU"] - taken, most(node, TRAINER), node.get("GPU", 0) // gpus if gpus else 99)
            for node, taken in zip(nodes, dealt, strict=True)
        ]
        if sum(dealt) == servers and sum(room) >= trainers:
            return True
    return False


def test_a_job_is_refused_exactly_when_it_cannot_be_placed():
    rng, outcomes = random.Random(1), []
    for _ in range(500):
        nodes = [
            {"CPU": rng.randrange(4)}
            | {key: rng.randint(1, 3) for key in (SERVER, TRAINER, "GPU") if rng.random() < 0.5}
            for _ in range(rng.randint(1, 4))
        ]
        job = rng.randint(1, 3), rng.randint(1, 3), rng.choice([0, 0, 1, 2]), nodes
        outcomes.append(fits(*job))
        assert (misfit(needs_of(*job), nodes) is None) == outcomes[-1]
    assert 50 < sum(outcomes) < 450


@pytest.mark.parametrize(("mode", "trainers", "staleness"), [("sync", 2, 0), ("async", 1, 0), ("async", 2, 1)])
def test_servers_count_staleness_bytes_and_memory(mode, trainers, staleness):
    loss = fluid.layers.mean(fluid.embedding(fluid.data("ids", [None, 1], "int64"), [None, 8], param_attr="table"))
    fluid.optimizer.Adagrad(0.1).minimize(loss)
    seen, batches = [], [{"ids": np.arange(100)[:, None]}] * 50
    fluid.train(loss, lambda *_: batches, trainers=trainers, pservers=2, mode=mode, local=True, progress=seen.append)
    progress, rows, ids = seen[-1], 50 * trainers * 100 * 8 * 4, 50 * trainers * 100 * 8
    assert progress.staleness == pytest.approx(staleness, abs=0.1)
    assert progress.memory == {"table": 100 * (2 * 8 * 4 + 8 + 12)}
    assert progress.traffic == {"received": rows + 2 * ids, "sent": rows}
