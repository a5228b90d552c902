"""Appending operators to a block, each checked against its definition as it is added."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from psfluid.ir.program import Arguments, BlockDesc, OpDesc, Origin, ProgramDesc, Role, VarDesc
from psfluid.ir.text import explain
from psfluid.ir.types import Kind, VarType
from psfluid.ops.definition import Op, definition, instantiate, pack, require, unpack

Var = VarDesc
"""A variable, as a gradient rule sees it."""


def infer(op: OpDesc, instance: Op, type_of: Callable[[str], VarType]) -> dict[str, list[VarType]]:
    """The types that `op` gives to each output slot: none, where it leaves them to the Program's declarations."""
    try:
        _check_slots(op.inputs, instance.inputs, "input")
        _check_slots(op.outputs, [slot._replace(optional=True) for slot in instance.outputs], "output")
        seen = {slot: [_as_seen(instance, slot, type_of(name)) for name in names] for slot, names in op.inputs.items()}
        arguments = [seen.get(s.name, []) if s.many else seen.get(s.name, [None])[0] for s in instance.inputs]
        return {slot.name: types for slot, types in unpack(instance.outputs, instance.infer(*arguments))}
    except (ValueError, IndexError) as problem:
        raise explain(op, {name: type_of(name) for name in op.reads}, problem) from None


def _check_slots(arguments: Arguments, slots: Any, side: str) -> None:
    names = [slot.name for slot in slots]
    for name in arguments:
        require(name in names, f"it has no {side} {name}, only {', '.join(names) or 'none'}")
    for slot in slots:
        count = len(arguments.get(slot.name, ()))
        require(count or slot.optional, f"its {side} {slot.name} is missing")
        require(count <= 1 or slot.many, f"its {side} {slot.name} takes one variable, not {count}")


def _as_seen(op: Op, slot: str, type: VarType) -> VarType:
    """The type of a value once the compiler has made it what the kernel takes."""
    if type.kind is Kind.TENSOR or slot in op.raw:
        return type
    require(
        type.kind is Kind.ROWS, f"{slot} must be a tensor, not a {'hash ' * (type.kind is Kind.TABLE)}{type.kind.value}"
    )
    require(type.shape[0] is not None, "it cannot take the gradient of a hash table, which has no dense form")
    return replace(type, kind=Kind.TENSOR)


def joined(a: VarType, b: VarType) -> VarType:
    """The type of a value that has either type, or `a` where none covers both. No shape stands for no value yet."""
    if not a.shape or not b.shape:
        return a if a.shape or not b.shape else b
    shape = tuple(m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)) if a.rank == b.rank else a.shape
    dtype = b.dtype if b.is_float and not a.is_float else a.dtype  # so that a gradient can pass
    return VarType(shape, dtype, max(a.lod_level, b.lod_level), b.kind if a.kind is Kind.ROWS else a.kind)


@dataclass
class Builder:
    """Adds operators to the end of `block`. Layers and gradient rules both build through it."""

    program: ProgramDesc
    block: BlockDesc
    new_name: Callable[[], str]
    role: Role = Role.FORWARD
    origin: Origin | None = None
    device: str = ""

    def emit(self, type: str, *inputs: Any, **attrs: Any) -> Any:
        """Call an operator on one argument per input slot, and return a new variable per output slot."""
        slots = definition(type).inputs
        op = self.append(type, {slot.name: value for slot, value in zip(slots, inputs, strict=False)}, {}, attrs)
        results = pack(definition(type).outputs, op.outputs, self.var)
        return results[0] if len(results) == 1 else tuple(results)

    def append(
        self, type: str, inputs: Mapping[str, Any], outputs: Mapping[str, Any], attrs: Mapping[str, Any]
    ) -> OpDesc:
        """Call an operator on variables given by slot. Outputs that are not given are made."""
        instance = instantiate(type, attrs)
        op = OpDesc(
            instance.type, by_name(inputs), by_name(outputs), instance.attrs, self.role, self.origin, self.device
        )
        written = dict(op.outputs)
        for slot, types in infer(op, instance, lambda name: self.var(name).type).items():
            if slot in written:
                for name, inferred in zip(written[slot], types, strict=False):
                    self._overwrite(self.var(name), inferred)
            elif types:
                written[slot] = tuple(self.temporary(inferred).name for inferred in types)
        self.block.ops.append(replace(op, outputs=written))
        self.program.revision += 1
        return self.block.ops[-1]

    def var(self, name: str) -> Var:
        return self.program.var(self.block, name)

    def temporary(self, type: VarType) -> Var:
        """Declare a variable that no one has a name for."""
        name = self.new_name()
        while self.program.find_var(self.block, name):
            name = self.new_name()
        self.block.vars[name] = VarDesc(name, type)
        return self.block.vars[name]

    @staticmethod
    def gradient_type(type: VarType) -> VarType:
        """Gradients carry no LoD, and a hash table's is some of its rows."""
        return replace(type, lod_level=0, kind=Kind.ROWS if type.kind is Kind.TABLE else type.kind)

    def _overwrite(self, var: Var, inferred: VarType) -> None:
        """A declaration has the type of the latest value. `psfluid.passes.types` finds those of the earlier ones."""
        # State keeps its declaration, since that is what Scopes and saved files are checked against.
        if not (var.persistable or var.is_data) or not var.type.shape:
            # A sub-block may not run, and then an enclosing block's variable keeps its value.
            var.type = inferred if var.name in self.block.vars else joined(inferred, var.type)


def by_name(arguments: Mapping[str, Any]) -> Arguments:
    """Slots that hold a variable, its name, a list of them or None, as an operator keeps them."""
    groups: dict[str, Any] = {
        slot: value if isinstance(value, list | tuple) else [value] for slot, value in arguments.items()
    }
    names = {
        slot: tuple(v if isinstance(v, str) else v.name for v in group if v is not None)
        for slot, group in groups.items()
    }
    return {slot: group for slot, group in names.items() if group}
