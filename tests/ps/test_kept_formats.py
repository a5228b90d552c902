"""A sample of each version of each stored format stays in stored/, and must always open with the same values.

`PYTHONPATH=tests python tests/ps/test_kept_formats.py` writes those that are missing.
Those of a release are never written again.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest

import psfluid as fluid
from psfluid.cluster import fingerprints
from psfluid.data import encoding
from psfluid.ir import serialize
from psfluid.models.settings import Settings
from psfluid.models.training import train_model
from psfluid.passes.models import without_origins
from psfluid.ps import store
from psfluid.ps.store.checkpoint import Checkpoint
from psfluid.ps.store.manifest import MANIFEST, VERSION
from support.commands import psfluid

STORED = Path(__file__).parent / "stored"
IDS = np.array([-(2**63), 1, 2, 3, 2**63 - 1])
ROWS = {
    "price": [0.5, None, 12.25, -3.0],
    "count": [0, 7, 1500, None],
    "site": ["a", "b", None, "new"],
    "user": [1, 2, 3, 99],
    "tags": ["x|y", "y", "", "z|new"],
}
layers = fluid.layers


def versions(newest):
    return pytest.mark.parametrize("version", range(1, newest + 1))


def train(folder, **options):
    """Every gradient is 1, for `bias` and for the rows of a step's ids. The hash table's rows of 1 and 2 expire."""
    main, startup, scope = fluid.Program(), fluid.Program(), fluid.Scope()
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        ids, places = fluid.data("ids", [None, 1], "int64"), fluid.data("places", [None, 1], "int64")
        zero = fluid.initializer.Constant(0.0)
        hashed = fluid.embedding(ids, [None, 2], param_attr=fluid.ParamAttr("table", zero), expire_after=2)
        sized = fluid.embedding(places, [3, 2], is_sparse=True, param_attr=fluid.ParamAttr("sized", zero))
        bias = layers.create_parameter([2], "float32", "bias", default_initializer=zero)
        loss = layers.reduce_sum(hashed) + layers.reduce_sum(sized) + layers.reduce_sum(bias)
        fluid.optimizer.Momentum(1.0, 0.5).minimize(loss)

    def data(rank, trainers, epoch):
        return ({"ids": IDS[[[0], [step]]], "places": np.array([[1]])} for step in range(1, 5))

    return fluid.train(loss, data, scope=scope, trainers=1, local=True, checkpoint_dir=folder, **options), scope


def assert_trained(value_of):
    """Four steps give the velocities 1, 1.5, 1.75 and 1.875."""
    assert value_of("bias").tolist() == [-6.125, -6.125]
    assert value_of("sized")[:, 0].tolist() == [0, -6.125, 0]
    assert value_of("table").read(IDS)[:, 0].tolist() == [-6.125, 0, 0, -1, -1]


@versions(VERSION)
def test_a_model_loads(version):
    stored = store.Stored(STORED / f"model-{version}")
    stored.verify()
    assert_trained(stored.load)
    assert stored.attachment("note") == b"kept"


@versions(VERSION)
def test_a_checkpoint_loads_and_resumes(version, tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / f"checkpoints-{version}", tmp_path / "run")
    scope = fluid.Scope()
    assert fluid.io.load_checkpoint(folder, scope) == 4
    assert_trained(scope.get)
    assert scope.get("bias_velocity_0").tolist() == [1.875, 1.875]
    assert scope.get("sized_velocity_0")[:, 0].tolist() == [0, 1.875, 0]
    assert scope.get("table_velocity_0").read(IDS)[:, 0].tolist() == [1.875, 0, 0, 1, 1]
    assert scope.get("table").bookkeeping.numbers["clock"] == 4
    (newest := max(folder.glob("checkpoint-*.json"))).unlink()
    earlier = Checkpoint(folder, int(newest.stem.rpartition("-")[2]) - 1)
    assert fluid.io.load_checkpoint(folder, fluid.Scope()) == earlier.record.step == 3
    # Which operators a layer emits is no part of the format.
    monkeypatch.setattr(fingerprints, "of_programs", lambda *_: earlier.record.program)
    result, scope = train(folder)
    assert result.losses == [0, -6, -15, -25.5]
    assert_trained(scope.get)


@versions(encoding.VERSION)
def test_a_ready_model_gives_the_scores_that_it_gave(version):
    model = fluid.load_model(STORED / f"ready-{version}")
    kinds = [(column.kind, column.whole) for column in model.encoding.columns]
    assert kinds[:5] == [
        ("numeric", False),
        ("numeric", True),
        ("categorical", False),
        ("categorical", True),
        ("list", False),
    ]
    scores = json.loads((STORED / f"ready-{version}-scores.json").read_text())
    assert np.ptp(scores) > 0.1
    np.testing.assert_allclose(model.predict(ROWS), scores, rtol=1e-5)


def write_program(path):
    """Each run fetches 4 * mean(x @ w), with the doubling in a loop, and then moves w by SGD."""
    main = fluid.Program()
    with fluid.program_guard(main, fluid.Program()), fluid.unique_name.guard():
        out = layers.fc(fluid.data("x", [None, 2]), 1, param_attr="w", bias_attr=False)
        _, out = layers.while_loop(lambda i, _: i < 2, lambda i, y: [i + 1, y * 2], [layers.zeros([1], "int64"), out])
        loss = layers.assign(layers.mean(out), main.global_block().create_var(name="loss", dtype="float32"))
        fluid.optimizer.SGD(fluid.data("rate", [1])).minimize(loss)
    path.write_bytes(serialize.serialize(without_origins(main.ir)))


@versions(serialize.FORMAT)
def test_a_program_parses_and_trains(version):
    program, scope = fluid.Program.parse_from_string((STORED / f"program-{version}.pb").read_bytes()), fluid.Scope()
    assert [(parameter.name, parameter.shape) for parameter in program.all_parameters()] == [("w", (2, 1))]
    scope.put("w", np.ones((2, 1), "float32"))
    feed = {"x": np.array([[1, 2], [3, 4]], "float32"), "rate": np.array([0.125], "float32")}
    assert fluid.Executor().run(program, feed, ["loss"], scope=scope)[0].tolist() == [20]
    assert scope.get("w").tolist() == [[0], [-0.5]]


@pytest.mark.parametrize("part", ["manifest", "encoding", "program"])
def test_a_model_with_a_newer_part_asks_for_an_upgrade(part, tmp_path):
    stored = store.Stored(STORED / "ready-1")
    attachments = {name: stored.attachment(name) for name in stored.attachments}
    if part == "encoding":
        attachments[part] = json.dumps({"version": encoding.VERSION + 1}).encode()
    if part == "program":
        message = serialize.parse_message(attachments[part])
        message.format = serialize.FORMAT + 1
        attachments[part] = message.SerializeToString()
    store.save(tmp_path, {}, attachments)
    if part == "manifest":
        (tmp_path / MANIFEST).write_text(json.dumps({"format": "psfluid", "version": VERSION + 1}))
    result = psfluid("predict", tmp_path, "rows.csv")
    assert result.exit_code == 1 and "and this psfluid reads up to" in result.stderr and "upgrade it" in result.stderr


def write_checkpoints(folder):
    _, trained = train(folder, checkpoint_steps=1)
    (folder / "psfluid.lock").unlink()
    values = {name: trained.get(name) for name in ("bias", "sized", "table")}
    store.save(STORED / f"model-{VERSION}", values, {"note": b"kept"})


def write_ready_model(folder):
    rows = (
        f"{n % 3 * 6.125},{n % 2 * 7},{'ab'[n % 2]},{n % 3 + 1},{['x|y', 'y|z'][n % 5 > 2]},{int(n % 6 < 2)}"
        for n in range(600)
    )
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "rows.csv")).write_text("\n".join([",".join([*ROWS, "click"]), *rows]))
        model = train_model(file, Path(scratch, "model"), Settings(model="fm", local=True, epochs=3)).model
        model.save(folder)
        folder.with_name(f"{folder.name}-scores.json").write_text(json.dumps(model.predict(ROWS).tolist()) + "\n")


if __name__ == "__main__":
    for name, write in {
        f"checkpoints-{VERSION}": write_checkpoints,
        f"ready-{encoding.VERSION}": write_ready_model,
        f"program-{serialize.FORMAT}.pb": write_program,
    }.items():
        if not (STORED / name).exists():
            write(STORED / name)
