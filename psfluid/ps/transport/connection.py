"""The rules that every kind of connection keeps."""

from abc import ABC, abstractmethod
from typing import Self

from psfluid.ps.message import Message, ServerError, TrainerGone


class AlternatingConnection(ABC):
    """A connection on which requests and replies take turns. As a context manager, it closes itself."""

    _awaiting_reply = False

    def send(self, message: Message) -> None:
        """Send a request without waiting for its reply. Unless lent, its tensors may change once this returns."""
        if self._awaiting_reply:
            raise RuntimeError(f"cannot send {message.kind!r}: the reply to the last request has not been received")
        self._send(message)
        self._awaiting_reply = True

    def receive(self) -> Message:
        """Return the reply. Raises ServerError if it reports a failure, and ConnectionError if none can come."""
        if not self._awaiting_reply:
            raise RuntimeError("there is no reply to receive: no request is outstanding")
        reply = self._receive()
        self._awaiting_reply = False
        if reply.error:
            raise (TrainerGone if reply.kind == "gone" else ServerError)(reply.error)
        return reply

    @abstractmethod
    def close(self) -> None:
        """Hang up, abandoning any outstanding request. Closing twice is harmless."""

    @abstractmethod
    def _send(self, message: Message) -> None: ...

    @abstractmethod
    def _receive(self) -> Message: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
