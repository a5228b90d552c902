"""Feeds whose declaration does not say which axis holds the examples, and the losses to which that matters.

[None, None] may be examples by steps or steps by examples, and so may a lone [32, None]. The operators often tell:
with sizes filled in the wrong way round, their shapes do not fit, or a loop steps through the examples.
"""

from dataclasses import replace
from itertools import product

from psfluid.ir.program import OpDesc, Role, VarDesc
from psfluid.ir.types import Kind, VarType
from psfluid.ops.definition import definition
from psfluid.passes.split.batch import batch_axis, removes_axis, unknown_axes
from psfluid.passes.split.flat import Flat, downstream
from psfluid.passes.split.plan import refusal
from psfluid.passes.types import output_types

_EXAMPLES, _STEPS = 1009, 1013  # sizes that no Program has of its own
_MOST_MIXED = 4  # more feeds than this are taken to be laid out alike
_STEPPING, _STACKING = "tensor_to_array", "tensor_array_to_tensor"

Reading = dict[str, VarType]
"""The type of each value, for one choice of the axes that hold the examples."""


def require_clear_batch(flat: Flat, ops: list[OpDesc]) -> None:
    """Refuse a sum or mean among `ops` that would merge in another way if a feed's examples lay along another axis."""
    fed = downstream(ops, (var.name for var in flat.feeds))
    totals = [op for op in ops if definition(op.type).total and op.role is Role.FORWARD and op.reads[0] in fed]
    if lead := _doubtful_lead(flat):
        for op in totals:
            x = flat.vars[op.reads[0]].type
            if lead in x.shape and _parts(op, x, [x.shape.index(lead), *unknown_axes(x)]):
                problem = f"nothing says whether the feeds' first axis, of {lead}, holds the examples or the steps"
                remedy = "feed the examples along the first axis, and declare its length as None"
                raise refusal(flat.program, op, f"{problem}. To mend it, {remedy}")
    elif not flat.has_fixed_size:
        partial = [op for op in totals if _parts(op, x := flat.vars[op.reads[0]].type, unknown_axes(x))]
        readings = _readings(flat) if partial else []
        for op in partial:
            agree = [_agrees(flat, reading, op.reads[0], readings) for reading in readings]
            if not any(agree) or (not all(agree) and _meets_other_total(op, ops)):
                problem = "a feed has two axes of unknown length, and the examples may not lie along the first"
                remedy = 'declare the number of steps in fluid.data, or pass reduction="mean" or "sum"'
                raise refusal(flat.program, op, f"{problem}. To mend it, {remedy}")


def example_axes(flat: Flat, feeds: list[VarDesc]) -> list[int]:
    """The axis along which to count each feed's examples. Where that is in doubt, it is the first that may be."""
    if flat.has_fixed_size or _doubtful_lead(flat):
        return [0] * len(feeds)
    if all(len(unknown_axes(var.type)) == 1 for var in feeds):
        return [unknown_axes(var.type)[0] for var in feeds]
    reading = _readings(flat)[0]
    return [_examples_in(reading[var.name]) or 0 for var in feeds]


def _doubtful_lead(flat: Flat) -> int | None:
    """The length of the first axis, if all feeds of unknown size share it and no loop steps through it."""
    leads = {var.type.shape[0] for var in flat.feeds if var.type.size is None and var.type.shape}
    stepped = {flat.vars[op.reads[0]].type.shape[0] for op in flat.ops if op.type == _STEPPING}
    return leads.pop() if len(leads) == 1 and not leads & stepped and not flat.has_fixed_size else None


def _parts(op: OpDesc, x: VarType, axes: list[int]) -> bool:
    """Whether the total `op` does away with some of these axes and keeps others."""
    return len({removes_axis(op, x, axis) for axis in axes}) > 1


def _meets_other_total(op: OpDesc, ops: list[OpDesc]) -> bool:
    """Whether a sum is then averaged, or a mean summed. The whole is a sum over one axis and a mean over the other."""
    reached = downstream((other for other in ops if definition(other.type).pointwise), op.writes)
    return any(definition(o.type).total not in ("", definition(op.type).total) and o.reads[0] in reached for o in ops)


def _agrees(flat: Flat, reading: Reading, name: str, readings: list[Reading]) -> bool:
    """Whether the examples of `name` lie where the split takes them to. Where the trail is lost, the feeds decide."""
    if (axis := _examples_in(reading.get(name))) is not None:
        return axis == batch_axis(flat, name)
    return all(_examples_in(readings[0][var.name]) == unknown_axes(var.type)[0] for var in _open_feeds(flat))


def _examples_in(type: VarType | None) -> int | None:
    return type.shape.index(_EXAMPLES) if type and _EXAMPLES in type.shape else None


def _open_feeds(flat: Flat) -> list[VarDesc]:
    tensors = (var for var in flat.feeds if var.type.kind is Kind.TENSOR and not var.type.lod_level)
    return [var for var in tensors if unknown_axes(var.type)]


def _readings(flat: Flat) -> list[Reading]:
    """Those that the operators allow, or all if they allow none. Earlier axes come first."""
    feeds = _open_feeds(flat)
    choices = [unknown_axes(var.type)[:2] for var in feeds]
    is_few = sum(len(axes) > 1 for axes in choices) <= _MOST_MIXED
    layouts = product(*choices) if is_few else ([axes[at] for axes in choices] for at in (0, -1))
    tried = [_read(flat, dict(zip((var.name for var in feeds), axes, strict=True))) for axes in layouts]
    return [reading for reading, fits in tried if fits] or [reading for reading, _ in tried]


def _read(flat: Flat, axes: dict[str, int]) -> tuple[Reading, bool]:
    """The forward values' types if the examples lie along these axes of the feeds, and whether they all fit."""
    types, fits = {name: var.type for name, var in flat.vars.items()}, True
    for name, axis in axes.items():
        types[name] = _filled(types[name], axis, _STEPS)
    for op in (op for op in flat.ops if op.role is Role.FORWARD):
        fits &= not (op.type == _STEPPING and _examples_in(types[op.reads[0]]) == 0)
        try:
            types |= output_types(flat.program, flat.program.main, op, types.__getitem__)[0]
        except ValueError:
            fits = False
        # A loop's results forget their sizes, but the examples come after the steps that it stacks.
        if op.type == _STACKING and len(unknown_axes(types[out := op.writes[0]])) > 1:
            types[out] = _filled(types[out], batch_axis(flat, out), None)
    return types, fits


def _filled(type: VarType, examples: int | None, steps: int | None) -> VarType:
    sizes = (_EXAMPLES if axis == examples else steps if n is None else n for axis, n in enumerate(type.shape))
    return replace(type, shape=tuple(sizes))
