"""The `psfluid` command and its subcommands."""

from typing import Annotated

import typer

from psfluid.cli import inspect, launch, predict, run, status, submit, train
from psfluid.version import __version__

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(cls=train.ListsOfFiles)(train.train)
app.command()(predict.predict)
app.command()(predict.evaluate)
app.command()(predict.export)
app.command()(inspect.inspect)
app.command(context_settings=run.SETTINGS)(run.run)
app.command(context_settings=run.SETTINGS)(launch.launch)
app.command(context_settings=run.SETTINGS)(submit.submit)
app.command()(status.status)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"psfluid {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Train click models on parameter servers, and score rows with them."""
