"""Digests by which a checkpoint tells its own job from another."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from psfluid.ir.program import ProgramDesc
from psfluid.kernels.device import to_host
from psfluid.passes.prune import needed


def of_programs(programs: Iterable[ProgramDesc], state: Collection[str]) -> str:
    """What these Programs do to `state`. Temporary names, source lines and unused operators do not count."""
    digest = hashlib.sha256()
    for program in programs:
        numbers: dict[str, int] = {}
        digest.update(b"%d" % program.random_seed)
        for op in (inner for outer in needed(program.main.ops, state) for inner in program.walk(outer)):
            names = [n if n in state else numbers.setdefault(n, len(numbers)) for n in op.reads + op.writes]
            attrs = [(name, _constant(value)) for name, value in sorted(op.attrs.items())]
            digest.update(repr((op.type, [*op.inputs], names, attrs)).encode())
    return digest.hexdigest()


def of_batches(batches: Iterable[Mapping[str, Any]]) -> str:
    """The values of some feeds."""
    digest = hashlib.sha256()
    for batch in batches:
        for name in sorted(batch, key=str):
            value = batch[name]
            array = np.asarray(to_host(value) if hasattr(value, "dtype") else value)
            digest.update(f"{name}{array.shape}".encode() + (b"" if array.dtype.hasobject else array.tobytes()))
    return digest.hexdigest()[:16]


def _constant(value: Any) -> Any:
    """An attribute, less what differs from process to process, such as a function's address."""
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, tuple | list):
        return [*map(_constant, value)]
    return str(value) if isinstance(value, int | float | str | np.generic | np.dtype) else None
