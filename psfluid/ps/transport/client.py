"""The gRPC client: one long-lived stream to one server."""

import socket
import threading
import time
import weakref
from contextlib import ExitStack, closing, suppress
from queue import SimpleQueue
from typing import Any

import grpc

from psfluid.proto import ps_pb2
from psfluid.ps.message import Disconnected, Message
from psfluid.ps.transport import settings, wire
from psfluid.ps.transport.connection import AlternatingConnection
from psfluid.ps.transport.hatch import PeerHatch
from psfluid.ps.transport.secret import Token
from psfluid.ps.transport.shared_memory import LentArrays, OwnSegment
from psfluid.ps.transport.tls import Tls

_WITHOUT_TLS = "If the server uses TLS, this role must too"
_WITH_TLS = "Check that the server uses TLS, with the same authority, server name and `mutual` as this role"


class GrpcConnection(AlternatingConnection):
    """Connects `peer` (a trainer's rank, or -1 for the driver) to the server at `address`.

    It waits up to `connect_seconds` for the server to start, unless it `has_started`. After that a reply may take any
    time, so long as the server's process is never silent for `silence_seconds`. Tensors ride in shared memory if
    `shared_memory` allows it and each end can open the other's segment; the attribute of that name tells whether they
    do. Then those in `lent` need no copy. Without `tls`, the PSFLUID_TLS_* variables decide.
    """

    def __init__(
        self,
        address: str,
        peer: int,
        token: str,
        shared_memory: bool = True,
        connect_seconds: float = 120.0,
        *,
        tls: Tls | None = None,
        silence_seconds: float = settings.SILENCE_SECONDS,
        has_started: bool = False,
        lent: LentArrays | None = None,
    ) -> None:
        token = Token(token)
        self.address, self._tls = address, tls or Tls.from_environment()
        self._carrier: wire.Carrier = wire.InFrames()
        self._hatch: PeerHatch | None = None
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._cleanup = ExitStack()
        self._hang_up = weakref.finalize(self, self._cleanup.close)  # also when forgotten, and at exit
        try:
            self._cleanup.callback(self._outbox.put, None)
            channel = self._cleanup.enter_context(self._channel(silence_seconds))
            if not has_started:
                self._await_listener(connect_seconds)
            exchange: Any = channel.stream_stream(settings.EXCHANGE)
            self._call = exchange(
                iter(self._outbox.get, None),
                metadata=((settings.TOKEN_KEY, token.on_wire()), (settings.PROTOCOL_KEY, settings.PROTOCOL)),
            )
            self._shake_hands(peer, shared_memory, lent, connect_seconds)
        except BaseException:
            self.close()
            raise
        self.shared_memory = bool(self._hatch)

    def close(self) -> None:
        """Hang up. The tensors of the last reply stay readable."""
        self._hang_up()

    def _channel(self, silence_seconds: float) -> grpc.Channel:
        options = settings.grpc_options(silence_seconds)
        if self._tls is None:
            return grpc.insecure_channel(self.address, options)
        if self._tls.server_name:
            options.append(("grpc.ssl_target_name_override", self._tls.server_name))
        return grpc.secure_channel(self.address, self._tls.for_client(), options)

    def _await_listener(self, seconds: float) -> None:
        """gRPC's own waiting would take a failed handshake for a server that has not started yet."""
        host, _, port = self.address.rpartition(":")
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            with suppress(OSError), socket.create_connection((host.strip("[]"), int(port)), min(left, 10)):
                return
            time.sleep(0.05)
        raise self._unreachable(f"no answer within {seconds:g} seconds")

    def _unreachable(self, reason: str) -> Disconnected:
        return Disconnected(f"cannot connect to the parameter server at {self.address}: {reason}")

    def _shake_hands(self, peer: int, shared_memory: bool, lent: LentArrays | None, seconds: float) -> None:
        own, sharing = None, self._cleanup.enter_context(ExitStack())
        with suppress(OSError):
            own = sharing.enter_context(closing(OwnSegment())) if shared_memory else None
        self._outbox.put(wire.offer(own, lent, peer))
        hello = self._await_hello(seconds)
        with suppress(OSError):
            if own and hello.HasField("segment"):
                carrier = wire.accept(hello, own, lent, sharing)
                self._hatch = sharing.enter_context(closing(PeerHatch(hello.segment.pid, hello.hatch)))
                self._carrier = carrier
        if not self._hatch:
            sharing.close()
        self._outbox.put(ps_pb2.Hello(shared=bool(self._hatch)).SerializeToString())

    def _await_hello(self, seconds: float) -> ps_pb2.Hello:
        timer = threading.Timer(seconds, self._call.cancel)  # a gRPC deadline would bound the stream's whole life
        timer.start()
        try:
            return wire.decode_hello(self._call)
        except (grpc.RpcError, wire.WireError) as problem:
            reason = f"no answer within {seconds:g} seconds" if self._call.cancelled() else _explain(problem)
            if isinstance(problem, grpc.Call) and problem.code() is grpc.StatusCode.UNAVAILABLE:
                advice = _WITH_TLS if self._tls else _WITHOUT_TLS
                reason = f"the handshake failed ({reason}). {advice}"
            raise self._unreachable(reason) from None
        finally:
            timer.cancel()
            timer.join()

    def _send(self, message: Message) -> None:
        if not self._hang_up.alive:
            raise Disconnected(f"the connection to the parameter server at {self.address} is closed")
        for frame in wire.encode(message, self._carrier):
            self._outbox.put(frame)

    def _receive(self) -> Message:
        try:
            handed = self._hatch.take(self._call.done) if self._hatch else None
            return wire.decode(handed or next(self._call), self._call, self._carrier)
        except (grpc.RpcError, wire.WireError, StopIteration) as problem:
            self.close()
            raise Disconnected(f"lost the parameter server at {self.address}: {_explain(problem)}") from None


def _explain(problem: Exception) -> str:
    return str(problem.details() if isinstance(problem, grpc.Call) else problem) or "it hung up"
