"""The hook through which a role of a cluster script takes over an Executor's runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from psfluid.api.program import Program
from psfluid.runtime.place import Place
from psfluid.runtime.replicas import Feed
from psfluid.runtime.scope import Scope


class Run(NamedTuple):
    """One call of `Executor.run`."""

    program: Program
    scope: Scope
    place: Place
    feeds: Sequence[Feed]  # one for each place
    fetches: Sequence[str]
    averages: bool  # whether the places' gradients are averaged, and not summed


class Part(ABC):
    """The `part` of a Program, or else of a Scope, is asked about every run."""

    @abstractmethod
    def run(self, run: Run) -> list[list[Any]] | None:
        """Each fetch's value on each place, or None to have the Executor run the Program as usual."""

    def stretch(self, program: Program, scope: Scope) -> AbstractContextManager[None]:
        """The context of a pass over a Dataset."""
        return nullcontext()

    def close(self) -> None:  # noqa: B027
        """The script has closed its Executor."""
