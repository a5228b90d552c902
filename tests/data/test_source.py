import gzip
import itertools
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from psfluid.data import source as source_module
from psfluid.data.encoding import Column, Encoding
from psfluid.data.source import FileSource, SortedDataWarning, stream

ENCODING = Encoding((Column("label", "label"), Column("I1", "numeric")))


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(source_module, "WINDOW_ROWS", 1500)


@pytest.fixture
def files(tmp_path):
    """Files whose rows carry their own numbers, from {name: rows}."""

    def files(sizes):
        numbers = itertools.count()
        for name, rows in sizes.items():
            values = list(itertools.islice(numbers, rows))
            save(tmp_path / name, [1] * rows, values)
        return [tmp_path / name for name in sizes]

    return files


def save(path, labels, values):
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"label": labels, "I1": values}), path, row_group_size=1700)
    else:
        text = "".join(f"{label}\t{value}" + "\t" * 38 + "\n" for label, value in zip(labels, values, strict=True))
        path.write_bytes(gzip.compress(text.encode(), 1) if path.suffix == ".gz" else text.encode())
    return path


def numbers(batches):
    return [round(n) for batch in batches for n in np.expm1(4 * batch["dense"][:, 0].astype(float)).tolist()]


def shares(source, trainers, epoch=0, position=None):
    return [numbers(source(rank, trainers, epoch, position)) for rank in range(trainers)]


def joined(parts):
    return sorted(itertools.chain(*parts))


MIXED = {"a": 1000, "e.parquet": 2000, "b.gz": 2500, "c": 1, "d.gz": 700}


@pytest.mark.parametrize(
    "sizes", [{"a": 1}, {"a": 100}, {"a.gz": 100}, {"a.gz": 33_000}, {"a.parquet": 9000}, MIXED], ids=str
)
@pytest.mark.parametrize("shuffle", [True, False])
def test_every_row_comes_once_and_shares_are_even(files, sizes, shuffle):
    source = pickle.loads(pickle.dumps(FileSource(files(sizes), ENCODING, 64, shuffle)))
    assert source.rows == sum(sizes.values())
    for trainers in (1, 2, 7):
        parts = shares(source, trainers, epoch=trainers)
        assert joined(parts) == list(range(source.rows))
        assert np.ptp([len(part) for part in parts]) <= max(1, source.rows / 50)


def test_only_the_last_batch_is_short(files):
    batches = list(FileSource(files(MIXED), ENCODING, 1000)(0, 1, 0))
    assert [len(batch["ids"]) for batch in batches] == [1000] * 6 + [201]


def test_unshuffled_rows_come_in_file_order(files):
    paths = files(MIXED)
    assert shares(FileSource(paths, ENCODING, 64, shuffle=False), 1) == [list(range(6201))]
    assert numbers(stream(paths, ENCODING, 64)) == list(range(6201))


@pytest.mark.parametrize("name", ["a", "a.gz"])
def test_the_order_depends_on_seed_and_epoch_alone(files, name):
    paths = files({name: 5000})

    def order(seed, epoch, batch_size=64):
        return numbers(FileSource(paths, ENCODING, batch_size, seed=seed)(0, 1, epoch))

    assert order(1, 0) == order(1, 0, batch_size=999)
    assert order(1, 0) != order(1, 1) != order(2, 0) != order(1, 0)
    assert np.median(np.abs(np.diff(order(1, 0)))) > 200


def test_a_plain_file_is_shuffled_beyond_the_window(files):
    [order] = shares(FileSource(files({"a": 9000}), ENCODING, 64), 1)
    assert abs(np.corrcoef(order, range(9000))[0, 1]) < 0.2


def test_a_trainer_inflates_only_the_gzip_files_of_its_share_and_those_once(files, monkeypatch):
    source = FileSource(files({f"{name}.gz": 2048 for name in "abcd"}), ENCODING, 64)
    opened, inflate = [], pa.CompressedInputStream
    monkeypatch.setattr(pa, "CompressedInputStream", lambda *args: opened.append(args) or inflate(*args))
    list(source(1, 2, 3))
    assert len(opened) == 2


@pytest.mark.parametrize("shuffle", [True, False])
@pytest.mark.parametrize("taken", [(0, 0), (640, 64), (1600, 10_000)])
def test_a_position_resumes_with_any_number_of_trainers(files, shuffle, taken):
    source, _ = FileSource(files(MIXED), ENCODING, 64, shuffle).hold_out(0.1)
    rest = [part[rows:] for part, rows in zip(shares(source, 2, 5), taken, strict=True)]
    position = source.position(5, taken)
    assert shares(source, 2, 5, position) == rest
    three = shares(source, 3, 5, position)
    assert joined(three) == joined(rest)
    assert shares(source, 3, 5, source.position(5, [100] * 3, position)) == [part[100:] for part in three]


