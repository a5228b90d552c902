"""How a trainer's sync step divides on each workload, in milliseconds, as `Progress.phases` reports it."""

import argparse
import itertools
import json
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import fluid18
import psfluid as fluid
import workloads

WARM_UP_SECONDS = 1.5


class Enough(Exception):
    """Ends a job from its `progress` function."""


def phases(name, seconds, shared_memory):
    with fluid.program_guard(fluid.Program(), fluid.Program()):
        loss, optimizer = fluid18.build(fluid, argparse.Namespace(workload=name), (None, workloads.SLOTS, 1))
        optimizer.minimize(loss)
    seen = []

    def data(rank, trainers, epoch):
        batches = workloads.batches(name, rank)
        return itertools.cycle([{k: v[..., None] if k == "ids" else v for k, v in each.items()} for each in batches])

    def watch(progress):
        if progress.seconds > WARM_UP_SECONDS:
            seen.append((len(progress.losses), dict(progress.phases)))
        if progress.seconds > WARM_UP_SECONDS + seconds and seen[-1][0] > seen[0][0]:
            raise Enough

    with suppress(Enough):
        fluid.train(loss, data, scope=fluid.Scope(), shared_memory=shared_memory, progress=watch)
    (first, before), (last, after) = seen[0], seen[-1]
    return {phase: 1000 * (after[phase] - before[phase]) / (last - first) for phase in after}


def least_products(name):
    """The milliseconds of a step's matrix products alone, at their best, as a cell of the table."""
    command = ["env", "OPENBLAS_NUM_THREADS=1", sys.executable, Path(__file__).with_name("limit.py"), name]
    rate = json.loads(subprocess.check_output(command))
    return f"{2000 * workloads.WORKLOADS[name].batch / rate:.1f}" if rate else ""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    args = parser.parse_args()
    print("| Workload | Products at the limit | Computing | Waiting for the update | Network and copies | Over TCP |")
    print("| --- | --: | --: | --: | --: | --: |")
    for name in ("ctr", "embed", "mlp", "tiny"):
        near, far = (phases(name, args.seconds, shared_memory) for shared_memory in (True, False))
        times = near["computing"], near["waiting"], near["network"], far["network"]
        print(f"| `{name}` | {least_products(name)} | {' | '.join(f'{time:.2f}' for time in times)} |", flush=True)
