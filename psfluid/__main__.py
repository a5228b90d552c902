"""`python -m psfluid` is the `psfluid` command."""

from psfluid.cli.main import app

if __name__ == "__main__":
    app(prog_name="psfluid")
