"""Telling a dead or frozen process from a busy one.

The driver asks each process a question that is never answered. The wait ends only when the stream does: at once if the
process dies, and after `silence_seconds` if it is frozen. gRPC answers pings on its own threads, which need no GIL.
"""

import threading
from collections.abc import Iterable
from contextlib import suppress

from psfluid.ps.message import Connection, Message


class Mute:
    """The service at the watched end."""

    def handle(self, peer: int, message: Message) -> Iterable[tuple[int, Message]]:
        return ()

    def lost(self, peer: int) -> Iterable[tuple[int, Message]]:
        return ()


class Pulse:
    """Watches the `Mute` at the other end of `line`, until `close`."""

    def __init__(self, line: Connection) -> None:
        self._line = line
        line.send(Message("pulse"))
        self._waiter = threading.Thread(target=self._wait, name="psfluid-pulse", daemon=True)
        self._waiter.start()

    def has_stopped(self) -> bool:
        return not self._waiter.is_alive()

    def close(self) -> None:
        self._line.close()
        self._waiter.join()

    def _wait(self) -> None:
        with suppress(ConnectionError):
            self._line.receive()
