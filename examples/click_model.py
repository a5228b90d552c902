"""A click model with a hash table of embeddings, on two trainers and a parameter server."""

import argparse
import tempfile
from pathlib import Path

import psfluid as fluid
from psfluid import layers
from psfluid.data.generate import generate_click_log
from psfluid.data.inference import infer_encoding
from psfluid.data.source import FileSource


def read(folder: Path) -> tuple[FileSource, FileSource]:
    """Training and test rows in Criteo's format, which the trainers read for themselves."""
    encoding = infer_encoding(folder / "train.tsv.gz")
    train, test = (FileSource(folder / name, encoding, batch_size=128) for name in ("train.tsv.gz", "test.tsv.gz"))
    return train, test


def generate(folder: Path) -> tuple[FileSource, FileSource]:
    """Two samples of one made-up click log."""
    generate_click_log(folder / "train.tsv.gz", rows=20_000, seed=1)
    generate_click_log(folder / "test.tsv.gz", rows=4_000, seed=2)
    return read(folder)


def fit(train: FileSource, test: FileSource) -> float:
    """Train, and return the AUC on `test`."""
    fluid.default_startup_program().random_seed = 1
    ids = fluid.data("ids", [None, 39], "int64")
    dense = fluid.data("dense", [None, 13])
    label = fluid.data("label", [None, 1])
    vectors = fluid.embedding(ids, size=[None, 16], is_sparse=True)  # None rows: a hash table over all 64-bit ids
    logit = layers.fc(layers.fc([vectors, dense], 64, act="relu"), 1)
    loss = layers.mean(layers.sigmoid_cross_entropy_with_logits(logit, label))
    auc = fluid.evaluation.auc(layers.sigmoid(logit), label)
    fluid.optimizer.Adam(0.003).minimize(loss)

    result = fluid.train(loss, train, trainers=2, pservers=1, eval_data=test, metrics={"auc": auc})
    print(result)
    return result.metrics["auc"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="holds train.tsv.gz and test.tsv.gz")
    folder = parser.parse_args().folder
    print(f"Reading {folder}" if folder else "No folder given: using generated data")
    with tempfile.TemporaryDirectory() as scratch:
        train, test = read(folder) if folder else generate(Path(scratch))
        print(f"test AUC: {fit(train, test):.4f}")
