"""The row store and its policies, against plain dicts."""

from collections import defaultdict

import numpy as np
import pytest

from psfluid.ir.types import FLOAT32
from psfluid.kernels.random import Distribution
from psfluid.tables import slab, slots, table
from psfluid.tables.buckets import buckets_of
from psfluid.tables.hashed import RowStore
from psfluid.tables.policy import Policy

INITIAL = Distribution("uniform", -1, 2, key=5)
EDGES = [0, -1, 2**63 - 1, -(2**63)]


class Model:
    """What the store should do, said slowly."""

    def __init__(self, policy, quotas):
        self.policy, self.quotas, self.clock = policy, quotas, 0
        self.rows, self.waiting, self.seen, self.dropped = {}, {}, {}, set()
        self.counts = dict.fromkeys(["admitted", "expired", "evicted"], 0)

    def read(self, id):
        return self.rows[id] if id in self.rows else INITIAL.rows(np.array([id]), 3, FLOAT32)[0]

    def write(self, id, row):
        if id not in self.rows:
            self.seen[id] = self.clock
        self.waiting.pop(id, None)
        self.rows[id] = row

    def step(self, ids, gradient):
        self.clock += 1
        for id, change in zip(ids, gradient, strict=True):
            self.seen[id] = self.clock
            if id not in self.rows:
                self.waiting[id] = self.waiting.get(id, 0) + 1
                if self.waiting[id] < self.policy.admit_after:
                    continue
                self.counts["admitted"] += 1
            self.write(id, self.read(id) + change)
        for group, quota in zip((self.rows, self.waiting), self.quotas, strict=True):
            buckets = defaultdict(list)
            for id, bucket in zip(list(group), buckets_of(np.array(list(group), "int64")), strict=True):
                if 0 < self.policy.expire_after <= self.clock - self.seen[id]:
                    self.drop(group, id, "expired")
                else:
                    buckets[bucket].append((self.seen[id], id))
            for members in buckets.values():
                for _, id in sorted(members, reverse=True)[quota:]:
                    self.drop(group, id, "evicted")

    def drop(self, group, id, why):
        del group[id], self.seen[id]
        self.dropped.add(id)
        self.counts[why] += group is self.rows


def new_table(policy):
    store = RowStore(FLOAT32)
    store.follow(policy)
    weights = store.add_column(3, INITIAL)
    store.add_column(2, Distribution(location=7))
    return weights


def learn(weights, ids, gradient):
    at, values = weights.learning(ids, gradient)
    weights.matrix[at] += values


def contents(table):
    pairs = [pair for ids, rows in table.chunks() for pair in zip(ids.tolist(), rows.tolist(), strict=True)]
    assert len(dict(pairs)) == len(pairs) == len(table)
    return dict(pairs)


def restored(weights, rng):
    """A copy by way of the plain tables, which arrive in any order."""
    copy, (records, numbers) = new_table(Policy()), weights.bookkeeping
    for source, target in ((weights, copy), (records, copy.store.resume(numbers))):
        for ids in np.array_split(rng.permutation(np.array(list(contents(source)), "int64")), 3):
            target.write(ids, source.read(ids))
    return copy


