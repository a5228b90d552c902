import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
import tracemalloc
from itertools import count

import numpy as np
import psutil
import pyarrow.ipc
import pytest

from psfluid.ps.store import Stored, StoreError, check_writable, save
from psfluid.ps.store.manifest import DTYPES, MANIFEST
from psfluid.tables.table import Table

LOWEST, HIGHEST = np.iinfo(np.int64).min, np.iinfo(np.int64).max


class ListedTable(Table):
    """Gives its rows in the order listed, `piece` at a time."""

    def __init__(self, ids, rows, height=None, piece=7):
        self.ids, self.rows, self.piece = np.asarray(ids), rows, piece
        self.dim, self.dtype, self.height = rows.shape[1], rows.dtype, height

    def read(self, ids):
        raise AssertionError("saving needs only chunks()")

    def chunks(self):
        for start in range(0, len(self.ids), self.piece):
            yield self.ids[start : start + self.piece], self.rows[start : start + self.piece]


def save_model(directory, mark, **options):
    table = ListedTable([9, -4, 2, 7], np.arange(8.0).reshape(4, 2) + mark)
    save(directory, {"w": np.arange(9.0) + mark, "t": table}, {"program": b"v%d" % mark}, chunk_bytes=48, **options)


def mark_of(directory):
    """Read all of a model made by save_model, and say which one it is."""
    stored = Stored(directory)
    mark = int(stored.attachment("program")[1:])
    np.testing.assert_array_equal(stored.load("w"), np.arange(9.0) + mark)
    np.testing.assert_array_equal(stored.load("t").read(np.array([9, -4, 2, 7])).ravel(), np.arange(8.0) + mark)
    return mark


