"""Digests by which a checkpoint tells its own job from another."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from psfluid.ir.program import ProgramDesc
from psfluid.kernels.device import to_host
from psfluid.passes.lower import lower
from psfluid.passes.prune import needed


def of_programs(programs: Iterable[ProgramDesc], state: Collection[str]) -> str:
    """What these Programs do to `state`. Temporary names, source lines and unused operators do not count."""
    digest = hashlib.sha256()
    for program in programs:
        digest.update(b"%d" % program.random_seed + _outline(program, state, state))
    return digest.hexdigest()


def of_values(program: ProgramDesc, values: Sequence[str]) -> str:
    """How each of these variables is computed from the feeds and the state."""
    inputs = {*lower(program.main.ops).inputs, *(name for name, var in program.main.vars.items() if var.is_data)}
    outlines = (_outline(program, [name], inputs, [name]) for name in values)
    return hashlib.sha256(b"\n".join(outlines)).hexdigest()[:16]


def of_batches(batches: Iterable[Mapping[str, Any]]) -> str:
    """The values of some feeds."""
    digest = hashlib.sha256()
    for batch in batches:
        for name in sorted(batch, key=str):
            value = batch[name]
            array = np.asarray(to_host(value) if hasattr(value, "dtype") else value)
            digest.update(f"{name}{array.shape}".encode() + (b"" if array.dtype.hasobject else array.tobytes()))
    return digest.hexdigest()[:16]


def checksum(value: Any) -> int:
    """The sum of a fed value's bits. Its total is the same however the rows are ordered, batched and shared."""
    array = np.asarray(to_host(value) if hasattr(value, "dtype") else value)
    return int(array.view(f"u{array.itemsize}").sum(dtype=np.uint64)) if array.dtype.kind in "biuf" else 0


def of_checksums(shares: Iterable[Mapping[str, int]]) -> str:
    """Data, from each trainer's sum of the checksums of each feed."""
    totals: Counter[str] = Counter()
    for share in shares:
        totals.update(share)
    return hashlib.sha256(repr(sorted((name, n % 2**64) for name, n in totals.items())).encode()).hexdigest()[:16]


def _outline(program: ProgramDesc, roots: Iterable[str], named: Collection[str], results: Iterable[str] = ()) -> bytes:
    """The operators that `roots` need, and then `results`, with a number for each variable that is not `named`."""
    numbers: dict[str, int] = {}

    def numbered(names: Iterable[str]) -> list[str | int]:
        return [name if name in named else numbers.setdefault(name, len(numbers)) for name in names]

    lines = [
        (
            op.type,
            [*op.inputs],
            numbered(op.reads + op.writes),
            [(k, _constant(v)) for k, v in sorted(op.attrs.items())],
        )
        for outer in needed(program.main.ops, roots)
        for op in program.walk(outer)
    ]
    return repr((lines, numbered(results))).encode()


def _constant(value: Any) -> Any:
    """An attribute, less what differs from process to process, such as a function's address."""
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, tuple | list):
        return [*map(_constant, value)]
    return str(value) if isinstance(value, int | float | str | np.generic | np.dtype) else None
