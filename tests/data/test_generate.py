import gzip

import numpy as np

from psfluid.data.generate import generate_click_log
from psfluid.data.inference import infer_encoding
from psfluid.data.metrics import auc
from psfluid.data.source import stream


def test_a_seed_gives_one_log(tmp_path):
    for name, seed in {"a": 1, "a.gz": 1, "b": 2}.items():
        generate_click_log(tmp_path / name, 500, seed)
    text = (tmp_path / "a").read_bytes()
    assert text == gzip.decompress((tmp_path / "a.gz").read_bytes()) != (tmp_path / "b").read_bytes()
    assert text.count(b"\n") == 500
    assert b"\t\t" in text


def test_what_one_seed_teaches_holds_for_another(tmp_path):
    generate_click_log(tmp_path / "train", 100_000, 1)
    generate_click_log(tmp_path / "test", 20_000, 2)
    train, test = stream([tmp_path / "train", tmp_path / "test"], infer_encoding(tmp_path / "train"), 100_000)
    known, slots = np.unique(np.vstack([train["ids"], test["ids"]]), return_inverse=True)
    rate = train["label"].mean()
    seen = np.bincount(slots[:100_000].ravel(), minlength=len(known))
    surplus = np.bincount(slots[:100_000].ravel(), np.repeat(train["label"] - rate, 39), len(known))
    assert 0.15 < rate < 0.3
    assert np.median(seen[seen > 0]) == 1 and seen.max() > 30_000  # a long tail and a heavy head
    assert 0.75 < auc((surplus / (seen + 100))[slots[100_000:]].sum(axis=1), test["label"]) < 0.8
