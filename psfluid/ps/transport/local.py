"""Connections to a service in this process and thread: no sockets, and a debugger steps straight through."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from psfluid.ps.message import Disconnected, Message, Service
from psfluid.ps.transport.connection import AlternatingConnection
from psfluid.ps.transport.switchboard import Switchboard
from psfluid.ps.transport.wire import describe


class LocalHub:
    """Stands in for a server. `idle` lets other peers run, and is called for as long as a reply has not come."""

    def __init__(self, service: Service, idle: Callable[[], object] | None = None) -> None:
        self._switchboard, self._idle = Switchboard(service), idle

    def connect(self, peer: int) -> "LocalConnection":
        """Open a connection for a trainer's rank, or -1 for the driver."""
        return LocalConnection(self._switchboard, peer, self._idle)


class LocalConnection(AlternatingConnection):
    """Both ends of a connection. `send` runs the service. With no `idle`, `receive` raises where it would wait."""

    def __init__(self, switchboard: Switchboard, peer: int, idle: Callable[[], object] | None) -> None:
        self.peer, self._idle = peer, idle
        self._switchboard = switchboard
        self._reply: Message | None = None
        self._why_ended = ""
        switchboard.join(self)

    def deliver(self, reply: Message) -> None:
        """Keep a copy of the reply for `receive`."""
        self._reply = _copy(reply)

    def cut(self, reason: str) -> None:
        """Refuse all further use."""
        self._why_ended = reason

    def close(self) -> None:
        """Hang up, and tell the service."""
        self.cut("the connection is closed")
        self._switchboard.leave(self)

    def _send(self, message: Message) -> None:
        self._require_open()
        self._switchboard.request(self, _copy(message))

    def _receive(self) -> Message:
        while self._idle and self._reply is None and not self._why_ended:
            self._idle()
        self._require_open()
        reply, self._reply = self._reply, None
        if reply is None:
            raise RuntimeError(f"peer {self.peer} would wait for ever: the local server has not replied to it yet")
        return reply

    def _require_open(self) -> None:
        if self._why_ended:
            raise Disconnected(f"local parameter server: {self._why_ended}")


def _copy(message: Message) -> Message:
    """Return the message as it would come off the wire, so that what works locally works on a cluster."""
    tensors = {}
    for name, tensor in message.tensors.items():
        tensors[name] = np.array(tensor, describe(name, tensor.dtype, tensor.shape).dtype, order="C")
        tensors[name].flags.writeable = False
    return replace(message, numbers={name: float(value) for name, value in message.numbers.items()}, tensors=tensors)
