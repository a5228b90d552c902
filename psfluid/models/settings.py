"""What can be chosen about a training run, and the defaults that depend on the size of the data."""

import math
from dataclasses import dataclass

from psfluid.models.networks import NETWORKS
from psfluid.ps.job import Shape

MAX_SEED = 2**31 - 1


@dataclass(frozen=True)
class Settings:
    """The flags of `psfluid train`, which docs/cli.md describes."""

    model: str = "deepfm"
    trainers: int = 2
    pservers: int = 1
    mode: str = "sync"
    epochs: int = 1  # these models overfit from the second on
    batch_size: int | None = None  # of each trainer; None: by the number of rows
    lr: float = 0.003
    seed: int = 1
    local: bool = False
    address: str | None = None
    device: str = "cpu"  # or "gpu": each trainer's

    def __post_init__(self) -> None:
        Shape(self.trainers, self.pservers, self.mode)
        if self.model not in NETWORKS:
            raise ValueError(f"model must be one of {', '.join(NETWORKS)}, not {self.model!r}")
        for name, count in {"epochs": self.epochs, "the batch size": self.batch_size}.items():
            if count is not None and count < 1:
                raise ValueError(f"{name} must be at least 1, not {count}")
        if not 0 < self.lr < math.inf:
            raise ValueError(f"lr must be positive and finite, not {self.lr}")
        if not 0 <= self.seed < MAX_SEED:
            raise ValueError(f"seed must be from 0 to {MAX_SEED - 1}, not {self.seed}")
        if self.device not in ("cpu", "gpu"):
            raise ValueError(f"device must be cpu or gpu, not {self.device!r}")
        if self.local and self.address:
            raise ValueError("a local run stays in this process, so it cannot have an address")

    def batch_size_for(self, rows: int) -> int:
        """One trainer's batch. By default all trainers' together are near the square root of `rows`.

        A small file then still gets dozens of steps, and a large one gets batches that keep the processor busy.
        """
        joined = min(2 ** round(math.log2(rows) / 2), 4096)
        return self.batch_size or math.ceil(joined / self.trainers)


def held_out_share(rows: int) -> float:
    """How much of the training data to keep for measuring: enough for a steady figure, and never over a tenth."""
    return min(0.1, min(max(2_000, rows / 100), 200_000) / rows)
