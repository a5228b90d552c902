"""The time from a kill to the next step, and what checkpointing costs. Both run on Ray, with 2 trainers and 1 server.

    python benchmarks/recovery.py kill [--megabytes 100] [--repeats 3]
    python benchmarks/recovery.py cost [--seconds 300] [--repeats 3] [--steps N] [--workload embed] [--folder DIR]

`kill` sends SIGKILL to a trainer and to the server in turn. The model is a table, Adagrad's sums are as large again,
and the clock stops when the driver sees the first step after the restart, which it looks for five times a second.
`cost` compares the rate of training with and without checkpoint_dir, with a checkpoint every `--steps` steps or
else at the default spacing.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from contextlib import suppress

import numpy as np
import psutil

import fluid18
import psfluid as fluid
import workloads
from psfluid.ps.store.checkpoint import survey

DIM, SAVE_EVERY = 32, 200


class Enough(Exception):
    """Ends a job from its `progress` function."""


def kill_times(megabytes, repeats, folder):
    """For each role, the seconds from each kill to the next step."""
    rows = megabytes * 10**6 // (4 * DIM)
    ids, y = fluid.data("ids", [None, workloads.SLOTS], "int64"), fluid.data("y", [None, 1])
    hidden = fluid.layers.fc(fluid.embedding(ids, [rows, DIM], is_sparse=True), 64, act="relu")
    loss = fluid.layers.mean(fluid.layers.sigmoid_cross_entropy_with_logits(fluid.layers.fc(hidden, 1), y))
    fluid.optimizer.Adagrad(0.01).minimize(loss)

    def data(rank, trainers, epoch):
        rng = np.random.default_rng([rank, epoch])
        for _ in range(SAVE_EVERY):
            batch = rng.integers(rows, size=(256, workloads.SLOTS))
            yield {"ids": batch, "y": (batch[:, :1] % 2).astype("float32")}

    times = {"Trainer": [], "ParameterServer": []}
    victims = [*times] * repeats

    def script():
        """Is sent the progress at each report."""
        for restarts, role in enumerate(victims, 1):
            saved = newest_step(folder)
            while newest_step(folder) == saved:
                yield
            children = psutil.Process().children(recursive=True)
            next(child for child in children if child.name().startswith(f"ray::{role}"[:15])).kill()
            killed_at = time.monotonic()
            while (progress := (yield)).restarts < restarts:
                pass
            resumed_at = len(progress.losses)
            while len((yield).losses) == resumed_at:
                pass
            times[role].append(time.monotonic() - killed_at)
        raise Enough

    next(watcher := script())
    options = {"checkpoint_dir": folder, "checkpoint_steps": SAVE_EVERY, "max_restarts": len(victims)}
    with suppress(Enough):
        fluid.train(loss, data, epochs=10**6, progress=watcher.send, **options)
    return times


def newest_step(folder):
    return next((checkpoint.record.step for checkpoint in survey(folder).values()), 0)


def rate(args, folder):
    """Examples a second, from the first step until `args.seconds` later."""
    with fluid.program_guard(fluid.Program(), fluid.Program()):
        loss, optimizer = fluid18.build(fluid, args, (None, workloads.SLOTS, 1))
        optimizer.minimize(loss)
    rates, name = [], args.workload

    def data(rank, trainers, epoch):
        return itertools.cycle([{**batch, "ids": batch["ids"][..., None]} for batch in workloads.batches(name, rank)])

    def watch(progress):
        if progress.losses:
            rates.append((time.monotonic(), progress.examples))
            if rates[-1][0] - rates[0][0] >= args.seconds:
                raise Enough

    with suppress(Enough):
        fluid.train(loss, data, checkpoint_dir=folder, checkpoint_steps=folder and args.steps, progress=watch)
    (began, before), (ended, after) = rates[0], rates[-1]
    return (after - before) / (ended - began)


def report_cost(args):
    print("| Examples/s without checkpoints | With them | Checkpoints | Cost |\n| --: | --: | --: | --: |")
    for _ in range(args.repeats):
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            plain, saving = rate(args, None), rate(args, folder)
            count = max(survey(folder), default=0)
        if not count:
            raise SystemExit(f"no checkpoint was due in {args.seconds:g} s: give more --seconds, or --steps")
        print(f"| {plain:,.0f} | {saving:,.0f} | {count} | {1 - saving / plain:.1%} |", flush=True)


def report_kills(args):
    print("| Killed | Median, s | Each time |\n| --- | --: | --- |")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        for role, times in kill_times(args.megabytes, args.repeats, folder).items():
            print(f"| `{role}` | {statistics.median(times):.1f} | {', '.join(f'{time:.1f}' for time in times)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["kill", "cost"])
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--steps", type=int, help="between checkpoints")
    parser.add_argument("--workload", choices=["embed", "ctr"], default="embed")
    parser.add_argument("--folder", help="where the checkpoints go; by default, among the temporary files")
    args = parser.parse_args()
    (report_kills if args.what == "kill" else report_cost)(args)
