"""`psfluid run`: a `paddle.fluid` script, as it is, in one process."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from psfluid.cli.stand_in import paddle_environment

SETTINGS = {"allow_interspersed_args": False}
"""The command's `context_settings`: whatever follows the script is the script's, `--help` included."""


def run(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A script that imports paddle.fluid.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="ARG...", help="The script's own arguments.")] = None,
) -> None:
    """Run a paddle.fluid script, unedited, in one process."""
    # Python takes this process's place, so signals, the terminal and the exit status are the script's own.
    os.execve(sys.executable, [sys.executable, "--", str(script), *(arguments or ())], paddle_environment())
