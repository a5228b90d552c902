"""Which arrays the processes of one host can read from each other's memory, with no copy at all."""

from psfluid.ir.types import Kind, VarType
from psfluid.ps.cuts import local_type
from psfluid.ps.job import Job

LEAST_BYTES = 64 << 10
"""A smaller array is copied as fast as it is looked up."""


def lent_gradients(job: Job) -> dict[str, VarType]:
    """A trainer's. It computes nothing between sending them and the reply."""
    return _worth_lending(job, {name: job.types[name] for name in job.split.pushed})


def lent_parameters(job: Job, server: int) -> dict[str, VarType]:
    """A server's: those that change only while every trainer that has data waits for them."""
    split = job.split
    names = [name for name in split.served if name in split.changing and name not in split.by_row]
    types = {name: local_type(job.types[name], job.cuts[name], server) for name in names}
    return {} if job.shape.mode == "async" else _worth_lending(job, types)


def _worth_lending(job: Job, types: dict[str, VarType]) -> dict[str, VarType]:
    if job.rounded:  # what travels is a copy in any case
        return {}
    dense = {name: type for name, type in types.items() if type.kind is Kind.TENSOR}
    return {name: type for name, type in dense.items() if (type.size or 0) * type.dtype.itemsize >= LEAST_BYTES}
