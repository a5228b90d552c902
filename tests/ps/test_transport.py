"""What every kind of connection promises, and then what only gRPC can get wrong."""

import gc
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

import grpc
import numpy as np
import psutil
import pytest

from psfluid.proto import ps_pb2
from psfluid.ps.message import Message, ServerError
from psfluid.ps.transport import GrpcConnection, LocalHub, Server, settings, shared_memory, wire

TOKEN = "sésame\n"
HOST = "127.0.0.1"
needs_memfd = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs memfd")


class Playground:
    """Echoes, but holds "wait" requests until a "release", and fails on demand."""

    def __init__(self):
        self.held = {}
        self.arrivals = SimpleQueue()
        self.losses = SimpleQueue()

    def handle(self, peer, message):
        if message.kind == "wait":
            self.held[peer] = message
            self.arrivals.put(peer)
        elif message.kind == "release":
            live = np.zeros(3)
            for waiter, request in self.held.items():
                live += 1
                yield waiter, Message("released", tensors={**request.tensors, "live": live})
            live[:] = -1
            yield peer, message
        elif message.kind == "raise":
            raise KeyError("no such parameter")
        elif message.kind == "unsendable":
            yield peer, Message("reply", tensors={"z": np.zeros(1, complex)})
        else:
            yield peer, message

    def lost(self, peer):
        self.losses.put(peer)
        return [(waiter, Message("error", error=f"peer {peer} is gone")) for waiter in self.held]


@pytest.fixture
def service():
    return Playground()


@pytest.fixture
def address(service):
    running = Server(service, HOST, TOKEN)
    yield running.address
    running.stop(0)


@pytest.fixture(params=["local", "socket", pytest.param("shared", marks=needs_memfd)])
def connect(request, service):
    if request.param == "local":
        yield LocalHub(service).connect
        return
    address, shared = request.getfixturevalue("address"), request.param == "shared"

    def connect(peer):
        connection = stack.enter_context(GrpcConnection(address, peer, TOKEN, shared))
        assert connection.shared_memory == shared
        return connection

    with ExitStack() as stack:
        yield connect


def ask(connection, kind="echo", **tensors):
    connection.send(Message(kind, tensors=tensors))
    return connection.receive()


def hold(service, connection, **tensors):
    connection.send(Message("wait", tensors=tensors))
    service.arrivals.get(timeout=10)
    return connection


def random_tensor(rng):
    dtype = rng.choice([*"?bhiqBHIQefd", ">f4"])
    tensor = np.asarray(rng.uniform(0, 100, rng.integers(0, 9, rng.integers(0, 4)))).astype(dtype)
    return [tensor, tensor.T, np.flip(tensor), np.broadcast_to(tensor, (2, *tensor.shape))][rng.integers(4)]


@pytest.mark.parametrize("chunk_bytes", [128, wire.CHUNK_BYTES])
def test_any_message_comes_back_whole(connect, monkeypatch, chunk_bytes):
    monkeypatch.setattr(wire, "CHUNK_BYTES", chunk_bytes)
    rng, connection = np.random.default_rng(0), connect(-1)
    for step in range(-1, 60):
        tensors = {f"é{i}": random_tensor(rng) for i in range(rng.integers(6))}
        numbers = {"loss": rng.normal(), "rows": 2**53, "limit": np.inf, "single": np.float32(0.5)}
        connection.send(Message("echo", step << 40, numbers, tensors))
        reply = connection.receive()
        assert (reply.kind, reply.step, reply.numbers) == ("echo", step << 40, numbers)
        assert list(reply.tensors) == list(tensors)
        for name, got in reply.tensors.items():
            np.testing.assert_array_equal(got, tensors[name].astype(tensors[name].dtype.name), strict=True)
            assert got.flags.c_contiguous and got.flags.aligned and not got.flags.writeable
            if getattr(connection, "shared_memory", False):
                assert got.size == 0 or got.ctypes.data % 64 == 0


