"""The gRPC client: one long-lived stream to one server."""

import threading
import weakref
from contextlib import ExitStack, closing, suppress
from queue import SimpleQueue
from typing import Any

import grpc

from psfluid.proto import ps_pb2
from psfluid.ps.message import Message
from psfluid.ps.transport import settings, wire
from psfluid.ps.transport.connection import AlternatingConnection
from psfluid.ps.transport.shared_memory import OwnSegment, PeerSegment


class GrpcConnection(AlternatingConnection):
    """Connects `peer` (a trainer's rank, or -1 for the driver) to the server at `address`.

    It waits up to `connect_seconds` for the server to start. After that a reply may take any time, so long as the
    server's process is never silent for `silence_seconds`. Tensors ride in shared memory if `shared_memory` allows
    it and each end can open the other's segment; the attribute of that name tells whether they do.
    """

    def __init__(
        self,
        address: str,
        peer: int,
        token: str,
        shared_memory: bool = True,
        connect_seconds: float = 120.0,
        *,
        silence_seconds: float = settings.SILENCE_SECONDS,
    ) -> None:
        self.address = address
        self._carrier: wire.Carrier = wire.InFrames()
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._cleanup = ExitStack()
        self._hang_up = weakref.finalize(self, self._cleanup.close)  # also when forgotten, and at exit
        try:
            self._cleanup.callback(self._outbox.put, None)
            channel = self._cleanup.enter_context(
                grpc.insecure_channel(address, settings.grpc_options(silence_seconds))
            )
            exchange: Any = channel.stream_stream(f"/{settings.SERVICE}/{settings.METHOD}")
            self._call = exchange(
                iter(self._outbox.get, None),
                metadata=((settings.TOKEN_KEY, token.encode()), (settings.PROTOCOL_KEY, settings.PROTOCOL)),
                wait_for_ready=True,
            )
            self._shake_hands(peer, shared_memory, connect_seconds)
        except BaseException:
            self.close()
            raise
        self.shared_memory = isinstance(self._carrier, wire.InSharedMemory)

    def close(self) -> None:
        """Hang up. The tensors of the last reply stay readable."""
        self._hang_up()

    def _shake_hands(self, peer: int, shared_memory: bool, seconds: float) -> None:
        own = None
        with suppress(OSError):
            own = self._cleanup.enter_context(closing(OwnSegment())) if shared_memory else None
        self._outbox.put(ps_pb2.Hello(peer=peer, segment=own.offer if own else None).SerializeToString())
        hello = self._await_hello(seconds)
        with suppress(OSError):
            if own and hello.HasField("segment"):
                theirs = self._cleanup.enter_context(closing(PeerSegment(hello.segment)))
                self._carrier = wire.InSharedMemory(own, theirs)
        self._outbox.put(ps_pb2.Hello(shared=isinstance(self._carrier, wire.InSharedMemory)).SerializeToString())

    def _await_hello(self, seconds: float) -> ps_pb2.Hello:
        timer = threading.Timer(seconds, self._call.cancel)  # a gRPC deadline would bound the stream's whole life
        timer.start()
        try:
            return wire.decode_hello(self._call)
        except (grpc.RpcError, wire.WireError) as problem:
            reason = f"no answer within {seconds:g} seconds" if self._call.cancelled() else _explain(problem)
            raise ConnectionError(f"cannot connect to the parameter server at {self.address}: {reason}") from None
        finally:
            timer.cancel()
            timer.join()

    def _send(self, message: Message) -> None:
        if not self._hang_up.alive:
            raise ConnectionError(f"the connection to the parameter server at {self.address} is closed")
        for frame in wire.encode(message, self._carrier):
            self._outbox.put(frame)

    def _receive(self) -> Message:
        try:
            return wire.decode(next(self._call), self._call, self._carrier)
        except (grpc.RpcError, wire.WireError, StopIteration) as problem:
            self.close()
            raise ConnectionError(f"lost the parameter server at {self.address}: {_explain(problem)}") from None


def _explain(problem: Exception) -> str:
    return str(problem.details() if isinstance(problem, grpc.Call) else problem) or "it hung up"
