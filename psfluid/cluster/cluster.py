"""What a driver needs of the processes that run its job."""

from collections.abc import Callable
from typing import Any, Protocol

from psfluid.ps.message import Connection

POLL_SECONDS = 0.2


class Cluster(Protocol):
    """A job's servers and trainers, all started."""

    def dial(self, server: int, peer: int) -> Connection:
        """Connect to a server."""

    def call(self, method: str, *arguments: Any, poll: Callable[[], None] = ...) -> list[Any]:
        """Call a method of every `TrainerLoop`, and `poll` while waiting. The first failure is raised at once."""
