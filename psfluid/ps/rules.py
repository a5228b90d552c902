"""The consistency modes, as rules that turn arrivals into effects. They know no tensors, sockets or clocks."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple


class Part(Enum):
    """How much of a server's block an update runs."""

    ALL = "all"
    TABLES = "tables"
    DENSE = "dense"


class Apply(NamedTuple):
    """Merge the pushes of these trainers, and update. It counts as a step unless it is only of the tables."""

    ranks: tuple[int, ...]
    part: Part = Part.ALL


class Release(NamedTuple):
    """Answer these trainers' pushes with the parameters as they are now."""

    ranks: tuple[int, ...]


Effect = Apply | Release


@dataclass
class Rule:
    """Who has data, and who has pushed and awaits an answer. A trainer has one push under way at most."""

    active: set[int] = field(default_factory=set)
    waiting: set[int] = field(default_factory=set)

    def start(self, ranks: set[int]) -> None:
        """A stretch of training begins, with these trainers."""
        self.active = set(ranks)

    def push(self, rank: int) -> list[Effect]:
        self.waiting.add(rank)
        return self._settle()

    def leave(self, rank: int) -> list[Effect]:
        """A trainer has no more data for this stretch, so no one is to wait for it."""
        self.active.discard(rank)
        return self._settle()

    def _settle(self) -> list[Effect]:
        raise NotImplementedError


@dataclass
class Sync(Rule):
    """A step is the merge of one push from each trainer that has data."""

    part: Part = Part.ALL

    def _settle(self) -> list[Effect]:
        if not self.waiting or not self.active <= self.waiting:  # their sizes decide, until the last push
            return []
        ranks, self.waiting = tuple(sorted(self.waiting)), set()
        return [Apply(ranks, self.part), Release(ranks)]


@dataclass
class Hybrid(Sync):
    """Tables learn from each push as it comes, and everything else in sync."""

    part: Part = Part.DENSE

    def push(self, rank: int) -> list[Effect]:
        return [Apply((rank,), Part.TABLES), *super().push(rank)]


@dataclass
class Async(Rule):
    """Each push is a step. No trainer starts a batch while more than `staleness` pushes ahead of the slowest."""

    staleness: int | None = None
    clocks: Counter[int] = field(default_factory=Counter)

    def start(self, ranks: set[int]) -> None:
        super().start(ranks)
        self.clocks.clear()

    def push(self, rank: int) -> list[Effect]:
        self.clocks[rank] += 1
        return [Apply((rank,)), *super().push(rank)]

    def _settle(self) -> list[Effect]:
        free = set(self.waiting)
        if self.staleness is not None:
            furthest = min(map(self.clocks.__getitem__, self.active), default=0) + self.staleness
            free = {rank for rank in free if self.clocks[rank] <= furthest}
        self.waiting -= free
        return [Release(tuple(sorted(free)))] if free else []
