"""How long each value of a block is needed, and which arrays a kernel may therefore overwrite."""

from collections.abc import Collection, Iterable, Sequence

from psfluid.ir.program import OpDesc, ProgramDesc
from psfluid.ops.definition import definition
from psfluid.passes.lower import lower


class Lifetimes:
    """An array is free once every value that may be a view of it is dead.

    `donated` are the inputs whose memory the caller gives up: state that the block replaces.
    """

    def __init__(
        self, program: ProgramDesc, ops: Sequence[OpDesc], results: Iterable[str], donated: Collection[str]
    ) -> None:
        self._views = _views(program, ops)
        self._owned = {*donated, *(name for op in ops for name in op.writes if name not in self._views)}
        self._last_use = {name: index for index, op in enumerate(ops) for name in op.reads + op.writes}
        self.used = {name for op in ops for name in op.reads}.union(results)
        self._last_use.update(dict.fromkeys(results, len(ops)))
        self._memory_end = dict(self._last_use)
        for view, owners in self._views.items():
            for owner in owners:
                self._memory_end[owner] = max(self._memory_end[owner], self._last_use[view])

    def dying(self, op: OpDesc, index: int) -> list[str]:
        """The values that nothing needs after `op`, which is at `index`."""
        return [name for name in dict.fromkeys(op.reads + op.writes) if self._last_use[name] == index]

    def may_overwrite(self, name: str, op: OpDesc, index: int) -> bool:
        """Whether `op`, which is at `index`, is the last and only reader of the memory of `name`."""
        alone = sum(name in self._views.get(other, (other,)) for other in op.reads) == 1
        return name in self._owned and self._memory_end[name] == index and alone

    def give_away(self, name: str) -> bool:
        """Whether the caller can have `name` without a copy. That is so at most once."""
        owned = name in self._owned
        self._owned.discard(name)
        return owned


def _views(program: ProgramDesc, ops: Sequence[OpDesc]) -> dict[str, set[str]]:
    """For each value that may not have memory of its own, the values whose memory it may share."""
    views: dict[str, set[str]] = {}
    for op in ops:
        if definition(op.type).aliases:
            owners = {owner for name in _viewed(program, op) for owner in views.get(name, (name,))}
            views.update(dict.fromkeys(op.writes, owners))
    return views


def _viewed(program: ProgramDesc, op: OpDesc) -> list[str]:
    """The inputs that an output of `op` may be a view of."""
    slots = definition(op.type).aliases
    names = [name for slot, group in op.inputs.items() if slots is True or slot in (slots or ()) for name in group]
    if not op.blocks:
        return names
    # Parameters that a body only computes with stay free for the optimizer to update in place.
    block, unchanging = program.blocks[op.blocks[0]], op.inputs.get("X", ())
    lowered = lower(block.ops, block.arguments)
    views = _views(program, lowered.ops)
    returned = {owner for name in map(lowered.read, block.results) for owner in views.get(name, (name,))}
    carried = len(op.inputs.get("Init", op.inputs.get("DOut", ())))
    arguments = zip(unchanging, block.arguments[carried:], strict=False)
    others = [name for slot, group in op.inputs.items() if slot != "X" for name in group]
    return others + [name for name, argument in arguments if argument in returned]
