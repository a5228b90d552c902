"""Which rows of a server's tables have changed since some moment."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from psfluid.ir.program import OpDesc
from psfluid.ir.tensors import SelectedRows
from psfluid.ir.types import INT64, Kind, VarType
from psfluid.ops.definition import instantiate
from psfluid.ops.updates import Update
from psfluid.passes.prune import needed
from psfluid.passes.split import Split
from psfluid.ps.snapshots import Snapshot
from psfluid.tables.ledger import LEDGER, Ledger
from psfluid.tables.slots import Slots


def sources_of(split: Split) -> dict[str, list[str]]:
    """The tables of which a step changes only the rows that were pushed, and the pushed values that name those."""
    ops, variables = split.server.main.ops, split.server.main.vars

    def spares_rows(op: OpDesc, name: str) -> bool:
        update = instantiate(op.type, op.attrs)
        lazy = isinstance(update, Update) and update.spares_other_rows
        return lazy and name in op.reads and variables[op.inputs["Grad"][0]].type.kind is Kind.ROWS

    def pushed_for(name: str) -> list[str]:
        # What has passed through a norm is one number, and names no row.
        reads = {read for op in needed([op for op in ops if split.by_row & {*op.writes}], [name]) for read in op.reads}
        return [read for read in split.pushed if read in reads and variables[read].type.kind is Kind.ROWS]

    return {
        name: pushed_for(name)
        for name, var in split.state.items()
        if name in split.by_row
        and (var.type.kind is Kind.TABLE or all(spares_rows(op, name) for op in ops if name in op.writes))
    }


class Changes:
    """The local ids that have been pushed, or dropped, since this was made."""

    def __init__(
        self, sources: Mapping[str, list[str]], types: Mapping[str, VarType], ledgers: Mapping[str, Ledger]
    ) -> None:
        self._sources = sources
        heights = {name: types[name].shape[0] for names in sources.values() for name in names}
        self._marks: dict[str, Any] = {
            name: Slots(INT64, label="the list of changed ids") if height is None else np.zeros(height, bool)
            for name, height in heights.items()
        }
        self._drops = {name.removesuffix(LEDGER): ledger.watch() for name, ledger in ledgers.items()}
        self._found: dict[tuple[str, ...], np.ndarray] = {}
        self.snapshots: WeakValueDictionary[str, Snapshot] = WeakValueDictionary()  # by table, while they are written

    def mark(self, pushed: Mapping[str, SelectedRows]) -> None:
        """Note the rows of one update, before it is made."""
        for table, snapshot in list(self.snapshots.items()):
            for name in pushed.keys() & self._sources[table]:
                snapshot.keep(pushed[name].rows)
        for name in self._marks.keys() & pushed.keys():
            if isinstance(marks := self._marks[name], Slots):
                marks.place(pushed[name].rows)
            else:
                marks[pushed[name].rows] = True

    def ids(self, table: str, owner: str) -> np.ndarray:
        """Those of `table`, ascending, once no more are marked. `owner` is the table whose optimizer state it is."""
        key = (owner, *self._sources[table])
        if key not in self._found:
            marks = [self._marks[name] for name in self._sources[table]]
            parts = [np.sort(m.keys[: m.size]) if isinstance(m, Slots) else np.flatnonzero(m) for m in marks]
            parts += [np.sort(self._drops[owner].ids())] if owner in self._drops else []
            self._found[key] = parts[0] if len(parts) == 1 else np.unique(np.concatenate([np.empty(0, INT64), *parts]))
        return self._found[key]
