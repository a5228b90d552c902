"""Programs and errors as people read them."""

import linecache
from collections.abc import Mapping
from typing import Any

import numpy as np

from psfluid.ir.program import Arguments, BlockDesc, BlockRef, OpDesc, ProgramDesc, Role, VarDesc


class OperatorError(ValueError):
    """An operator was given something that it cannot take."""


def explain(op: OpDesc, found: Mapping[str, object], problem: object) -> OperatorError:
    """An error that gives `problem` its context: the operator, what was `found` in each input, and the user's line."""
    lines = [f"{op.type}: {problem}"]
    for slot, names in op.inputs.items():
        lines += [f"  {slot} = {name}: {found.get(name, '?')}" for name in names]
    if op.origin:
        file, line = op.origin
        lines.append(f"  at {file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": "))
    return OperatorError("\n".join(lines))


def format_var(var: VarDesc, details: bool = False) -> str:
    """One line that declares a variable."""
    word = "param" if var.parameter else "state" if var.persistable else "data" if var.is_data else "var"
    text = f"{word} {var.name}: {var.type}{var.device and f' on {var.device}'}"
    if details:
        text += f"  stop_gradient={var.stop_gradient}"
        if var.parameter:
            text += f" trainable={var.parameter.trainable} optimize_attr={var.parameter.optimize_attr}"
    return text


def format_op(op: OpDesc) -> str:
    """One line that reads as an assignment."""
    arguments = [*_format_slots(op.inputs), *(f"{name}={_format_attr(value)}" for name, value in op.attrs.items())]
    call = f"{op.type}({', '.join(arguments)}){op.device and f' on {op.device}'}"
    return f"{', '.join(op.writes)} = {call}" if op.outputs else call


def format_block(block: BlockDesc, details: bool = False) -> str:
    """Declarations, then operators under the name of their phase."""
    signature = f"({', '.join(block.arguments)}) in block {block.parent_idx}" if block.parent_idx >= 0 else ""
    lines = [format_var(var, details) for var in block.vars.values()]
    role = Role.FORWARD
    for op in block.ops:
        if op.role != role:
            role = op.role
            lines.append(f"# {role.name.lower()}")
        lines.append(format_op(op) + (f"  # {op.origin.file}:{op.origin.line}" if details and op.origin else ""))
    if block.results:
        lines.append(f"return {', '.join(block.results)}")
    return "\n  ".join([f"block {block.idx}{signature}:", *lines])


def format_program(program: ProgramDesc, details: bool = False) -> str:
    """Every block, in order."""
    return "\n".join(format_block(block, details) for block in program.blocks)


def _format_slots(arguments: Arguments) -> list[str]:
    return [f"{slot}={names[0] if len(names) == 1 else _bracketed(names)}" for slot, names in arguments.items()]


def _bracketed(names: tuple[str, ...]) -> str:
    return f"[{', '.join(names)}]"


def _format_attr(value: Any) -> str:
    if isinstance(value, BlockRef):
        return f"block {value.idx}"
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return str(value) if isinstance(value, np.dtype) else repr(value)
