"""Times each interface that users call, small and large, beside Fluid 1.8.5 where it has the same.

Every measurement is a process of its own, in a network of its own. A ratio is above 1 where psfluid is faster.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path

import harness
from psfluid.cluster.launch import role_variables

HERE = Path(__file__).resolve().parent
FLUID_PROBES = HERE / "fluid_probes.py"
PSFLUID = (sys.executable, "-m", "psfluid")
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CPU_NUM": "1"}
TRAINERS = 2
LAYERS = 770  # of 13 operators each, with their gradients and updates


@cache
def fluid_python():
    return subprocess.check_output([HERE / "python", "fluid18"], text=True).strip()


def run(*command):
    """The output of a command, and its seconds."""
    env, began = {**os.environ, **ONE_THREAD, **harness.old_mkl_env()}, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:  # for what scripts leave behind
        isolated = [HERE / "../.ci/loopback", *map(str, command)]
        done = subprocess.run(isolated, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}{' '.join(map(str, command))} failed")
    return done.stdout, time.perf_counter() - began


def measured(output):
    """What each process of a probe has printed."""
    return [json.loads(text) for text in re.findall(r"measured (.*)", output)]


def probe(*command):
    return measured(run(*command)[0])[0]


ours = partial(probe, *PSFLUID, "run", FLUID_PROBES)
only_ours = partial(probe, sys.executable, HERE / "psfluid_probes.py")


def theirs(*arguments):
    return probe(fluid_python(), FLUID_PROBES, *arguments)


def beside(label, own, other, are_rates=False):
    """Three columns: psfluid's figures, Fluid's, and their ratio."""
    power = 1 if are_rates else -1
    ratios = {name: (own[name] / figure) ** power for name, figure in other.items() if not isinstance(figure, str)}
    return {f"{label}psfluid": own, f"{label}Fluid": other, f"{label}ratio": ratios}


def both(label, *arguments, are_rates=False):
    return beside(f"{label}: ", ours(*arguments), theirs(*arguments), are_rates)


def as_text(value):
    return value if isinstance(value, str) else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def show(corner, columns):
    """Print a table of columns, each of which has its figures by the name of their row."""
    rows = dict.fromkeys(name for column in columns.values() for name in column)
    cells = [[name, *(as_text(column.get(name, "")) for column in columns.values())] for name in rows]
    for line in [[corner, *columns], ["---", *["--:"] * len(columns)], *cells]:
        print(f"| {' | '.join(line)} |")
    print(flush=True)


def by_column(rows):
    headings = dict.fromkeys(heading for row in rows.values() for heading in row)
    return {heading: {name: row[heading] for name, row in rows.items() if heading in row} for heading in headings}


def importing():
    def seconds(python, module):
        timing = f"import timeit; print('measured', timeit.timeit('import {module}', number=1))"
        return {"import": statistics.median(probe(python, "-c", timing) for _ in range(3))}

    show("Seconds", beside("", seconds(sys.executable, "psfluid"), seconds(fluid_python(), "paddle.fluid")))


def programs():
    with ThreadPoolExecutor(1) as other_core:
        deep = other_core.submit(theirs, "program", "stack", LAYERS)  # it takes longer than all the rest
        small = both(f"{LAYERS // 10} layers", "program", "stack", LAYERS // 10)
        large = ours("program", "stack", LAYERS)
        wide = {f"{width} layers": ours("program", "branches", width) for width in (LAYERS // 10, LAYERS)}
    show("Milliseconds, for a stack of layers", small | beside(f"{LAYERS} layers: ", large, deep.result()))
    show("Milliseconds in psfluid, for layers side by side", wide)


def batches():
    sized, pooled = (both(kind, "batches", kind, are_rates=True) for kind in ("sized", "pooled"))
    show("Examples/s, 26 slots", {"hashed: psfluid": ours("batches", "hashed")} | sized | pooled)


def feeding():
    small, large = (both(f"batch {size:,}", "feeding", size, are_rates=True) for size in (32, 2048))
    show("Examples/s, 26 slots", small | large)


def saving():
    small, large = (both(f"{rows:,} rows", "saving", rows) for rows in (1000, 1_000_000))
    show("Milliseconds, by the table's size", small | large)


def fluid_cluster(*script):
    """Start Fluid's own roles, as `psfluid launch` starts psfluid's, and wait for the trainers."""
    variables = role_variables([("127.0.0.1", 21_000)], ["127.0.0.1"] * TRAINERS)
    server, *trainers = (subprocess.Popen(script, env=os.environ | role) for role in variables)
    try:
        return max(abs(trainer.wait(120)) for trainer in trainers)
    finally:
        for role in (server, *trainers):
            role.kill()


def launching():
    own = [*PSFLUID, "launch", "--trainers", TRAINERS]
    launchers = own, [sys.executable, Path(__file__).resolve(), "--cluster", fluid_python()]
    rates, seconds = ({}, {}), ({}, {})
    for name, script in {"DistributeTranspiler, sync": "transpiled", "fleet, async, Dataset": "with_fleet"}.items():
        for side, launcher in enumerate(launchers):
            output, seconds[side][name] = run(*launcher, FLUID_PROBES, script)
            rates[side][name] = sum(filter(None, measured(output)))
    show("26 slots, 2 trainers", beside("examples/s: ", *rates, are_rates=True) | beside("seconds in all: ", *seconds))


def examples():
    rows = {name: only_ours("example", name) for name in ("housing", "digits", "sentiment", "language_model")}
    rows |= {name: only_ours("distributed_example", name) for name in ("movielens", "click_model")}
    for name in ("transpiler_ratings", "fleet_ctr"):
        rows[name] = {"Whole run, s": run(*PSFLUID, "launch", HERE / f"../examples/{name}.py")[1]}
    show("Example", by_column(rows))


def models():
    show("Model, on 50,000 rows", by_column(only_ours("models", 50_000)))


def scoring():
    show("Milliseconds for `predict`", only_ours("scoring"))


SECTIONS = {
    f.__name__: f for f in (importing, programs, batches, feeding, saving, launching, examples, models, scoring)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"default: all of {', '.join(SECTIONS)}")
    parser.add_argument("--cluster", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cluster:
        sys.exit(fluid_cluster(*args.cluster))
    if unknown := [name for name in args.sections if name not in SECTIONS]:
        parser.error(f"there is no section named {', '.join(unknown)}")
    for name in args.sections or SECTIONS:
        if len(args.sections) != 1:
            print(f"### {name.capitalize()}\n")
        SECTIONS[name]()
