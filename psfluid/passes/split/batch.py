"""Where the batch is: which feeds hold it, along which axis it lies, and which sums and means do away with it."""

from collections.abc import Collection
from dataclasses import replace

from psfluid.ir.program import OpDesc, Role, VarDesc
from psfluid.ir.types import Kind, VarType
from psfluid.ops.builder import Builder
from psfluid.ops.definition import definition, instantiate
from psfluid.passes.split.flat import Flat


def batch_feeds(flat: Flat) -> list[VarDesc]:
    """The feeds that hold examples. Beside feeds with any number of them, one of a fixed shape is a setting."""
    if flat.has_fixed_size:
        return [var for var in flat.feeds if var.type.size != 1] or flat.feeds
    return [var for var in flat.feeds if var.type.size is None]


def removes_batch(flat: Flat, op: OpDesc, own: Collection[str]) -> bool:
    """Whether `op` is a sum or mean of a known shape that does away with the batch, on which `own` depend."""
    return _reduces_batch(flat, op) and op.reads[0] in own and flat.vars[op.writes[0]].type.size is not None


def unfinished(flat: Flat, name: str) -> OpDesc | None:
    """The sum or mean over the batch that made `name`, if it left an axis of unknown length, such as the steps.

    Trainers cannot join that. It counts as the first half of the total that reads it.
    """
    op = flat.made_by.get(name)
    return op if op and flat.vars[name].type.size is None and _reduces_batch(flat, op) else None


def mean_weight(flat: Flat, b: Builder, op: OpDesc) -> str:
    """Emit what weights the total `op` among those of other batches. It is "" if they are simply to be added."""
    first = unfinished(flat, op.reads[0]) or op
    if definition(first.type).total != "mean":
        return ""
    count = b.emit("count", first.reads[0])
    if first is not op:
        steps = b.emit("clip", b.emit("count", op.reads[0]), min=1.0, max=float("inf"))
        count = b.emit("elementwise_div", count, steps)
    return count.name


def _reduces_batch(flat: Flat, op: OpDesc) -> bool:
    if not (definition(op.type).total and op.role is Role.FORWARD):
        return False
    axis = batch_axis(flat, op.reads[0])
    return axis is not None and removes_axis(op, flat.vars[op.reads[0]].type, axis)


def removes_axis(op: OpDesc, x: VarType, axis: int) -> bool:
    """Whether the sum or mean `op` does away with this axis of its input `x`."""
    marked = replace(x, shape=tuple(None if i == axis else 1 for i in range(x.rank)))
    return instantiate(op.type, op.attrs).infer(marked).size is not None


def unknown_axes(type: VarType) -> list[int]:
    """The axes of unknown length."""
    return [axis for axis, size in enumerate(type.shape) if size is None]


def batch_axis(flat: Flat, name: str) -> int | None:
    """Of several axes of unknown length it is the first, until a transpose moves it or steps are stacked before it."""

    def unknown(value: str) -> list[int]:
        return unknown_axes(flat.vars[value].type)

    if flat.has_fixed_size:
        return 0
    if not unknown(name):
        return None
    value, transposes, place = name, [], 0  # `place` counts among the unknown axes
    while len(unknown(value)) > 1 and (op := flat.made_by.get(value)):
        if any(flat.vars[read].type.kind is Kind.ARRAY for read in op.reads):
            place = int(unknown(value)[0] == op.attrs.get("axis", 0))
            break
        if not (source := next((read for read in op.reads if len(unknown(read)) > 1), "")):
            break
        transposes += [op] if op.type == "transpose" else []
        value = source
    for op in reversed(transposes):
        order = [axis % len(op.attrs["axis"]) for axis in op.attrs["axis"]]
        place = unknown(op.writes[0]).index(order.index(unknown(op.reads[0])[place]))
    return unknown(name)[min(place, len(unknown(name)) - 1)]
