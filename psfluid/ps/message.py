"""What trainers and parameter servers say to each other, and the two ends that a transport joins."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import numpy as np

from psfluid.kernels.aligned import aligned_empty
from psfluid.kernels.rows import take_rows


class Unwritten:
    """A tensor that is yet to be made, so that a transport can have `write` put it where it will travel."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, write: Callable[[np.ndarray], object]) -> None:
        self.shape, self.dtype, self.write = shape, dtype, write
        self.nbytes = math.prod(shape) * dtype.itemsize

    @classmethod
    def rows_of(cls, matrix: np.ndarray, rows: np.ndarray) -> "Unwritten":
        return cls((len(rows), matrix.shape[1]), matrix.dtype, partial(take_rows, matrix, rows))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.write(array := aligned_empty(self.shape, self.dtype))
        return array


@dataclass(slots=True)  # never changed, but a frozen one takes five times as long to make
class Message:
    """A request or a reply.

    Tensors have a bool, integer or float dtype and any shape and strides, or are `Unwritten`. They arrive
    as arrays: C-contiguous, aligned and read-only.
    """

    kind: str  # the core's verb: "push", "pull", "parameters", ...
    step: int = 0
    numbers: Mapping[str, float] = field(default_factory=dict)
    tensors: Mapping[str, Any] = field(default_factory=dict)
    error: str = ""  # set in a reply that reports a failure, whose kind is "gone" if it is a TrainerGone
    # Whether the tensors that the sender keeps in shared memory stay as they are for as long as they may be read.
    lends: bool = False


class ServerError(RuntimeError):
    """A server answered a request with an error."""


class TrainerGone(ServerError):
    """A server cannot go on, because a trainer's connection has ended."""


class Disconnected(ConnectionError):
    """There is no connection to a server. A ConnectionError from the user's own code is never one of these."""


class Service(Protocol):
    """A server's logic. Calls into it are never concurrent.

    Both methods give replies as (peer, message) pairs: maybe none, maybe for several peers. A reply's tensors are
    copied before the next pair is asked for, so they may be views of live state, unless the reply `lends` them.
    """

    def handle(self, peer: int, message: Message) -> Iterable[tuple[int, Message]]:
        """Take a request, which gets exactly one reply, now or later. Its tensors are valid until that reply."""

    def lost(self, peer: int) -> Iterable[tuple[int, Message]]:
        """Learn that a peer's connection has ended or broken."""


class Connection(Protocol):
    """A peer's line to one server, with at most one request outstanding."""

    def send(self, message: Message) -> None:
        """Send a request without waiting for its reply. Its tensors may be views of the last reply."""

    def receive(self) -> Message:
        """Wait for the reply, whose tensors are valid until the next `send` returns.

        Raises ServerError for an error reply, and Disconnected if the server is gone or silent.
        """

    def close(self) -> None:
        """Hang up."""
