"""Fluid's control flow as psfluid's. There, sub-blocks name outer variables freely and arrays change in place."""

import itertools
from collections.abc import Callable
from dataclasses import replace

from psfluid.ir.program import BlockDesc, OpDesc, ProgramDesc
from psfluid.ir.types import BOOL, Kind
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import definition
from psfluid.passes.blocks import close, close_recurrent, give_first_values, write


def from_fluid(program: ProgramDesc) -> ProgramDesc:
    """A copy of `program`, as Fluid saved it for inference, with the operators in `FLUID_OPERATORS` rewritten.

    Its other operators must already be psfluid's, and the variables that are fed must be marked `is_data`.
    """
    copy, counter = program.copy(), itertools.count()
    for var in (var for block in copy.blocks for var in block.vars.values() if var.type.kind is Kind.ARRAY):
        var.type = replace(var.type, shape=(), lod_level=0)  # what Fluid declares of the elements is often wrong
    _rewrite(Builder(copy, copy.main, lambda: f"control.tmp_{next(counter)}"))
    return copy


def _rewrite(b: Builder) -> None:
    ops, b.block.ops = b.block.ops, []
    for op in ops:
        if op.type in FLUID_OPERATORS:
            arrays = [name for name in op.reads if b.var(name).type.kind is Kind.ARRAY]
            give_first_values(b, arrays)
            FLUID_OPERATORS[op.type](b, op)
        else:
            b.block.ops.append(op)


def _body(b: Builder, op: OpDesc) -> BlockDesc:
    body = b.program.blocks[op.blocks[0]]
    _rewrite(replace(b, block=body))
    return body


def _inputs(b: Builder, op: OpDesc, slot: str) -> list[Var]:
    return [b.var(name) for name in op.inputs.get(slot, ())]


def _same(b: Builder, op: OpDesc, type: str = "") -> None:
    """The operator of the same name, or `type`, without the slots and attributes that only Fluid has."""
    own = definition(type or op.type)
    if op.attrs.get("level") and "level" not in own.attributes:
        raise NotImplementedError(f"psfluid supports {op.type} only at level 0")
    inputs = {slot.name: op.inputs[slot.name] for slot in own.inputs if slot.name in op.inputs}
    attrs = {name: value for name, value in op.attrs.items() if name in own.attributes}
    b.block.ops.append(OpDesc(own.type, inputs, op.outputs, attrs))


def _write_to_array(b: Builder, op: OpDesc) -> None:
    give_first_values(b, op.writes)
    _same(b, replace(op, inputs={**op.inputs, "Array": op.outputs["Out"]}))


def _array_to_lod_tensor(b: Builder, op: OpDesc) -> None:
    out = b.var(op.writes[0]).type
    _same(b, replace(op, attrs={"row_shape": tuple(dim or 0 for dim in out.shape[1:]), "dtype": out.dtype}))


def _while(b: Builder, op: OpDesc) -> None:
    close(b, "while", _body(b, op), *_inputs(b, op, "Condition"))


def _conditional_block(b: Builder, op: OpDesc) -> None:
    # IfElse gives its mask as the condition, and its blocks always run.
    is_scalar = op.attrs.get("is_scalar_condition")
    condition = _inputs(b, op, "Cond")[0] if is_scalar else b.emit("fill_constant", dtype=BOOL, value=1)
    close(b, "conditional_block", _body(b, op), condition)


def _select_input(b: Builder, op: OpDesc) -> None:
    (mask,) = _inputs(b, op, "Mask")
    for number, choice in enumerate(_inputs(b, op, "X")):
        body = b.program.add_block(b.block)
        _same(replace(b, block=body), OpDesc("assign", {"X": (choice.name,)}, op.outputs))
        chosen = b.emit("equal", mask, b.emit("fill_constant", dtype=mask.type.dtype, value=number))
        close(b, "conditional_block", body, chosen)


def _recurrent(b: Builder, op: OpDesc) -> None:
    """Inside Fluid's step block, a slice of an input or output has the name of the whole."""

    def directed(var: Var) -> Var:
        return b.emit("reverse", var, axis=[0]) if op.attrs.get("reverse") else var

    body = _body(b, op)
    inner = replace(b, block=body).var
    inputs = [(directed(whole), inner(whole.name)) for whole in _inputs(b, op, "inputs")]
    previous, updates = (map(inner, op.attrs.get(name, ())) for name in ("ex_states", "states"))
    memories = list(zip(_inputs(b, op, "initial_states"), previous, updates, strict=True))
    # Pruning leaves an output listed after it has dropped what computes it.
    made = {name for step in body.ops for name in step.writes}
    outputs = [name for name in op.outputs["outputs"] if name in made]
    stacked, _ = close_recurrent(b, body, inputs, memories, list(map(inner, outputs)))
    for name, whole in zip(outputs, stacked, strict=True):
        write(b, "assign", b.var(name), directed(whole))


FLUID_OPERATORS: dict[str, Callable[[Builder, OpDesc], None]] = {
    "while": _while,
    "conditional_block": _conditional_block,
    "conditional_block_infer": _conditional_block,
    "select_input": _select_input,
    "recurrent": _recurrent,
    "rnn_memory_helper": lambda b, op: _same(b, op, "assign"),
    "write_to_array": _write_to_array,
    "read_from_array": _same,
    "lod_array_length": _same,
    "tensor_array_to_tensor": _same,
    "lod_rank_table": _same,
    "max_sequence_len": _same,
    "lod_tensor_to_array": _same,
    "array_to_lod_tensor": _array_to_lod_tensor,
    "reorder_lod_tensor_by_rank": _same,
    "shrink_rnn_memory": _same,
    "split_lod_tensor": _same,
    "merge_lod_tensor": _same,
    "merge_lod_tensor_infer": lambda b, op: _same(b, op, "merge_lod_tensor"),
}
"""What `from_fluid` does with each operator. It wants them exactly as they were parsed."""
