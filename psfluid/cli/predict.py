"""`psfluid predict`, `evaluate` and `export`: what is done with a saved model. None of them uses Ray."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from psfluid.cli.messages import plain_errors, say
from psfluid.models import load_model

Directory = Annotated[str, Argument(metavar="DIR", help="A model that `psfluid train` saved.")]


def predict(
    model: Directory,
    files: Annotated[list[str], Argument(metavar="FILE...", help="Rows, with or without labels.")],
    output: Annotated[str, Option(metavar="FILE", help="The CSV file to write, or - for standard output.")] = "-",
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Give a bad row the score nan.")] = False,
) -> None:
    """Write a score for each row, in order."""
    from psfluid.models.files import output_file, write_scores

    with plain_errors():
        scores = load_model(model).predict_batches(files, skip_bad_rows=skip_bad_rows)
        with nullcontext(sys.stdout.buffer) if output == "-" else output_file(Path(output), model, files) as file:
            rows, skipped = write_scores(scores, file)
        if output != "-":
            say(f"Wrote {rows:,} scores to {output}")
        _count_skipped(skipped)


def evaluate(
    model: Directory,
    files: Annotated[list[str], Argument(metavar="FILE...", help="Rows with labels.")],
    json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    skip_bad_rows: Annotated[bool, Option("--skip-bad-rows", help="Leave bad rows out, and count them.")] = False,
) -> None:
    """Measure a model on labelled rows."""
    from psfluid.models.files import as_json

    with plain_errors():
        found = load_model(model).evaluate(files, skip_bad_rows=skip_bad_rows)
        if not found.metrics:
            raise ValueError("there are no rows to measure on")
        _count_skipped(found.skipped)
        print(as_json({**found.metrics, "rows": found.rows, "skipped_rows": found.skipped}).strip() if json else found)


def export(
    model: Directory,
    output: Annotated[Path, Option(metavar="FILE", help="The Parquet file to write.")],
    files: Annotated[list[str] | None, Argument(metavar="[FILE...]", help="Rows whose values name the ids.")] = None,
    table: Annotated[str | None, Option(metavar="NAME", help="Default: the one with the longest vectors.")] = None,
) -> None:
    """Write a table's embeddings as Parquet."""
    from psfluid.models.files import output_file, write_parquet

    with plain_errors():
        with output_file(output, model, files or ()) as file:
            rows = write_parquet(load_model(model).embeddings(files or None, table), file)
        say(f"Wrote {rows:,} embeddings to {output}")


def _count_skipped(rows: int) -> None:
    if rows:
        say(f"Skipped {rows:,} bad row{'s' * (rows > 1)}")
