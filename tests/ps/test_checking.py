"""A request that is wrong in any way is refused by itself, and the job ends where it would have."""

import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import psfluid as fluid
from psfluid.cluster import local
from psfluid.ps import checking
from psfluid.ps.core import Core
from psfluid.ps.message import Message
from psfluid.ps.phases import LAPS
from psfluid.ps.protocol import DRIVER, IDS, SIDE_LINE, VALUE, VECTOR, WANT
from psfluid.ps.transport import wire
from psfluid.tables.buckets import buckets_of
from support.distributed import assert_same_state, click_batches, click_model, source_of, state_of

REFUSED = "the server refused a request: "


def refusal(core, peer, message):
    """Why the core refuses this. It must answer the sender, and no one else."""
    ((to, reply),) = core.handle(peer, message)
    assert to == peer and reply.error.startswith(REFUSED) and len(reply.error) < 1000, reply
    return reply.error


def with_tensors(message, **changes):
    tensors = {**message.tensors, **changes}
    return replace(message, tensors={name: tensor for name, tensor in tensors.items() if tensor is not None})


def with_first(tensor, value):
    changed = tensor.copy()
    changed.flat[0] = value
    return changed


def mistakes(core, peer, message):
    """Requests that are each one mistake away from a right one: (peer, request, what the error must say)."""
    kind, tensors, numbers = message.kind, message.tensors, message.numbers
    yield peer, replace(message, kind="x" * 10_000), "no verb"
    yield peer, with_tensors(message, **{VALUE + "x" * 4000: np.zeros(1)}), "has no tensor"
    yield peer, with_tensors(message, **{WANT + "fc_0.w_0": np.zeros(1, "int64")}), "has no tensor"
    yield peer, replace(message, numbers={**numbers, "other": 1}), "has no number"
    for stranger in (2, -2, SIDE_LINE + 2, -(2**63), 2**63 - 1):
        yield stranger, message, "has no peer"
    if kind not in ("pull", "dump"):
        yield (0 if peer == DRIVER else DRIVER), message, "may not ask"
        yield (0 if peer >= SIDE_LINE else SIDE_LINE), message, "may not ask"
    if kind in ("begin", "push", "rest", "leave"):
        yield peer, Message("totals", tensors={VECTOR: np.zeros(1)}), "out of turn"
    if kind == "totals":
        yield peer, Message("leave"), "still under way"
        yield peer, with_tensors(message, vector=with_first(tensors[VECTOR], np.nan)), "NaN"
    if kind == "push":
        for step in (message.step - 2, message.step + 1):
            yield peer, replace(message, step=step), f"{message.step} is next"
    if kind == "dump":
        yield peer, replace(message, numbers={next(iter(core.job.split.pushed)): -1}), "has no number"
    for name in numbers:
        yield peer, replace(message, numbers={**numbers, name: np.nan}), name
        if name != "loss":
            yield peer, replace(message, numbers={**numbers, name: -2}), name
        if kind in ("push", "load") and name not in LAPS:  # timings are optional
            yield peer, replace(message, numbers={n: v for n, v in numbers.items() if n != name}), "lacks"
    for name, tensor in tensors.items():
        variable = name.partition("/")[2] or name
        if kind == "join":
            yield peer, with_tensors(message, vector=None), "lacks"
            if core._joins:
                yield peer, with_tensors(message, vector=np.zeros(tensor.size + 1)), "vector must be"
            continue
        yield peer, with_tensors(message, **{name: tensor.astype("int16")}), f"{name} must be"
        yield peer, with_tensors(message, **{name: tensor[None]}), f"{name} must be"
        if not name.startswith(WANT) and kind != "load":
            yield peer, with_tensors(message, **{name: None}), "lacks"
        if name.startswith((VALUE, VECTOR)) and tensor.size:
            yield peer, with_tensors(message, **{name: tensor[1:]}), "must be"
            for bad in (np.nan, -np.inf) if kind == "push" and tensor.dtype.kind == "f" else ():
                yield peer, with_tensors(message, **{name: with_first(tensor, bad)}), "NaN or infinite"
        if name.startswith((IDS, WANT)) and len(tensor) > 1:
            if height := core.shard.types[variable].shape[0]:
                for id in (-1, height):
                    yield peer, with_tensors(message, **{name: with_first(tensor, id)}), f"id {id} is outside"
            else:
                id = np.flatnonzero(buckets_of(np.arange(99)) % 2 != core.shard.index)[0]
                yield peer, with_tensors(message, **{name: with_first(tensor, id)}), f"id {id} belongs to another"
            if name.startswith(IDS):
                yield (
                    peer,
                    with_tensors(message, **{name: with_first(tensor, tensor[1])}),
                    f"repeats the id {tensor[1]}",
                )


def model(height):
    """Its steps use every verb: a loss whose totals are joined, and a clip by a norm over both servers."""
    cost = click_model(height)
    loss = fluid.layers.reduce_sum(cost) / fluid.layers.reduce_sum(fluid.layers.exp(cost))
    fluid.optimizer.Adam(0.05, grad_clip=fluid.clip.GradientClipByGlobalNorm(0.01)).minimize(loss)
    loss.block.program.startup.random_seed = 7
    return loss


def run(monkeypatch, loss, height, before=lambda *_: None, **options):
    """Train twice, so that the second job loads. `before` sees each request ahead of its server."""

    class Watched(Core):
        def handle(self, peer, message):
            before(super(), self, peer, message)
            return super().handle(peer, message)

    monkeypatch.setattr(local, "Core", Watched)
    scope, data = fluid.Scope(), source_of(click_batches([4, 3, 5], [2, 6], height=height))
    losses = [fluid.train(loss, data, scope=scope, pservers=2, local=True, **options).losses for _ in range(2)]
    return losses, state_of(loss.block.program, scope)


