"""A Program, divided between trainers and servers."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum

from psfluid.ir.program import OpDesc, ProgramDesc, VarDesc
from psfluid.ir.text import OperatorError, explain
from psfluid.ops.definition import definition

PEERS = "@PEERS@"
"""The variable through which a trainer's block reaches the other trainers."""


class Merge(Enum):
    """How the values that several trainers push for one step become one."""

    MEAN = "mean"  # weighted by the trainers' weights
    SUM = "sum"
    SAME = "same"  # they must agree
    ROW_MEAN = "row mean"  # each row's mean over the trainers that have it


@dataclass(frozen=True)
class Split:
    """Every server runs the same block, on its own part of each tensor."""

    trainer: ProgramDesc
    server: ProgramDesc  # it reads the pushed values and the state, and it alone writes the state
    pushed: Mapping[str, Merge]  # what trainers compute for the servers
    loss: str
    loss_merge: Merge
    weight: str  # the trainer's variable that weights it in a mean; "" if all weigh the same
    examples: str  # the trainer's variable that counts the examples of its batch
    state: Mapping[str, VarDesc]  # all that the servers hold
    changing: frozenset[str]  # the state that training writes
    served: tuple[str, ...]  # the state that trainers hold whole
    tables: tuple[str, ...]  # the state that trainers read by row
    by_row: frozenset[str]  # the state and pushed values that are cut by row, not into flat slices
    # Where trainers run the optimizer themselves: each table's columns of optimizer state, itself first.
    families: tuple[tuple[str, ...], ...] = ()


def declared_merge(program: ProgramDesc, op: OpDesc, value: str) -> Merge | None:
    """How `op` says that its output `value` merges. A loop or a branch says what all its writers of that say."""
    if op.blocks and value in (carried := op.outputs.get("Out", ())):
        body = program.blocks[op.blocks[0]]
        name = body.results[carried.index(value)]
        said = {
            None if definition(inner.type).ages else declared_merge(program, inner, name)
            for inner in body.ops
            if name in inner.writes
        }
        return said.pop() if len(said) == 1 else None
    merges = definition(op.type).merges
    return next((Merge(merges[slot]) for slot, names in op.outputs.items() if value in names and slot in merges), None)


def refusal(program: ProgramDesc, op: OpDesc, problem: str) -> OperatorError:
    """The error for an operator that cannot be distributed correctly."""
    return explain(op, {name: program.main.vars[name].type for name in op.reads}, f"cannot be distributed: {problem}")
