"""What the two ends of a gRPC stream agree on."""

from psfluid.ps.transport.wire import MAX_FRAME_BYTES

SERVICE = "psfluid.ps.ParameterServer"
EXCHANGE = f"/{SERVICE}/Exchange"
TOKEN_KEY = "psfluid-token-bin"  # binary, because gRPC logs a text value that it finds illegal
PROTOCOL_KEY = "psfluid-protocol"
PROTOCOL = "1"
SILENCE_SECONDS = 30.0


def grpc_options(silence_seconds: float) -> list[tuple[str, int | str]]:
    """Return the options for a channel or a server that gives up on a process after this long a silence.

    gRPC's own threads answer pings, so a process that is busy, or waiting at a barrier, is not silent.
    """
    ping_ms = max(1, round(silence_seconds * 1000 / 3))
    return [
        ("grpc.max_receive_message_length", MAX_FRAME_BYTES),
        ("grpc.keepalive_time_ms", ping_ms),
        ("grpc.keepalive_timeout_ms", 2 * ping_ms),
        ("grpc.http2.ping_timeout_ms", 2 * ping_ms),
        ("grpc.http2.max_pings_without_data", 0),  # no limit on pings sent...
        ("grpc.http2.max_ping_strikes", 0),  # ...or on pings tolerated
        ("grpc.use_local_subchannel_pool", 1),  # a socket for each connection, which closes with it
        ("grpc.enable_retries", 0),
        ("grpc.enable_http_proxy", 0),
        ("grpc.so_reuseport", 0),
    ]


def server_options(silence_seconds: float) -> list[tuple[str, int | str]]:
    """Return `grpc_options`, and those that keep a socket without a stream from lasting or growing."""
    silence_ms = round(silence_seconds * 1000)
    return [
        *grpc_options(silence_seconds),
        ("grpc.server_handshake_timeout_ms", silence_ms),
        ("grpc.max_connection_idle_ms", silence_ms),
        ("grpc.max_concurrent_streams", 16),  # on one socket, of which a peer's has one
    ]
