"""`psfluid launch`: a DistributeTranspiler or fleet script, as it is, on Ray."""

from pathlib import Path
from typing import Annotated

import typer

from psfluid.cli.stand_in import paddle_environment


def launch(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A script that plays every role.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARG...", help="Its own arguments.")] = None,
    trainers: Annotated[int, typer.Option(min=1, help="How many trainers to start.")] = 2,
    pservers: Annotated[int, typer.Option(min=1, help="How many parameter servers to start.")] = 1,
    address: Annotated[str | None, typer.Option(help="A Ray cluster. By default, one on this machine.")] = None,
) -> None:
    """Run a DistributeTranspiler or fleet script, unedited, as trainers and parameter servers."""
    from psfluid.cluster import launch as on_ray

    raise typer.Exit(
        on_ray.launch(["--", str(script), *(arguments or ())], trainers, pservers, address, paddle_environment)
    )
