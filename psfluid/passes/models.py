"""A Program with its feeds and targets, to and from the bytes of a `__model__` file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from psfluid.ir import serialize as wire
from psfluid.ir.program import BlockDesc, OpDesc, ProgramDesc
from psfluid.passes import fluid_format
from psfluid.passes.prune import needed, with_ops
from psfluid.proto import framework_pb2 as pb

_HOLDERS = {"feed": pb.VarType.FEED_MINIBATCH, "fetch": pb.VarType.FETCH_LIST}
_OWN = "psfluid_"  # before `feed` and `fetch` in a model that Fluid must not run, since it would misread it


class Model(NamedTuple):
    """A Program, and the names of the variables that it is fed and that it returns."""

    program: ProgramDesc
    feeds: Sequence[str]
    fetches: Sequence[str]


def pruned(model: Model) -> Model:
    """Only what leads from the feeds to the targets. A feed may be a variable that the Program used to compute."""
    program, feeds = model.program, {model.program.var(model.program.main, name).name for name in model.feeds}
    ops = needed([op for op in program.main.ops if feeds.isdisjoint(op.writes)], model.fetches)
    kept = with_ops(program, ops, [*feeds, *model.fetches])
    used = {0, *(idx for op in ops for inner in kept.walk(op) for idx in inner.blocks)}
    blocks = kept.blocks[: max(used) + 1]
    kept.blocks = [block if block.idx in used else BlockDesc(block.idx, block.parent_idx) for block in blocks]
    return model._replace(program=kept)


def without_origins(program: ProgramDesc) -> ProgramDesc:
    """A copy that does not say in which of the user's files its operators were made."""
    copy = program.copy()
    for block in copy.blocks:
        block.ops = [replace(op, origin=None) for op in block.ops]
    return copy


def _without_devices(program: ProgramDesc) -> ProgramDesc:
    copy = program.copy()
    for block in copy.blocks:
        block.ops = [replace(op, device="") for op in block.ops]
        block.vars = {name: replace(var, device="") for name, var in block.vars.items()}
    return copy


def serialize(model: Model) -> bytes:
    """The model as Fluid writes it, or in psfluid's own terms if Fluid has none for it. It runs on any place."""
    program = _without_devices(without_origins(model.program))
    translated = fluid_format.to_fluid(program)
    program, prefix = (translated, "") if translated else (program, _OWN)
    program.main.ops = [
        *(
            OpDesc(f"{prefix}feed", {"X": ("feed",)}, {"Out": (name,)}, {"col": i})
            for i, name in enumerate(model.feeds)
        ),
        *program.main.ops,
        *(
            OpDesc(f"{prefix}fetch", {"X": (name,)}, {"Out": ("fetch",)}, {"col": i})
            for i, name in enumerate(model.fetches)
        ),
    ]
    message = wire.to_message(program)
    if translated:
        if clash := _HOLDERS.keys() & program.main.vars.keys():
            raise ValueError(f"a saved model cannot have a variable named {clash.pop()!r}, which its format reserves")
        message.ClearField("format")
        for name, type in _HOLDERS.items():
            message.blocks[0].vars.add(name=name, type=pb.VarType(type=type), persistable=True)
    return message.SerializeToString()


def parse(data: bytes) -> Model:
    """The model or the Program that psfluid or Fluid serialized."""
    message = wire.parse_message(data)
    try:
        program = wire.from_message(message)
        feeds, fetches = _take_ends(program.main, "feed"), _take_ends(program.main, "fetch")
        for var in message.blocks[0].vars:
            if var.type.type in (*_HOLDERS.values(), pb.VarType.READER):
                del program.main.vars[var.name]
        program = program if message.HasField("format") else fluid_format.from_fluid(program)
        for block in program.blocks:
            for name in (name for op in block.ops for name in op.reads + op.writes):
                program.var(block, name)
        for name in (*feeds, *fetches):
            program.var(program.main, name)
    except (LookupError, TypeError) as problem:
        raise ValueError(f"the serialized Program is damaged: {problem!r}") from None
    return Model(program, feeds, fetches)


def _take_ends(block: BlockDesc, type: str) -> list[str]:
    """Remove the `feed` or the `fetch` operators, and return their variables in order."""
    ends = sorted((op for op in block.ops if op.type in (type, _OWN + type)), key=lambda op: op.attrs["col"])
    block.ops = [op for op in block.ops if op.type not in (type, _OWN + type)]
    return [(op.writes if type == "feed" else op.reads)[0] for op in ends]