@pytest.mark.parametrize("seed", range(32))
def test_it_does_what_dicts_do(seed, monkeypatch):
    monkeypatch.setattr(table, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(slab, "_SMALL", 2000)
    rng = np.random.default_rng(seed)
    admit, expire, cap = rng.integers([1, 1, 110], [4, 6, 900]).tolist()
    policy = Policy(admit * (seed & 1), expire * (seed >> 1 & 1), 1024 * cap * (seed >> 2 & 1))
    pool = rng.integers(-(2**63), 2**63, 20_000)
    pool = np.r_[EDGES, pool[buckets_of(pool) < 12]]  # few buckets, so that they fill
    weights = new_table(policy)
    model = Model(policy, weights.store.ledger.quotas() if policy else (len(pool), 0))
    drops = policy and weights.store.ledger.watch()
    for _ in range(40):
        ids = rng.choice(pool, rng.choice([0, 1, 20, 100]), replace=False)
        values, action = rng.normal(size=(len(ids), 3)).astype("float32"), rng.random()
        if action < 0.1:
            weights.write(ids, values)
            for id, row in zip(ids.tolist(), values, strict=True):
                model.write(id, row)
        elif action < 0.2 and policy:
            weights = restored(weights, rng)
            drops, model.dropped, model.counts = weights.store.ledger.watch(), set(), dict.fromkeys(model.counts, 0)
        else:
            learn(weights, ids, values)
            model.step(ids.tolist(), values)
        assert contents(weights) == {id: row.tolist() for id, row in model.rows.items()}
        assert weights.read(pool).tolist() == [model.read(id).tolist() for id in pool.tolist()]
        assert (weights.store.columns[1].matrix == 7).all()
        if policy:
            ledger = weights.store.ledger
            assert contents(ledger) == {id: [model.waiting.get(id, 0), seen] for id, seen in model.seen.items()}
            assert ledger.counts == {"waiting": len(model.waiting), **model.counts}
            assert sorted(drops.ids().tolist()) == sorted(model.dropped)


@pytest.mark.parametrize("policy", [Policy(max_bytes=500_000), Policy(2, max_bytes=500_000), Policy(2, expire_after=3)])
def test_memory_stays_flat_under_ever_new_ids(policy):
    weights, room = new_table(policy), []
    groups = weights.store, weights.store.ledger._waiting.slots
    for step in range(200):
        learn(weights, np.arange(2000) + 1000 * step, np.ones((2000, 3), "float32"))
        room.append([(len(group.keys), len(group._buckets)) for group in groups])
        assert sum(group.size * group.slot_bytes for group in groups) <= 500_000
    assert len(weights) > 1000
    assert room[-1] == room[50]


def test_changes_and_drops_bring_a_copy_up_to_date():
    rng, weights = np.random.default_rng(0), new_table(Policy(2, 4))

    def train():
        for _ in range(3):
            learn(weights, rng.choice(500, 100, replace=False), rng.normal(size=(100, 3)).astype("float32"))

    train()
    copy, ledger = restored(weights, rng), weights.store.ledger
    then, drops = ledger.clock, ledger.watch()
    train()
    changed = np.array([id for id, (_, seen) in contents(ledger).items() if seen > then])
    with_rows = changed[ledger.read(changed)[:, 0] == 0]
    copy.store.resume(ledger.numbers).forget(drops.ids())
    copy.write(with_rows, weights.read(with_rows))
    copy.store.ledger.write(changed, ledger.read(changed))
    assert len(drops.ids())
    assert (contents(copy), contents(copy.store.ledger)) == (contents(weights), contents(ledger))


def test_clearing_drops_everything_and_training_goes_on():
    weights, ones = new_table(Policy(2, 4)), np.ones((3, 3), "float32")
    learn(weights, np.array([1, 2, 3]), ones)
    learn(weights, np.array([2, 3, 4]), ones)
    drops = weights.store.ledger.watch()
    weights.store.clear()
    assert sorted(drops.ids()) == [1, 2, 3, 4]
    learn(weights, np.array([1, 2, 9]), ones)
    assert contents(weights.store.ledger) == {1: [1, 3], 2: [1, 3], 9: [1, 3]}


def test_memory_is_checked_rarely_and_ahead_of_growth(monkeypatch):
    weights, asked, allowed = new_table(Policy()), [], 1 << 20
    monkeypatch.setattr(slots, "CHECK_BYTES", allowed)

    def held():
        return len(weights) * 28 + weights.store._buckets.nbytes

    monkeypatch.setattr(slots, "require_room", lambda more, _: asked.append(held() + more))
    for start in range(0, 200_000, 200):
        weights.store.insert(np.arange(start, start + 200))
        assert held() <= max([allowed, *asked])
    assert 5 <= len(asked) <= 20
