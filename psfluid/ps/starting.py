"""Starting values. Each is a function of the job's seed, so a server makes its own and no table is ever made whole."""

from collections.abc import Collection, Iterable
from typing import Any

from psfluid.ir.types import Kind, as_dims
from psfluid.kernels.random import Distribution
from psfluid.ops.definition import instantiate
from psfluid.ops.fill import Fill
from psfluid.passes.prune import needed, with_ops
from psfluid.ps.cuts import Rows
from psfluid.ps.job import Job
from psfluid.runtime.keys import Keys
from psfluid.runtime.place import HostOnly
from psfluid.runtime.runner import Runner
from psfluid.runtime.scope import Scope
from psfluid.tables.memory import claimed
from psfluid.tables.table import spans


def require_initializers(job: Job) -> None:
    """Refuse a job that has state which nothing gives a value."""
    written = {name for op in job.startup.main.ops for name in op.writes}
    for name, var in job.split.state.items():
        if name not in written and (name not in job.given or var.type.kind is Kind.TABLE):
            raise ValueError(f"the startup Program does not initialize {name!r}: pass the right startup_program")


def run_startup(job: Job, names: Collection[str]) -> dict[str, Any]:
    """The values that the startup Program gives to `names`. Hash tables come empty."""
    scope = Scope()
    Runner(with_ops(job.startup, needed(job.startup.main.ops, names)), (), (), HostOnly())({}, scope, Keys(job.seed))
    for name in job.unseen.keys() & names:
        scope.get(name).initial = job.unseen[name]
    return {name: scope.get(name) for name in names}


def hash_tables(job: Job) -> dict[str, Any]:
    """The job's hash tables and their optimizer state, empty."""
    return run_startup(job, [name for name, var in job.split.state.items() if var.type.kind is Kind.TABLE])


def starting_parts(job: Job, server: int) -> Iterable[tuple[str, Any]]:
    """A server's part of all state. What will be loaded starts as zeros."""
    tables, laws = hash_tables(job), _distributions(job)
    yield from tables.items()
    rest = []
    for name, var in job.split.state.items():
        cut = job.cuts[name]
        if name in tables:
            continue
        if name in job.given:
            yield name, claimed(name, as_dims(cut.local_shape(server)), var.type.dtype)
        elif isinstance(cut, Rows) and name in laws:
            part = claimed(name, as_dims(cut.local_shape(server)), var.type.dtype)
            for start, stop in spans(len(part), cut.dim * part.itemsize):
                part[start:stop] = laws[name].rows(cut.ids(server, start, stop), cut.dim, part.dtype)
            yield name, part
        else:
            rest.append(name)
    values = run_startup(job, rest)
    for name in rest:
        part = job.cuts[name].part(values.pop(name), server)
        yield name, part.copy() if job.shape.servers > 1 else part


def _distributions(job: Job) -> dict[str, Distribution]:
    """The variables that one `Fill` initializes, and what it draws from."""
    last = {name: op for op in job.startup.main.ops for name in op.writes}
    fills = {name: instantiate(op.type, op.attrs) for name, op in last.items() if not op.reads}
    return {
        name: fill.distribution(Keys(job.seed).initial(name, getattr(fill, "seed", 0)))
        for name, fill in fills.items()
        if isinstance(fill, Fill)
    }
