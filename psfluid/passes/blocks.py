"""Closing a sub-block: operators that name outer variables freely become a function, which one operator calls."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from psfluid.ir.program import BlockDesc, BlockRef
from psfluid.ir.types import INT64, Kind, VarType
from psfluid.ops.builder import Builder, Var
from psfluid.ops.control.blocks import TAPE
from psfluid.ops.definition import definition
from psfluid.passes.lower import lower


def close(b: Builder, type: str, body: BlockDesc, condition: Var) -> None:
    """Append the `while` or `conditional_block` that runs `body`, which carries every outer variable that it writes."""
    lowered, main = lower(body.ops), b.program.main
    for var in [var for var in body.vars.values() if var.persistable]:  # state outlives the block's scope
        if main.vars.setdefault(var.name, body.vars.pop(var.name)) is var and var.name not in lowered.inputs:
            write(replace(b, block=main), "no_value", var)  # nothing has initialized it
    outer = [name for name in lowered.latest if name not in body.vars]
    first = [condition.name] if getattr(definition(type), "loops", False) else []
    carried = list(dict.fromkeys([*first, *filter(lowered.is_written, outer)]))
    captured = [name for name in outer if name not in carried]
    body.arguments, body.results = (*carried, *captured), tuple(carried)
    give_first_values(b, [*carried, *(name for name in captured if b.var(name).type.kind is Kind.ARRAY)])
    inputs = {"Condition": condition, "Init": carried, "X": captured}
    b.append(type, inputs, {"Out": carried, "StepScopes": b.temporary(TAPE)}, {"sub_block": BlockRef(body.idx)})


def give_first_values(b: Builder, names: Iterable[str]) -> None:
    """Give a value to each of these variables that the block declares but has none for: an empty array, or no value."""
    own = [var for name in names if (var := b.block.vars.get(name)) and not (var.persistable or var.is_data)]
    used = {name for op in b.block.ops for name in op.reads + op.writes} if own else set()
    for var in own:
        if var.name not in used:
            b.append("create_array" if var.type.kind is Kind.ARRAY else "no_value", {}, {"Out": var}, {})


def write(b: Builder, type: str, out: Var, *inputs: Var, **attrs: object) -> None:
    """Call an operator whose only output is the existing variable `out`."""
    slots = (slot.name for slot in definition(type).inputs)
    b.append(type, dict(zip(slots, inputs, strict=False)), {"Out": out}, attrs)


def new_array(b: Builder, element: VarType) -> Var:
    """An empty array that has no element type until it is written."""
    array = b.temporary(VarType((), element.dtype, kind=Kind.ARRAY))
    write(b, "create_array", array)
    return array


def close_steps(
    b: Builder,
    body: BlockDesc,
    step: Var,
    steps: Var,
    memories: Sequence[tuple[Var, Var]],
    outputs: Sequence[Var],
) -> list[Var]:
    """Append a loop that runs `body` as `step` counts up to `steps`. Returns an array of each output's values.

    At the end of a step, the first variable of each pair in `memories` takes the value of the second.
    """
    inside, arrays = replace(b, block=body), [new_array(b, output.type) for output in outputs]
    running = b.emit("less_than", step, steps)
    for output, array in zip(outputs, arrays, strict=True):
        write(inside, "write_to_array", array, output, step, array)
    for memory, update in memories:
        write(inside, "assign", memory, update)
    write(inside, "increment", step, step)
    write(inside, "less_than", running, step, steps)
    close(b, "while", body, running)
    return arrays


def close_recurrent(
    b: Builder,
    body: BlockDesc,
    inputs: Sequence[tuple[Var, Var]],
    memories: Sequence[tuple[Var, Var, Var]],
    outputs: Sequence[Var],
) -> tuple[list[Var], list[Var]]:
    """Append a loop that runs `body` on each slice of some tensors. Returns its stacked outputs and last memories.

    An input is (the tensor, the body's slice of it). A memory is (its first value, the body's, the body's update).
    """
    inside, step = replace(b, block=body), b.emit("fill_constant", dtype=INT64)
    arrays = [b.emit("tensor_to_array", whole) for whole, _ in inputs]
    states = [b.emit("assign", first) for first, _, _ in memories]
    rest, body.ops = body.ops, []
    for (_, part), array in zip(inputs, arrays, strict=True):
        write(inside, "read_from_array", part, array, step)
    for (_, previous, _), state in zip(memories, states, strict=True):
        write(inside, "assign", previous, state)
    body.ops += rest
    updates = [(state, update) for state, (_, _, update) in zip(states, memories, strict=True)]
    collected = close_steps(b, body, step, b.emit("lod_array_length", arrays), updates, outputs)
    length = next((whole.type.shape[0] for whole, _ in inputs if whole.type.shape[0] is not None), -1)
    return [b.emit("tensor_array_to_tensor", array, use_stack=True, length=length)[0] for array in collected], states
