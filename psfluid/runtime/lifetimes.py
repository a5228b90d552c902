"""How long each value of a block is needed, and which arrays a kernel may therefore overwrite."""

from collections.abc import Collection, Iterable, Sequence

from psfluid.ir.program import OpDesc
from psfluid.ops.definition import definition


class Lifetimes:
    """Values that may share memory form a group, and an array is free once its whole group is dead.

    `donated` are the inputs whose memory the caller gives up: state that the block replaces.
    """

    def __init__(self, ops: Sequence[OpDesc], results: Iterable[str], donated: Collection[str]) -> None:
        self._parent: dict[str, str] = {}
        self._owned = set(donated)
        self._last_use: dict[str, int] = {}
        for index, op in enumerate(ops):
            self._last_use.update(dict.fromkeys(op.reads + op.writes, index))
            if definition(op.type).aliases:
                self._join(op.reads + op.writes)
            else:
                self._owned.update(op.writes)
        self.used = {name for op in ops for name in op.reads}.union(results)
        self._last_use.update(dict.fromkeys(results, len(ops)))
        self._group_end: dict[str, int] = {}
        for name, index in self._last_use.items():
            self._group_end[self._group(name)] = max(index, self._group_end.get(self._group(name), index))

    def dying(self, op: OpDesc, index: int) -> list[str]:
        """The values that nothing needs after `op`, which is at `index`."""
        return [name for name in dict.fromkeys(op.reads + op.writes) if self._last_use[name] == index]

    def may_overwrite(self, name: str, op: OpDesc, index: int) -> bool:
        """Whether `op`, which is at `index`, is the last and only reader of the memory of `name`."""
        group = self._group(name)
        alone = sum(self._group(other) == group for other in op.reads) == 1
        return name in self._owned and self._group_end[group] == index and alone

    def give_away(self, name: str) -> bool:
        """Whether the caller can have `name` without a copy. That is so at most once."""
        owned = name in self._owned
        self._owned.discard(name)
        return owned

    def _group(self, name: str) -> str:
        root = name
        while root in self._parent:
            root = self._parent[root]
        while name != root:
            self._parent[name], name = root, self._parent[name]
        return root

    def _join(self, names: list[str]) -> None:
        for name in names[1:]:
            if self._group(name) != self._group(names[0]):
                self._parent[self._group(name)] = self._group(names[0])
