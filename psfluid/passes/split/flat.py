"""A Program in which every value has a variable of its own, so that its operators can be dealt out freely."""

import itertools
from collections.abc import Callable, Iterable
from functools import cached_property

from psfluid.ir.program import BlockDesc, OpDesc, ProgramDesc, Role, VarDesc
from psfluid.ops.builder import Builder
from psfluid.ops.definition import definition
from psfluid.passes.lower import SEPARATOR, base_name, lower
from psfluid.passes.prune import has_effects, needed
from psfluid.passes.types import output_types


class Flat:
    """It only reads its state. `finals` gives the value that each variable of the state ends a step with."""

    def __init__(self, original: ProgramDesc) -> None:
        self.program = original.copy()
        self.vars = self.program.main.vars
        lowered = lower(original.main.ops, [name for name, var in self.vars.items() if var.persistable])
        self.ops = [op.renamed(self._declare, self._declare) for op in lowered.ops]
        self._retype(original, lowered.ops)
        self.made_by = producers(self.ops)
        self.latest = {name: self._declare(value) for name, value in lowered.latest.items()}
        self.finals = {
            name: value for name, value in self.latest.items() if self.vars[name].persistable and value != name
        }
        self.feeds = [var for name, var in self.vars.items() if name in lowered.inputs and not var.persistable]
        self._counter = itertools.count()

    def _declare(self, value: str) -> str:
        name = value if value == base_name(value) else value.replace(SEPARATOR, "@v")
        if name not in self.vars:
            self.vars[name] = VarDesc(name, self.vars[base_name(value)].type)
        return name

    def _retype(self, original: ProgramDesc, ops: list[OpDesc]) -> None:
        """A variable that is overwritten declares its last value, and the others may have had other shapes."""
        values = {value for op in ops for value in op.writes if not self.vars[base_name(value)].persistable}
        overwritten = {base_name(value) for value in values if value != base_name(value)}
        for op in ops:
            chosen = [value for value in op.writes if base_name(value) in overwritten]
            if chosen and op.role is Role.FORWARD and not op.blocks:
                types, _ = output_types(original, original.main, op, lambda value: self.vars[self._declare(value)].type)
                for value in chosen:
                    self.vars[self._declare(value)].type = types[value]

    @cached_property
    def has_fixed_size(self) -> bool:
        """Whether it works for one size of batch alone. A feed of [32, None] says so only beside a [32, 1]."""
        open_ended = {var.type.shape[:1] for var in self.feeds if var.type.size is None}
        if not open_ended or any({var.type.shape[:1]} == open_ended for var in self.feeds if (var.type.size or 0) > 1):
            return True
        fed = downstream(self.ops, (var.name for var in self.feeds))
        return any(
            (self.vars[op.writes[0]].type.size or 0) > 1
            and any(name in fed and self.vars[name].type.size is None for name in op.reads)
            for op in self.ops
            if op.role is Role.FORWARD and (definition(op.type).pointwise or op.type == "reshape")  # they drop no row
        )

    def builder(self, ops: list[OpDesc], like: OpDesc | None = None) -> Builder:
        """A Builder that appends to `ops`, on behalf of the operator `like`."""
        b = Builder(self.program, BlockDesc(0, -1, self.vars, ops), lambda: f"split.tmp_{next(self._counter)}")
        if like:
            b.role, b.origin, b.device = like.role, like.origin, like.device
        return b

    def live(self, ops: list[OpDesc], values: Iterable[str]) -> list[OpDesc]:
        """Those of `ops` that have effects, or that these or `values` depend on."""
        return needed(ops, values, lambda op: has_effects(self.program, op))

    def with_ops(self, ops: Iterable[OpDesc]) -> ProgramDesc:
        copy = self.program.copy()
        copy.main.ops = list(ops)
        return copy


def without_outputs(program: ProgramDesc, startup: ProgramDesc) -> ProgramDesc:
    """A copy in which only state is persistable, and not what a step computes afresh and nothing initializes.

    Scripts mark a loss or a prediction as persistable so that it outlasts a run.
    """
    copy, kept = program.copy(), {name for op in startup.main.ops for name in op.writes}
    kept.update(lower(program.main.ops).inputs)
    for name in producers(program.main.ops).keys() - kept:
        copy.main.vars[name].persistable = False
    return copy


def downstream(
    ops: Iterable[OpDesc], values: Iterable[str], starts: Callable[[OpDesc], bool] = lambda op: False
) -> set[str]:
    """`values`, the outputs of the operators that `starts` chooses, and all that is computed from either."""
    reached = set(values)
    for op in ops:
        if starts(op) or not reached.isdisjoint(op.reads):
            reached.update(op.writes)
    return reached


def producers(ops: Iterable[OpDesc]) -> dict[str, OpDesc]:
    return {name: op for op in ops for name in op.writes}
