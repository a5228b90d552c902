"""`psfluid status`: how the jobs on a Ray cluster are doing."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from psfluid.cli.messages import plain_errors
from psfluid.cli.submit import DASHBOARD, Address
from psfluid.tables.memory import in_units


def status(
    job: Annotated[str | None, typer.Argument(help="A job's name. Default: all that have not ended.")] = None,
    address: Address = DASHBOARD,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON, by job.")] = False,
) -> None:
    """Show the progress of the jobs that are running on a Ray cluster."""
    with plain_errors():
        from psfluid.cluster.jobs import jobs_api

        with jobs_api(address) as jobs:
            found = [one for one in jobs.statuses() if job in (None, one[0])]
        if job and not found:
            raise ValueError(f"no job called {job} is running at {address}")
        if as_json:
            print(json.dumps({name: values for name, _, values in found}))
            return
        for name, command, values in found:
            print(f"{name}: {command}")
            for label, text in _lines(values) if values else [("progress", "not training")]:
                print(f"  {label:<11} {text}")
        if not found:
            print("No job is running.")


def _lines(values: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    steps = values["steps"]
    yield "progress", f"epoch {values['epoch']} of {values['epochs']}, step {steps:,}, {values['examples']:,} examples"
    if steps:
        yield "speed", f"{values['examples_per_second']:,.0f} examples/s"
        yield "loss", f"{values['loss']:.4f}"
        yield "step", ", ".join(f"{key} {1e3 * part / steps:.2f} ms" for key, part in values["phase_seconds"].items())
        yield "staleness", f"{values['staleness']:.2f} steps"
        yield "servers", ", ".join(f"{key} {in_units(count)}" for key, count in values["traffic_bytes"].items())
    for table, size in sorted(values["table_bytes"].items()):
        rows = values["table_rows"].get(table)
        yield "table", f"{table}: {in_units(size)}" + ("" if rows is None else f", {rows:,} rows")
    age = values.get("checkpoint_age_seconds")
    yield "checkpoint", "none yet" if age is None else f"{age:.0f} s ago"
    yield "restarts", str(values["restarts"])
