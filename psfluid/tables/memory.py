"""Stopping with an explanation while there is still memory to give one."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np

from psfluid.kernels.aligned import aligned_empty

FULL = 0.9
"""The share of memory that tables may fill it to. Ray kills processes at 0.95."""
CHECK_BYTES = 32 << 20
"""How much a table grows between two checks."""

_REMEDIES = (
    "Use more servers on more machines (pservers=), keep one number of optimizer state per row "
    "(optimizer.RowwiseAdagrad), or limit a hash table: admit an id only after several sightings (admit_after=), "
    "expire ids that are no longer seen (expire_after=), or cap its memory (max_bytes=)"
)


def limits(root: Path = Path("/")) -> Iterator[tuple[int, int]]:
    """The bytes (used, allowed) of the machine, and of each control group around this process that has a limit."""
    import psutil

    machine = psutil.virtual_memory()
    yield machine.total - machine.available, machine.total
    for folder, limit, usage, prefix in _control_groups(root):
        with suppress(OSError, ValueError):  # it is not mounted here, or its limit is "max"
            stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            reclaimable = sum(int(stats.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            yield int((folder / usage).read_text()) - reclaimable, int((folder / limit).read_text())


def _control_groups(root: Path) -> Iterator[tuple[Path, str, str, str]]:
    listing, mount = root / "proc/self/cgroup", root / "sys/fs/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = PurePosixPath(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:
                yield mount / group, "memory.max", "memory.current", ""
            elif "memory" in controllers.split(","):
                yield mount / "memory" / group, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"


def require_room(more: int, table: str) -> None:
    """Raise MemoryError unless `more` bytes fit. `table` says which one wants them, and how large it is."""
    used, allowed = min(limits(), key=lambda limit: FULL * limit[1] - limit[0])
    if used + more > FULL * allowed:
        raise MemoryError(
            f"{table} and needs {in_units(more)} more, but {in_units(used)} of the {in_units(allowed)} here are in "
            f"use, and tables stop at {FULL:.0%}. {_REMEDIES}"
        )


def claimed(name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros for a sized table, with their memory taken now. It checks as it goes: other servers are taking theirs."""
    size = math.prod(shape) * dtype.itemsize
    if size < CHECK_BYTES:
        return np.zeros(shape, dtype)
    table = f"the table {name!r} has {shape[0]:,} rows ({in_units(size)}) in this process"
    require_room(size, table)
    memory = aligned_empty((size,), np.dtype(np.uint8))
    for start in range(0, size, CHECK_BYTES):
        require_room(size - start, table)
        memory[start : start + CHECK_BYTES] = 0
    return memory.view(dtype).reshape(shape)


def in_units(size: int) -> str:
    """A number of bytes, for people."""
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
