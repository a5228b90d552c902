"""Two async pushes in one message are two steps, each counted once."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ps import pairing
from psfluid.ps.core import Core
from psfluid.ps.job import Job, Shape
from psfluid.ps.pairing import PairingWorker
from psfluid.ps.protocol import EARLIER, VALUE
from psfluid.ps.transport import LocalHub
from psfluid.ps.worker import Worker
from support.distributed import click_batches, click_model
from support.simulation import SlowNetwork


class Recording(Core):
    def handle(self, peer, message):
        self.last = message
        return super().handle(peer, message)


def cluster(loss, kind, servers=2):
    shape, program = Shape(2, servers, "async"), loss.block.program
    job = Job(shape.split(program.ir, loss.name), shape, program.startup.ir, seed=3)
    cores = [Recording(job, index, threaded=False) for index in range(servers)]
    hubs = [LocalHub(core) for core in cores]
    return cores, [kind(job, lambda server, peer: hubs[server].connect(peer), rank) for rank in range(2)]


@pytest.fixture
def loss():
    loss = fluid.layers.mean(click_model())
    fluid.optimizer.Adam(0.1).minimize(loss)
    return loss


def send_pair(worker, feeds):
    worker.begin(feeds)
    for feed in feeds:
        worker.compute(feed)
    worker.push()


def test_a_pair_equals_two_trainers_that_began_together(loss):
    (feeds,) = click_batches([4, 6])
    paired, (worker, _) = cluster(loss, PairingWorker)
    send_pair(worker, feeds)
    single, workers = cluster(loss, Worker)
    for each, feed in zip(workers, feeds, strict=True):
        each.begin([feed])
        each.compute(feed)
    for each in workers:
        each.push()
    for got, want in zip(paired, single, strict=True):
        assert (got.step, got.examples) == (2, 10)
        np.testing.assert_equal(got.shard.state, want.shard.state)
    np.testing.assert_array_equal(worker.scope.get("fc_0.w_0"), workers[1].scope.get("fc_0.w_0"))


def test_a_pair_that_is_sent_again_counts_once(loss):
    (core,), (worker, _) = cluster(loss, PairingWorker, servers=1)
    send_pair(worker, click_batches([4, 6])[0])
    ((peer, reply),) = core.handle(0, core.last)
    assert (peer, reply.kind, core.step, core.examples) == (0, "parameters", 2, 10)


@pytest.mark.parametrize("prefix", [EARLIER + VALUE, VALUE])
def test_a_pair_with_a_wrong_push_changes_nothing(loss, prefix):
    (core,), (worker, _) = cluster(loss, PairingWorker, servers=1)
    send_pair(worker, click_batches([4, 6])[0])
    wrong = core.last
    wrong.step += 2
    wrong.tensors[next(name for name in wrong.tensors if name.startswith(prefix))] = np.zeros(1)
    ((_, reply),) = core.handle(0, wrong)
    assert "refused" in reply.error and core.step == 2


@pytest.mark.parametrize(("most", "batches"), [(1 << 20, 2), (64, 1)])
def test_only_small_pushes_pair(loss, monkeypatch, most, batches):
    monkeypatch.setattr(pairing, "MAX_BYTES", most)
    _, (worker, _) = cluster(loss, PairingWorker)
    worker.stopwatch = SlowNetwork()
    send_pair(worker, click_batches([4])[0])
    assert worker.batches_per_push == batches


def test_what_trainers_count_is_counted_once_for_each_batch_of_a_pair():
    cost = click_model()
    label = fluid.layers.cast(cost.block.var("y"), "int64")
    score = fluid.layers.sigmoid(fluid.layers.batch_norm(cost))
    _, _, (*_, positives, negatives) = fluid.layers.auc(fluid.layers.concat([1 - score, score], 1), label)
    fluid.optimizer.SGD(0.1).minimize(loss := fluid.layers.mean(score))
    (core,), (worker, _) = cluster(loss, PairingWorker, servers=1)
    for feeds in click_batches([4, 6], [3, 8]):
        send_pair(worker, feeds)
    assert core.shard.state[positives.name].sum() + core.shard.state[negatives.name].sum() == 21
