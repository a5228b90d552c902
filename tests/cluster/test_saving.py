"""What is written, when, and what survives a full disk, a kill or damage."""

import errno
import json
import os
import shutil
import signal
from functools import partial
from itertools import count

import numpy as np
import pytest

import psfluid as fluid
from psfluid.cluster import local, saving
from psfluid.ps import store
from psfluid.ps.core import Core
from psfluid.ps.message import ServerError
from psfluid.ps.store import StoreError, folders
from psfluid.ps.store.checkpoint import Checkpoint, survey
from psfluid.tables import patched, table
from support.commands import contents, psfluid
from support.distributed import click_model, state_of
from support.saving import Crash, assert_identical, click_loss, clicks, run, steps_in

ADAGRAD = partial(fluid.optimizer.Adagrad, 0.1)


@pytest.fixture
def cores(monkeypatch):
    """The servers of the latest local job, which write only when they are told to."""
    made = []

    def core(job, index):
        made[index:] = [Core(job, index, threaded=False)]
        return made[index]

    monkeypatch.setattr(local, "Core", core)
    monkeypatch.setattr(local, "POLL_SECONDS", 0)
    return made


def loaded(loss, folder, step=None):
    fluid.io.load_checkpoint(folder, scope := fluid.Scope(), step)
    return state_of(loss.block.program, scope), scope


def records_of(scope):
    books = getattr(scope.get("table"), "bookkeeping", None)
    records = books.records.chunks() if books else ()
    return books and (books.numbers, {id: tuple(row) for chunk in records for id, row in zip(*chunk, strict=True)})


def counting_loss(height, **policy):
    """With momentum 1 and a gradient of 1, a row whose velocity is n is at -n(n + 1)/2, if both are of one moment."""
    ids = fluid.data("ids", [None, 3], "int64")
    zeros = fluid.ParamAttr("table", fluid.initializer.Constant(0.0))
    loss = fluid.layers.reduce_sum(fluid.embedding(ids, [height, 2], is_sparse=True, param_attr=zeros, **policy))
    (fluid.optimizer.Momentum(1.0, 1.0) if height is None else ADAGRAD()).minimize(loss)
    return loss


def distinct_ids(steps, ids=400):
    def source(rank, trainers, epoch):
        rng = np.random.default_rng([rank, epoch])
        return ({"ids": rng.choice(ids, (20, 3), replace=False)} for _ in range(steps))

    return source


@pytest.mark.parametrize(
    ("height", "policy"),
    [(400, {}), (None, {}), (None, {"expire_after": 9}), (None, {"admit_after": 2, "expire_after": 7})],
)
def test_a_base_that_is_written_between_steps_gives_the_state_of_the_next_cut(
    tmp_path, monkeypatch, cores, height, policy
):
    loss, overlaps = counting_loss(height, **policy), []
    monkeypatch.setattr(table, "CHUNK_BYTES", 600)
    monkeypatch.setattr(patched, "_SAMPLES_PER_WINDOW", 2)
    monkeypatch.setattr(saving, "MOST_CUTS", 1)
    monkeypatch.setattr(saving.Saving, "cut", lambda *args, cut=saving.Saving.cut: (cut(*args), args[0].wait()))

    def write_a_little(_):
        overlaps.extend(core.saver.advance() for core in cores)

    options = {"local": True, "pservers": 2, "trainers": 1}
    saves = {"checkpoint_dir": tmp_path, "checkpoint_steps": 12, "progress": write_a_little}
    fluid.train(loss, distinct_ids(36), scope=fluid.Scope(), **options, **saves)
    assert sum(overlaps) > 10
    for step in 24, 36:
        fluid.train(loss, distinct_ids(step), scope=(want := fluid.Scope()), **options)
        state, scope = loaded(loss, tmp_path, step)
        np.testing.assert_equal(state, state_of(loss.block.program, want))
        assert records_of(scope) == records_of(want)
    longer = {"epochs": 2, **options}
    assert_identical(
        run(loss, distinct_ids(36), checkpoint_dir=tmp_path, **longer), run(loss, distinct_ids(36), **longer)
    )


