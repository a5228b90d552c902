"""Admission, expiry and the cap, through the layers and on clusters."""

import copy

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ps.message import ServerError
from psfluid.ps.store import checkpoint
from psfluid.tables import memory
from psfluid.tables.mapped import MappedTable
from support.distributed import assert_equals_one_process, assert_same_state, on_cluster, source_of, state_of

CAP = 1024 * 300  # about four rows in each bucket
ALL = {"admit_after": 2, "expire_after": 3, "max_bytes": CAP}
POLICIES = [{"admit_after": 3}, {"expire_after": 2}, {"max_bytes": CAP}, ALL]


def model(optimizer=None, height=None, dim=4, **policy):
    ids, y = fluid.data("ids", [None, 8], "int64"), fluid.data("y", [None, 1])
    rows = fluid.embedding(ids, [height, dim], is_sparse=True, param_attr="table", **policy)
    logit = fluid.layers.fc(fluid.layers.reshape(rows, [-1, 8 * dim]), 1)
    loss = fluid.layers.mean(fluid.layers.sigmoid_cross_entropy_with_logits(logit, y))
    (optimizer or fluid.optimizer.Adagrad(0.1, initial_accumulator_value=0.1)).minimize(loss)
    fluid.default_startup_program().random_seed = 3
    return loss


def batches(*steps, rows=200):
    rng = np.random.default_rng(0)
    pool = rng.integers(-(2**63), 2**63, 8000)
    return [
        [{"ids": rng.choice(pool, (rows, 8)), "y": rng.integers(0, 2, (rows, 1)).astype("float32")} for _ in range(n)]
        for n in steps
    ]


def feed_of(*ids):
    return {"ids": np.resize(ids, (1, 8)), "y": np.ones((1, 1), "float32")}


def records_of(table):
    return {
        id: tuple(record) for chunk in table.bookkeeping.records.chunks() for id, record in zip(*chunk, strict=True)
    }


@pytest.mark.parametrize("servers", [1, 3])
@pytest.mark.parametrize("policy", POLICIES, ids="+".join)
def test_sync_equals_one_process(policy, servers):
    seen = []
    assert_equals_one_process(model(**policy), batches(9, 6, 0, 9), pservers=servers, progress=seen.append)
    counts, keys = seen[-1].turnover["table"], {"admit_after": "waiting", "expire_after": "expired"}
    assert all(counts[keys.get(setting, "evicted")] > 0 for setting in policy)
    assert counts["admitted"] - counts["expired"] - counts["evicted"] == seen[-1].rows["table"]
    assert all(f"{count:,} {key}" in str(seen[-1]) for key, count in counts.items() if count)


@pytest.mark.parametrize("name", ["SGD", "Adam", "Ftrl", "RowwiseAdagrad"])
def test_other_optimizers(name):
    optimizer = getattr(fluid.optimizer, name)(0.01)
    ids = fluid.data("ids", [None, 8], "int64")
    rows = fluid.embedding(ids, [None, 4], param_attr="table", **ALL)
    loss = fluid.layers.mean(
        fluid.layers.square(rows - 1) * (1 + fluid.layers.unsqueeze(fluid.data("y", [None, 1]), 2))
    )
    optimizer.minimize(loss)
    assert_equals_one_process(loss, batches(6, 6), pservers=2)


@pytest.mark.slow
def test_on_ray():
    assert_equals_one_process(model(**ALL), batches(6, 5), pservers=2, local=False)


@pytest.mark.parametrize(("mode", "clock"), [("sync", 8), ("async", 16), ("hybrid", 16), ("geo", 4)])
def test_every_mode_follows_the_policy_on_any_number_of_servers(mode, clock):
    loss, states = model(**ALL), []
    for servers in (1, 3):
        scope, options = fluid.Scope(), {"mode": mode, "geo_steps": 2, "pservers": servers, "local": True}
        fluid.train(loss, source_of(batches(8, 8)), scope=scope, **options)
        table = scope.get("table")
        assert table.bookkeeping.numbers == {**ALL, "clock": clock}
        assert 0 < len(table) * table.store.slot_bytes <= CAP
        assert {seen for _, seen in records_of(table).values()} <= {clock - 2, clock - 1, clock}
        states.append(records_of(table))
    assert states[0] == states[1]


