"""`psfluid submit`: any command, as a job on a Ray cluster."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

from psfluid.cli.messages import notes, plain_errors, say

DASHBOARD = "http://127.0.0.1:8265"
Address = Annotated[str, typer.Option(metavar="URL", envvar="RAY_API_SERVER_ADDRESS", help="Ray's dashboard.")]

_OUTPUTS = ("--output", "--checkpoint-dir")
_HIDDEN = ".?*"  # such as .env and .ssh, which hold secrets. With no ?, it would match the folder itself.


def submit(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND...", help="Such as psfluid train, or python a.py.")],
    address: Address = DASHBOARD,
    working_dir: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            exists=True,
            file_okay=False,
            help="A folder to upload and run in. Default: this one, if COMMAND names a file in it.",
        ),
    ] = None,
    cd: Annotated[
        str | None, typer.Option(metavar="DIR", help="Upload nothing, and run in this folder that the nodes share.")
    ] = None,
) -> None:
    """Run a command on a Ray cluster, show its output and end with its exit status. Ctrl-C stops it."""
    with plain_errors(), notes():
        excludes = []
        if cd is None:
            require_lasting_outputs(command)
            if working_dir is None and (named := next(named_here(command), None)):
                say(f"Uploading {Path.cwd()}, which holds {named}, less its hidden files")
                working_dir, excludes = Path.cwd(), [_HIDDEN]
        elif working_dir or not os.path.isabs(cd):
            raise ValueError("--cd takes an absolute path on the cluster, and does not go with --working-dir")
        from psfluid.cluster.jobs import jobs_api

        with jobs_api(address) as jobs:
            status = jobs.run(command, working_dir, excludes, cd, lambda text: print(text, end="", flush=True))
    raise typer.Exit(status)


def require_lasting_outputs(command: Sequence[str]) -> None:
    """Refuse a command that would write its results into the job's own folder."""
    outputs = {flag: value for flag, value in _arguments(command) if flag in _OUTPUTS}
    remedy = "Give an absolute path on a disk that the nodes share, or name such a folder with --cd"
    own = next((word for before, word in _arguments(command) if os.path.basename(before) == "psfluid"), None)
    for flag, path in outputs.items():
        # To psfluid's other outputs, a dash and an address are relative paths like any other.
        is_printed = path == "-" and own not in ("train", "export")
        is_remote = "://" in path and (flag != "--output" or own not in ("train", "export", "predict"))
        if not (os.path.isabs(path) or is_printed or is_remote):
            raise ValueError(f"{flag} {path} is in the job's own folder, and would vanish with the job. {remedy}")
    if own == "train" and "--output" not in outputs and "--help" not in command:
        raise ValueError(f"with no --output, the model would vanish with the job. {remedy}")


def _arguments(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each word with the one before it, where `--a=b` is two words."""
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return zip(["", *words], words, strict=False)


def named_here(command: Sequence[str]) -> Iterator[str]:
    """The relative paths in a command that exist. A bare word such as `train` is one only if it is a file."""
    for before, word in _arguments(command):
        path = re.sub(r"(?<=\.py):\w+$", "", word)  # as in --model file.py:function
        may_be_folder = before.startswith("--") or os.sep in path
        if not os.path.isabs(path) and any(may_be_folder or os.path.isfile(found) for found in glob.iglob(path)):
            yield path
