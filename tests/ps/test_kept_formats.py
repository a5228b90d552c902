"""A model and a checkpoint of each format version stay in stored/, and must always load.

`python tests/ps/test_kept_formats.py` writes those of a new version. Those that are there are never written again.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

import psfluid as fluid
from psfluid.cluster import fingerprints
from psfluid.ps import store
from psfluid.ps.store.checkpoint import Checkpoint
from psfluid.ps.store.manifest import VERSION

STORED = Path(__file__).parent / "stored"
IDS = np.array([-(2**63), 1, 2, 3, 2**63 - 1])
versions = pytest.mark.parametrize("version", range(1, VERSION + 1))


def train(folder, **options):
    """Each step takes 1 from `bias` and from two rows, and the rows of 1 and 2 expire."""
    main, startup, scope = fluid.Program(), fluid.Program(), fluid.Scope()
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        ids, zero = fluid.data("ids", [None, 1], "int64"), fluid.initializer.Constant(0.0)
        rows = fluid.embedding(ids, [None, 2], param_attr=fluid.ParamAttr("table", zero), expire_after=2)
        bias = fluid.layers.create_parameter([2], "float32", "bias", default_initializer=zero)
        loss = fluid.layers.reduce_sum(rows) + fluid.layers.reduce_sum(bias)
        fluid.optimizer.SGD(1.0).minimize(loss)

    def data(rank, trainers, epoch):
        return ({"ids": IDS[[[0], [step]]]} for step in range(1, 5))

    return fluid.train(loss, data, scope=scope, trainers=1, local=True, checkpoint_dir=folder, **options), scope


def assert_trained(value_of):
    assert value_of("bias").tolist() == [-4, -4]
    assert value_of("table").read(IDS)[:, 0].tolist() == [-4, 0, 0, -1, -1]


@versions
def test_a_model_loads(version):
    stored = store.Stored(STORED / f"model-{version}")
    stored.verify()
    assert_trained(stored.load)
    assert stored.attachment("note") == b"kept"


@versions
def test_a_checkpoint_loads_and_resumes(version, tmp_path, monkeypatch):
    folder = shutil.copytree(STORED / f"checkpoints-{version}", tmp_path / "run")
    scope = fluid.Scope()
    assert fluid.io.load_checkpoint(folder, scope) == 4
    assert_trained(scope.get)
    assert scope.get("table").bookkeeping.numbers["clock"] == 4
    max(folder.glob("checkpoint-*.json")).unlink()
    assert fluid.io.load_checkpoint(folder, fluid.Scope()) == 3
    # Which operators a layer emits is no part of the format.
    monkeypatch.setattr(fingerprints, "of_programs", lambda *_: Checkpoint(folder, 3).record.program)
    result, scope = train(folder)
    assert result.losses == [0, -4, -8, -12]
    assert_trained(scope.get)


if __name__ == "__main__":
    (checkpoints := STORED / f"checkpoints-{VERSION}").mkdir()
    _, trained = train(checkpoints, pservers=2, checkpoint_steps=1)
    (checkpoints / "psfluid.lock").unlink()
    store.save(STORED / f"model-{VERSION}", {name: trained.get(name) for name in ("bias", "table")}, {"note": b"kept"})
