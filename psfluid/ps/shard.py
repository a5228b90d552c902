"""One server's part of the state, and the optimizer block that updates it."""

import threading
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from psfluid.ir.program import OpDesc
from psfluid.ir.types import VarType
from psfluid.kernels.blend import computed
from psfluid.ops.definition import definition
from psfluid.ops.lookup import within
from psfluid.passes.lower import lower
from psfluid.passes.prune import has_effects, needed
from psfluid.passes.split.layout import is_norm
from psfluid.ps.changes import Changes
from psfluid.ps.cuts import Rows, local_type
from psfluid.ps.job import Job
from psfluid.ps.message import Unwritten
from psfluid.ps.rules import Part
from psfluid.ps.starting import starting_parts
from psfluid.runtime.compiler import Compiler
from psfluid.runtime.generated import Function
from psfluid.runtime.keys import Keys
from psfluid.runtime.place import HostOnly
from psfluid.tables.hashed import HashTable
from psfluid.tables.ledger import LEDGER, Ledger
from psfluid.tables.table import spans


@dataclass
class _Stage:
    """A compiled piece of the block: the norms that can be taken next, or at last the update itself."""

    function: Function
    arguments: list[str]
    results: list[str]


class Shard:
    """`state` holds flat slices, matrices of a sized table's local rows, and hash tables."""

    def __init__(self, job: Job, index: int) -> None:
        self.job, self.index = job, index
        self.state: dict[str, Any] = dict(starting_parts(job, index))
        self.types = {name: local_type(job.types[name], cut, index) for name, cut in job.cuts.items()}
        self.elsewhere = frozenset(name for name, cut in job.cuts.items() if index not in cut.sharers)  # empty here
        self.ledgers: dict[str, Ledger] = {  # by their table's name + LEDGER
            name + LEDGER: table.store.ledger
            for name, table in self.state.items()
            if isinstance(table, HashTable) and table.bookkeeping and table.store.ledger is not None
        }
        self.lock = threading.Lock()  # held by an update, and by a save that reads while training runs
        self.changes: Changes | None = None  # only in a job that saves
        self._stages: dict[Part, list[_Stage]] = {}
        self._pushed: dict[Part, list[str]] = {}  # what those read of a push
        self._summed = {  # what some operator cannot take as a Blend
            name
            for op in job.split.server.main.ops
            for slot, names in op.inputs.items()
            if slot not in definition(op.type).blends
            for name in names
        }

    def update(self, part: Part, pushed: Callable[[str], Any]) -> Generator[np.ndarray, np.ndarray, None]:
        """Run the block on the merged pushes. It yields its parts of some norms, and must be sent their totals."""
        if part not in self._stages:
            self._stages[part] = self._compile(part)
            read = {name for stage in self._stages[part] for name in stage.arguments}
            self._pushed[part] = [name for name in self.job.split.pushed if name in read]
        *norms, last = self._stages[part]
        values = {name: computed(pushed(name)) if name in self._summed else pushed(name) for name in self._pushed[part]}
        for stage in norms:
            parts = self._run(stage, values)
            totals = yield np.array([part.item() for part in parts])
            for name, mine, total in zip(stage.results, parts, totals, strict=True):
                values[name] = np.full(1, total, mine.dtype)
        if self.changes:
            self.changes.mark(values)
        with self.lock:
            self.state.update(zip(last.results, self._run(last, values), strict=True))

    def move_into(self, rooms: Mapping[str, np.ndarray]) -> None:
        """Keep these parts in these arrays, where updates will find and leave them."""
        for name, room in rooms.items():
            room[...] = self.state[name]
            self.state[name] = room

    def read(self, name: str, rows: np.ndarray) -> Unwritten:
        """Rows of a table, by their local ids, to be read before it next changes."""
        table = self.state[name]
        if isinstance(table, HashTable):
            return Unwritten((len(rows), table.dim), table.dtype, partial(table.read, rows))
        return Unwritten.rows_of(table, within(rows, len(table)))

    def write(self, name: str, rows: np.ndarray | None, values: np.ndarray) -> None:
        """Set rows of a table by their local ids, or with None, the whole part."""
        table: Any = self.ledgers[name] if name in self.ledgers else self.state[name]
        if isinstance(table, HashTable | Ledger) and rows is not None:
            table.write(rows, values)
        else:
            table[... if rows is None else within(rows, len(table))] = values

    def resume(self, ledger: str, numbers: Mapping[str, float]) -> None:
        """Take on a ledger's numbers, before its records are written."""
        self.ledgers[ledger] = self.state[ledger.removesuffix(LEDGER)].store.resume(numbers)

    def chunk(self, name: str, start: int) -> tuple[np.ndarray, np.ndarray]:
        """Some (ids, rows) of a table, from its `start`th row on. There are none past the end."""
        if name in self.ledgers:
            return self.ledgers[name].chunk(start)
        table, cut = self.state[name], self.job.cuts[name]
        assert isinstance(cut, Rows)
        _, count = next(spans(len(table) - start, cut.dim * table.dtype.itemsize), (0, 0))
        if isinstance(table, HashTable):
            return table.store.keys[start : start + count], table.matrix[start : start + count]
        return cut.ids(self.index, start, start + count), table[start : start + count]

    def _run(self, stage: _Stage, values: Mapping[str, Any]) -> list[Any]:
        return stage.function(
            Keys(), *[values[name] if name in values else self.state[name] for name in stage.arguments]
        )

    def _compile(self, part: Part) -> list[_Stage]:
        program, split = self.job.split.server, self.job.split
        of_tables = {name for op in program.main.ops if not split.by_row.isdisjoint(op.writes) for name in op.writes}
        writes = [
            n
            for n in split.state
            if n in split.changing and part in (Part.ALL, Part.TABLES if n in of_tables else Part.DENSE)
        ]
        ops = needed(program.main.ops, writes, lambda op: part is not Part.TABLES and has_effects(program, op))
        types, stages = dict(self.types), []
        while self.job.exchanges_norms and (norms := self._first_norms(ops)):
            names = [name for op in norms for name in op.writes]
            stages.append(self._stage(needed(ops, names), names, types, donated=()))
            types.update({name: VarType((1,), program.main.vars[name].type.dtype) for name in names})
            ops = [op for op in ops if op not in norms]
        return [*stages, self._stage(ops, writes, types, donated=writes)]

    def _first_norms(self, ops: list[OpDesc]) -> dict[OpDesc, None]:
        """The norms that depend on no other."""
        norms = dict.fromkeys(op for op in ops if is_norm(self.job.split.server, op))
        later = {name for op in norms for name in op.writes}
        for op in ops:
            if not later.isdisjoint(op.reads):
                later.update(op.writes)
                norms.pop(op, None)
        return norms

    def _stage(
        self, ops: list[OpDesc], results: list[str], types: Mapping[str, VarType], donated: Sequence[str]
    ) -> _Stage:
        program, lowered = self.job.split.server, lower(ops)
        for name in results:
            lowered.read(name)
        arguments = {name: types[name] for name in lowered.inputs}
        function = Compiler(program, HostOnly()).function(
            program.main, arguments, results, ops, set(donated) & set(arguments)
        )
        return _Stage(function, list(arguments), results)