def test_views_of_the_last_reply_can_be_sent_while_messages_grow(connect):
    connection = connect(0)
    last = expected = np.arange(5)
    for size in (10, 300_000, 3_000_000, 7):
        reply = ask(connection, first=np.arange(size), second=last[::-1])
        np.testing.assert_array_equal(reply.tensors["second"], expected[::-1])
        last, expected = reply.tensors["first"], np.arange(size)
    connection.close()
    np.testing.assert_array_equal(last, expected)


def test_a_barrier_keeps_requests_and_copies_each_reply(connect, service):
    gradient = np.zeros(4)
    waiters = []
    for rank in range(40):  # more than a default thread pool holds
        gradient[:] = rank
        waiters.append(hold(service, connect(rank), gradient=gradient))
    ask(connect(-1), "release")
    for rank, waiter in enumerate(waiters):
        tensors = waiter.receive().tensors
        assert (tensors["gradient"].tolist(), tensors["live"].tolist()) == ([rank] * 4, [rank + 1] * 3)


@pytest.mark.parametrize(("kind", "cause"), [("raise", "no such parameter"), ("unsendable", "'z' has dtype 'complex")])
def test_a_failure_reaches_every_waiting_peer_and_the_server_goes_on(connect, service, kind, cause):
    idle, waiter, culprit = connect(0), hold(service, connect(1)), connect(2)
    culprit.send(Message(kind))
    for connection in (waiter, culprit):
        with pytest.raises(ServerError, match=f"(?s)Traceback.*{cause}"):
            connection.receive()
    ask(idle, "release")  # the waiter has had its one reply
    assert [ask(connection).kind for connection in (idle, waiter, culprit)] == ["echo"] * 3


def test_a_peer_that_leaves_a_barrier_is_lost_once(connect, service):
    stays, leaves = hold(service, connect(0)), hold(service, connect(1), x=np.arange(3))
    leaves.close()
    leaves.close()
    with pytest.raises(ServerError, match="peer 1 is gone"):
        stays.receive()
    with pytest.raises(ConnectionError, match="closed"):
        leaves.receive()
    assert service.losses.get() == 1 and service.losses.empty()
    assert service.held[1].tensors["x"].tolist() == [0, 1, 2]


def test_a_newer_connection_replaces_the_older(connect, service):
    older, newer = connect(0), connect(0)
    assert service.losses.get_nowait() == 0
    with pytest.raises(ConnectionError, match="newer connection of peer 0"):
        ask(older, "wait")
    older.close()
    assert ask(newer).kind == "echo"
    assert service.losses.empty() and not service.held


def test_misuse_is_refused_and_harms_nothing(connect):
    connection = connect(0)
    with pytest.raises(RuntimeError, match="no request is outstanding"):
        connection.receive()
    with pytest.raises(ValueError, match="'words' has dtype 'object'"):
        ask(connection, words=np.array([None]))
    connection.send(Message("first"))
    with pytest.raises(RuntimeError, match="has not been received"):
        connection.send(Message("second"))
    assert connection.receive().kind == "first"
    connection.close()
    with pytest.raises(ConnectionError, match="closed"):
        ask(connection)


def test_a_local_receive_never_blocks(service):
    hub = LocalHub(service)
    waiter = hold(service, hub.connect(3))
    with pytest.raises(RuntimeError, match="peer 3 would wait for ever"):
        waiter.receive()
    ask(hub.connect(0), "release")
    assert waiter.receive().kind == "released"


def test_calls_into_the_service_never_overlap(address, service):
    busy = threading.Lock()

    def handle(peer, message):
        assert busy.acquire(blocking=False)
        time.sleep(0.001)
        busy.release()
        return [(peer, Message(str(peer)))]

    def chat(peer):
        with GrpcConnection(address, peer, TOKEN) as connection:
            return {ask(connection).kind for _ in range(20)}

    service.handle = handle
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(chat, range(4))) == [{"0"}, {"1"}, {"2"}, {"3"}]


