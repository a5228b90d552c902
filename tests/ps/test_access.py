"""What a caller without the token gets, where the token never shows, and a whole job behind TLS."""

import hmac
import socket
import threading
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import SimpleQueue

import grpc
import numpy as np
import psutil
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import psfluid as fluid
from psfluid.ps.message import Message
from psfluid.ps.transport import GrpcConnection, Server, Token, client, gate, settings
from support.certificates import issue
from support.distributed import assert_equals_one_process, click_batches, click_model

HOST, TOKEN = "127.0.0.1", "open-sesame-4f9a"


class Echo:
    def handle(self, peer, message):
        return [(peer, message)]

    def lost(self, peer):
        return []


@pytest.fixture
def address():
    server = Server(Echo(), HOST, TOKEN, max_bytes=1024)
    yield server.address
    server.stop(0)


@pytest.fixture
def channel(address):
    with grpc.insecure_channel(address, settings.grpc_options(30)) as channel:
        yield channel


@pytest.fixture
def threads(monkeypatch):
    """Counts the threads that servers have started for calls."""
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (started.append(thread.name), start(thread))[1])
    return lambda: started.count("psfluid-stream")


@pytest.fixture
def silence():
    """Makes requests that never come."""
    with ExitStack() as stack:

        def requests():
            stack.callback((queue := SimpleQueue()).put, None)
            return iter(queue.get, None)

        yield requests


def echo(address, size=1, **options):
    with GrpcConnection(address, 0, TOKEN, **options) as connection:
        connection.send(Message("echo", tensors={"x": np.zeros(size, np.uint8)}))
        return len(connection.receive().tensors["x"])


def test_health_answers_without_the_token(channel):
    health = HealthStub(channel)
    for service in ("", settings.SERVICE):
        assert health.Check(HealthCheckRequest(service=service), timeout=10).status == HealthCheckResponse.SERVING
    for call, code in [
        (lambda: health.Check(HealthCheckRequest(service="other"), timeout=10), "NOT_FOUND"),
        (lambda: channel.unary_unary(gate.HEALTH_CHECK)(b"\xff", timeout=10), "INVALID_ARGUMENT"),
        (lambda: next(health.Watch(HealthCheckRequest(), timeout=10)), "UNIMPLEMENTED"),
    ]:
        with pytest.raises(grpc.RpcError) as caught:
            call()
        assert caught.value.code().name == code


def test_health_checks_that_never_ask_are_few_and_brief_and_hinder_no_one(address, channel, threads, silence):
    calls = [channel.stream_unary(gate.HEALTH_CHECK).future(silence(), timeout=60) for _ in range(12)]
    assert HealthStub(channel).Check(HealthCheckRequest(), timeout=10).status == HealthCheckResponse.SERVING
    assert {call.code().name for call in calls} == {"OK", "CANCELLED"}
    assert threads() == gate.HEALTH_READERS
    assert echo(address) == 1


@pytest.mark.parametrize("offered", [None, b"", TOKEN[:-1].encode(), TOKEN.encode() + b"x"])
def test_a_call_without_the_token_gets_no_thread_and_is_ended(address, channel, threads, silence, offered):
    metadata = [(settings.PROTOCOL_KEY, settings.PROTOCOL), *[(settings.TOKEN_KEY, offered)] * (offered is not None)]
    exchange = channel.stream_stream(settings.EXCHANGE)
    calls = [exchange(frames, metadata=metadata, timeout=60) for _ in range(20) for frames in (silence(), iter([b"x"]))]
    assert {call.code().name for call in calls} == {"UNAUTHENTICATED"}
    assert threads() == 0
    assert echo(address) == 1 and threads() == 1


def test_a_socket_that_says_nothing_is_closed():
    server = Server(Echo(), HOST, TOKEN, silence_seconds=0.5)
    idle = socket.create_connection((HOST, int(server.address.split(":")[1])), timeout=20)
    with idle, suppress(ConnectionResetError):
        while idle.recv(4096):  # raises TimeoutError if the server keeps it
            pass
    server.stop(0)


def test_the_token_is_compared_in_constant_time(address, monkeypatch):
    monkeypatch.setattr(hmac, "compare_digest", lambda offered, token: False)
    with pytest.raises(ConnectionError, match="the token is not this job's"):
        echo(address)


@pytest.mark.parametrize("shared_memory", [False, True])
def test_a_request_over_the_servers_limit_is_refused(address, shared_memory):
    with pytest.raises(ConnectionError, match="over the limit of 1,024 bytes"):
        echo(address, 1025, shared_memory=shared_memory)
    assert echo(address, 1024, shared_memory=shared_memory) == 1024


def test_no_error_or_repr_shows_a_token(address, capfd):
    taken = int(address.split(":")[1])
    for attempt in (
        lambda: GrpcConnection(address, 0, TOKEN + "-wrong"),
        lambda: GrpcConnection(address, 0, TOKEN * 100),
        lambda: Server(Echo(), HOST, TOKEN, port=taken),
    ):
        with pytest.raises((OSError, ValueError)) as caught:
            attempt()
        print(*traceback.TracebackException.from_exception(caught.value, capture_locals=True).format())
    with GrpcConnection(address, 0, TOKEN) as connection:
        print(vars(connection), [Token(TOKEN)])
    output = "".join(capfd.readouterr())
    assert "token = <token>" in output and TOKEN not in output


def test_bad_tls_files_stop_a_job_before_it_starts(tmp_path):
    loss = fluid.layers.mean(click_model())
    fluid.optimizer.SGD(0.1).minimize(loss)
    with pytest.raises(FileNotFoundError, match="cannot read the TLS") as caught:
        fluid.train(loss, lambda *_: [], tls=fluid.Tls(*[tmp_path / "absent.pem"] * 3))
    assert not hasattr(caught.value, "__notes__")  # as it would have, coming from an actor
    with pytest.raises(TypeError, match=r"tls must be a fluid\.Tls"):
        fluid.train(loss, lambda *_: [], tls=True)


def test_a_job_on_ray_trains_behind_tls_and_leaks_neither_token_nor_key(tmp_path, monkeypatch, capfd):
    import ray

    monkeypatch.setenv("PSFLUID_TOKEN", TOKEN)
    tls, loss = issue(tmp_path, mutual=True), fluid.layers.mean(click_model())
    fluid.optimizer.Adam(0.1).minimize(loss)
    texts = {}
    # The driver can dial with TLS alone, so the servers must speak it, and then so must the trainers.
    monkeypatch.setattr(client.grpc, "insecure_channel", None)

    def watch(progress):
        logs = Path(ray._private.worker._global_node.get_logs_dir_path())
        for path in filter(Path.is_file, logs.rglob("*")):
            texts[path] = path.read_text(errors="replace")
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                texts[child.pid] = " ".join(child.cmdline())

    batches = click_batches([4, 3, 5], [2, 6])
    assert_equals_one_process(loss, batches, local=False, tls=tls, shared_memory=False, progress=watch)
    assert any("python-core-worker" in str(name) for name in texts)
    assert any(text.startswith("ray::Trainer") for text in texts.values())
    texts["output"] = "".join(capfd.readouterr())
    key = Path(tls.key).read_text().splitlines()[1]
    assert [name for name, text in texts.items() if TOKEN in text or key in text] == []
