"""What all the processes of a job must agree on."""

from dataclasses import dataclass, field
from functools import cached_property

from psfluid.ir.program import ProgramDesc
from psfluid.ir.types import VarType
from psfluid.kernels.random import Distribution
from psfluid.passes.split import Split, split, split_geo
from psfluid.passes.split.layout import is_norm
from psfluid.ps.cuts import Cut, cuts_of, types_of
from psfluid.ps.rounding import WIRE_DTYPES, rounded_names
from psfluid.ps.rules import Async, Hybrid, Rule, Sync

MODES = ("sync", "async", "hybrid", "geo")
MAX_PROCESSES = 1024


@dataclass(frozen=True)
class Shape:
    """A cluster, and how it keeps its parameters consistent."""

    trainers: int = 2
    servers: int = 1
    mode: str = "sync"
    staleness: int | None = None
    geo_steps: int = 8
    wire_dtype: str = "float32"

    def __post_init__(self) -> None:
        for name, count in {"trainers": self.trainers, "pservers": self.servers}.items():
            if not isinstance(count, int) or not 1 <= count <= MAX_PROCESSES:
                raise ValueError(f"{name} must be a whole number from 1 to {MAX_PROCESSES}, not {count!r}")
        if self.mode not in MODES:
            raise ValueError(f"mode must be one of {', '.join(MODES)}, not {self.mode!r}")
        if self.staleness is not None and (self.mode != "async" or self.staleness < 0):
            raise ValueError('staleness bounds mode="async" alone, and must be 0 or more')
        if self.geo_steps < 1:
            raise ValueError(f"geo_steps must be at least 1, not {self.geo_steps}")
        if self.wire_dtype not in WIRE_DTYPES:
            raise ValueError(f"wire_dtype must be {' or '.join(WIRE_DTYPES)}, not {self.wire_dtype!r}")

    def rule(self) -> Rule:
        """A server's rule. In geo mode it is the exchanges that are in sync."""
        return (
            Async(staleness=self.staleness) if self.mode == "async" else Hybrid() if self.mode == "hybrid" else Sync()
        )

    def split(self, program: ProgramDesc, loss: str, reduction: str | None = None) -> Split:
        """`program`, divided as this mode needs."""
        if reduction not in (None, "mean", "sum"):
            raise ValueError(f'reduction must be "mean" or "sum", not {reduction!r}')
        if self.mode == "geo":
            return split_geo(program, loss)
        return split(program, loss, self.mode != "async" and self.trainers > 1, reduction)


@dataclass(frozen=True)
class Job:
    """A split Program on a cluster, with all that a server needs to make its own starting values."""

    split: Split
    shape: Shape
    startup: ProgramDesc
    seed: int  # the startup Program's, and never 0, since all servers must draw the same numbers
    given: frozenset[str] = frozenset()  # the state that will be loaded, and so needs no starting value
    unseen: dict[str, Distribution] = field(default_factory=dict)  # a given hash table's values for new rows
    checkpoint_dir: str = ""  # the one place where the servers write

    @cached_property
    def types(self) -> dict[str, VarType]:
        return types_of(self.split)

    @cached_property
    def cuts(self) -> dict[str, Cut]:
        return cuts_of(self.split, self.shape.servers)

    @cached_property
    def rounded(self) -> frozenset[str]:
        """The names of the tensors that travel as bfloat16 in training."""
        return rounded_names(self.split) if self.shape.wire_dtype == "bfloat16" else frozenset()

    @cached_property
    def pairs(self) -> bool:
        """Whether a message may bring two pushes: only where each is applied at once, and is stale in any case."""
        is_free = self.shape.mode == "async" and self.shape.staleness is None and self.shape.trainers > 1
        return is_free and not self.exchanges_norms and not self.rounded

    @cached_property
    def exchanges_norms(self) -> bool:
        """Whether an update stops midway, for the servers to add up their parts of a norm."""
        server = self.split.server
        return self.shape.servers > 1 and any(is_norm(server, op) for op in server.main.ops)
