"""Programs to and from Fluid's own operators, by the table in `fluid_names`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from psfluid.ir.program import OpDesc, ProgramDesc, Role
from psfluid.ir.types import Kind
from psfluid.ops.definition import definition, instantiate
from psfluid.passes import fluid_control
from psfluid.passes.fluid_names import ASSUMED, IGNORED, ROWS, Row, Site

_REGULAR = Row()
_OUR_TYPE = {fluid: ours for ours, row in ROWS.items() for fluid in row.types if fluid not in ROWS}
_TRAINING = Role.BACKWARD | Role.OPTIMIZE


def from_fluid(program: ProgramDesc) -> ProgramDesc:
    """A copy of a Program that Fluid wrote, in psfluid's operators. What has no counterpart is refused by name."""
    copy = program.copy()
    ops = [op for block in copy.blocks for op in block.ops]
    read, written = {name for op in ops for name in op.reads}, {name for op in ops for name in op.writes}
    if trains := [op.type for op in ops if op.attrs.get("op_role", 0) & _TRAINING]:
        raise ValueError(
            f"Fluid's training operators, such as {trains[0]}, cannot be read: "
            "load an inference model, or build the Program again and load its variables"
        )
    for var in copy.main.vars.values():
        var.is_data = var.name in read and var.name not in written and var.type.kind is Kind.TENSOR
        var.is_data &= not var.persistable
    for block in copy.blocks:
        site = Site(copy, block)
        block.ops = [op if op.type in fluid_control.FLUID_OPERATORS else _read(op, site, read) for op in block.ops]
    return fluid_control.from_fluid(copy)


def to_fluid(program: ProgramDesc) -> ProgramDesc | None:
    """A copy in Fluid's operators, or None if Fluid would misread it. It refuses psfluid's own operators by itself."""
    copy = program.copy()
    if copy.blocks[1:] or any(var.type.kind is not Kind.TENSOR for var in copy.main.vars.values()):
        return None
    try:
        copy.main.ops = [step for op in copy.main.ops for step in _write(op, Site(copy, copy.main))]
    except NotImplementedError:
        return None
    return copy


def written_by_hand(op: OpDesc, site: Site) -> OpDesc:
    """An operator in psfluid's names, whether it was given in those or in Fluid's."""
    ours = _in_our_names(op, site)
    if updates := ROWS.get(ours.type, _REGULAR).updates:
        state = {output: ours.inputs[slot] for output, slot in updates.items() if slot in ours.inputs}
        attrs = {**ours.attrs, "is_test": op.attrs.get("is_test", False)}
        return replace(ours, outputs={**state, **ours.outputs}, attrs=attrs)
    return ours


def _in_our_names(op: OpDesc, site: Site) -> OpDesc:
    if op.type not in _OUR_TYPE:
        ours = definition(op.type)
        slots = {slot.name for slot in ours.inputs + ours.outputs}
        if op.attrs.keys() <= ours.attributes.keys() and slots.issuperset([*op.inputs, *op.outputs]):
            return op
    attrs = {name: tuple(value) if isinstance(value, list) else value for name, value in op.attrs.items()}
    return _read(replace(op, attrs=attrs), site, set())


def _renamed(by_name: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in by_name.items()}


def _read(op: OpDesc, site: Site, read: set[str]) -> OpDesc:
    fluid_type, type = op.type, _OUR_TYPE.get(op.type, op.type)
    row = ROWS.get(type, _REGULAR)
    op, names = row.read(replace(op, type=type), site), {fluid: ours for ours, fluid in row.names.items()}
    ours = definition(op.type)
    inputs, outputs, attrs = (_renamed(part, names) for part in (op.inputs, op.outputs, op.attrs))
    role = Role(attrs.get("op_role", 0) & Role.SCHEDULE)
    for slot, (attr, whole) in row.vectors.items():
        if whole in inputs:
            inputs[slot] = inputs.pop(whole)
            attrs[attr] = (-1,) * (site.type(inputs[slot][0]).size or 0)
        elif slot in inputs and not attrs.get(attr):
            attrs[attr] = (-1,) * len(inputs[slot])
    assumed = {**ASSUMED, **row.assumed}
    for name in sorted(attrs.keys() - ours.attributes.keys()):
        value = attrs.pop(name)
        if not (name in IGNORED or name in row.ignored or (name in assumed and assumed[name] == value)):
            raise ValueError(f"psfluid's {fluid_type} does not support the attribute {name}={value!r}")
    for slot in sorted(inputs.keys() - {slot.name for slot in ours.inputs}):
        if inputs.pop(slot) and slot not in row.ignored:
            raise ValueError(f"psfluid's {fluid_type} does not support the input {slot}")
    for slot in sorted(outputs.keys() - {slot.name for slot in ours.outputs}):
        if not read.isdisjoint(set(outputs.pop(slot)) - set(op.reads)):
            raise ValueError(f"psfluid's {fluid_type} does not make the output {slot}, which the Program uses")
    for made in ours.outputs:  # what a gradient will need
        if made.name in row.own and made.name not in ours.merges:
            outputs[made.name] = site.declare(op, made.name)
    return OpDesc(op.type, inputs, outputs, instantiate(op.type, attrs).attrs, role)


def _write(op: OpDesc, site: Site) -> list[OpDesc]:
    ours, row = definition(op.type), ROWS.get(op.type, _REGULAR)
    inputs, outputs, attrs = dict(op.inputs), dict(op.outputs), dict(op.attrs)
    if op.role & _TRAINING or op.type in fluid_control.FLUID_OPERATORS:
        raise NotImplementedError
    read = {name for other in site.block.ops for name in other.reads} if row.own else set()
    for name in row.own:
        changed = name in attrs and attrs.pop(name) != getattr(ours, name)
        if changed or name in inputs or not read.isdisjoint(outputs.pop(name, ())):
            raise NotImplementedError
    for slot, (_, whole) in row.vectors.items():
        if any(site.type(name).size != 1 for name in inputs.get(slot, ())):
            inputs[whole] = inputs.pop(slot)
    outputs.update({slot: site.declare(op, slot) for slot in row.scratch})
    # Fluid checks the type of each attribute, and Python is loose with them.
    for name, value in attrs.items():
        if ours.attributes[name] in (bool, int, float) and value is not None:
            cast = ours.attributes[name](value)
            attrs[name] = cast if cast == value else value
    inputs, outputs, attrs = (_renamed(part, row.names) for part in (inputs, outputs, attrs))
    written = row.write(OpDesc(row.types[0] if row.types else op.type, inputs, outputs, attrs), site)
    return written if isinstance(written, list) else [written]
