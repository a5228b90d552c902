"""On real click logs, no mode costs quality."""

import pytest

import psfluid as fluid
from psfluid.data.inference import infer_encoding
from psfluid.data.source import FileSource
from psfluid.ps.job import MODES

layers = fluid.layers


@pytest.mark.parametrize("local", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_every_mode_ends_within_half_a_point_of_syncs_auc(shared, local):
    folder = shared / "data" / "criteo"
    encoding = infer_encoding(folder / "train.tsv.gz")
    train, test = (
        FileSource(folder / f"{part}.tsv.gz", encoding, batch_size=128, seed=1) for part in ("train", "test")
    )
    feeds = {name: fluid.data(name, type.shape, type.dtype) for name, type in encoding.feeds.items()}
    wide = layers.reduce_sum(fluid.embedding(feeds["ids"], [None, 1]), 1)
    deep = layers.fc([fluid.embedding(feeds["ids"], [None, 4]), feeds["dense"]], 16, act="relu")
    logit = wide + layers.fc(deep, 1)
    loss = layers.mean(layers.sigmoid_cross_entropy_with_logits(logit, feeds["label"]))
    fluid.optimizer.Adagrad(0.03).minimize(loss)
    fluid.default_startup_program().random_seed = 1

    options = {"eval_data": test, "metrics": {"auc": fluid.evaluation.auc(logit, feeds["label"])}, "local": local}
    auc = {
        mode: fluid.train(loss, train, scope=fluid.Scope(), mode=mode, pservers=2, **options).metrics["auc"]
        for mode in MODES
    }
    print(auc)  # for `pytest -rP`
    assert auc["sync"] > 0.75
    assert auc == pytest.approx(dict.fromkeys(MODES, auc["sync"]), abs=0.005)
