"""Dealing a Program's operators out: trainers compute up to the parameters' gradients, and servers from there on."""

from collections.abc import Iterable

from psfluid.ir.program import OpDesc, ProgramDesc, Role
from psfluid.ir.types import Kind
from psfluid.ops.builder import Builder
from psfluid.ops.definition import definition
from psfluid.passes.prune import has_effects, needed
from psfluid.passes.split.batch import batch_feeds
from psfluid.passes.split.doubts import example_axes
from psfluid.passes.split.flat import Flat, downstream, producers
from psfluid.passes.split.joins import Joined, is_random, join, unjoined, with_peers
from psfluid.passes.split.layout import cut_by_row, is_cuttable, is_sparse_lookup, uses
from psfluid.passes.split.plan import PEERS, Merge, Split, declared_merge, refusal


def split(program: ProgramDesc, loss: str, joined: bool = True, reduction: str | None = None) -> Split:
    """Divide a training Program. If `joined`, the pushes of one step merge into what one process would compute.

    `reduction`, "mean" (by examples) or "sum", says how losses and gradients merge, in place of what the Program shows.
    """
    flat = Flat(program)
    loss = flat.latest.get(loss, loss)
    gradients = [name for name in flat.made_by if flat.vars[name].gradient_of]
    raw = set(gradients)
    updated = downstream(flat.ops, raw) - raw
    trainer_ops = [op for op in flat.ops if updated.isdisjoint(op.writes) and raw.isdisjoint(op.reads)]
    server_ops, trainers_state = _server_ops(flat, trainer_ops, gradients)
    if loss in updated:
        raise refusal(flat.program, flat.made_by[loss], "the loss is computed from parameters' gradients")
    made_there = producers(server_ops)
    crossing = dict.fromkeys(
        name for op in server_ops for name in op.reads if name not in made_there and not flat.vars[name].persistable
    )
    gradients = [name for name in gradients if name in crossing]
    if not gradients:
        raise ValueError("the Program trains nothing: call an optimizer's minimize(loss) first")
    others = [name for name in crossing if name not in raw]

    # What the servers compute for themselves is of no use here.
    used, finals = set(needed(trainer_ops, others, lambda op: op.role is not Role.OPTIMIZE)), {*trainers_state.values()}
    trainer_ops = [op for op in trainer_ops if op in used or not finals.isdisjoint(op.writes)]
    if joined:
        trainer_ops = [with_peers(flat, op) for op in trainer_ops]
    if joined and not reduction:
        side = join(flat, trainer_ops, loss, gradients, [*others, *trainers_state.values()])
    else:
        side = unjoined(flat, trainer_ops)
    examples = count_examples(flat, side.ops)
    if reduction:
        side.merge, side.weight = Merge(reduction), examples

    pushed, made_here = dict.fromkeys(gradients, side.merge), producers(side.ops)
    for name in gradients:
        if flat.vars[name].type.kind is Kind.ROWS:  # each row is to travel once
            b = flat.builder(side.ops, made_here[name])
            b.append("merge_selected_rows", {"X": name}, {"Out": name}, {})
    for name in others:
        if joined and name in side.own:
            reader = next(op for op in server_ops if name in op.reads)
            raise refusal(flat.program, reader, f"the servers run it, but each trainer has another value of {name}")
        pushed[name] = Merge.SAME
    for name, final in trainers_state.items():
        pushed |= _push_changes(flat, side, server_ops, made_here[final], name, final, joined)

    # A server writes its state in place, under the state's own names.
    names = {final: name for name, final in flat.finals.items() if name not in trainers_state}
    server_ops = [op.renamed(lambda v: names.get(v, v), lambda v: names.get(v, v)) for op in server_ops]
    read = uses(flat.program, side.ops)
    held = [name for name in _state_read(flat, side.ops) if name != PEERS]
    sparse = [name for name in held if any(is_sparse_lookup(*use) for use in read[name])]
    by_row = cut_by_row(flat.program, server_ops, sparse)
    tables = [name for name in sparse if name in by_row and all(is_sparse_lookup(*use) for use in read[name])]
    return Split(
        trainer=flat.with_ops(side.ops),
        server=flat.with_ops(server_ops),
        pushed=pushed,
        loss=loss,
        loss_merge=side.merge,
        weight=side.weight,
        examples=examples,
        state={name: flat.vars[name] for name in [*held, *_state_read(flat, server_ops), *flat.finals]},
        changing=frozenset(flat.finals),
        served=tuple(name for name in held if name not in tables),
        tables=tuple(tables),
        by_row=by_row,
    )


