"""The type of each single-assignment value. A declaration cannot say it, since a variable may be overwritten."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from psfluid.ir.program import BlockDesc, OpDesc, ProgramDesc
from psfluid.ir.types import VarType
from psfluid.ops.builder import infer, joined
from psfluid.ops.control.blocks import TAPE, Repeat
from psfluid.ops.definition import definition, instantiate
from psfluid.passes.lower import Lowered, base_name, lower


@dataclass
class Typed:
    """A block in single-assignment form, with the type of each value and the body of each loop and branch."""

    block: BlockDesc
    lowered: Lowered
    types: dict[str, VarType]
    bodies: dict[OpDesc, "Typed"]

    @property
    def results(self) -> list[str]:
        return [self.lowered.read(name) for name in self.block.results]


def repeats(op: OpDesc) -> type[Repeat] | None:
    """The definition of `op`, if it is a loop or a branch."""
    found = definition(op.type)
    return found if issubclass(found, Repeat) else None


def passed(op: OpDesc) -> tuple[str, ...]:
    """What a loop or a branch gives to its body: the values that it carries, and then those that it only reads."""
    return op.inputs.get("Init", ()) + op.inputs.get("X", ())


Carried = dict[int, Sequence[VarType]]
"""By block, the types that a loop's carried values settled on in the last round of a loop around it."""


def typed(
    program: ProgramDesc, block: BlockDesc, arguments: Mapping[str, VarType], known: Carried | None = None
) -> Typed:
    """`block` when it is given `arguments`. Its other inputs are as they are declared."""
    lowered = lower(block.ops, arguments)
    types = {name: arguments.get(name) or program.var(block, name).type for name in lowered.inputs}
    bodies = {}
    for op in lowered.ops:
        written, body = output_types(program, block, op, types.__getitem__, known)
        types.update(written)
        if body:
            bodies[op] = body
    return Typed(block, lowered, types, bodies)


def output_types(
    program: ProgramDesc, block: BlockDesc, op: OpDesc, type_of: Callable[[str], VarType], known: Carried | None = None
) -> tuple[dict[str, VarType], Typed | None]:
    """The type of each value that `op` writes, and its body if it is a loop or a branch."""
    inferred, body = infer(op, instantiate(op.type, op.attrs), type_of), None
    if kind := repeats(op):
        count = len(op.inputs.get("Init", ()))
        given, known = list(map(type_of, passed(op))), {} if known is None else known
        body = _settled(program, program.blocks[op.blocks[0]], given, count * kind.loops, known)
        ends = zip(body.results[:count], body.block.arguments, strict=False)
        inferred = {"Out": [joined(body.types[last], body.types[first]) for last, first in ends], "StepScopes": [TAPE]}
    written: dict[str, VarType] = {}
    for slot, names in op.outputs.items():
        types = inferred[slot] or [program.var(block, base_name(name)).type for name in names]
        written.update(zip(names, types, strict=True))
    return written, body


def _settled(program: ProgramDesc, block: BlockDesc, types: Sequence[VarType], carried: int, known: Carried) -> Typed:
    """A body whose first `carried` arguments have types that hold at every step. Each round can only loosen them.

    So an inner loop starts from where it last ended, or each level of nesting would double the work.
    """
    earlier = known.get(block.idx, ())
    types = [*map(_loosened, types, earlier), *types[len(earlier) :]]
    while True:
        body = typed(program, block, dict(zip(block.arguments, types, strict=True)), known)
        looser = [*map(_loosened, types[:carried], map(body.types.__getitem__, body.results)), *types[carried:]]
        if looser == types:
            known[block.idx] = types[:carried]
            return body
        types = looser


def _loosened(before: VarType, after: VarType) -> VarType:
    either = joined(before, after)
    return replace(either, shape=(None,) * either.rank) if after.shape and after.rank != either.rank else either