@pytest.mark.parametrize("height", [400, None])
@pytest.mark.parametrize(("pieces_a_step", "trainers"), [(0, 1), (2, 1), (2, 2)])
def test_a_cut_that_is_written_between_steps_has_the_rows_of_its_own_step(
    tmp_path, monkeypatch, cores, height, pieces_a_step, trainers
):
    loss, overlaps = counting_loss(height), []
    monkeypatch.setattr(table, "CHUNK_BYTES", 400)
    monkeypatch.setattr("psfluid.ps.store.archive.KEEP", 100)

    def write_a_little(_):
        overlaps.extend(len(core.shard.changes.snapshots) > 0 for core in cores)
        for core in cores * pieces_a_step:
            core.saver.advance()

    options = {"local": True, "pservers": 2, "trainers": trainers}
    run(loss, distinct_ids(15), checkpoint_dir=tmp_path, checkpoint_steps=5, progress=write_a_little, **options)
    assert sum(overlaps) > 5 and not any(core.shard.changes.snapshots for core in cores)
    for step in 5, 10, 15:
        np.testing.assert_equal(loaded(loss, tmp_path, step)[0], run(loss, distinct_ids(step), **options)[1])


@pytest.mark.parametrize("on_ray", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_rows_and_their_optimizer_state_are_of_one_moment_in_async_mode(tmp_path, monkeypatch, on_ray):
    loss = counting_loss(None)
    monkeypatch.setattr(table, "CHUNK_BYTES", 2000)
    monkeypatch.setattr("psfluid.ps.store.archive.KEEP", 100)
    options = {"mode": "async", "pservers": 2, "local": not on_ray}
    _, state = run(loss, distinct_ids(30), checkpoint_dir=tmp_path, checkpoint_steps=10, **options)
    assert len(steps_in(tmp_path)) >= 5
    for step in steps_in(tmp_path):
        saved = loaded(loss, tmp_path, step)[0]
        velocity = saved["table_velocity_0"]
        np.testing.assert_array_equal(saved["table"], -velocity * (velocity + 1) / 2)
        assert velocity[:, 0].sum() == 60 * step
    np.testing.assert_equal(loaded(loss, tmp_path)[0], state)


@pytest.mark.parametrize(
    ("optimizer", "is_lazy"),
    [
        (ADAGRAD, True),
        (partial(fluid.optimizer.RowwiseAdagrad, 0.1), True),
        (partial(fluid.optimizer.Adam, lazy_mode=True), True),
        (fluid.optimizer.Adam, False),
    ],
)
def test_a_cut_writes_only_the_rows_that_changed(tmp_path, optimizer, is_lazy):
    loss = click_loss(5000, optimizer)
    _, state = run(loss, clicks(ids=5000), pservers=2, checkpoint_dir=tmp_path, checkpoint_steps=2)
    newest, before, *_ = survey(tmp_path).values()
    fresh = [chunk.count for chunk in newest.variables["table"].patches if chunk.file.path not in before.paths]
    assert 0 < sum(fresh) <= 12 if is_lazy else sum(fresh) == 5000
    np.testing.assert_equal(loaded(loss, tmp_path)[0], state)


def test_few_are_kept_and_only_their_own_files_are_removed(tmp_path):
    store.save(tmp_path, {"w": np.ones(3)})
    orphans = [tmp_path / "state-00000000000000ab" / "0001000000.arrow", tmp_path / "checkpoint-000009.json.draft"]
    theirs = [tmp_path / "state-00000000000000cd" / "notes.txt", tmp_path / "checkpoint-best.json"]
    for path in theirs + orphans:
        path.parent.mkdir(exist_ok=True)
        path.write_text("x")
    theirs = contents(tmp_path).keys() - orphans
    run(click_loss(), clicks(ids=20), epochs=4, checkpoint_dir=tmp_path, checkpoint_steps=1)
    kept = list(survey(tmp_path).values())
    assert steps_in(tmp_path)[:2] == [36, 35] and len(kept) <= 3
    named = {tmp_path / path for one in kept for path in (one.path, *one.paths)}
    assert contents(tmp_path).keys() == named | theirs | {tmp_path / "psfluid.lock"}
    assert sum(chunk.count for chunk in kept[0].variables["table"].patches) <= 3 * 20
    assert all(any(path.iterdir()) for path in tmp_path.iterdir() if path.is_dir())


def test_damage_to_any_one_file_leaves_a_good_checkpoint_and_is_said(tmp_path, caplog):
    loss, rng, folder = click_loss(200, partial(fluid.optimizer.SGD, 0.1)), np.random.default_rng(0), tmp_path / "run"
    want = run(loss, clicks(), checkpoint_dir=folder, checkpoint_steps=2)
    newest = next(iter(survey(folder).values()))
    for index, path in enumerate(folder / name for name in (newest.path, *sorted(newest.paths))):
        whole = path.read_bytes()
        at = rng.choice([at for at, byte in enumerate(whole) if byte not in b" \n"])
        flipped = whole[:at] + bytes([whole[at] ^ 1 << rng.integers(8)]) + whole[at + 1 :]
        for damaged in None, b"", whole[:at], rng.bytes(len(whole)), b"[" * 100_000, flipped:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(StoreError, match=path.name):
                Checkpoint(folder, newest.number).verify()
        assert str(path) in psfluid("inspect", folder, "--verify").stdout
        if index % 3 == 0:
            caplog.clear()
            assert_identical(run(loss, clicks(), checkpoint_dir=shutil.copytree(folder, tmp_path / str(index))), want)
            assert path.name in caplog.text and "Falling back to the checkpoint of step" in caplog.text
            assert psfluid("inspect", tmp_path / str(index), "--verify").exit_code == 0
        path.write_bytes(whole)


def test_with_no_whole_checkpoint_or_a_newer_format_nothing_is_touched(tmp_path):
    loss = click_loss()
    run(loss, clicks(), checkpoint_dir=tmp_path)
    next(tmp_path.glob("state-*/*.arrow")).write_bytes(b"")
    for message in "no checkpoint is whole: .*arrow is damaged", "format version 2":
        before = contents(tmp_path)
        with pytest.raises(StoreError, match=message):
            run(loss, clicks(), checkpoint_dir=tmp_path)
        assert contents(tmp_path) == before
        (tmp_path / "checkpoint-000002.json").write_text(json.dumps({"format": "psfluid", "version": 2}))


def test_a_full_disk_or_a_kill_at_any_write_costs_no_checkpoint(tmp_path, monkeypatch, caplog, cores):
    loss, first, write = counting_loss(None), tmp_path / "first", folders.write_durably
    saves = {"checkpoint_steps": 2, "trainers": 1}
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    run(loss, distinct_ids(4), checkpoint_dir=first, **saves)
    want = run(loss, distinct_ids(4), epochs=2, trainers=1)
    for fatal in count():
        folder, killed, writes = shutil.copytree(first, tmp_path / f"full{fatal}"), tmp_path / f"killed{fatal}", count()

        def filling(path, data, fatal=fatal, folder=folder, killed=killed, writes=writes):
            if next(writes) < fatal:
                return write(path, data)
            write(path, bytes(data)[:10])
            if not killed.exists():
                shutil.copytree(folder, killed)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        caplog.clear()
        monkeypatch.setattr(folders, "write_durably", filling)
        scope, failure = fluid.Scope(), ""
        try:
            fluid.train(loss, distinct_ids(4), scope=scope, local=True, epochs=2, checkpoint_dir=folder, **saves)
        except OSError as error:
            failure = str(error)
        np.testing.assert_equal(state_of(loss.block.program, scope), want[1])
        assert ("its last state is in no checkpoint" in failure) == killed.exists()
        monkeypatch.setattr(folders, "write_durably", write)
        if not killed.exists():
            break
        assert f"No space left on device). The last good one is of step {steps_in(folder)[0]}" in caplog.text
        assert 4 <= steps_in(folder)[0] == steps_in(killed)[0] < 8
        assert psfluid("inspect", folder, "--verify").exit_code == 0
        assert_identical(run(loss, distinct_ids(4), epochs=2, checkpoint_dir=killed, **saves), want)
        assert all(len(data) != 10 for data in (contents(folder) | contents(killed)).values())
    assert fatal > 10


def test_saving_goes_on_once_the_disk_has_room_again(tmp_path, monkeypatch, caplog, cores):
    loss, write, writes = click_loss(200, ADAGRAD), folders.write_durably, count()

    def full_once(path, data):
        if next(writes) == 25:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, data)

    monkeypatch.setattr(folders, "write_durably", full_once)
    _, state = run(loss, clicks(), checkpoint_dir=tmp_path, checkpoint_steps=2)
    assert "could not be saved" in caplog.text
    np.testing.assert_equal(loaded(loss, tmp_path, 9)[0], state)


