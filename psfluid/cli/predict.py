"""`psfluid predict`: a saved model's score for every row of some files."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from psfluid.cli.messages import plain_errors, say


def predict(
    model: Annotated[Path, typer.Argument(metavar="DIR", help="A model that `psfluid train` saved.")],
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Click logs, with or without labels.")],
    output: Annotated[str, typer.Option(metavar="FILE", help="The CSV file to write, or - for standard output.")] = "-",
) -> None:
    """Write the chance of a click for each row, in order."""
    with plain_errors():
        from psfluid.models.model import Model
        from psfluid.models.scores import predict_to_file, write_scores

        if output == "-":
            write_scores(Model.load(model).predict(files), sys.stdout.buffer)
        else:
            say(f"Wrote {predict_to_file(model, files, Path(output)):,} scores to {output}")
