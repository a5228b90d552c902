"""Times small models, forward and backward, under psfluid and under Fluid 1.8.5, and prints a Markdown table.

Each side gets the same inputs, parameters and threads, fetches the output's mean and every gradient, and must agree
with the other on them. The two take turns, and the median step counts.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np

import harness
from operator_models import MODELS, Kit

HERE = os.path.dirname(os.path.abspath(__file__))
TURNS = 3
WRONG_GRADIENTS = {"lstm"}  # Fluid's, when the width is a multiple of 8


def prepare(fluid, name, size):
    """A function that runs one step of a model, and returns what it fetches."""
    kit, main, startup, scope = Kit(fluid), fluid.Program(), fluid.Program(), fluid.Scope()
    with fluid.program_guard(main, startup), fluid.unique_name.guard():
        out = MODELS[name][0](kit, *size)
        fetches = [out]
        if kit.differentiable and out.dtype == kit.differentiable[0].dtype:
            loss = fluid.layers.mean(out)
            fluid.backward.append_backward(loss)
            wanted = [variable.name + "@GRAD" for variable in kit.differentiable + main.all_parameters()]
            fetches = [loss, *filter(main.global_block().has_var, wanted)]
    executor = fluid.Executor(fluid.CPUPlace())
    if startup.global_block().ops:
        executor.run(startup, scope=scope)
    for parameter in sorted(main.all_parameters(), key=lambda parameter: parameter.name):
        tensor = scope.find_var(parameter.name).get_tensor()
        if np.ptp(np.array(tensor)):  # drawn at random, which the two do differently
            tensor.set(kit.random.uniform(-0.1, 0.1, parameter.shape).astype(np.float32), fluid.CPUPlace())
    return lambda: executor.run(main, kit.feed, fetches, scope=scope, return_numpy=False, use_program_cache=True)


def serve(engine):
    """Answers each line of input: a model with the norms of its results, a duration with the times of its steps."""
    if engine == "psfluid":
        import psfluid as fluid
    else:
        from paddle import fluid
    for request in map(json.loads, sys.stdin):
        if isinstance(request, list):
            step = prepare(fluid, *request)
            reply = [float(np.linalg.norm(np.array(value).astype(float))) for value in step()]
        else:
            clock = [time.perf_counter()]
            while clock[-1] - clock[0] < request:
                step()
                clock.append(time.perf_counter())
            reply = np.diff(clock).tolist()
        print(json.dumps(reply), flush=True)


def start(python, engine, threads):
    # Where OPENBLAS_CORETYPE and the like are set, they hold NumPy to slower kernels than a user's machine runs.
    env = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS")}
    env.update(dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "FLAGS_paddle_num_threads"], str(threads)))
    env.update(harness.ALLOCATOR, **harness.old_mkl_env())
    env["KMP_BLOCKTIME"] = "5"  # milliseconds that Fluid's threads spin, into psfluid's turn
    command = [python, "-B", os.path.abspath(__file__), "--serve", engine]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)


def ask(server, request):
    print(json.dumps(request), file=server.stdin, flush=True)
    return json.loads(server.stdout.readline() or sys.exit(f"{server.args[-1]} failed on {request}"))


def compare(servers, name, size, seconds):
    """The median time of a step on each server."""
    ours, theirs = (ask(server, [name, size]) for server in servers)
    checked = 1 if name in WRONG_GRADIENTS else len(ours)  # Fluid lists data_norm's totals as gradients too
    if not np.allclose(ours[:checked], theirs[:checked], rtol=1e-2, atol=1e-5):
        sys.exit(f"{name} {size}: the norms of the results are {ours}, but Fluid's are {theirs}")
    turns = [[ask(server, seconds / TURNS) for server in servers] for _ in range(TURNS)]
    return [statistics.median(step for turn in side for step in turn) for side in zip(*turns)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help="default: all of " + ", ".join(MODELS))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=0.12, help="for each model, size and side")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve)
    unknown = [name for name in args.names if name not in MODELS]
    if unknown:
        parser.error(f"there is no model named {', '.join(unknown)}")
    peer = subprocess.check_output([f"{HERE}/python", "fluid18"], text=True).strip()
    with start(sys.executable, "psfluid", args.threads) as ours, start(peer, "fluid18", args.threads) as theirs:
        print("| Model | Small | psfluid, ms | Fluid, ms | Ratio | Large | psfluid, ms | Fluid, ms | Ratio |")
        print("| --- |" + " --- | ---: | ---: | ---: |" * 2)
        ratios = []
        for name in args.names or MODELS:
            cells = [f"`{name}`"]
            for size in MODELS[name][1:]:
                own, other = compare((ours, theirs), name, size, args.seconds)
                ratios.append(other / own)
                cells += [" x ".join(map(str, size)), f"{own * 1e3:.3f}", f"{other * 1e3:.3f}", f"{ratios[-1]:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
    print(
        f"\nFluid's time over psfluid's, with {args.threads} thread(s): median {statistics.median(ratios):.2f},"
        f" least {min(ratios):.2f}; psfluid is slower in {sum(ratio < 1 for ratio in ratios)} of {len(ratios)}."
    )


if __name__ == "__main__":
    main()
