"""Carries messages between peers and a service, over gRPC or within one thread. It knows nothing of training."""

import importlib
from typing import TYPE_CHECKING, Any

from psfluid.ps.transport.local import LocalHub
from psfluid.ps.transport.secret import Token
from psfluid.ps.transport.tls import Tls

if TYPE_CHECKING:
    from psfluid.ps.transport.client import GrpcConnection
    from psfluid.ps.transport.server import Server

__all__ = ["GrpcConnection", "LocalHub", "Server", "Tls", "Token"]

_WITH_GRPC = {"GrpcConnection": "client", "Server": "server"}


def __getattr__(name: str) -> Any:
    """Load gRPC only for those who use it."""
    if name not in _WITH_GRPC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_WITH_GRPC[name]}"), name)