def files_in(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def edit_manifest(directory, edit):
    """Change the contents and mend the checksum, as a faulty writer would."""
    document = json.loads((directory / MANIFEST).read_bytes())
    edit(document["contents"])
    text = json.dumps(document["contents"], sort_keys=True, separators=(",", ":"))
    (directory / MANIFEST).write_text(json.dumps({**document, "sha256": hashlib.sha256(text.encode()).hexdigest()}))


@pytest.mark.parametrize("seed", range(24))
def test_round_trip(tmp_path, seed):
    rng = np.random.default_rng(seed)
    dtype = list(DTYPES.values())[seed % len(DTYPES)]

    def noise(*shape):
        values = rng.integers(0, 2 if dtype == np.bool_ else 256, (*shape, dtype.itemsize), np.uint8)
        return values.view(dtype).reshape(shape)

    dense = noise(*rng.integers(1, 7, 3))
    tensors = {"../w@GRAD": dense, "/é\n": dense.T, "": dense[::2, ::-1], "scalar": noise(), "empty": noise(0, 3)}
    ids = rng.permutation(np.unique([LOWEST, HIGHEST, 0, *rng.integers(LOWEST, HIGHEST, rng.integers(100))]))
    tables = {
        "hash": ListedTable(ids, noise(len(ids), rng.integers(1, 9)), piece=rng.integers(1, 200)),
        "sized": ListedTable(rng.permutation(40), noise(40, 2), height=40),
        "no rows": ListedTable(ids[:0], noise(0, 4)),
    }
    attachments = {"../program": rng.bytes(100), "nothing": b""}
    save(tmp_path / "a", tensors | tables, attachments, chunk_bytes=int(rng.integers(100, 2000)))
    first = Stored(tmp_path / "a")
    save(tmp_path / "b", {name: first.load(name) for name in first.variables}, attachments)

    for stored in first, Stored(tmp_path / "b"):
        stored.verify()
        assert list(stored.variables) == [*tensors, *tables]
        assert {name: stored.attachment(name) for name in stored.attachments} == attachments
        for name, tensor in tensors.items():
            loaded = stored.load(name)
            assert (loaded.dtype, loaded.shape, loaded.tobytes()) == (dtype, tensor.shape, tensor.tobytes())
            assert loaded.flags.writeable and not stored.variables[name].is_table
        for name, table in tables.items():
            loaded = stored.load(name)
            assert (loaded.height, loaded.dim) == stored.variables[name].shape == (table.height, table.dim)
            assert loaded.read(table.ids).tobytes() == table.rows.tobytes()
            assert sum(len(ids) for ids, _ in loaded.chunks()) == len(table.ids)
        assert not stored.load("hash").read(np.array([1, -1])).any()


@pytest.mark.parametrize("order", ["shuffled", "ascending", "descending", "interleaved"])
def test_a_table_is_saved_in_far_less_memory_than_it_takes(tmp_path, order):
    ascending = np.arange(600_000)
    ids = {
        "shuffled": np.random.default_rng(0).permutation(ascending),
        "ascending": ascending,
        "descending": ascending[::-1],
        "interleaved": ascending.reshape(-1, 30).T.ravel(),
    }[order]
    table = ListedTable(ids, ids[:, None] + np.arange(15), piece=999)
    tracemalloc.start()
    save(tmp_path, {"t": table}, chunk_bytes=2 << 20)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < table.rows.nbytes / 3
    np.testing.assert_array_equal(Stored(tmp_path).load("t").read(ids), table.rows)


@pytest.mark.slow
def test_a_tensor_over_two_gigabytes(tmp_path):
    row = np.arange(25_000, dtype=np.float32)
    save(tmp_path, {"w": np.broadcast_to(row, (25_000, 25_000))})
    loaded = Stored(tmp_path).load("w")
    shutil.rmtree(tmp_path)
    assert loaded.shape == (25_000, 25_000) and (loaded == row).all()


def test_open_chunks_hold_no_file_descriptors(tmp_path):
    ids = np.arange(200)
    save(tmp_path, {"t": ListedTable(ids, ids[:, None])}, chunk_bytes=1)
    before = psutil.Process().num_fds()
    table = Stored(tmp_path).load("t")
    np.testing.assert_array_equal(table.read(ids), ids[:, None])
    assert psutil.Process().num_fds() <= before


def test_chunks_are_plain_arrow_files(tmp_path):
    save(tmp_path, {"t": ListedTable([5, 3], np.array([[1.0, 2.0], [3.0, 4.0]]))})
    (chunk,) = tmp_path.glob("*/*.arrow")
    assert pyarrow.ipc.open_file(chunk).read_all().to_pydict() == {"id": [3, 5], "row": [[3, 4], [1, 2]]}


def test_big_endian_values_and_odd_directory_names(tmp_path):
    directory = tmp_path / os.fsdecode(b"caf\xe9 ~")
    save(directory, {"w": np.arange(3, dtype=">f4"), "t": ListedTable([1], np.array([[7]], ">i4"))})
    assert Stored(directory).load("w").tolist() == [0, 1, 2]
    assert Stored(directory).load("t").read(np.array([1])).tolist() == [[7]]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (np.array([object()]), "cannot save 'x'"),
        ([1.0], "cannot save 'x'"),
        (ListedTable([3, 1, 2, 4, 3], np.ones((5, 1))), "id 3 twice"),
        (ListedTable([0, 5], np.ones((2, 1)), height=5), "ids outside"),
        (ListedTable([0, 1], np.ones((1, 1))), "as rows"),
    ],
)
def test_what_cannot_be_stored_is_refused_and_leaves_nothing(tmp_path, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        save(tmp_path / "new" / "model", {"w": np.ones(3), "x": value}, chunk_bytes=32)
    assert list(tmp_path.iterdir()) == []


def test_every_damaged_file_is_named(tmp_path):
    rng = np.random.default_rng(0)
    save_model(tmp_path, 1)
    for path in files_in(tmp_path):
        whole = path.read_bytes()
        versions = [None, b"", whole[:-1], whole + b"x", rng.bytes(len(whole)), b"[]", b"[" * 100_000]
        for at in rng.choice([at for at, byte in enumerate(whole) if byte not in b" \n"], 60):
            versions.append(whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :])
        for damaged in versions:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            for read in mark_of, lambda directory: Stored(directory).verify():
                with pytest.raises(StoreError, match=re.escape(str(path))):
                    read(tmp_path)
        path.write_bytes(whole)
    assert mark_of(tmp_path) == 1


def test_a_chunk_is_not_read_until_it_is_touched(tmp_path):
    save_model(tmp_path, 0)
    path = tmp_path / Stored(tmp_path).variables["t"].chunks[1].file.path
    path.write_bytes(bytes(path.stat().st_size))
    table = Stored(tmp_path).load("t")
    assert table.read(np.array([-4])).tolist() == [[2, 3]]
    with pytest.raises(StoreError, match=path.name):
        table.read(np.array([9]))


def test_newer_and_foreign_manifests(tmp_path):
    (tmp_path / MANIFEST).write_text('{"format": "psfluid", "version": 2}')
    with pytest.raises(StoreError, match=r"psfluid\.json has format version 2"):
        Stored(tmp_path)
    (tmp_path / MANIFEST).write_text('{"version": 1}')
    with pytest.raises(StoreError, match="not a psfluid manifest"):
        Stored(tmp_path)


