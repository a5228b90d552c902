"""How long each value of a block is needed, and which arrays a kernel may therefore overwrite."""

from collections import defaultdict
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
        viewing = _viewing(program, ops)
        self._owned = {*donated, *(name for op in ops if op not in viewing for name in op.writes)}
        self._last_use = {name: index for index, op in enumerate(ops) for name in op.reads + op.writes}
        self.used = {name for op in ops for name in op.reads}.union(results)
        self._last_use.update(dict.fromkeys(results, len(ops)))
        self._memory_end = dict(self._last_use)
        self._viewers: dict[str, list[OpDesc]] = defaultdict(list)
        for op, viewed in reversed(viewing.items()):
            end = max((self._memory_end[name] for name in op.writes), default=0)
            for name in viewed:
                self._memory_end[name] = max(self._memory_end[name], end)
                self._viewers[name].append(op)

    def dying(self, op: OpDesc, index: int) -> list[str]:
        """The values that nothing needs after `op`, which is at `index`."""
        return [name for name in dict.fromkeys(op.reads + op.writes) if self._last_use[name] == index]

    def may_overwrite(self, name: str, op: OpDesc, index: int) -> bool:
        """Whether `op`, which is at `index`, is the last and only reader of the memory of `name`."""
        if name not in self._owned or self._memory_end[name] != index:
            return False
        sharing, seen, waiting = {name}, set(), list(self._viewers[name])
        while waiting:
            if (viewer := waiting.pop()) not in seen:
                seen.add(viewer)
                sharing.update(viewer.writes)
                waiting += (later for view in viewer.writes for later in self._viewers[view])
        return sum(other in sharing for other in op.reads) == 1

    def give_away(self, name: str) -> bool:
        """Whether the caller can have `name` without a copy. That is so at most once."""
        owned = name in self._owned
        self._owned.discard(name)
        return owned


def _viewing(program: ProgramDesc, ops: Sequence[OpDesc]) -> dict[OpDesc, list[str]]:
    """The operators whose outputs may not have memory of their own, in order, and the inputs that they may share."""
    return {op: _viewed(program, op) for op in ops if definition(op.type).aliases}


def _viewed(program: ProgramDesc, op: OpDesc) -> list[str]:
    """The inputs that an output of `op` may be a view of."""
    slots = definition(op.type).aliases
    names = [name for slot, group in op.inputs.items() if slots is True or slot in (slots or ()) for name in group]
    if not op.blocks:
        return names
    # Parameters that a body only computes with stay free for the optimizer to update in place.
    block, unchanging = program.blocks[op.blocks[0]], op.inputs.get("X", ())
    lowered = lower(block.ops, block.arguments)
    returned = set(map(lowered.read, block.results))
    for inner, viewed in reversed(_viewing(program, lowered.ops).items()):
        if not returned.isdisjoint(inner.writes):
            returned.update(viewed)
    carried = len(op.inputs.get("Init", op.inputs.get("DOut", ())))
    arguments = zip(unchanging, block.arguments[carried:], strict=False)
    others = [name for slot, group in op.inputs.items() if slot != "X" for name in group]
    return others + [name for name, argument in arguments if argument in returned]
