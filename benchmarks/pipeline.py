"""What files cost, on generated Criteo rows with the `ctr` workload's network.

Training from Parquet and from text is timed against the same batches in memory. `psfluid train` is then run on a
tenth of the rows and on all, for its memory, and its model scores the files and single rows.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import pyarrow as pa
from pyarrow import csv, parquet

import psfluid as fluid
from psfluid.data.generate import generate_click_log
from psfluid.data.layout import CRITEO_COLUMNS
from psfluid.models.data import Data
from psfluid.models.programs import build
from psfluid.models.settings import Settings
from psfluid.models.training import train_model
from workloads import SLOTS, WORKLOADS

CTR = WORKLOADS["ctr"]
ROW_BYTES = 2 * 4 * CTR.table[1] + 8 + 10
"""A table's row with its Adagrad sums, its key and its share of the index."""


def ctr(x):
    """The workload's layers, over the categorical columns and the numbers."""
    ids = fluid.layers.slice(x.feeds["ids"], [1], [x.fields - SLOTS], [x.fields])
    hidden = fluid.layers.concat([fluid.layers.flatten(fluid.embedding(ids, [None, CTR.table[1]])), x.dense], axis=1)
    for width in CTR.layers[1:-1]:
        hidden = fluid.layers.fc(hidden, width, act="relu")
    return fluid.layers.fc(hidden, 1)


def write_files(folder, rows):
    """The same rows as text and as Parquet."""
    text, columnar = folder / f"{rows}.tsv", folder / f"{rows}.parquet"
    generate_click_log(text, rows)
    types = {name: pa.string() if name.startswith("C") else pa.int64() for name in CRITEO_COLUMNS}
    options = csv.ReadOptions(column_names=CRITEO_COLUMNS, block_size=32 << 20), csv.ParseOptions(delimiter="\t")
    reader = csv.open_csv(text, *options, csv.ConvertOptions(column_types=types))
    with parquet.ParquetWriter(columnar, reader.schema) as writer:
        for batch in reader:
            writer.write_batch(batch)
    return {"Parquet": columnar, "Text": text}


def training_rate(file, settings, in_memory=False):
    """Examples a second from the first step on, by which a trainer that works from memory has loaded its share."""
    data, rates = Data(file, None, settings), []
    source = data.train
    fluid.train(
        build(settings, data.encoding, data.sizes).loss,
        (lambda *share: list(source(*share))) if in_memory else source,
        scope=fluid.Scope(),
        trainers=settings.trainers,
        local=settings.local,
        progress=lambda progress: rates.append(progress.examples_per_second),
    )
    return rates[-1]


def command(file, output, settings):
    """The peak megabytes of `psfluid train` while it trains: of each role, less the tables."""
    peaks, me, due = {}, psutil.Process(), 0.0

    def watch(progress):
        nonlocal due
        if time.monotonic() < due:
            return
        due, found = time.monotonic() + 1, {"driver": me.memory_info().rss}
        for child in me.children(recursive=True):
            role = next((role for role in ("Trainer", "Parameter") if child.name().startswith(f"ray::{role}")), None)
            if role:
                found[role] = found.get(role, 0) + child.memory_info().rss
        found["driver" if settings.local else "Parameter"] -= ROW_BYTES * sum(progress.rows.values())
        peaks.update({role: max(size >> 20, peaks.get(role, 0)) for role, size in found.items()})

    train_model(file, output, settings, progress=watch)
    return peaks


def scoring_rate(directory, file):
    """Rows a second, with the loading of the model and the checking of its files."""
    fluid.load_model(directory).predict({name: [1] for name in CRITEO_COLUMNS})  # loads the compiled kernels
    began = time.perf_counter()
    rows = sum(map(len, fluid.load_model(directory).predict_batches(file)))
    return rows / (time.perf_counter() - began)


def row_seconds(directory, file):
    """The median time to score one row of an Arrow table, each time another."""
    model, rows, seconds = fluid.load_model(directory), next(parquet.ParquetFile(file).iter_batches(1000)), []
    for row in (pa.table(rows.slice(at, 1)) for at in range(len(rows))):
        began = time.perf_counter()
        model.predict(row)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def apart(function, *arguments):
    """Call in a new process, so that nothing measured inherits memory or caches."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main(folder, args):
    common = {"batch_size": CTR.batch, "epochs": 1, "lr": CTR.lr, "trainers": args.trainers, "local": args.local}
    settings = Settings(f"{__file__}:ctr", **common)
    files, fewer = apart(write_files, folder, args.rows), apart(write_files, folder, args.rows // 10)
    print("| `psfluid train`, MiB outside the tables | Driver | Trainers | Server |\n| --- | --: | --: | --: |")
    for rows, file in ((args.rows // 10, fewer["Parquet"]), (args.rows, files["Parquet"])):
        peaks = apart(command, file, model := folder / f"model-{rows}", settings)
        sizes = (f"{peaks.get(role, 0):,}" for role in ("driver", "Trainer", "Parameter"))
        print(f"| {rows:,} rows | {' | '.join(sizes)} |", flush=True)
    best = apart(training_rate, files["Parquet"], settings, True)
    print("\n| Source | Training, examples/s | Of the speed from memory | `predict`, rows/s |")
    print(f"| --- | --: | --: | --: |\n| Batches in memory | {best:,.0f} | | |", flush=True)
    for name, file in files.items():
        rate, scoring = apart(training_rate, file, settings), apart(scoring_rate, model, file)
        print(f"| {name} | {rate:,.0f} | {rate / best:.0%} | {scoring:,.0f} |", flush=True)
    milliseconds = 1000 * apart(row_seconds, model, files["Parquet"])
    print(f"\nOne row of an Arrow table is scored from Python in {milliseconds:.2f} ms.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--trainers", type=int, default=2)
    parser.add_argument("--local", action="store_true", help="no Ray")
    with tempfile.TemporaryDirectory(prefix="psfluid-pipeline-") as folder:
        main(Path(folder), parser.parse_args())