@pytest.mark.parametrize(
    "edit",
    [
        lambda w, t: w.update(shape=[10**15]),
        lambda w, t: w.update(dtype="object"),
        lambda w, t: w.update(dtype="int64"),
        lambda w, t: w.pop("chunks"),
        lambda w, t: t.update(shape=[None, 3]),
        lambda w, t: t.update(shape=[5, 2]),
        lambda w, t: t["chunks"].reverse(),
        lambda w, t: t["chunks"][0].update(count=3),
        lambda w, t: t["chunks"][1].update(first_id=8),
        lambda w, t: t["chunks"][1].update(last_id=2**63),
        lambda w, t: t["chunks"][0].update(file=w["chunks"][0]["file"]),
    ],
)
def test_a_manifest_that_contradicts_its_files_is_refused(tmp_path, edit):
    save_model(tmp_path, 1)
    edit_manifest(tmp_path, lambda contents: edit(*contents["variables"].values()))
    with pytest.raises(StoreError, match=re.escape(str(tmp_path))):
        Stored(tmp_path).verify()


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_files_outside_the_directory_are_neither_read_nor_removed(tmp_path, way):
    model, outside = tmp_path / "model", tmp_path / "outside"
    save_model(model, 1)
    (folder,) = model.glob("data-*")
    folder.rename(outside)
    if way == "link":
        folder.symlink_to(outside)
    else:
        path = f"{'../outside' if way == 'relative' else outside}/{next(outside.glob('*.bin')).name}"
        edit_manifest(model, lambda contents: contents["attachments"]["program"].update(path=path))
    with pytest.raises(StoreError, match=r"leads out of|not the name of a stored file"):
        Stored(model).attachment("program")
    before = files_in(outside)
    save_model(model, 2, overwrite=True)
    assert files_in(outside) == before and mark_of(model) == 2


def test_overwriting_removes_the_old_model_and_nothing_else(tmp_path):
    save_model(tmp_path, 1)
    (folder,) = tmp_path.glob("data-*")
    old, table = set(files_in(tmp_path)), Stored(tmp_path).load("t")
    mine = {tmp_path / "manifest.json", folder / "000099.arrow"}
    for path in mine:
        path.write_text("mine")
    with pytest.raises(FileExistsError, match="already holds a saved model"):
        save_model(tmp_path, 2)
    assert set(files_in(tmp_path)) == old | mine
    save_model(tmp_path, 2, overwrite=True)
    assert set(files_in(tmp_path)) & (old | mine) == {tmp_path / MANIFEST, *mine}
    assert mark_of(tmp_path) == 2
    assert table.read(np.array([9])).tolist() == [[1, 2]]


def test_a_model_that_appears_during_a_save_is_not_overwritten(tmp_path):
    class Overtaken(ListedTable):
        def chunks(self):
            save_model(tmp_path, 1)
            return super().chunks()

    with pytest.raises(FileExistsError):
        save(tmp_path, {"t": Overtaken([1], np.ones((1, 1)))})
    assert mark_of(tmp_path) == 1 and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failure_or_a_kill_at_any_step_leaves_a_whole_model(tmp_path, monkeypatch, failure):
    marks = []
    for fatal in count():
        model, killed, steps = tmp_path / f"model{fatal}", tmp_path / f"killed{fatal}", count()
        save_model(model, 1)
        before = sorted(model.rglob("*"))

        def step(steps=steps, fatal=fatal, model=model, killed=killed):
            if next(steps) == fatal:
                monkeypatch.undo()
                shutil.copytree(model, killed)  # what a kill, which cleans nothing up, would leave
                raise failure

        for name in "mkdir", "fsync", "replace":
            call = getattr(os, name)
            monkeypatch.setattr(os, name, lambda *args, call=call, step=step: (step(), call(*args), step()))
        try:
            save_model(model, 2, overwrite=True)
            break
        except type(failure):
            marks.append(mark_of(model))
        assert mark_of(killed) == marks[-1]
        assert marks[-1] == 2 or sorted(model.rglob("*")) == before
        save_model(killed, 3, overwrite=True)
        assert mark_of(killed) == 3
    # The new model takes over at the rename, which only the sync of the directory follows.
    assert marks == [1] * (len(marks) - 3) + [2] * 3 and len(marks) > 15


def test_everything_is_synced_before_the_manifest_names_it(tmp_path, monkeypatch):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("rename"), replace(*paths)))
    save_model(tmp_path / "model", 1)
    assert set(events[:-2]) == {path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")]}
    assert events[-2:] == ["rename", (tmp_path / "model").stat().st_ino]


def test_check_writable(tmp_path, monkeypatch):
    check_writable(tmp_path / "new" / "model")
    assert list(tmp_path.iterdir()) == []
    save_model(tmp_path, 1)
    check_writable(tmp_path, overwrite=True)
    with pytest.raises(FileExistsError):
        check_writable(tmp_path)
    (tmp_path / "link").symlink_to("nowhere")
    for blocked in MANIFEST, f"{MANIFEST}/model", "link":
        with pytest.raises(NotADirectoryError, match="is not a directory"):
            check_writable(tmp_path / blocked, overwrite=True)

    def deny(**_):  # no file mode would stop root
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(tempfile, "TemporaryFile", deny)
    with pytest.raises(PermissionError, match=f"cannot write in {re.escape(str(tmp_path))}: Permission denied"):
        check_writable(tmp_path / "new")
