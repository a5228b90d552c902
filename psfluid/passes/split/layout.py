"""Which tensors are cut by row, and which of those the trainers never hold."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from psfluid.ir.program import OpDesc, ProgramDesc
from psfluid.ir.types import Kind
from psfluid.ops.definition import definition
from psfluid.passes.split.plan import refusal


def is_cuttable(program: ProgramDesc, op: OpDesc) -> bool:
    """Whether each server can run `op` on its own part. Tensors of one element are copied to all."""
    large_reads, large_writes = (_large(program, names) for names in (op.reads, op.writes))
    if is_norm(program, op) or not (large_reads or large_writes):
        return True
    types = [program.main.vars[name].type for name in large_reads + large_writes]
    alike = len({type.shape[:1] if definition(op.type).consumes else type.shape for type in types}) == 1
    return definition(op.type).pointwise and alike and all(type.size or type.kind is not Kind.TENSOR for type in types)


def is_norm(program: ProgramDesc, op: OpDesc) -> bool:
    """Whether `op` adds a cut tensor up to one number, so that the servers must add up their results."""
    return definition(op.type).total == "sum" and bool(_large(program, op.reads)) and not _large(program, op.writes)


def _large(program: ProgramDesc, names: Iterable[str]) -> list[str]:
    types = program.main.vars
    return [name for name in names if types[name].type.size != 1 and types[name].type.kind is not Kind.OPAQUE]


def uses(program: ProgramDesc, ops: Iterable[OpDesc]) -> dict[str, list[tuple[OpDesc, str]]]:
    """For each variable, the operators that compute with it, in sub-blocks too, and the slot of each."""
    found = defaultdict(list)
    for op in (inner for outer in ops for inner in program.walk(outer)):
        for slot, names in op.inputs.items():
            for name in names if not op.blocks else ():
                found[name].append((op, slot))
    return found


def is_sparse_lookup(op: OpDesc, slot: str) -> bool:
    return slot in definition(op.type).looks_up and bool(op.attrs.get("is_sparse"))


def cut_by_row(program: ProgramDesc, server_ops: list[OpDesc], tables: Iterable[str]) -> frozenset[str]:
    """`tables`, and every tensor that a server's operator combines with them element by element."""
    by_row = frozenset().union(*alike_groups(program, server_ops, _large(program, tables)))
    for op in server_ops:
        flat = [name for name in _large(program, op.reads) if name not in by_row]
        if len({program.main.vars[name].type.shape for name in flat}) > 1:
            raise refusal(program, op, "it works on whole rows, so its parameter must be a table with is_sparse=True")
    return by_row


def alike_groups(program: ProgramDesc, server_ops: Iterable[OpDesc], names: Iterable[str]) -> list[set[str]]:
    """Each of `names`, in order, with all the tensors that must be cut as it is. No group comes twice."""
    neighbours = defaultdict(set)
    for op in server_ops:
        operands = _large(program, op.reads + op.writes)
        for name in operands:
            neighbours[name].update(operands)
    groups, seen = [], set[str]()
    for name in names:
        if name not in seen:
            groups.append(set(_reach([name], neighbours.__getitem__)))
            seen |= groups[-1]
    return groups


def _reach(start: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> Iterator[str]:
    pending = list(start)
    seen = set(pending)
    while pending:
        yield (name := pending.pop())
        fresh = set(neighbours(name)) - seen
        seen |= fresh
        pending += fresh
