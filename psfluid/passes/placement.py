"""Giving each operator of a block a device, and inserting the copies that bring it its inputs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from psfluid.ir.devices import HOST
from psfluid.ir.program import BlockDesc, OpDesc, ProgramDesc, Role
from psfluid.ir.types import Kind
from psfluid.ops.definition import definition, instantiate
from psfluid.passes.lower import base_name, lower

_NEVER_COPIED = (Kind.TABLE, Kind.OPAQUE)


@dataclass(frozen=True)
class Placement:
    """`devices` gives the one true name of each device that the Program names, and of "", the default."""

    program: ProgramDesc
    devices: Mapping[str, str]

    def placed(
        self, block: BlockDesc, ops: Sequence[OpDesc], homes: Mapping[str, str], version: Callable[[str], str]
    ) -> list[OpDesc]:
        """Single-assignment `ops`, each on a device, with at most one copy of a value to each device.

        `homes` says where some inputs are. The others, like the results of loops and branches, may be anywhere, so
        they get a copy that does nothing if they are in the right place. `version` names a new value of a variable.
        """
        where, result = dict(homes), []
        copies: dict[tuple[str, str], str] = {}

        def brought(value: str, device: str | None, reader: OpDesc) -> str:
            variable = base_name(value)
            if not device or device == where.get(value) or self.program.var(block, variable).type.kind in _NEVER_COPIED:
                return value
            if (value, device) not in copies:
                copy = copies[value, device] = version(variable)
                result.append(OpDesc("copy", {"X": (value,)}, {"Out": (copy,)}, {}, reader.role, reader.origin, device))
            return copies[value, device]

        for op in ops:
            # Clipping and the like have no layer of their own, and stay with the gradient that they work on.
            follows = op.role is Role.OPTIMIZE and op.reads
            device = self._device(op, where.get(op.reads[0], "") if follows else "")
            inputs = {
                slot: tuple(brought(value, wanted, op) for value, wanted in self._wants(op, slot, device))
                for slot in op.inputs
            }
            result.append(replace(op, inputs=inputs, device=device))
            if _stays(op):
                where.update({name: where[op.reads[0]] for name in op.writes if op.reads[0] in where})
            elif not op.blocks:
                where.update(dict.fromkeys(op.writes, device))
        return result

    def _device(self, op: OpDesc, otherwise: str = "") -> str:
        if definition(op.type).on_host:
            return HOST
        return self.devices[op.device] if op.device else otherwise or self.devices[""]

    def _wants(self, op: OpDesc, slot: str, device: str) -> Iterator[tuple[str, str | None]]:
        """Each value in a slot of `op`, which runs on `device`, and where it must be. None stands for anywhere."""
        values, kind = op.inputs[slot], instantiate(op.type, op.attrs)
        if op.blocks and slot == "X":
            # What a body only reads is copied before its first step, and not in every one.
            body = self.program.blocks[op.blocks[0]]
            unchanging = body.arguments[len(op.inputs.get("Init", op.inputs.get("DOut", ()))) :]
            return zip(values, map(self._first_wants(body).get, unchanging), strict=False)
        anywhere = op.blocks or _stays(op) or slot in kind.measures
        wanted = None if anywhere else HOST if slot in kind.host_inputs else device
        return ((value, wanted) for value in values)

    def _first_wants(self, body: BlockDesc) -> dict[str, str]:
        """Where each value of a sub-block is first needed."""
        found: dict[str, str] = {}
        for op in lower(body.ops, body.arguments).ops:
            for slot in op.inputs:
                for value, wanted in self._wants(op, slot, self._device(op)):
                    if wanted:
                        found.setdefault(value, wanted)
        return found


def _stays(op: OpDesc) -> bool:
    return definition(op.type).relays and not op.device
