"""Dropping the operators that a purpose does not need."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from psfluid.ir.program import BlockDesc, BlockRef, OpDesc, ProgramDesc, Role
from psfluid.ops.definition import definition
from psfluid.passes.lower import lower
from psfluid.passes.types import repeats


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


def needed_of_body(program: ProgramDesc, op: OpDesc, used: Collection[str]) -> tuple[list[OpDesc], tuple[str, ...]]:
    """The operators and results that a loop or branch needs of its body, if only the values in `used` are read.

    The carried values that no one reads stay among the results, but are no longer computed.
    """
    body, kind, outs = program.blocks[op.blocks[0]], repeats(op), op.outputs.get("Out", ())
    carried, loops = body.results[: len(outs)], kind is not None and kind.loops
    results = body.results if op.outputs["StepScopes"][0] in used else carried
    wanted = {
        *carried[:loops],
        *results[len(outs) :],
        *(n for n, out in zip(carried, outs, strict=True) if out in used),
    }
    while True:
        ops = needed(body.ops, wanted, lambda inner: has_effects(program, inner))
        from_last_step = set(carried).intersection(lower(ops).inputs) if loops else set()
        if from_last_step <= wanted:
            return ops, results
        wanted |= from_last_step


def with_ops(program: ProgramDesc, ops: Iterable[OpDesc], also: Iterable[str] = ()) -> ProgramDesc:
    """A copy of `program` that runs `ops`, and declares only what they use and the variables in `also`."""
    copy = program.copy()
    copy.main.ops = list(ops)
    _drop_unused_blocks(copy)
    used = {name for op in copy.main.ops for inner in copy.walk(op) for name in inner.reads + inner.writes}.union(also)
    copy.main.vars = {name: var for name, var in copy.main.vars.items() if name in used}
    return copy


def for_test(program: ProgramDesc) -> ProgramDesc:
    """A copy that never trains: no gradients, no updates, schedules that stand still, and `is_test` set."""
    copy = program.copy()
    for block in copy.blocks:
        block.ops = [_in_test_mode(op) for op in block.ops]
    _stop_training(copy, copy.main)
    _drop_unused_blocks(copy)
    return copy


def _stop_training(program: ProgramDesc, block: BlockDesc) -> None:
    block.ops, gone = _without_training(program, block)
    used = {name for op in block.ops for name in op.reads + op.writes}
    block.vars = {name: var for name, var in block.vars.items() if name not in gone or name in used}
    for op in filter(repeats, block.ops):
        body = program.blocks[op.blocks[0]]
        body.results = body.results[: len(op.outputs.get("Out", ()))]
        _stop_training(program, body)


def _drop_unused_blocks(program: ProgramDesc) -> None:
    """Keep the blocks that an operator runs and those around them, and number them afresh."""
    called = {idx for op in program.main.ops for inner in program.walk(op) for idx in inner.blocks}
    kept = sorted({outer.idx for idx in (0, *called) for outer in program.enclosing(program.blocks[idx])})
    if len(kept) == len(program.blocks):
        return
    numbers = {-1: -1, **{old: new for new, old in enumerate(kept)}}

    def renumbered(op: OpDesc) -> OpDesc:
        refs = {name: BlockRef(numbers[ref.idx]) for name, ref in op.attrs.items() if isinstance(ref, BlockRef)}
        return replace(op, attrs={**op.attrs, **refs}) if refs else op

    program.blocks = [program.blocks[idx] for idx in kept]
    for block in program.blocks:
        block.ops = list(map(renumbered, block.ops)) if block.idx in (0, *called) else []
        block.idx, block.parent_idx = numbers[block.idx], numbers[block.parent_idx]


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
        updates_state = len(transient) < len(op.writes) and not set(op.reads).isdisjoint(op.writes)
        advances = op.role is Role.SCHEDULE and updates_state and not op.blocks
        if op.role in (Role.BACKWARD, Role.OPTIMIZE) or advances or not gone.isdisjoint(op.reads):
            gone.update(transient)
        else:
            gone.difference_update(transient)
            kept.append(op)
    return kept, gone
