"""TLS with real certificates: it hides what crosses, and every slip gives its own error."""

import datetime
import socket
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import trustme

from psfluid.ps.message import Message
from psfluid.ps.transport import GrpcConnection, Server, Tls
from support.certificates import NAME, issue

HOST, TOKEN = "127.0.0.1", "a-token-worth-hiding"
WORDS = b"rows worth hiding"


class Echo:
    def handle(self, peer, message):
        return [(peer, message)]

    def lost(self, peer):
        return []


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def start(tls):
            server = Server(Echo(), HOST, TOKEN, tls=tls)
            stack.callback(server.stop, 0)
            return server.address

        yield start


def echoes(address, tls):
    with GrpcConnection(address, 0, TOKEN, shared_memory=False, tls=tls) as connection:
        connection.send(Message("echo", tensors={"x": np.frombuffer(WORDS, np.uint8)}))
        return connection.receive().tensors["x"].tobytes() == WORDS


def bytes_sent_by_a_client(address, tls):
    seen = bytearray()

    def pump(source, sink, record):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                record += data
                sink.sendall(data)

    def relay(listener):
        listener.accept()[0].close()  # the client first sees that someone listens
        with listener.accept()[0] as near, socket.create_connection((HOST, int(address.split(":")[1]))) as far:
            threading.Thread(target=pump, args=(far, near, bytearray()), daemon=True).start()
            pump(near, far, seen)

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=relay, args=(listener,), daemon=True).start()
        assert echoes(f"{HOST}:{listener.getsockname()[1]}", tls)
    return bytes(seen)


def test_tls_hides_the_token_and_the_tensors(serve, tmp_path):
    plain = bytes_sent_by_a_client(serve(None), None)
    assert WORDS in plain and TOKEN.encode() in plain
    tls = issue(tmp_path)
    hidden = bytes_sent_by_a_client(serve(tls), tls)
    assert len(hidden) > len(WORDS) and WORDS not in hidden and TOKEN.encode() not in hidden


def test_without_a_server_name_the_address_must_be_in_the_certificate(serve, tmp_path):
    tls = issue(tmp_path, names=[HOST], server_name="")
    assert echoes(serve(tls), tls)


def test_a_client_needs_no_key_unless_tls_is_mutual(serve, tmp_path):
    tls = issue(tmp_path)
    assert echoes(serve(tls), replace(tls, key="absent", certificate="absent"))


def test_under_mutual_tls_each_host_may_have_its_own_certificate(serve, tmp_path):
    authority = trustme.CA()
    address = serve(issue(tmp_path / "server", authority, mutual=True))
    assert echoes(address, issue(tmp_path / "trainer", authority, names=["trainer.test"], mutual=True))


def test_a_failed_handshake_is_not_waited_out_and_the_server_goes_on(serve, tmp_path):
    ours, theirs = issue(tmp_path / "ours"), issue(tmp_path / "theirs")
    mutual = replace(ours, mutual=True)
    plain_server, tls_server, mutual_server = serve(None), serve(ours), serve(mutual)
    for address, tls, advice in [
        (tls_server, None, "If the server uses TLS"),
        (plain_server, ours, "Check that the server uses TLS"),
        (tls_server, theirs, "authority"),
        (tls_server, replace(ours, server_name="another.test"), "server name"),
        (tls_server, replace(ours, server_name=""), "server name"),
        (mutual_server, ours, "mutual"),
        (mutual_server, replace(theirs, authority=ours.authority, mutual=True), "authority"),
    ]:
        with pytest.raises(ConnectionError, match=f"(?s){address}: the handshake failed.*{advice}"):
            echoes(address, tls)
    assert echoes(plain_server, None) and echoes(tls_server, ours) and echoes(mutual_server, mutual)


def test_bad_files_are_named_and_keys_never_shown(serve, tmp_path, capfd):
    good, other = issue(tmp_path / "good"), issue(tmp_path / "other")
    expired = issue(tmp_path / "old", not_after=datetime.datetime(2020, 1, 1))
    key = Path(good.key).read_text()
    (tmp_path / "cut.pem").write_text(key[:100])
    for tls, cause in [
        (replace(good, key=tmp_path / "absent.pem"), "cannot read the TLS key .*absent.pem: No such file"),
        (replace(good, certificate=tmp_path), "cannot read the TLS certificate .*: Is a directory"),
        (replace(good, key=tmp_path / "cut.pem"), "cut.pem are not a PEM certificate and its unencrypted key"),
        (replace(good, key=other.key), "key values mismatch"),
        (replace(good, key=good.certificate, certificate=good.key), "are not a PEM certificate"),
        (replace(good, authority=good.key), "key.pem holds no PEM certificate"),
        (replace(good, authority=other.authority), "is refused under the authority .*issuer"),
        (replace(good, server_name="another.test"), "not valid for 'another.test'"),
        (expired, "has expired"),
    ]:
        with pytest.raises((ValueError, OSError), match=cause) as caught:
            serve(tls)
        print(caught.value, tls)
    with pytest.raises(ValueError, match="path of a PEM file, and not its contents") as caught:
        replace(good, key=key)
    print(caught.value)
    assert key.splitlines()[1][:40] not in "".join(capfd.readouterr())


def test_the_environment_sets_tls_for_both_ends(serve, tmp_path, monkeypatch):
    tls = issue(tmp_path, mutual=True)
    assert Tls.from_environment() is None
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as variables:
        variables.setenv("PSFLUID_TLS_CERTIFICATE", "certificate.pem")
        with pytest.raises(ValueError, match="also needs PSFLUID_TLS_KEY and PSFLUID_TLS_AUTHORITY"):
            serve(None)
        for name, value in {"KEY": "key.pem", "AUTHORITY": "authority.pem", "SERVER_NAME": NAME, "MUTUAL": "1"}.items():
            variables.setenv(f"PSFLUID_TLS_{name}", value)
        assert Tls.from_environment() == tls
        address = serve(None)
        assert echoes(address, None)
        for name, cause in [("MUTUAL", "must be 0 or 1"), ("CERT", "PSFLUID_TLS_CERT is no setting")]:
            variables.setenv(f"PSFLUID_TLS_{name}", "perhaps")
            with pytest.raises(ValueError, match=cause):
                Tls.from_environment()
    with pytest.raises(ConnectionError, match="handshake failed"):
        echoes(address, None)