def test_in_geo_mode_an_exchange_is_one_sighting_for_weights_and_state_alike():
    loss = model(admit_after=2)
    data = [[feed_of(1, 2), feed_of(1, 2), feed_of(1, 3), feed_of(1, 3)]]
    _, state = on_cluster(loss, data, mode="geo", geo_steps=2, local=True)
    assert state["table ids"].tolist() == [1]
    assert (state["table_moment_0"] > np.float32(0.1)).all()


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_second_job_goes_on_where_the_first_stopped(on_disk, monkeypatch):
    loss, data, whole, halves = model(**ALL), batches(8, 8), fluid.Scope(), fluid.Scope()
    fluid.train(loss, source_of(data), scope=whole, local=True)
    monkeypatch.setattr(checkpoint, "MEMORY_SHARE", 0 if on_disk else 0.5)
    fluid.train(loss, source_of([part[:5] for part in data]), scope=halves, pservers=3, local=True)
    assert isinstance(halves.get("table"), MappedTable) == on_disk
    fluid.train(loss, source_of([part[5:] for part in data]), scope=halves, pservers=2, local=True)
    assert records_of(halves.get("table")) == records_of(whole.get("table"))
    assert_same_state(state_of(loss.block.program, halves), state_of(loss.block.program, whole))


def test_a_table_brings_its_policy_to_a_program_without_one_and_takes_that_of_one_with():
    scope = fluid.Scope()
    for policy, kept in [({"admit_after": 2}, 2), ({}, 2), ({"admit_after": 5}, 5)]:
        with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.unique_name.guard():
            fluid.train(model(**policy), source_of([[feed_of(7)]]), scope=scope, trainers=1, local=True)
        assert scope.get("table").bookkeeping.numbers["admit_after"] == kept
    assert records_of(scope.get("table")) == {7: (0, 3)}


def test_a_policy_survives_serialization_and_a_dropped_id_starts_again():
    policy = {"admit_after": 2, "expire_after": 2, "max_bytes": 2**40}
    loss, scope, executor = model(**policy), fluid.Scope(), fluid.Executor()
    programs = fluid.default_startup_program(), loss.block.program
    startup, main = (fluid.Program.parse_from_string(p.desc.serialize_to_string()) for p in programs)
    executor.run(startup, scope=scope)
    table, one, learned = scope.get("table"), np.array([1]), []
    initial = table.read(one)
    for id in (1, 1, 2, 2, 1):
        executor.run(main, feed_of(id), scope=scope)
        learned.append(bool((table.read(one) != initial).any()))
    assert learned == [False, True, True, False, False]
    assert table.bookkeeping.numbers == {**policy, "clock": 5}
    assert records_of(copy.deepcopy(table)) == {1: (1, 5), 2: (0, 4)}


@pytest.mark.parametrize("layer", [fluid.embedding, fluid.layers.embedding])
def test_bad_policies_are_refused(layer):
    ids = fluid.data("ids", [None, 1], "int64")
    with pytest.raises(ValueError, match="for hash tables"):
        layer(ids, [10, 4], expire_after=3)
    for bad in (0, -1, 1.5, True, "2", float("nan"), float("inf"), 2**70):
        with pytest.raises(ValueError, match="max_bytes must be a whole number"):
            layer(ids, [None, 4], max_bytes=bad)
    for policy in ({}, {"admit_after": 2}, {}, {"admit_after": 2}):
        layer(ids, [None, 4], param_attr="shared", **policy)
    with pytest.raises(ValueError, match="'shared' already has"):
        layer(ids, [None, 4], param_attr="shared", admit_after=3)
    layer(ids, [None, 4], param_attr="small", max_bytes=1e4)
    with pytest.raises(Exception, match="too small for the hash table 'small'"):
        fluid.Executor().run(fluid.default_startup_program(), scope=fluid.Scope())


@pytest.mark.parametrize("height", [None, 10_000])
def test_a_table_that_will_not_fit_stops_the_job(height, monkeypatch):
    monkeypatch.setattr(memory, "limits", lambda: [(880 << 20, 1000 << 20)])
    data = [[{"ids": np.arange(1600).reshape(200, 8) + 1600 * n, "y": np.ones((200, 1), "float32")} for n in range(6)]]
    with pytest.raises(
        MemoryError if height else ServerError, match=r"table 'table' has [\d,]+ rows \([\d.]+ MiB\)"
    ) as caught:
        on_cluster(model(height=height, dim=1024), data, local=True)
    for remedy in ("more machines", "admit_after", "expire_after", "max_bytes", "RowwiseAdagrad"):
        assert remedy in str(caught.value)
