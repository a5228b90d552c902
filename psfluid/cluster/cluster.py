"""What a driver needs of the processes that run its job."""

from collections.abc import Callable
from typing import Any, Protocol

from psfluid.ps.job import Job
from psfluid.ps.message import Connection

POLL_SECONDS = 0.2


class Cluster(Protocol):
    """A job's servers and trainers."""

    def start(self, job: Job) -> None:
        """Begin a generation: all are as new, and none of the last one can reach them or is still saving."""

    def blame(self, error: Exception) -> str:
        """Say which processes were lost, given the error that ended a generation."""

    def dial(self, server: int, peer: int) -> Connection:
        """Connect to a server."""

    def call(self, method: str, *arguments: Any, poll: Callable[[], None] = ...) -> list[Any]:
        """Call a method of every `TrainerLoop`, and `poll` while waiting. The first failure is raised at once."""
