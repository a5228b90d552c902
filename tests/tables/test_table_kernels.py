"""The index, gathering and summing rows, and initial values."""

import numpy as np
import pytest

from psfluid.ir.tensors import SelectedRows
from psfluid.ir.types import FLOAT32
from psfluid.kernels.index import IdSet, lean_bucket_count
from psfluid.kernels.random import Distribution
from psfluid.kernels.rows import add_rows, densified, merged, take_rows
from psfluid.tables.slots import INDEX_BYTES, Slots


@pytest.mark.parametrize("seed", range(20))
def test_slots_do_what_a_dict_does(seed):
    rng, slots, model = np.random.default_rng(seed), Slots(np.dtype("int64"), 1), {}
    pool = np.r_[0, -1, 2**63 - 1, -(2**63), rng.integers(-(2**63), 2**63, 3 + seed * seed)]
    for turn in range(200):
        ids = rng.choice(pool, rng.integers(len(pool) // 2))
        if rng.random() < 0.6:
            at = slots.place(ids)
            slots.values[at] = turn
            model |= dict.fromkeys(ids.tolist(), turn)
        else:
            slots.remove(slots.find(np.array([id for id in ids.tolist() if model.pop(id, -1) >= 0])))
        at = slots.find(pool)
        assert sorted(at[at >= 0]) == list(range(slots.size))
        assert dict(zip(pool[at >= 0].tolist(), slots.values[at[at >= 0], 0].tolist(), strict=True)) == model


def test_the_index_is_never_over_half_full_nor_over_its_bytes():
    for slots in (*range(1, 3000), *(n * 2**k + d for k in range(10, 29) for n in (2, 3) for d in (-1, 0, 1))):
        assert 2 * slots < lean_bucket_count(slots) <= slots * INDEX_BYTES // 4


@pytest.mark.parametrize("count", [0, 1, 30, 5000])
def test_distinct_ids_come_in_order_of_appearance(count):
    ids = np.random.default_rng(count).integers(-200, 200, count) << 55
    found = IdSet(ids)
    assert found.ids.tolist() == list(dict.fromkeys(ids.tolist()))
    assert found.ids[found.inverse].tolist() == ids.tolist()
    assert found.find(np.r_[ids, 1]).tolist() == [*found.inverse, -1]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int64"])
@pytest.mark.parametrize("view", [np.s_[:], np.s_[:, 2:5], np.s_[::2], np.s_[::-1], np.s_[:, ::2], np.s_[:0, 1:]])
def test_taking_rows_of_any_view(dtype, view):
    matrix = np.arange(240).reshape(40, 6).astype(dtype)[view]
    rows = np.random.default_rng(0).integers(-1, len(matrix), 50)
    padded = np.vstack([matrix, np.zeros((1, matrix.shape[1]), dtype)])
    np.testing.assert_array_equal(take_rows(matrix, rows), padded[rows], strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("count", [0, 100])
def test_summing_rows(dtype, count):
    rng = np.random.default_rng(0)
    rows, values = rng.integers(0, 9, count), rng.integers(-4, 5, (count, 3)).astype(dtype)
    want = np.eye(9, dtype=dtype)[rows].T @ values
    np.testing.assert_array_equal(add_rows(np.ones((9, 3), dtype), rows, values, 0.5), 1 + want / 2, strict=True)
    once = merged(SelectedRows(rows, values, 9))
    assert sorted(once.rows) == sorted(set(rows))
    np.testing.assert_array_equal(densified(once), want, strict=True)


@pytest.mark.parametrize(
    ("law", "mean", "deviation", "reach"),
    [("uniform", 0.5, 12**-0.5, 0.5), ("normal", 0, 1, 7), ("truncated_normal", 0, 0.8796, 2)],
)
def test_initial_values_follow_their_law_and_depend_only_on_key_and_id(law, mean, deviation, reach):
    ids = np.arange(-20_000, 20_000) << 32
    rows = Distribution(law, 3, 2, key=1).rows(ids, 4, FLOAT32)
    z = (rows - 3) / 2
    np.testing.assert_allclose([z.mean(), z.std()], [mean, deviation], atol=0.01)
    assert np.abs(z - mean).max() <= reach
    other = Distribution(law, 3, 2, key=2).rows(ids, 4, FLOAT32)
    correlations = np.corrcoef(np.hstack([rows, np.roll(rows, 1, 0), other]).T)
    assert np.abs(correlations - np.eye(12)).max() < 0.025
    np.testing.assert_array_equal(Distribution(law, 3, 2, key=1).rows(ids[::-7], 4, FLOAT32), rows[::-7])
