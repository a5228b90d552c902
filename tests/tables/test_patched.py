import numpy as np
import pytest

from psfluid.tables import patched
from psfluid.tables.patched import Patch, PatchedTable


@pytest.mark.parametrize("seed", range(30))
def test_the_last_patch_that_has_an_id_decides(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(patched, "CHUNK_BYTES", int(rng.integers(1, 2000)))
    monkeypatch.setattr(patched, "_SAMPLES_PER_WINDOW", int(rng.integers(1, 9)))
    pool, want, patches = np.r_[-(2**63), 2**63 - 1, rng.integers(-(2**63), 2**63, 60)], {}, []
    for _ in range(rng.integers(12)):
        ids = np.unique(rng.choice(pool, rng.integers(1, 50)))
        rows = None if rng.random() < 0.3 else rng.normal(size=(len(ids), 2))
        patches.append(Patch(int(ids[0]), int(ids[-1]), lambda ids=ids, rows=rows: (ids, rows)))
        want |= dict(zip(ids.tolist(), [None] * len(ids) if rows is None else rows.tolist(), strict=True))
    table, asked = PatchedTable(2, np.dtype("float64"), None, patches), rng.choice(pool, 100)
    assert table.read(asked).tolist() == [want.get(id) or [0, 0] for id in asked.tolist()]
    listed = [pair for ids, rows in table.chunks() for pair in zip(ids.tolist(), rows.tolist(), strict=True)]
    assert listed == sorted((id, row) for id, row in want.items() if row)
