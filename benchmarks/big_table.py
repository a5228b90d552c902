"""Train a hash table to 100 million rows on Ray, and see what its size does to memory and to the time of a step.

    python benchmarks/big_table.py [--rows 100000000] [--pservers 4] [--trainers 2]

The table grows to a tenth of its size and then to all of it, on batches of new ids. At each size steps are timed in
which one id in a hundred is new, and the rest are drawn evenly from the whole table, so that no cache holds them.
The full size takes about 10 GiB, on Linux.
"""

import argparse
import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import psfluid as fluid
from psfluid.cluster.progress import Progress

BATCH, SLOTS, DIM = 1024, 26, 8
IDS = BATCH * SLOTS
ROW_BYTES = 8 + 2 * 4 * DIM  # the key, the weights and Adagrad's sums
SPREAD = np.uint64(0xD1342543DE82EF95)  # odd, so that distinct serial numbers make distinct ids
TIMED = (1, 3)  # the epochs that are timed; each follows one of growth


@dataclass(frozen=True)
class Epoch:
    """Steps that each bring `new` ids per trainer to a table that starts with `rows`."""

    rows: int
    steps: int
    new: int


@dataclass(frozen=True)
class Clicks:
    """The data source."""

    epochs: list[Epoch]

    def __call__(self, rank: int, trainers: int, number: int) -> Iterator[dict[str, np.ndarray]]:
        epoch, rng = self.epochs[number], np.random.default_rng([rank, number])
        for step in range(epoch.steps):
            first = epoch.rows + (step * trainers + rank) * epoch.new
            serials = np.r_[np.arange(first, first + epoch.new), rng.integers(max(epoch.rows, 1), size=IDS - epoch.new)]
            ids = (serials.astype(np.uint64) * SPREAD).view(np.int64).reshape(BATCH, SLOTS)
            yield {"ids": ids, "click": (ids[:, :1] < 0).astype("float32")}


def plan(rows: int, trainers: int, timed_steps: int) -> list[Epoch]:
    """Grow to a tenth of `rows`, time some steps, grow to `rows`, and time them again."""
    epochs, size = [], 0
    for target in (rows // 10, rows):
        for steps, new in ((max(0, math.ceil((target - size) / (IDS * trainers))), IDS), (timed_steps, IDS // 100)):
            epochs.append(Epoch(size, steps, new))
            size += steps * new * trainers
    return epochs


def model() -> Any:
    ids, click = fluid.data("ids", [None, SLOTS], "int64"), fluid.data("click", [None, 1])
    rows = fluid.layers.reshape(fluid.embedding(ids, [None, DIM], param_attr="table"), [-1, SLOTS * DIM])
    logit = fluid.layers.fc(fluid.layers.fc(rows, 64, act="relu"), 1)
    loss = fluid.layers.mean(fluid.layers.sigmoid_cross_entropy_with_logits(logit, click))
    fluid.optimizer.Adagrad(0.01).minimize(loss)
    return loss


def peaks(actor: str) -> list[int]:
    """The peak resident bytes of each of our Ray actors of this class."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()).startswith(f"ray::{actor}"):
                found.append(int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10)
    if not found:
        raise RuntimeError(f"no {actor} is a child of this process: run without joining a Ray cluster")
    return found


@dataclass(frozen=True)
class Mark:
    """How things stood as an epoch began."""

    ended: float  # when the epoch before it did
    rows: int
    servers: int
    trainer: int
    began: float


class Finished(Exception):
    """Stops the job before it brings the table back, which is not what is measured."""


def measure(epochs: list[Epoch], trainers: int, pservers: int) -> list[Mark]:
    marks: list[Mark] = []

    def watch(progress: Progress) -> None:
        if progress.epoch == len(marks):
            now, rows = time.perf_counter(), progress.rows["table"]
            marks.append(Mark(now, rows, sum(peaks("ParameterServer")), max(peaks("Trainer")), time.perf_counter()))
        if progress.epoch == len(epochs):
            raise Finished

    with suppress(Finished):
        fluid.train(
            model(), Clicks(epochs), epochs=len(epochs) + 1, trainers=trainers, pservers=pservers, progress=watch
        )
    return marks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"rows": 100_000_000, "pservers": 4, "trainers": 2, "timed-steps": 300}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    marks = measure(plan(args.rows, args.trainers, args.timed_steps), args.trainers, args.pservers)
    early, late = (marks[epoch + 1] for epoch in TIMED)
    steps = [(marks[epoch + 1].ended - marks[epoch].began) / args.timed_steps for epoch in TIMED]
    print("| Rows | Keys, weights and optimizer state, MiB | Servers' peak memory | A trainer's | A step, ms |")
    print("| --: " * 5 + "|")
    for mark, step in zip((early, late), steps, strict=True):
        table = mark.rows * ROW_BYTES
        sizes = f"{table >> 20:,} | {mark.servers >> 20:,} ({mark.servers / table:.2f} times) | {mark.trainer >> 20:,}"
        print(f"| {mark.rows:,} | {sizes} | {step * 1000:.1f} |")


if __name__ == "__main__":
    main()
