"""Tensors that are read where they lie, and replies that come through the hatch."""

import os
import resource
import select
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import numpy as np
import psutil
import pytest

import psfluid as fluid
from psfluid.cluster.pulse import Mute
from psfluid.ir.types import FLOAT32, VarType
from psfluid.ps.job import Job, Shape
from psfluid.ps.lending import lent_gradients, lent_parameters
from psfluid.ps.message import Disconnected, Message
from psfluid.ps.transport import GrpcConnection, Server, wire
from psfluid.ps.transport.hatch import OwnHatch, PeerHatch
from psfluid.ps.transport.shared_memory import LentArrays
from psfluid.runtime.keys import Keys
from psfluid.runtime.runner import Runner
from support.distributed import assert_same_state, click_batches, click_model, on_cluster

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs memfd")
TYPES = {"first": VarType((3,), FLOAT32), "matrix": VarType((4, 5), FLOAT32)}


class Lender:
    """Answers with its matrix, which it lends unless asked for a copy, and with what it was sent."""

    def __init__(self):
        self.lent = LentArrays(TYPES)

    def handle(self, peer, message):
        self.seen, matrix = message.tensors, self.lent.arrays["matrix"]
        tensors = {"rows": matrix[1:], "strided": matrix[:, 0], **message.tensors}
        yield peer, Message("reply", tensors=tensors, lends=message.kind != "copy")

    def lost(self, peer):
        return ()


@pytest.fixture
def served():
    service = Lender()
    server = Server(service, "127.0.0.1", "token", lent=service.lent)
    yield service, server.address
    server.stop(0)


def ask(connection, message):
    connection.send(message)
    return connection.receive().tensors


@pytest.mark.parametrize(("kind", "shared", "is_live"), [("lend", True, 1), ("copy", True, 0), ("lend", False, 0)])
def test_only_what_is_lent_on_one_host_is_not_copied(served, kind, shared, is_live):
    (service, address), mine = served, LentArrays(TYPES)
    theirs = service.lent.arrays["matrix"]
    theirs[...], mine.arrays["matrix"][...] = np.arange(20).reshape(4, 5), 7
    with GrpcConnection(address, 0, "token", shared, lent=mine) as connection:
        reply = ask(connection, Message(kind, tensors={"mine": mine.arrays["matrix"]}, lends=kind == "lend"))
        theirs += 100
        mine.arrays["matrix"] += 1
        np.testing.assert_array_equal(reply["rows"], np.arange(5, 20).reshape(3, 5) + 100 * is_live)
        np.testing.assert_array_equal(service.seen["mine"], np.full((4, 5), 7 + is_live))
        assert reply["strided"].tolist() == [0, 5, 10, 15] and (reply["mine"] == 7).all()
        assert not reply["rows"].flags.writeable


@pytest.mark.parametrize(("offered", "place", "why"), [(False, 0, "never offered"), (True, 1 << 40, "do not fit")])
def test_a_place_outside_what_was_lent_is_refused(served, monkeypatch, offered, place, why):
    mine = LentArrays(TYPES)
    with GrpcConnection(served[1], 0, "token", lent=mine if offered else None) as connection:
        connection._carrier.lent = mine
        monkeypatch.setattr(mine, "place_of", lambda tensor: place)
        with pytest.raises(Disconnected, match=why):
            ask(connection, Message("lend", tensors={"x": np.zeros(3)}, lends=True))


def test_headers_too_long_for_the_hatch_and_short_ones_keep_their_order(served):
    with GrpcConnection(served[1], 0, "token") as connection:
        for count in (1, 3000, 2, 150, 1):
            reply = ask(connection, Message("copy", tensors={f"tensor {i}": np.full(1, i) for i in range(count)}))
            assert [reply[f"tensor {i}"].item() for i in range(count)] == list(range(count)) and len(reply) == count + 2


@pytest.mark.parametrize("size", [select.PIPE_BUF, select.PIPE_BUF + 1])
def test_the_hatch_takes_a_frame_whole_or_not_at_all(size):
    frame = b"x" * size
    with closing(OwnHatch()) as own, closing(PeerHatch(os.getpid(), own.fd)) as peer:
        left = own.hand_over([frame])
        assert (peer.take(bool), left) == ((frame, []) if size == select.PIPE_BUF else (None, [frame]))


def test_closing_ends_another_threads_wait_at_the_hatch():
    server = Server(Mute(), "127.0.0.1", "token")
    with ThreadPoolExecutor() as pool, GrpcConnection(server.address, 0, "token") as connection:
        waiting = pool.submit(ask, connection, Message("unanswered"))
        assert connection.shared_memory and not wait([waiting], 0.15).done
    server.stop(0)
    assert isinstance(waiting.exception(), Disconnected)


def test_a_connection_between_hosts_keeps_no_segment(served, monkeypatch):
    def out_of_reach(offer):
        raise FileNotFoundError

    def descriptors(peer, shared_memory):
        before = psutil.Process().num_fds()
        ask(connections.enter_context(GrpcConnection(served[1], peer, "token", shared_memory)), Message("copy"))
        return psutil.Process().num_fds() - before

    monkeypatch.setattr(wire, "PeerSegment", out_of_reach)
    with ExitStack() as connections:
        descriptors(0, False)  # gRPC opens some of its own
        assert descriptors(1, True) <= 2  # a socket at each end


def test_a_server_may_open_as_many_files_as_the_system_allows():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    Server(Mute(), "127.0.0.1", "token").stop(0)
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (hard, hard)


@pytest.fixture
def wide_loss():
    hidden = fluid.layers.fc(fluid.layers.fc(click_model(), 300, act="tanh"), 200, act="tanh", param_attr="wide")
    loss = fluid.layers.mean(fluid.layers.square(hidden - 0.5))
    fluid.optimizer.Momentum(0.1, 0.9).minimize(loss)
    loss.block.program.startup.random_seed = 5
    return loss


@pytest.mark.parametrize(("mode", "parameters"), [("sync", ["wide"]), ("async", [])])
def test_large_arrays_are_lent_unless_they_change_under_a_reader(wide_loss, mode, parameters):
    shape, program = Shape(mode=mode), wide_loss.block.program
    job = Job(shape.split(program.ir, wide_loss.name), shape, program.startup.ir, seed=1)
    assert list(lent_parameters(job, 0)) == parameters
    assert [type.shape for type in lent_gradients(job).values()] == [(300, 200)]


def test_a_gradient_is_computed_into_its_room(wide_loss):
    fluid.Executor().run(fluid.default_startup_program())
    room, (feed,) = np.zeros((300, 200), "float32"), click_batches([4])[0]
    runner = Runner(wide_loss.block.program.ir, list(feed), ["wide@GRAD"], fluid.CPUPlace(), rooms={"wide@GRAD": room})
    assert runner(feed, fluid.global_scope(), Keys())[0] is room and room.any()


@pytest.mark.parametrize(("mode", "pservers"), [("sync", 1), ("sync", 2), ("geo", 1)])
def test_lending_changes_no_bit(wide_loss, mode, pservers):
    batches, options = click_batches([4] * 12, [3] * 5), {"mode": mode, "pservers": pservers, "epochs": 2}
    (result, got), (wanted, want) = (on_cluster(wide_loss, batches, local=x, **options) for x in (False, True))
    assert result.losses == wanted.losses
    assert_same_state(got, want, rtol=0, atol=0)