def count_examples(flat: Flat, ops: list[OpDesc], among: list[OpDesc] | None = None) -> str:
    """Append to `ops` the counting of a batch's examples, in the feeds that they (or those `among` them) read."""
    read = {name for op in among or ops for name in op.reads}
    feeds = [var for var in batch_feeds(flat) if var.name in read] or batch_feeds(flat)
    if not feeds:
        raise ValueError("the Program has no data variable, so there is nothing for trainers to share")
    # A feed may have several rows for each example, so the one with the fewest counts.
    b, feeds = flat.builder(ops), [var for var in feeds if var.type.shape[0] is None] or feeds[:1]
    turned = [
        b.emit("transpose", var, axis=[axis, *(at for at in range(var.type.rank) if at != axis)]) if axis else var
        for var, axis in zip(feeds, example_axes(flat, feeds), strict=True)
    ]
    return b.emit("count", turned, examples=True).name


def _state_read(flat: Flat, ops: Iterable[OpDesc]) -> list[str]:
    return list(dict.fromkeys(name for op in ops for name in op.reads if flat.vars[name].persistable))


def _server_ops(flat: Flat, trainer_ops: list[OpDesc], gradients: list[str]) -> tuple[list[OpDesc], dict[str, str]]:
    """The servers' operators, and the final values of the state that only trainers can compute."""

    def needs_trainer(op: OpDesc) -> bool:
        return is_random(flat, op) or has_effects(flat.program, op) or not is_cuttable(flat.program, op)

    # What depends on no batch, such as a schedule, can run on either side.
    bound = downstream(trainer_ops, [*gradients, *(var.name for var in flat.feeds)], needs_trainer)
    theirs = {op for op in trainer_ops if needs_trainer(op) or not bound.isdisjoint(op.writes)}
    finals = [final for final in flat.finals.values() if final not in bound]
    ops = flat.live([op for op in flat.ops if op not in theirs], finals)
    for op in ops:
        if is_random(flat, op) or not is_cuttable(flat.program, op):
            problem = "it comes after the parameters' gradients, where each server has only a part of each tensor"
            raise refusal(flat.program, op, problem)
    return ops, {name: final for name, final in flat.finals.items() if final in bound}


def _push_changes(
    flat: Flat, side: Joined, server_ops: list[OpDesc], writer: OpDesc, name: str, final: str, joined: bool
) -> dict[str, Merge]:
    """Have trainers push the change that `writer` makes to some state, and servers add it."""
    type = flat.vars[name].type
    declared = declared_merge(flat.program, writer, final)
    if type.kind is not Kind.TENSOR or type.dtype.kind == "b" or type.lod_level or not type.size:
        raise refusal(flat.program, writer, f"it writes {name}, and only numbers of a known shape can be merged")
    if joined and final in side.own and not declared:
        raise refusal(
            flat.program, writer, f"it gives {name} another value on each trainer, and nothing says how they merge"
        )
    b = flat.builder(side.ops, writer)
    change, changes = b.emit("elementwise_sub", final, name).name, {}
    if definition(writer.type).ages:
        ageing = _ageing(b, writer, final)
        change, changes = b.emit("elementwise_sub", change, ageing).name, {ageing: Merge.SAME}
    changes[change] = declared or Merge.SAME
    for part in changes:
        flat.builder(server_ops, writer).append("elementwise_add", {"X": name, "Y": part}, {"Out": name}, {})
    return changes


def _ageing(b: Builder, op: OpDesc, value: str) -> str:
    """The change that `op` would make to its output `value` if the batch were empty."""
    (slot,) = (slot for slot, names in op.outputs.items() if value in names)
    nothing = {
        batch: b.emit("slice", op.inputs[batch], axes=[0], starts=[0], ends=[0]) for batch in definition(op.type).ages
    }
    alone = {slot: names for slot, names in op.inputs.items() if PEERS not in names}
    aged = b.append(op.type, {**alone, **nothing}, {}, op.attrs).outputs[slot]
    return b.emit("elementwise_sub", aged, op.inputs[slot.removesuffix("Out")]).name
