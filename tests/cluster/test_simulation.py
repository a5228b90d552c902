"""Seeded schedules of faults, against the real core, trainers, driver and supervisor."""

import logging
import random
import shutil
from collections import Counter
from contextlib import suppress
from functools import cache

import numpy as np
import pytest

import psfluid as fluid
from psfluid.cluster.checkpoints import checkpoints_of
from psfluid.cluster.driver import Driver
from psfluid.cluster.progress import Progress
from psfluid.cluster.supervisor import Supervisor
from psfluid.ps import worker
from psfluid.ps.core import Core
from psfluid.ps.job import Job, Shape
from psfluid.ps.store.folders import DRAFT, Disk
from psfluid.tables.table import Table
from support.distributed import click_batches
from support.simulation import Fate, Hang, PowerCut, SimulatedCluster

EPOCHS, SIZES = 2, ([3, 2, 1], [2, 4], [])
BATCHES = sum(map(len, SIZES))
# The cluster, the table's height, and whether the model needs norms and joins.
SETUPS = {
    "sync": (Shape(3, 2), None, False),
    "sync, with norms and joins": (Shape(2, 2), 12, True),
    "async": (Shape(3, 2, "async"), 12, True),
    "bounded async": (Shape(2, 1, "async", staleness=0), None, False),
    "hybrid": (Shape(2, 2, "hybrid"), None, False),
    "geo": (Shape(2, 2, "geo", geo_steps=2), None, False),
}


@pytest.fixture(autouse=True)
def cheap(monkeypatch, caplog):
    """A crash of a process loses nothing that it has written, and a compiled block has no state."""
    caplog.set_level(logging.ERROR)
    monkeypatch.setattr("os.fsync", lambda _: None)
    runners, prefetches, compile, plan = {}, {}, worker.Runner, worker.Prefetch

    def once(known, key, make):
        return known.get(key) or known.setdefault(key, make())

    def runner(program, feeds, fetches, *rest, rooms=None):  # rooms are one trainer's, and runners are shared
        return once(runners, (program, feeds, tuple(fetches)), lambda: compile(program, feeds, fetches, *rest))

    monkeypatch.setattr(worker, "Runner", runner)
    monkeypatch.setattr(
        worker, "Prefetch", lambda program, *rest: once(prefetches, program, lambda: plan(program, *rest))
    )


@cache
def setup(name):
    """The job, its Program and its data. The state "seen" counts how often each batch has been pushed."""
    shape, height, is_intricate = SETUPS[name]
    main, startup, layers = fluid.Program(), fluid.Program(), fluid.layers
    main.random_seed = startup.random_seed = 5
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        rows = fluid.embedding(fluid.data("ids", [None, 3], "int64"), [height, 2], is_sparse=True)
        error = layers.fc(rows, 1, bias_attr=False) - fluid.data("y", [None, 1])
        loss = layers.mean(layers.dropout(layers.square(error), 0.2))
        loss = layers.sqrt(loss + 1) if is_intricate else loss
        seen = layers.create_global_var([BATCHES], 0, "int64", persistable=True, name="seen")
        layers.assign(seen + layers.reduce_sum(fluid.data("tag", [None, BATCHES], "int64"), 0), seen)
        clip = fluid.clip.GradientClipByGlobalNorm(0.1) if is_intricate else None
        fluid.optimizer.Adagrad(0.1, grad_clip=clip).minimize(loss)
    batches = click_batches(*SIZES, height=height)
    for number, batch in enumerate(batch for own in batches for batch in own):
        batch["tag"] = np.zeros((len(batch.pop("x")), BATCHES), "int64")
        batch["tag"][0, number] = 1
    return Job(shape.split(main.ir, loss.name), shape, startup.ir, 5), main.ir, lambda rank, *_: batches[rank]