@pytest.mark.parametrize("failures", [1, 2])
def test_the_last_save_is_tried_again_and_then_its_state_is_put_elsewhere(tmp_path, monkeypatch, failures):
    loss, publish, tries = click_loss(), folders.Disk.publish, count()

    def failing(*arguments):
        if next(tries) < failures:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        publish(*arguments)

    monkeypatch.setattr(folders.Disk, "publish", failing)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    want, folder = run(loss, clicks())[1], tmp_path / "run"
    if failures == 1:
        run(loss, clicks(), checkpoint_dir=folder)
        np.testing.assert_equal(loaded(loss, folder)[0], want)
        return
    with pytest.raises(OSError, match=r"is in no checkpoint.*No space left.*There is none yet.*warm_start") as failure:
        run(loss, clicks(), checkpoint_dir=folder)
    rescued = run(loss, clicks(), epochs=0, warm_start=str(failure.value).rpartition(" in ")[2])[1]
    for parameter in loss.block.program.all_parameters():
        np.testing.assert_equal(rescued[parameter.name], want[parameter.name])


@pytest.mark.parametrize("at", [3, 8])
def test_a_save_that_fails_after_ctrl_c_is_an_error_and_its_state_is_put_elsewhere(tmp_path, monkeypatch, cores, at):
    loss, steps = click_loss(), []

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def interrupt(progress):
        if len(progress.losses) >= at > max(steps, default=0):
            signal.raise_signal(signal.SIGINT)
        steps.append(len(progress.losses))

    monkeypatch.setattr(folders.Disk, "publish", full)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises((OSError, KeyboardInterrupt), match=r"is in no checkpoint.*No space left") as failure:
        run(loss, clicks(), checkpoint_dir=tmp_path / "run", progress=interrupt)
    rescued = store.Stored(str(failure.value).rpartition(" in ")[2])
    want = run(loss, clicks((steps[-1], min(7, steps[-1]))))[1]
    np.testing.assert_equal(rescued.load("fc_0.w_0"), want["fc_0.w_0"])
    np.testing.assert_equal(rescued.load("table").read(want["table ids"]), want["table"])


