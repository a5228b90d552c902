"""The gRPC server: a thread for each stream, which calls the service itself to save a hand-over."""

import resource
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from queue import SimpleQueue
from typing import Any

import grpc

from psfluid.proto import ps_pb2
from psfluid.ps.message import Message, Service
from psfluid.ps.transport import settings, wire
from psfluid.ps.transport.gate import Gate
from psfluid.ps.transport.hatch import OwnHatch
from psfluid.ps.transport.secret import Token
from psfluid.ps.transport.shared_memory import LentArrays, OwnSegment
from psfluid.ps.transport.switchboard import Switchboard
from psfluid.ps.transport.tls import Tls


class Server:
    """Serves `service`, from now until `stop`, to the peers that hold `token`.

    It listens on `host`, at `port` or else a free one; `address` says where. A peer whose process is silent for
    `silence_seconds` is lost, and so is one that sends over `max_bytes` of tensors at once. Peers on this host
    read the tensors in `lent` where they lie. Without `tls`, the PSFLUID_TLS_* variables decide.
    """

    def __init__(
        self,
        service: Service,
        host: str,
        token: str,
        *,
        port: int = 0,
        tls: Tls | None = None,
        max_bytes: int = wire.MAX_PAYLOAD_BYTES,
        silence_seconds: float = settings.SILENCE_SECONDS,
        lent: LentArrays | None = None,
    ) -> None:
        token = Token(token)
        if not token.on_wire():
            raise ValueError("a parameter server needs a token that is not empty")
        tls = tls or Tls.from_environment()
        credentials = tls.for_server() if tls else grpc.insecure_server_credentials()
        _allow_many_files()
        self._switchboard, self._max_bytes, self._lent = Switchboard(service), max_bytes, lent
        self._threads = _ThreadPerStream()
        self._server = grpc.server(
            self._threads, handlers=[Gate(token, self._exchange)], options=settings.server_options(silence_seconds)
        )
        host = f"[{host.strip('[]')}]" if ":" in host else host
        try:
            self.address = f"{host}:{self._server.add_secure_port(f'{host}:{port}', credentials)}"
        except RuntimeError as problem:
            raise OSError(f"cannot listen on {host}:{port}: the port is taken or the host is another's") from problem
        self._server.start()

    def stop(self, grace_seconds: float = 1.0) -> None:
        """Give open connections a moment to collect their last reply and close, then cut them.

        The service is never called after this returns, so the service itself must not call it.
        """
        self._server.stop(grace_seconds).wait()
        self._threads.join()

    def _exchange(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        try:
            with ExitStack() as cleanup:
                hello = wire.decode_hello(frames)
                line = _Stream(hello.peer)
                context.add_callback(lambda: line.cut("the stream ended"))  # wakes a wait at a barrier
                shared, hatch = _share(hello, self._lent, sharing := cleanup.enter_context(ExitStack()))
                self._switchboard.join(line)
                cleanup.callback(self._switchboard.leave, line)
                yield wire.offer(shared.own if shared else None, self._lent, hatch=hatch.fd if hatch else 0)
                if wire.decode_hello(frames).shared and shared:
                    line.carrier, line.hatch = shared, hatch
                else:
                    sharing.close()
                for frame in frames:
                    self._switchboard.request(line, wire.decode(frame, frames, line.carrier, self._max_bytes))
                    reply = line.outbox.get()
                    if isinstance(reply, str):
                        context.abort(grpc.StatusCode.ABORTED, reply)
                    while reply:
                        yield reply.pop(0)  # frees each chunk as it leaves
        except wire.WireError as problem:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(problem)[:500])  # a status is limited to 8 KB


class _Stream:
    """The switchboard's line to one stream. Any thread may fill its outbox; the stream's own thread sends."""

    def __init__(self, peer: int) -> None:
        self.peer = peer
        self.carrier: wire.Carrier = wire.InFrames()
        self.hatch: OwnHatch | None = None
        self.outbox: SimpleQueue[list[bytes] | str] = SimpleQueue()  # a reply's frames, or why there will be none

    def deliver(self, reply: Message) -> None:
        frames = wire.encode(reply, self.carrier)
        self.outbox.put(self.hatch.hand_over(frames) if self.hatch else frames)

    def cut(self, reason: str) -> None:
        self.outbox.put(reason)


def _share(
    hello: ps_pb2.Hello, lent: LentArrays | None, cleanup: ExitStack
) -> tuple[wire.InSharedMemory, OwnHatch] | tuple[None, None]:
    """Open the peer's segment and make one and a hatch for the replies, if the peer is within reach."""
    with suppress(OSError):
        if hello.HasField("segment"):
            shared = wire.accept(hello, cleanup.enter_context(closing(OwnSegment())), lent, cleanup)
            return shared, cleanup.enter_context(closing(OwnHatch()))
    return None, None


def _allow_many_files() -> None:
    """A trainer on this host takes up to 17, so the usual soft limit of 1,024 would not do for 64."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # macOS calls the hard limit infinite, and refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


class _ThreadPerStream(ThreadPoolExecutor):
    """A stream holds its thread for life, so a pool of any fixed size could starve one, and would block exit."""

    def __init__(self) -> None:
        super().__init__()
        self._running: list[threading.Thread] = []

    def submit(self, serve: Callable, /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        thread = threading.Thread(
            target=lambda: future.set_result(serve(*args, **kwargs)), name="psfluid-stream", daemon=True
        )
        thread.start()
        self._running = [*filter(threading.Thread.is_alive, self._running), thread]
        return future

    def join(self) -> None:
        for thread in self._running:
            thread.join()