def simulate(name, fate, folder):
    """Run the job, and again whenever its driver dies. Returns its losses, its examples and its state."""
    first, program, data = setup(name)
    every = fate.rng.choice([1, 2, 3, None])

    def attempt():
        cluster, progress = SimulatedCluster(data, fate), Progress(EPOCHS, None)
        with checkpoints_of(first, program, data, folder, every) as saves:

            def driver_of(job):
                return Driver(job, cluster, progress, lambda _: None, None, checkpoints=saves)

            state = Supervisor(cluster, driver_of, progress, saves, 99).run(saves.adapted(first, EPOCHS), {})
        return progress.losses, progress.examples, {name: contents(value) for name, value in state.items()}

    with pytest.MonkeyPatch.context() as patch:
        tear_files(patch, fate)
        while True:
            with suppress(PowerCut):
                outcome = attempt()
                shutil.rmtree(folder)
                return outcome


def contents(value):
    if not isinstance(value, Table):
        return value
    return {id: row for ids, rows in value.chunks() for id, row in zip(ids.tolist(), rows.tolist(), strict=True)}


def tear_files(patch, fate):
    """Cut the power halfway through writing a chunk or a manifest, or through removing old files."""

    def torn(method, halfway, weight=15):
        def act(disk, *arguments):
            if fate.crash(f"in {method.__name__}", weight):
                halfway(disk, *arguments)
                raise PowerCut
            method(disk, *arguments)

        patch.setattr(Disk, method.__name__, act)

    write, remove = Disk.write, Disk.remove
    torn(write, lambda disk, path, data: write(disk, path, bytes(data)[: len(data) // 2]), weight=2)
    torn(Disk.publish, lambda disk, path, data: (disk.root / (path + DRAFT)).write_bytes(data[: len(data) // 2]))
    torn(remove, lambda disk, paths: remove(disk, paths[: len(paths) // 2]))


def undisturbed(name, folder):
    fate = Fate(random.Random(0), crashes=0)
    fate.mishap = lambda kind: False
    return simulate(name, fate, folder)


def check(name, seeds, folder):
    """Returns how many faults of each kind there were."""
    want, faults = undisturbed(name, folder), Counter()
    assert want[1] == EPOCHS * sum(map(sum, SIZES))
    for seed in seeds:
        fate = Fate(random.Random(seed), crashes=seed % 4)
        try:
            losses, examples, state = got = simulate(name, fate, folder)
            assert (len(losses), examples, state["seen"].tolist()) == (len(want[0]), want[1], [EPOCHS] * BATCHES)
            if SETUPS[name][0].mode in ("sync", "geo"):
                np.testing.assert_equal(got, want)
        except Exception as error:
            error.add_note(f"in the schedule of seed {seed}, which dealt {+fate.faults}")
            raise
        faults += fate.faults
    return faults


@pytest.mark.parametrize("name", SETUPS)
def test_every_schedule_ends_with_each_push_counted_once(name, tmp_path):
    faults = check(name, range(36), tmp_path / "saves")
    assert {"dropped", "repeated", "stale", "server", "trainer", "driver", "in write"} <= faults.keys()


@pytest.mark.slow
@pytest.mark.parametrize("name", SETUPS)
def test_thousands_of_schedules(name, tmp_path):
    assert {"broken line", "in publish", "in remove"} <= check(name, range(100, 450), tmp_path / "saves").keys()


def test_a_core_that_counts_a_repeat_is_caught(tmp_path, monkeypatch):
    def count_again(core, rank, message):
        core._clocks[rank] -= 1
        return core._on_push(rank, message)

    monkeypatch.setattr(Core, "_on_repeat", count_again)
    with pytest.raises(AssertionError) as caught:
        check("bounded async", range(36), tmp_path / "saves")
    assert "in the schedule of seed" in caught.value.__notes__[0]


def test_a_core_that_ignores_a_repeat_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(Core, "_on_repeat", lambda *_: ())
    with pytest.raises(Hang):
        check("sync", range(36), tmp_path / "saves")