@pytest.mark.parametrize(
    ("victim", "code"),
    [("newest manifest", errno.EIO), ("oldest manifest", errno.EACCES), ("record", errno.EACCES), ("chunk", errno.EIO)],
)
def test_a_checkpoint_that_cannot_be_read_for_now_is_not_taken_for_damaged(tmp_path, monkeypatch, victim, code):
    loss, saves = click_loss(), {"checkpoint_dir": tmp_path, "checkpoint_steps": 3}
    run(loss, clicks(), **saves)
    newest, *_, oldest = survey(tmp_path).values()
    path = {
        "newest manifest": newest.path,
        "oldest manifest": oldest.path,
        "record": newest.attachments["record"].path,
        "chunk": newest.variables["fc_0.w_0"].chunks[0].file.path,
    }[victim]
    before = contents(tmp_path)

    def failing(method):
        def read(folder, name):
            if name == path:
                raise OSError(code, os.strerror(code))
            return method(folder, name)

        return read

    with monkeypatch.context() as patch:
        for name in "read", "map":
            patch.setattr(folders.Disk, name, failing(getattr(folders.Disk, name)))
        with pytest.raises(StoreError, match=f"{path} cannot be read: {os.strerror(code)}"):
            run(loss, clicks(), epochs=2, **saves)
    assert contents(tmp_path) == before
    assert_identical(run(loss, clicks(), epochs=2, **saves), run(loss, clicks(), epochs=2))


def with_average():
    ADAGRAD().minimize(loss := fluid.layers.mean(click_model(60)))
    fluid.optimizer.ExponentialMovingAverage(0.5).update()
    return loss


