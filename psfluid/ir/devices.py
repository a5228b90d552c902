"""How a Program names devices: "cpu", "gpu", "gpu:N", or "" for the place of whoever runs it."""

import re

from psfluid.ir.program import ProgramDesc

HOST = "cpu"


def checked_device(name: object) -> str:
    """`name`, if it can name a device."""
    if not isinstance(name, str) or not re.fullmatch(r"(cpu|gpu(:(0|[1-9][0-9]{0,3}))?)?", name):
        raise ValueError(f'a device is "cpu", "gpu" or "gpu:N", not {name!r}')
    return name


def devices_of(program: ProgramDesc) -> set[str]:
    """Every device that `program` names."""
    names = {op.device for block in program.blocks for op in block.ops}
    return names.union(var.device for var in program.main.vars.values()) - {""}
