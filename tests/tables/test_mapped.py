import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from psfluid.tables.mapped import MappedChunk, MappedTable

LOWEST, HIGHEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


def rows_of(ids, dim=3, dtype="float32"):
    return (ids[:, None] % 97 + np.arange(1, dim + 1)).astype(dtype)


def table_of(pieces, dim=3, dtype="float32"):
    """Return a table and the list of the chunks that it has opened."""
    opened = []

    def chunk(index, ids):
        return MappedChunk(int(ids[0]), lambda: opened.append(index) or (ids.copy(), rows_of(ids, dim, dtype)))

    return MappedTable(dim, np.dtype(dtype), None, [chunk(*piece) for piece in enumerate(pieces)]), opened


@pytest.mark.parametrize("seed", range(20))
def test_stored_ids_read_as_their_rows_and_all_others_as_zeros(seed):
    rng = np.random.default_rng(seed)
    dim, dtype = int(rng.integers(1, 20)), rng.choice(["float16", "float32", "float64", "int8"])
    edges = [LOWEST, LOWEST + 1, -1, 0, HIGHEST - 1, HIGHEST]
    candidates = np.unique(np.concatenate([edges, rng.integers(LOWEST, HIGHEST, 100), np.arange(100)]))
    stored = candidates[rng.random(len(candidates)) < 0.5]
    table, _ = table_of(np.array_split(stored, rng.integers(1, 40)), dim, dtype)
    ids = np.concatenate([candidates, rng.choice(candidates, 500)])
    expected = np.where(np.isin(ids, stored)[:, None], rows_of(ids, dim, dtype), 0)
    np.testing.assert_array_equal(table.read(ids), expected, strict=True)
    np.testing.assert_array_equal(np.concatenate([ids for ids, _ in table.chunks()]), stored)


def test_no_chunks_and_no_ids():
    np.testing.assert_array_equal(table_of([])[0].read(np.array([5])), [[0, 0, 0]])
    assert table_of([np.arange(3)])[0].read(np.array([], np.int64)).shape == (0, 3)


def test_only_touched_chunks_are_opened_and_only_once():
    table, opened = table_of(np.split(np.arange(1000), 100))
    assert opened == []
    for _ in range(2):
        table.read(np.array([995, 10, 19, 995]))
    assert sorted(opened) == [1, 99]


def test_a_chunk_that_fails_to_open_fails_every_time():
    def fail():
        raise ValueError("damaged")

    table = MappedTable(3, np.dtype("float32"), None, [MappedChunk(0, fail)])
    for _ in range(2):
        with pytest.raises(ValueError, match="damaged"):
            table.read(np.array([0]))


def test_threads_share_a_table():
    table, _ = table_of(np.split(np.arange(20_000), 500))
    batches = np.random.default_rng(0).integers(0, 20_000, (16, 2000))
    with ThreadPoolExecutor(4) as pool:
        for ids, rows in zip(batches, pool.map(table.read, batches), strict=True):
            np.testing.assert_array_equal(rows, rows_of(ids))


def test_a_copy_outlives_its_original():
    ids = np.arange(10)
    table, opened = table_of([ids])
    table.read(ids)
    twin = copy.deepcopy(table)
    del table
    gc.collect()
    np.testing.assert_array_equal(twin.read(ids), rows_of(ids))
    assert opened == [0, 0]