EXTRAS = {
    "plain": dict,
    "decayed": lambda: {"regularization": fluid.regularizer.L1Decay(0.1)},
    "clipped": lambda: {"grad_clip": fluid.clip.GradientClipByGlobalNorm(0.1)},
}
EVERY_OPTIMIZER = {
    **{
        name: {}
        for name in [
            "SGD",
            "Adagrad",
            "RowwiseAdagrad",
            "Adam",
            "Adamax",
            "DecayedAdagrad",
            "Adadelta",
            "RMSProp",
            "Ftrl",
            "Lamb",
        ]
    },
    "Momentum": {"momentum": 0.9},
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "hybrid", "geo"])
@pytest.mark.parametrize("height", [None, 60])
@pytest.mark.parametrize("extra", EXTRAS)
def test_cuts_miss_no_row_of_any_optimizer(tmp_path, mode, height, extra):
    for name, settings in EVERY_OPTIMIZER.items():
        if name == "Lamb" and height is None:  # it needs a whole table's norm
            continue
        loss = click_loss(height, partial(getattr(fluid.optimizer, name), 0.1, **settings, **EXTRAS[extra]()))
        options = {"mode": mode, "geo_steps": 1, "pservers": 2, "checkpoint_steps": 2}
        _, state = run(loss, clicks((6, 5), ids=60), checkpoint_dir=tmp_path / name, **options)
        used = {key: value for key, value in state.items() if name != "Lamb" or "_pow_" not in key}
        np.testing.assert_equal(loaded(loss, tmp_path / name)[0], used, name)


def test_cuts_miss_no_row_of_a_moving_average(tmp_path):
    loss = with_average()
    _, state = run(loss, clicks(ids=60), pservers=2, checkpoint_dir=tmp_path, checkpoint_steps=2)
    np.testing.assert_equal(loaded(loss, tmp_path)[0], state)


def test_a_second_job_is_kept_out_until_the_first_has_ended(tmp_path):
    loss = click_loss()

    def intrude(_):
        with pytest.raises(OSError, match="another job is using it"):
            run(loss, clicks(), checkpoint_dir=tmp_path)
        raise Crash

    with pytest.raises(Crash):
        run(loss, clicks(), checkpoint_dir=tmp_path, progress=intrude)
    assert_identical(run(loss, clicks(), checkpoint_dir=tmp_path), run(loss, clicks()))


def test_a_folder_that_the_servers_do_not_share_is_refused_before_the_first_step(tmp_path, monkeypatch):
    monkeypatch.setattr("psfluid.ps.saving.folder_at", lambda _: folders.Disk(tmp_path / "another machine"))
    with pytest.raises(ServerError, match="a disk that all machines share"):
        run(click_loss(), clicks(crash_at=(0, 0)), checkpoint_dir=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("is_sparse", [True, False], ids=["3 GB table", "2.5 GB dense parameter"])
def test_size(tmp_path, is_sparse):
    height = (3_000_000_000 if is_sparse else 2_500_000_000) // (64 * 4)
    ones = fluid.ParamAttr("table", fluid.initializer.Constant(1.0))
    rows = fluid.embedding(fluid.data("ids", [None, 3], "int64"), [height, 64], is_sparse, param_attr=ones)
    fluid.optimizer.SGD(0.25).minimize(loss := fluid.layers.reduce_sum(rows))
    ids = np.array([[0, height // 2, height - 1]])
    try:
        for epochs, pservers in (1, 1), (2, 1 + is_sparse):
            options = {"epochs": epochs, "trainers": 1, "pservers": pservers, "checkpoint_dir": tmp_path}
            result = fluid.train(loss, lambda *_: [{"ids": ids}], scope=fluid.Scope(), **options)
        assert result.losses == [192, 144]
        assert max(path.stat().st_size for path in tmp_path.rglob("*")) < 40 << 20
        fluid.io.load_checkpoint(tmp_path, scope := fluid.Scope())
        trained = scope.get("table")
        assert (trained[ids] == 0.5).all() and trained.sum(dtype="float64") == (height - 1.5) * 64
    finally:
        shutil.rmtree(tmp_path)
