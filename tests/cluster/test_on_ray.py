"""What only real processes can show."""

import time

import numpy as np
import psutil
import pytest
import ray

import psfluid as fluid
from psfluid.cluster.actors import Role
from psfluid.cluster.cluster import POLL_SECONDS
from psfluid.cluster.on_ray import _gather
from psfluid.cluster.ray_session import ray_session
from support.distributed import click_batches, click_model


def trained():
    loss = fluid.layers.mean(click_model())
    fluid.optimizer.SGD(0.1).minimize(loss)
    return loss


def descendants():
    return {child for child in psutil.Process().children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE}


def test_a_readers_exception_stops_the_job_with_its_traceback_and_leaves_no_process():
    batch, before, titles = click_batches([4])[0][0], descendants(), set()

    def flaky_reader(rank, trainers, epoch):
        for step in range(10**9):
            if rank == 1 and step == 200:
                raise KeyError("no such column")
            yield batch

    def watch(progress):
        titles.update(
            child.cmdline()[0].partition(".")[0] for child in descendants() if child.name().startswith("ray::")
        )

    with pytest.raises(KeyError, match="no such column") as caught:
        fluid.train(trained(), flaky_reader, progress=watch)
    assert "trainer 1" in caught.value.__notes__[0]
    assert "in flaky_reader" in caught.value.__notes__[0]
    assert {"ray::Trainer", "ray::ParameterServer"} <= titles
    assert descendants() <= before


def test_a_trainer_that_makes_no_progress_is_named():
    batch = click_batches([4])[0][0]

    def stuck_reader(rank, trainers, epoch):
        yield from [batch] * 3
        time.sleep(600 * rank)
        yield batch

    with pytest.raises(TimeoutError, match=r"waiting for (trainer 0, )?trainer 1\."):
        fluid.train(trained(), stuck_reader, stall_seconds=4)


@pytest.mark.parametrize(("staleness", "per_message"), [(1000, 1), (None, 2)])
def test_fast_trainers_wait_for_a_slow_server_so_that_nothing_piles_up(tmp_path, staleness, per_message):
    loss, sgd = fluid.layers.mean(click_model()), fluid.optimizer.SGD(0.1)

    @fluid.operator("slowly")
    class Slowly:
        pointwise, differentiable = True, False

        def kernel(self, x):
            time.sleep(0.02)
            with (tmp_path / "events").open("a") as events:
                events.write("-")
            return x

    sgd.apply_gradients([(p, Slowly(g)) for p, g in sgd.backward(loss) if p.name == "fc_0.w_0"])
    batch = click_batches([4])[0][0]

    def reader(rank, trainers, epoch):
        for _ in range(40):
            with (tmp_path / "events").open("a") as events:
                events.write("+")
            yield batch

    assert len(fluid.train(loss, reader, mode="async", staleness=staleness).losses) == 80
    unapplied = np.cumsum([1 if event == "+" else -1 for event in (tmp_path / "events").read_text()])
    assert unapplied.max() <= 2 * 2 * per_message  # each trainer has one message under way, and has read for one more


def test_the_servers_are_polled_by_time_and_not_once_for_each_trainer():
    polls = []
    with ray_session(None, 1):
        actor = ray.remote(Role).remote()
        ray.get(actor.ready.remote())
        began = time.monotonic()
        results = _gather(dict.fromkeys(range(100), actor), lambda _, one: one.ready.remote(), lambda: polls.append(1))
        assert 1 <= len(polls) <= 1 + (time.monotonic() - began) / POLL_SECONDS
    assert len(results) == 100
