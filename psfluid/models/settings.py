"""What can be chosen about a training run, and the defaults that depend on the size of the data."""

import math
from dataclasses import dataclass
from typing import Any

from psfluid.models.networks import file_of
from psfluid.ps.job import Shape
from psfluid.tables.policy import Policy

MAX_SEED = 2**31 - 1
MAX_EPOCHS = 30
MAX_HELD_OUT = 100_000
MAX_EVALUATIONS = 8
"""In one epoch."""

_COUNTS = ("epochs", "batch_size", "patience", "eval_steps", "checkpoint_steps")


@dataclass(frozen=True)
class Settings:
    """The flags of `psfluid train`, which docs/cli.md describes. None leaves a choice to the data."""

    model: str = "deepfm"
    label: str | None = None
    weight: str | None = None
    task: str | None = None
    ignore: str = ""
    numeric: str = ""
    categorical: str = ""
    lists: str = ""
    columns: str = ""
    format: str | None = None
    skip_bad_rows: bool = False

    epochs: int | None = None
    batch_size: int | None = None  # of each trainer
    lr: float = 0.003
    seed: int = 1
    hold_out: float | None = None
    eval_steps: int | None = None
    patience: int | None = None
    keep_last: bool = False
    warm_start: str | None = None

    admit_after: int | None = None
    expire_after: int | None = None
    max_bytes: int | None = None

    trainers: int = 2
    pservers: int = 1
    mode: str = "sync"
    staleness: int | None = None
    geo_steps: int = 8
    wire_dtype: str = "float32"
    device: str = "cpu"  # or "gpu": each trainer's
    local: bool = False
    address: str | None = None
    checkpoint_dir: str | None = None
    checkpoint_steps: int | None = None
    stall_seconds: float = 600.0
    max_restarts: int = 5

    def __post_init__(self) -> None:
        Shape(self.trainers, self.pservers, self.mode, self.staleness, self.geo_steps, self.wire_dtype)
        Policy.of(**self.table_policy)
        file_of(self.model)
        for name in _COUNTS:
            if (count := getattr(self, name)) is not None and count < 1:
                raise ValueError(f"{name.replace('_', ' ')} must be at least 1, not {count}")
        for name, number in {"lr": self.lr, "stall seconds": self.stall_seconds}.items():
            if not 0 < number < math.inf:
                raise ValueError(f"{name} must be positive and finite, not {number}")
        if not 0 <= self.seed < MAX_SEED:
            raise ValueError(f"seed must be from 0 to {MAX_SEED - 1}, not {self.seed}")
        if not 0 <= (self.hold_out or 0) < 1:
            raise ValueError(f"the share to hold out must be at least 0 and below 1, not {self.hold_out}")
        if self.device not in ("cpu", "gpu"):
            raise ValueError(f"device must be cpu or gpu, not {self.device!r}")
        if self.local and self.address:
            raise ValueError("a local run stays in this process, so it cannot have an address")
        if self.keep_last and self.patience:
            raise ValueError("a run that keeps its last state does not stop early, so it cannot have a patience")

    @property
    def table_policy(self) -> dict[str, Any]:
        """The arguments of `embedding` that bound a hash table."""
        return {"admit_after": self.admit_after, "expire_after": self.expire_after, "max_bytes": self.max_bytes}

    @property
    def kinds(self) -> dict[str, Any]:
        """The arguments of `infer_encoding` that name columns."""
        return {name: getattr(self, name) for name in ("label", "weight", "ignore", "numeric", "categorical", "lists")}

    def batch_size_for(self, rows: int) -> int:
        """One trainer's batch. By default all trainers' together are near the square root of `rows`.

        A small file then still gets dozens of steps, and a large one gets batches that keep the processor busy.
        """
        joined = min(2 ** round(math.log2(rows) / 2), 4096)
        return self.batch_size or math.ceil(joined / self.trainers)

    def steps_for(self, rows: int) -> int:
        """About how many steps an epoch takes. In async and geo mode each trainer's batch is one."""
        joined = 1 if self.mode in ("async", "geo") else self.trainers
        return math.ceil(rows / (self.batch_size_for(rows) * joined))

    def eval_steps_for(self, rows: int, unseen_rows: int) -> int | None:
        """The steps between evaluations, or None for one an epoch. Ten rows are trained on for each one scored."""
        each_epoch = min(rows // max(10 * unseen_rows, 20_000), MAX_EVALUATIONS)
        return self.eval_steps or (max(1, self.steps_for(rows) // each_epoch) if each_epoch > 1 else None)

    def hold_out_for(self, rows: int) -> float:
        """How much of the training data to keep for measuring: enough for a steady figure, and never over a tenth."""
        return min(0.1, min(max(2_000, rows / 100), MAX_HELD_OUT) / rows) if self.hold_out is None else self.hold_out
