"""Carries messages between peers and a service, over gRPC or within one thread. It knows nothing of training."""

from psfluid.ps.transport.client import GrpcConnection
from psfluid.ps.transport.local import LocalHub
from psfluid.ps.transport.secret import Token
from psfluid.ps.transport.server import Server
from psfluid.ps.transport.tls import Tls

__all__ = ["GrpcConnection", "LocalHub", "Server", "Tls", "Token"]
