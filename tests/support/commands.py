"""Running the `psfluid` command in tests."""

import subprocess
import sys

from typer.testing import CliRunner

from psfluid.cli.main import app


def psfluid(*arguments):
    """Run the command in this process. An exception that it lets through fails the test."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def psfluid_process(*arguments, largest_file=None):
    """Run the command as a process, in which a write past `largest_file` bytes fails as on a full disk."""
    limit = ["sh", "-c", f'ulimit -f {largest_file // 512} && exec "$@"', "sh"] if largest_file else []
    command = [*limit, sys.executable, "-m", "psfluid", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240)


def contents(folder):
    """Every file under `folder`, hidden ones too, with its bytes."""
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def spoil(path, line, cell="1,935"):
    """Put `cell` in the third column of a line."""
    rows = [row.split("\t") for row in path.read_text().splitlines()]
    rows[line - 1][2] = cell
    path.write_text("".join("\t".join(row) + "\n" for row in rows))