@pytest.mark.parametrize("height", [50, None], ids=["sized", "hashed"])
@pytest.mark.parametrize("mode", ["sync", "async", "hybrid", "geo"])
def test_every_mistake_is_refused_and_the_result_is_the_same(monkeypatch, mode, height):
    if mode == "sync":
        loss = model(height)
    else:
        fluid.optimizer.SGD(0.1).minimize(loss := fluid.layers.mean(click_model(height)))
        loss.block.program.startup.random_seed = 7
    verbs = set()

    def err(plain, core, peer, message):
        verbs.add(message.kind)
        for sender, wrong, cause in mistakes(core, peer, message):
            assert cause in refusal(plain, sender, wrong)

    losses, state = run(monkeypatch, loss, height, mode=mode)
    got_losses, got = run(monkeypatch, loss, height, err, mode=mode)
    assert got_losses == losses
    assert_same_state(got, state, rtol=0, atol=0)
    assert verbs >= {"begin", "push", "rest", "leave", "load", "dump", "status"}
    assert mode != "sync" or verbs >= {"join", "totals"}


@pytest.fixture
def recorded(monkeypatch):
    """A hash table's job, and the requests that its first server had."""
    jobs, requests = [], []

    def record(_, core, peer, message):
        if core.shard.index == 0:
            jobs.append(core.job)
            requests.append((peer, message))

    run(monkeypatch, model(None), None, record)
    return jobs[0], requests


def first(requests, kind):
    return next(message for peer, message in requests if message.kind == kind and peer == 0)


def test_a_request_waits_its_turn(recorded):
    job, requests = recorded
    core, push = Core(job, 0), first(requests, "push")
    assert not list(core.handle(0, push))
    assert not list(core.handle(0, push))  # a repeat, which shares the answer that is to come
    for again in (replace(push, step=1), Message("rest"), Message("begin")):
        assert "still under way" in refusal(core, 0, again)
    core = Core(job, 0)
    list(core.handle(0, Message("leave")))
    assert "has left" in refusal(core, 0, push)


def test_a_huge_gradient_is_not_taken_for_an_infinite_one(recorded):
    job, requests = recorded
    push = first(requests, "push")
    huge = {name: np.full_like(value, 1e30) for name, value in push.tensors.items() if value.dtype == "float32"}
    with np.errstate(all="raise"):
        assert huge and not list(Core(job, 0).handle(0, with_tensors(push, **huge)))


def test_what_a_request_may_ask_for_is_bounded(recorded):
    job, requests = recorded
    core, want = Core(job, 0), first(requests, "begin").tensors[WANT + "table"]
    assert core.checker.max_bytes - checking.MAX_ROW_BYTES - checking.MAX_VECTOR_BYTES < 20_000
    huge = np.broadcast_to(want[0], checking.MAX_ROW_BYTES // 16 + 1)
    assert "over the limit" in refusal(core, 0, Message("pull", tensors={WANT + "table": huge}))
    assert "over the limit" in refusal(core, SIDE_LINE, Message("join", tensors={VECTOR: huge}))
    assert "from 0 to" in refusal(core, DRIVER, Message("dump", numbers={"table": -1}))
    assert "keeps no ledger" in refusal(core, DRIVER, Message("dump", numbers={"table@LEDGER": 0}))


def test_the_limit_grows_with_the_model(monkeypatch):
    x = fluid.data("x", [None, 25_000])
    fluid.optimizer.SGD(0.1).minimize(loss := fluid.layers.mean(fluid.layers.fc(x, 25_000)))

    def measure(job, index):
        monkeypatch.setattr("psfluid.ps.shard.starting_parts", lambda *_: ())
        raise LookupError(Core(job, index).checker.max_bytes)

    monkeypatch.setattr(local, "Core", measure)
    with pytest.raises(LookupError) as caught:
        fluid.train(loss, lambda *_: [], local=True)
    assert 2.5e9 < caught.value.args[0] < 2.6e9


def test_damaged_bytes_are_refused_or_served_in_bounded_memory(recorded):
    """Whatever both the decoder and the checker let through, the core can carry out."""
    job, requests = recorded
    rng, outcomes = np.random.default_rng(0), set()
    frames = [(peer, wire.encode(message, wire.InFrames())[0]) for peer, message in requests]
    core = Core(job, 0)
    tracemalloc.start()
    try:
        for attempt in range(3000):
            peer, frame = frames[rng.integers(len(frames))]
            damaged, at = bytearray(frame), rng.integers(len(frame))
            damaged[at : at + rng.choice([1, 1, 1, 8, 10_000])] = rng.bytes(rng.choice([0, 1, 1, 1, 8]))
            tracemalloc.reset_peak()
            held = tracemalloc.get_traced_memory()[0]
            try:
                message = wire.decode(bytes(damaged), iter(()), wire.InFrames(), 1 << 20)
                core.checker.check(peer, message, core._turn(peer % SIDE_LINE))
            except ValueError as problem:
                outcomes.add(type(problem))
                assert 0 < len(str(problem)) < 1000
                assert tracemalloc.get_traced_memory()[1] - held < 2 << 20
                continue
            tracemalloc.stop()  # compiling may follow
            with np.errstate(all="ignore"):
                outcomes.update(reply.error for _, reply in core.handle(peer, message))
            core = Core(job, 0) if attempt % 10 == 0 else core
            tracemalloc.start()
    finally:
        tracemalloc.stop()
    assert outcomes == {wire.WireError, ValueError, ""}
