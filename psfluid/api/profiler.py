"""`fluid.profiler`: a per-operator profile of whatever any Executor runs between a start and a stop."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from psfluid.runtime.profile import Profile

__all__ = ["Profile", "profiler", "reset_profiler", "start_profiler", "stop_profiler"]

_profile = Profile()
running: Profile | None = None
"""The profile that Executors add to now."""


def start_profiler(state: str, tracer_option: str = "Default") -> None:
    """Start timing operators. Every `state` and `tracer_option` gives the same table."""
    global running
    if state not in ("CPU", "GPU", "All"):
        raise ValueError(f"state must be 'CPU', 'GPU' or 'All', not {state!r}")
    running = _profile


def reset_profiler() -> None:
    """Forget what has been timed so far."""
    _profile.reset()


def stop_profiler(sorted_key: str | None = None, profile_path: str | Path = "/tmp/profile") -> None:
    """Stop, print the table, and write it to `profile_path`."""
    global running
    if running:
        table = _table(sorted_key)
        running = None
        _profile.reset()
        print(table)
        Path(profile_path).write_text(f"{table}\n", encoding="utf-8")


@contextlib.contextmanager
def profiler(
    state: str, sorted_key: str | None = None, profile_path: str | Path = "/tmp/profile", tracer_option: str = "Default"
) -> Iterator[Profile]:
    """Time the operators that run inside the `with`, and report them at its end."""
    _table(sorted_key)  # a wrong key is refused before the work, not after it
    start_profiler(state, tracer_option)
    try:
        yield _profile
    finally:
        stop_profiler(sorted_key, profile_path)


def _table(sorted_key: str | None) -> str:
    return _profile.table(None if sorted_key == "default" else sorted_key)