@needs_memfd
@pytest.mark.parametrize("end", ["client", "server"])
def test_a_segment_that_is_not_the_offered_one_means_the_socket(address, monkeypatch, end):
    def as_on_another_host(offer):
        here = "client" if threading.current_thread() is threading.main_thread() else "server"
        nonce = "another" if here == end else offer.nonce
        return shared_memory.PeerSegment(ps_pb2.Segment(pid=offer.pid, fd=offer.fd, nonce=nonce))

    monkeypatch.setattr(wire, "PeerSegment", as_on_another_host)
    with GrpcConnection(address, 0, TOKEN) as connection:
        assert not connection.shared_memory
        assert ask(connection, x=np.arange(2)).tensors["x"].tolist() == [0, 1]


def test_neither_memfd_nor_a_working_proxy_is_needed(address, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with socket.socket() as deaf:
        deaf.bind((HOST, 0))
        monkeypatch.setenv("grpc_proxy", f"http://{HOST}:{deaf.getsockname()[1]}")
        monkeypatch.setenv("no_grpc_proxy", "nothing.invalid")
        with GrpcConnection(address, 0, TOKEN, connect_seconds=10) as connection:
            assert not connection.shared_memory
            assert ask(connection, x=np.arange(2)).tensors["x"].tolist() == [0, 1]


@pytest.mark.parametrize("token", ["guess", ""])
def test_a_wrong_token_is_refused_and_never_shown(address, service, capfd, token):
    with pytest.raises(ConnectionError, match=f"{address}: the token is not this job's$"):
        GrpcConnection(address, 0, token)
    assert service.losses.empty()
    assert "same" not in "".join(capfd.readouterr())


def test_a_server_needs_a_token_and_a_port_of_its_own(address, service):
    with pytest.raises(ValueError, match="token"):
        Server(service, HOST, "")
    with pytest.raises(OSError, match=f"cannot listen on {address}"):
        Server(service, HOST, TOKEN, port=int(address.split(":")[1]))


@pytest.mark.parametrize(
    ("protocol", "frames", "cause"),
    [
        ("0", [b""], "protocol version '1' and the client '0'"),
        ("1", [], "missing handshake"),
        ("1", [b"\xff"], "handshake"),
        ("1", [b"", b"", b"\xff" * 64], "malformed message"),
        ("1", [b"", b"", bytes(wire.MAX_FRAME_BYTES + 1)], "larger than max"),
    ],
    ids=["version", "no hello", "bad hello", "bad header", "long frame"],
)
def test_a_bad_stream_is_refused_and_the_server_goes_on(address, protocol, frames, cause):
    metadata = ((settings.TOKEN_KEY, TOKEN.encode()), (settings.PROTOCOL_KEY, protocol))
    with grpc.insecure_channel(address, settings.grpc_options(30)) as channel:
        exchange = channel.stream_stream(settings.EXCHANGE)
        with pytest.raises(grpc.RpcError, match=cause):
            list(exchange(iter(frames), metadata=metadata, timeout=10))
    with GrpcConnection(address, 0, TOKEN) as connection:
        assert ask(connection).kind == "echo"


def test_a_late_server_is_awaited_but_not_for_ever(service):
    with socket.socket() as placeholder, ThreadPoolExecutor(1) as pool:
        placeholder.bind((HOST, 0))
        port = placeholder.getsockname()[1]
        early = pool.submit(GrpcConnection, f"{HOST}:{port}", 0, TOKEN, connect_seconds=20)
        with pytest.raises(ConnectionError, match=rf"{HOST}:{port}: no answer within 0\.3 seconds"):
            GrpcConnection(f"{HOST}:{port}", 1, TOKEN, connect_seconds=0.3)
        placeholder.close()
        late = Server(service, HOST, TOKEN, port=port)
        with early.result() as connection:
            assert ask(connection).kind == "echo"
        late.stop()


def test_stopping_lets_the_last_reply_out_and_ends_waits(service):
    running = Server(service, HOST, TOKEN)
    waiter = hold(service, GrpcConnection(running.address, 0, TOKEN))
    with GrpcConnection(running.address, 1, TOKEN) as last, ThreadPoolExecutor(1) as pool:
        last.send(Message("goodbye"))
        stopped = pool.submit(running.stop)
        assert last.receive().kind == "goodbye"
        service.held.clear()
        stopped.result()
    with pytest.raises(ConnectionError, match=running.address):
        waiter.receive()


@pytest.fixture
def child():
    """Runs Python code in a process that has this module's names."""
    children = []

    def start(code):
        prelude = f"import runpy; globals().update(runpy.run_path({__file__!r}))\n"
        children.append(subprocess.Popen([sys.executable, "-c", prelude + code], stdout=subprocess.PIPE, text=True))
        return children[-1]

    yield start
    for process in children:
        process.kill()
        process.communicate()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_dead_server_is_noticed(child, fate):
    process = child("s = Server(Playground(), HOST, TOKEN); print(s.address, flush=True); time.sleep(60)")
    address = process.stdout.readline().strip()
    connection = GrpcConnection(address, 0, TOKEN, silence_seconds=1.5)
    assert connection.shared_memory == hasattr(os, "memfd_create")
    assert ask(connection, x=np.arange(2)).tensors["x"].tolist() == [0, 1]
    connection.send(Message("wait"))
    process.send_signal(fate)
    with pytest.raises(ConnectionError, match=f"lost the parameter server at {address}"):
        connection.receive()
    assert fate == signal.SIGKILL or process.poll() is None


def test_a_long_wait_survives_but_a_frozen_peer_is_lost(child, service):
    running = Server(service, HOST, TOKEN, silence_seconds=1.5)
    process = child(f"ask(GrpcConnection({running.address!r}, 1, TOKEN, silence_seconds=1.5), 'wait')")
    assert service.arrivals.get(timeout=30) == 1
    with hold(service, GrpcConnection(running.address, 0, TOKEN, silence_seconds=1.5)) as waiter:
        time.sleep(3)  # more pings than gRPC's defaults send or tolerate
        assert service.losses.empty()
        process.send_signal(signal.SIGSTOP)
        assert service.losses.get(timeout=15) == 1
        with pytest.raises(ServerError, match="peer 1 is gone"):
            waiter.receive()
    running.stop(0)


def test_a_process_exits_with_a_server_and_a_connection_open(child):
    process = child("p = Playground(); s = Server(p, HOST, TOKEN); c = hold(p, GrpcConnection(s.address, 0, TOKEN))")
    assert process.wait(timeout=30) == 0


@needs_memfd
@pytest.mark.usefixtures("address")  # a running server keeps gRPC's process-wide poller open for both counts
def test_nothing_outlives_close_and_stop():
    def held():
        segments = Path("/proc/self/maps").read_text().count("memfd:psfluid")
        return np.array([psutil.Process().num_fds(), threading.active_count(), segments])

    def session():
        running = Server(Playground(), HOST, TOKEN)
        connections = [GrpcConnection(running.address, rank, TOKEN, shared_memory=rank > 0) for rank in range(3)]
        for connection in connections:
            ask(connection, x=np.zeros(500_000))
            connection.close()
        GrpcConnection(running.address, 3, TOKEN)  # forgotten
        with pytest.raises(ConnectionError):
            GrpcConnection(running.address, 4, "guess")
        running.stop()
        return running, connections

    kept = [session()]  # still referenced, so that it is close and stop that free things
    gc.collect()
    time.sleep(0.3)
    before = held()
    kept += [session() for _ in range(3)]
    deadline = time.monotonic() + 5  # gRPC's threads end just after their channel
    while (held() > before).any() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (held() <= before).all() and held()[2] == 0, (held(), before)


@pytest.mark.slow
def test_a_message_over_two_gigabytes(connect, service):
    row = np.arange(1 << 20, dtype=np.int32)
    service.handle = lambda peer, message: [
        (peer, Message("count", sum(np.array_equal(got, row) for part in message.tensors.values() for got in part)))
    ]
    parts = {f"part{i}": np.broadcast_to(row, (13, len(row))) for i in range(40)}
    assert ask(connect(0), **parts).step == 520
