import gzip
import itertools
import pickle

import numpy as np
import pyarrow as pa
import pytest

from psfluid.data import source as source_module
from psfluid.data.criteo import CriteoReader
from psfluid.data.source import FileSource, stream

READER = CriteoReader()


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(source_module, "WINDOW_ROWS", 1500)


@pytest.fixture
def files(tmp_path):
    """Files whose rows carry their own numbers, from {name: rows}."""

    def files(sizes):
        numbers = itertools.count()
        for name, rows in sizes.items():
            text = "".join(f"1\t{next(numbers)}" + "\t" * 38 + "\n" for _ in range(rows)).encode()
            (tmp_path / name).write_bytes(gzip.compress(text, 1) if name.endswith(".gz") else text)
        return [tmp_path / name for name in sizes]

    return files


def numbers(batches):
    return [round(n) for batch in batches for n in np.expm1(4 * batch["dense"][:, 0].astype(float)).tolist()]


def shares(source, trainers, epoch=0, position=None):
    return [numbers(source(rank, trainers, epoch, position)) for rank in range(trainers)]


def joined(parts):
    return sorted(itertools.chain(*parts))


MIXED = {"a": 3000, "b.gz": 2500, "c": 1, "d.gz": 700}


@pytest.mark.parametrize("sizes", [{"a": 1}, {"a": 100}, {"a.gz": 100}, {"a.gz": 33_000}, MIXED], ids=str)
@pytest.mark.parametrize("shuffle", [True, False])
def test_every_row_comes_once_and_shares_are_even(files, sizes, shuffle):
    source = pickle.loads(pickle.dumps(FileSource(files(sizes), READER, 64, shuffle)))
    assert source.rows == sum(sizes.values())
    for trainers in (1, 2, 7):
        parts = shares(source, trainers, epoch=trainers)
        assert joined(parts) == list(range(source.rows))
        assert np.ptp([len(part) for part in parts]) <= max(1, source.rows / 100)


def test_only_the_last_batch_is_short(files):
    batches = list(FileSource(files(MIXED), READER, 1000)(0, 1, 0))
    assert [len(batch["ids"]) for batch in batches] == [1000] * 6 + [201]


def test_unshuffled_rows_come_in_file_order(files):
    paths = files(MIXED)
    assert shares(FileSource(paths, READER, 64, shuffle=False), 1) == [list(range(6201))]
    assert numbers(stream(paths, READER, 64)) == list(range(6201))


@pytest.mark.parametrize("name", ["a", "a.gz"])
def test_the_order_depends_on_seed_and_epoch_alone(files, name):
    paths = files({name: 5000})

    def order(seed, epoch, batch_size=64):
        return numbers(FileSource(paths, READER, batch_size, seed=seed)(0, 1, epoch))

    assert order(1, 0) == order(1, 0, batch_size=999)
    assert order(1, 0) != order(1, 1) != order(2, 0) != order(1, 0)
    assert np.median(np.abs(np.diff(order(1, 0)))) > 200


def test_a_plain_file_is_shuffled_beyond_the_window(files):
    [order] = shares(FileSource(files({"a": 9000}), READER, 64), 1)
    assert abs(np.corrcoef(order, range(9000))[0, 1]) < 0.2


def test_a_trainer_inflates_each_gzip_file_once(files, monkeypatch):
    source = FileSource(files({"a.gz": 5000, "b.gz": 5000, "c": 900}), READER, 64)
    opened, inflate = [], pa.CompressedInputStream
    monkeypatch.setattr(pa, "CompressedInputStream", lambda *args: opened.append(args) or inflate(*args))
    list(source(1, 2, 3))
    assert len(opened) == 2


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("taken", [(0, 0), (640, 64), (1600, 10_000)])
def test_a_position_resumes_with_any_number_of_trainers(files, shuffle, taken):
    source, _ = FileSource(files(MIXED), READER, 64, shuffle).hold_out(0.1)
    rest = [part[rows:] for part, rows in zip(shares(source, 2, 5), taken, strict=True)]
    position = source.position(5, taken)
    assert shares(source, 2, 5, position) == rest
    three = shares(source, 3, 5, position)
    assert joined(three) == joined(rest)
    assert shares(source, 3, 5, source.position(5, [100] * 3, position)) == [part[100:] for part in three]


def test_held_out_rows_depend_on_the_seed_alone(files):
    paths = files(MIXED)
    rest, held = FileSource(paths, READER, 64).hold_out(0.1)
    [rows] = shares(held, 1)
    assert len(rows) == held.rows == 6201 - rest.rows == pytest.approx(620, abs=80)
    assert joined([rows, *shares(rest, 3, 2)]) == list(range(6201))
    assert joined(shares(FileSource(paths, READER, 7).hold_out(0.1)[1], 4, 9)) == rows
    assert shares(FileSource(paths, READER, 64, seed=2).hold_out(0.1)[1], 1) != [rows]


def test_a_source_works_from_another_folder(files, tmp_path, monkeypatch):
    files({"a": 10})
    monkeypatch.chdir(tmp_path)
    source = FileSource("a", READER, 4)
    monkeypatch.chdir(tmp_path.parent)
    assert joined(shares(source, 1)) == list(range(10))


def test_bad_arguments_are_refused(files):
    paths = files({"a": 10})
    source = FileSource(paths, READER, 4)
    for cause, call in {
        "no files": lambda: FileSource([], READER, 4),
        "batch_size": lambda: stream(paths, READER, 0),
        "no rank 2": lambda: source(2, 2, 0),
        "between 0 and 1": lambda: source.hold_out(1),
        "another source": lambda: source(0, 1, 0, np.zeros(3, int)),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()
