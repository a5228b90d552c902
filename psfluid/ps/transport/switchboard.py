"""What every transport does for a service: one call at a time, and one reply to each request."""

import logging
import threading
import traceback
from collections.abc import Callable, Iterable
from typing import Protocol

from psfluid.ps.message import Message, Service

_MAX_TRACEBACK_CHARACTERS = 100_000  # so that an error reply always fits in a header

_log = logging.getLogger(__name__)


class Line(Protocol):
    """The server's end of one connection. Neither method may block."""

    peer: int

    def deliver(self, reply: Message) -> None:
        """Copy a reply out, and pass it on to the peer."""

    def cut(self, reason: str) -> None:
        """End the connection."""


class Switchboard:
    """Passes requests to a service, on the caller's thread, and routes its replies."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._lock = threading.Lock()
        self._lines: dict[int, Line] = {}
        self._waiting: set[int] = set()

    def join(self, line: Line) -> None:
        """Add a line. It replaces an older one of the same peer, whose end the server may not have noticed yet."""
        with self._lock:
            if older := self._lines.get(line.peer):
                older.cut(f"a newer connection of peer {line.peer} replaced this one")
                self._drop(older.peer)
            self._lines[line.peer] = line

    def request(self, line: Line, message: Message) -> None:
        """Have the service handle a request, unless its line has been replaced."""
        with self._lock:
            if self._lines.get(line.peer) is line:
                self._waiting.add(line.peer)
                self._route(lambda: self._service.handle(line.peer, message))

    def leave(self, line: Line) -> None:
        """Remove a line, if it is still there, and tell the service."""
        with self._lock:
            if self._lines.get(line.peer) is line:
                self._drop(line.peer)

    def _drop(self, peer: int) -> None:
        del self._lines[peer]
        self._waiting.discard(peer)
        self._route(lambda: self._service.lost(peer))

    def _route(self, call: Callable[[], Iterable[tuple[int, Message]]]) -> None:
        try:
            for peer, reply in call():
                self._reply(peer, reply)
        except Exception:
            if not self._waiting:
                _log.exception("The parameter server failed with no peer waiting to be told")
            report = traceback.format_exc().encode(errors="backslashreplace").decode()
            failure = Message("error", error=report[-_MAX_TRACEBACK_CHARACTERS:])
            for peer in sorted(self._waiting):
                self._reply(peer, failure)

    def _reply(self, peer: int, reply: Message) -> None:
        # A peer that is not waiting has left, or has had an error in place of this reply and may still be reading it.
        if peer in self._waiting:
            self._lines[peer].deliver(reply)
            self._waiting.remove(peer)
