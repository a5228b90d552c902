"""Who gets a thread of the server's. A call without the token is answered at once, on gRPC's own thread."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1.health import HealthServicer
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from psfluid.ps.transport import settings
from psfluid.ps.transport.secret import Token

HEALTH_CHECK = "/grpc.health.v1.Health/Check"  # there is no Watch, since anyone could keep one open
HEALTH_READERS = 4
HEALTH_SECONDS = 2.0


class Gate(grpc.GenericRpcHandler):
    """Chooses a call's handler from its metadata alone, before any of its messages is read."""

    def __init__(self, token: Token, exchange: Callable) -> None:
        self._token = token
        self._exchange: grpc.RpcMethodHandler = grpc.stream_stream_rpc_method_handler(exchange)
        self._health = HealthServicer()
        self._health.set(settings.SERVICE, HealthCheckResponse.SERVING)
        self._readers = threading.Semaphore(HEALTH_READERS)

    def service(self, call: grpc.HandlerCallDetails) -> Any:
        """The handler of a call, or None for an unknown method."""
        if call.method == HEALTH_CHECK:
            # Callers that are slow to ask must not fail a real probe: with no reader free, any service is the server.
            free = self._readers.acquire(blocking=False)
            check = self._check if free else _at_once(lambda _, rpc: self._health.Check(HealthCheckRequest(), rpc))
            return grpc.stream_unary_rpc_method_handler(check, None, HealthCheckResponse.SerializeToString)
        if call.method != settings.EXCHANGE:
            return None
        metadata: dict[str, Any] = dict(call.invocation_metadata)
        if not self._token.admits(metadata.pop(settings.TOKEN_KEY, b"")):
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, "the token is not this job's")
        if (protocol := metadata.get(settings.PROTOCOL_KEY, "")) != settings.PROTOCOL:
            return _refusal(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"the server speaks protocol version {settings.PROTOCOL!r} and the client {protocol[:20]!r}: "
                "install the same psfluid on both",
            )
        return self._exchange

    def _check(self, frames: Iterator[bytes], context: grpc.ServicerContext) -> HealthCheckResponse:
        """Taken as a stream, because gRPC would wait without end for the request of a unary call."""
        timer = threading.Timer(HEALTH_SECONDS, context.cancel)
        try:
            timer.start()
            return self._health.Check(HealthCheckRequest.FromString(next(frames, b"")), context)
        except DecodeError:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, "malformed health check")
        finally:
            timer.cancel()
            self._readers.release()


def _refusal(code: grpc.StatusCode, reason: str) -> Any:
    return grpc.stream_stream_rpc_method_handler(_at_once(lambda _, context: context.abort(code, reason)))


class _ThisThread(ThreadPoolExecutor):
    def submit(self, serve: Callable, /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        future.set_result(serve(*args, **kwargs))
        return future


def _at_once(handler: Any) -> Any:
    """Mark a handler, which must never wait, to run with neither a thread nor a queue."""
    handler.experimental_thread_pool = _ThisThread()
    return handler