def test_held_out_rows_depend_on_the_seed_alone(files):
    paths = files(MIXED)
    rest, held = FileSource(paths, ENCODING, 64).hold_out(0.1)
    [rows] = shares(held, 1)
    assert len(rows) == held.rows == 6201 - rest.rows == pytest.approx(620, abs=80)
    assert joined([rows, *shares(rest, 3, 2)]) == list(range(6201))
    assert joined(shares(FileSource(paths, ENCODING, 7).hold_out(0.1)[1], 4, 9)) == rows
    assert shares(FileSource(paths, ENCODING, 64, seed=2).hold_out(0.1)[1], 1) != [rows]


def test_a_source_works_from_another_folder(files, tmp_path, monkeypatch):
    files({"a": 10})
    monkeypatch.chdir(tmp_path)
    source = FileSource("a", ENCODING, 4)
    monkeypatch.chdir(tmp_path.parent)
    assert joined(shares(source, 1)) == list(range(10))


def test_bad_arguments_are_refused(files):
    paths = files({"a": 10})
    source = FileSource(paths, ENCODING, 4)
    for cause, call in {
        "no files": lambda: FileSource([], ENCODING, 4),
        "batch_size": lambda: stream(paths, ENCODING, 0),
        "no rank 2": lambda: source(2, 2, 0),
        "between 0 and 1": lambda: source.hold_out(1),
        "another source": lambda: source(0, 1, 0, np.zeros(3, int)),
    }.items():
        with pytest.raises(ValueError, match=cause):
            call()


def test_a_plain_file_sorted_by_label_comes_well_mixed(tmp_path):
    source = FileSource(save(tmp_path / "a", [0] * 15_000 + [1] * 5000, range(20_000)), ENCODING, 500)
    for rank, epoch in itertools.product(range(2), range(3)):
        rates = [batch["label"].mean() for batch in source(rank, 2, epoch) if len(batch["label"]) == 500]
        assert 0.1 < min(rates) <= max(rates) < 0.4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["a.gz", "a.parquet"])
def test_a_sorted_file_that_cannot_seek_is_reported(tmp_path, name):
    labels = np.repeat([0, 1], [9000, 1000])
    with pytest.warns(SortedDataWarning, match="sorted by label"):
        FileSource(save(tmp_path / name, labels, range(10_000)), ENCODING, 64)
    FileSource(save(tmp_path / name, np.random.default_rng(0).permutation(labels), range(10_000)), ENCODING, 64)
    small = FileSource(save(tmp_path / name, labels[::10], range(1000)), ENCODING, 500)
    assert [batch["label"].mean() for rank in (0, 1) for batch in small(rank, 2, 0)] == pytest.approx(
        [0.1] * 2, abs=0.03
    )


@pytest.mark.parametrize("name", ["a", "a.gz", "a.parquet"])
def test_skipped_rows_are_counted_and_keep_positions_exact(tmp_path, name):
    bad = np.random.default_rng(0).random(5000) < 0.03
    path = save(tmp_path / name, np.where(bad, 7, 1), range(5000))
    source = pickle.loads(pickle.dumps(FileSource(path, ENCODING, 64, skip_bad_rows=True)))
    assert (source.skipped, source.rows) == (bad.sum(), 5000 - bad.sum())
    assert (source.first_skipped.line or source.first_skipped.row) == bad.argmax() + 1
    rest, held = source.hold_out(0.2)
    parts = shares(rest, 2)
    assert joined([*parts, *shares(held, 1)]) == np.flatnonzero(~bad).tolist()
    assert shares(rest, 2, 0, rest.position(0, [640, 1280])) == [parts[0][640:], parts[1][1280:]]
    [feed] = stream(path, ENCODING, 10**6, skip_bad_rows=True)
    np.testing.assert_array_equal(feed["skipped"], bad)
    assert numbers([feed]) == list(range(5000))


def test_the_fingerprint_covers_the_last_byte(tmp_path):
    prints = {
        FileSource(save(tmp_path / "a", [1] * 4999 + [last], range(5000)), ENCODING, 8).fingerprint for last in (0, 1)
    }
    assert len(prints) == 2


def test_the_fingerprint_follows_files_and_settings_but_not_their_folder(tmp_path):
    path = save(tmp_path / "a", [1] * 50, range(50))
    source = FileSource(path, ENCODING, 8)
    moved = tmp_path / "moved"
    moved.mkdir()
    assert FileSource(save(moved / "a", [1] * 50, range(50)), ENCODING, 8).fingerprint == source.fingerprint
    others = [FileSource(path, ENCODING, 9), FileSource(path, ENCODING, 8, seed=2), *source.hold_out(0.5)]
    others += [FileSource(path, ENCODING.features, 8), FileSource(save(path, [0] * 50, range(50)), ENCODING, 8)]
    assert len({one.fingerprint for one in [source, *others]}) == 7
