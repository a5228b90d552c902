"""Timings of what only psfluid has: its examples, its ready models and their scoring.

`psfluid_probes.py NAME ARG...` calls the probe of that name, and prints what it measured as one line of JSON.
"""

import inspect
import json
import runpy
import statistics
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from timeit import repeat, timeit
from unittest import mock

from pyarrow import csv

import psfluid as fluid
from psfluid.data.generate import generate_click_log
from psfluid.data.layout import CRITEO_COLUMNS
from psfluid.models.networks import NETWORKS
from psfluid.models.settings import Settings
from psfluid.models.training import train_model

EXAMPLES = Path(__file__).parent.parent / "examples"
RATE, WHERE = "Examples/s", "Where the time goes"


def largest_shares(seconds, whole):
    return ", ".join(f"{name} {part / whole:.0%}" for name, part in Counter(seconds).most_common(3))


def of_job(result):
    return {RATE: result.examples / result.seconds, WHERE: largest_shares(result.phases, sum(result.phases.values()))}


def afresh(function):
    with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.scope_guard(fluid.Scope()):
        return timeit(function, number=1)


def example(name):
    """An example that runs in one process. Its time includes building, feeding and testing."""
    script = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    train, test = script["generate"]()
    *_, passes = inspect.signature(script["fit"]).parameters.values()
    afresh(partial(script["fit"], train, test, 1))  # loads the kernels
    whole, by_type = afresh(partial(script["fit"], train, test)), Counter()
    with tempfile.NamedTemporaryFile() as file, fluid.profiler.profiler("CPU", profile_path=file.name) as profile:
        profiled = afresh(partial(script["fit"], train, test))
        for (type, _), timing in profile.timings.items():
            by_type[f"`{type}`"] += timing.total
    by_type["outside operators"] = profiled - by_type.total()
    return {RATE: len(train) * passes.default / whole, WHERE: largest_shares(by_type, profiled)}


def distributed_example(name):
    """An example that calls `fluid.train`, from its first step on."""
    results, train = [], fluid.train

    def recording(*arguments, **options):
        results.append(train(*arguments, **options))
        return results[-1]

    with mock.patch.object(fluid, "train", recording), mock.patch.object(sys, "argv", [name]):
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return of_job(*results)


def models(rows):
    """`psfluid train --local --epochs 1` with each ready model. Each trainer waits while the other computes."""
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        generate_click_log(log := Path(folder, "log.tsv"), int(rows))
        generate_click_log(few := Path(folder, "few.tsv"), 500)
        for name in NETWORKS:
            train = partial(train_model, output=Path(folder, name), overwrite=True)
            train(few, settings=Settings(name, local=True, epochs=1))  # loads the kernels
            began = time.perf_counter()
            result = train(log, settings=Settings(name, local=True, epochs=1)).result
            found[f"`{name}`"] = {"Whole run, s": time.perf_counter() - began, **of_job(result)}
    return found


def scoring():
    """Milliseconds for `predict` of the default model, by the form of the rows and their number."""
    with tempfile.TemporaryDirectory() as folder:
        generate_click_log(log := Path(folder, "log.tsv"), 20_000)
        train_model(log, Path(folder, "model"), Settings(local=True, epochs=1))
        model = fluid.load_model(Path(folder, "model"))
        table = csv.read_csv(log, csv.ReadOptions(column_names=CRITEO_COLUMNS), csv.ParseOptions(delimiter="\t"))
        forms = {"Arrow table": lambda rows: rows, "DataFrame": type(table).to_pandas, "dict": type(table).to_pydict}

        def milliseconds(rows):
            times = repeat(partial(model.predict, rows), number=1, repeat=5)
            times += repeat(partial(model.predict, rows), number=1, repeat=int(0.1 / min(times)))
            return 1e3 * statistics.median(times)

        return {
            name: {f"{count:,} row(s)": milliseconds(form(table.slice(0, count))) for count in (1, 20, 500, 20_000)}
            for name, form in forms.items()
        }


if __name__ == "__main__":
    print("measured", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
