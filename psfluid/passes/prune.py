"""Dropping the operators that a purpose does not need."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from psfluid.ir.program import BlockDesc, OpDesc, ProgramDesc, Role
from psfluid.ops.definition import definition


def needed(
    ops: Sequence[OpDesc], names: Iterable[str], keep: Callable[[OpDesc], bool] = lambda op: False
) -> list[OpDesc]:
    """The operators that the last values of `names` depend on, or that `keep` chooses and those that they do."""
    wanted = set(names)
    kept = []
    for op in reversed(ops):
        if not wanted.isdisjoint(op.writes) or keep(op):
            wanted.difference_update(op.writes)
            wanted.update(op.reads)
            kept.append(op)
    return kept[::-1]


def has_effects(program: ProgramDesc, op: OpDesc) -> bool:
    """Whether `op`, or anything in its sub-blocks, must run even if its outputs are unused."""
    return any(definition(inner.type).effects for inner in program.walk(op))


def with_ops(program: ProgramDesc, ops: Iterable[OpDesc], also: Iterable[str] = ()) -> ProgramDesc:
    """A copy of `program` that runs `ops`, and declares only what they use and the variables in `also`."""
    copy = program.copy()
    copy.main.ops = list(ops)
    used = {name for op in copy.main.ops for inner in copy.walk(op) for name in inner.reads + inner.writes}.union(also)
    copy.main.vars = {name: var for name, var in copy.main.vars.items() if name in used}
    return copy


def for_test(program: ProgramDesc) -> ProgramDesc:
    """A copy that never trains: no gradients, no updates, schedules that stand still, and `is_test` set."""
    copy = program.copy()
    for block in copy.blocks:
        block.ops = [_in_test_mode(op) for op in block.ops]
    kept, gone = _without_training(copy, copy.main)
    used = {name for op in kept for name in op.reads + op.writes}
    copy.main.ops = kept
    copy.main.vars = {name: var for name, var in copy.main.vars.items() if name not in gone or name in used}
    return copy


def _in_test_mode(op: OpDesc) -> OpDesc:
    """An operator with a test mode leaves its state alone there, so it no longer writes it."""
    if "is_test" not in definition(op.type).attributes:
        return op
    outputs = {slot: names for slot, names in op.outputs.items() if slot not in definition(op.type).merges}
    return replace(op, outputs=outputs, attrs={**op.attrs, "is_test": True})


def _without_training(program: ProgramDesc, block: BlockDesc) -> tuple[list[OpDesc], set[str]]:
    """The operators that stay, and the variables that none of them makes any more."""
    kept: list[OpDesc] = []
    gone: set[str] = set()
    for op in block.ops:
        transient = [name for name in op.writes if not program.var(block, name).persistable]
        advances = (
            op.role is Role.SCHEDULE and len(transient) < len(op.writes) and not set(op.reads).isdisjoint(op.writes)
        )
        if op.role in (Role.BACKWARD, Role.OPTIMIZE) or advances or not gone.isdisjoint(op.reads):
            gone.update(transient)
        else:
            gone.difference_update(transient)
            kept.append(op)
    return kept, gone
