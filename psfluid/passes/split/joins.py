"""Making each trainer compute its part of what one process would compute on the joined batch.

Wherever a sum or mean does away with the batch, the trainers join their results, and from there on they all hold the
same values. Each then scales the gradient that flows back into its own batch by its share, so that the plain mean of
their gradients is the joined batch's, whatever is made of the joined values.

A loss that is just one such sum or mean needs no exchange: the servers weight the gradients instead.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from psfluid.ir.program import OpDesc, Role, VarDesc
from psfluid.ir.types import FLOAT64, Kind, VarType
from psfluid.ops.definition import definition, instantiate
from psfluid.passes.prune import needed
from psfluid.passes.split.batch import batch_feeds, mean_weight, removes_batch, unfinished
from psfluid.passes.split.doubts import require_clear_batch
from psfluid.passes.split.flat import Flat, downstream, producers
from psfluid.passes.split.plan import PEERS, Merge, declared_merge, refusal

_REMEDY = 'write the loss with sums and means over the batch, or pass reduction="mean" or "sum" to say how it merges'
_PEERS = VarDesc(PEERS, VarType((1,), FLOAT64, kind=Kind.OPAQUE), persistable=True)


@dataclass
class Joined:
    """A trainer's operators, and how the gradients that they compute merge."""

    ops: list[OpDesc]
    own: set[str]  # the values that differ from trainer to trainer
    merge: Merge = Merge.MEAN
    weight: str = ""


def is_random(flat: Flat, op: OpDesc) -> bool:
    return any("key" in definition(inner.type).extras for inner in flat.program.walk(op))


def unjoined(flat: Flat, ops: list[OpDesc]) -> Joined:
    """Each trainer by itself."""
    return Joined(ops, downstream(ops, [var.name for var in batch_feeds(flat)], lambda op: is_random(flat, op)))


def with_peers(flat: Flat, op: OpDesc) -> OpDesc:
    """`op`, able to reach the other trainers if its totals of a batch are not the sum of those of the parts."""
    for inner in flat.program.walk(op):
        if inner.role is Role.FORWARD and getattr(instantiate(inner.type, inner.attrs), "needs_peers", False):
            if inner is not op:
                problem = (
                    f"{inner.type} must see all trainers' batches, so it cannot be in a loop or a branch: move it out"
                )
                raise refusal(flat.program, op, problem)
            flat.vars[PEERS] = replace(_PEERS)
            return replace(op, inputs={**op.inputs, "Peers": (PEERS,)})
    return op


def join(flat: Flat, ops: list[OpDesc], loss: str, gradients: Collection[str], state: Collection[str]) -> Joined:
    """`ops`, changed so that the loss, the merged gradients and the values in `state` are the joined batch's."""
    joiner = _Joiner(flat, ops)
    relevant = set(needed(ops, [loss, *gradients, *state]))
    for_loss = needed(ops, [loss, *gradients])
    require_clear_batch(flat, for_loss)
    direct, in_loss = joiner.only_total(for_loss, relevant, loss, gradients), set(for_loss)
    for op in ops:
        if op is direct:
            joiner.leave_to_servers(op)
        elif op in relevant:
            joiner.add(op, op in in_loss)
        else:
            joiner.keep(op)
    apart = downstream((op for op in joiner.result.ops if op.type != "join"), (var.name for var in batch_feeds(flat)))
    if loss in apart and not direct:
        raise refusal(
            flat.program, joiner.made_by[loss], f"the trainers' losses do not add up to one. To mend it, {_REMEDY}"
        )
    return joiner.result


class _Joiner:
    def __init__(self, flat: Flat, ops: list[OpDesc]) -> None:
        self.flat, self.made_by = flat, producers(ops)
        self.result = Joined([], {var.name for var in batch_feeds(flat)})
        self.from_batch = unjoined(flat, ops).own
        self.collapsed: dict[str, OpDesc] = {}  # values that sum up one trainer's batch in some other way
        self.is_single = any(var.type.shape[:1] == (1,) for var in batch_feeds(flat))  # so one number may be a batch
        self.shares: dict[tuple, str] = {}
        flat.vars[PEERS] = replace(_PEERS)

    def type(self, name: str) -> VarType:
        return self.flat.vars[name].type

    def only_total(
        self, for_loss: list[OpDesc], relevant: set[OpDesc], loss: str, gradients: Collection[str]
    ) -> OpDesc | None:
        """The operator that computes the loss, if it is the one total that the gradients come from."""
        totals = [op for op in for_loss if removes_batch(self.flat, op, self.from_batch)]
        if [op.writes for op in totals] != [[loss]]:
            return None
        readers = [op for op in relevant if loss in op.reads]
        seeds_only = all(op.role is Role.BACKWARD and not definition(op.type).differentiable for op in readers)
        return totals[0] if seeds_only and downstream(for_loss, [loss]).issuperset(gradients) else None

    def leave_to_servers(self, op: OpDesc) -> None:
        self.check(op)
        self.keep(op)
        self.result.weight = mean_weight(self.flat, self.flat.builder(self.result.ops, op), op)
        self.result.merge = Merge.MEAN if self.result.weight else Merge.SUM

    def keep(self, op: OpDesc) -> None:
        self.result.ops.append(op)
        if not self.result.own.isdisjoint(op.reads) or is_random(self.flat, op):
            self.result.own.update(op.writes)

    def add(self, op: OpDesc, for_loss: bool) -> None:
        if for_loss and op.role is Role.FORWARD:
            self.check(op)
        if removes_batch(self.flat, op, self.result.own):
            self.join_total(op)
        elif share := op.type.endswith("_grad") and self.shares.get(self.identity(op)):
            self.keep(self.with_share(op, share))
        else:
            self.keep(op)
            self.note_collapse(op)

    def identity(self, op: OpDesc) -> tuple:
        """What a total and its gradient have in common."""
        x = op.inputs.get("X", ("",))[0]
        while x in self.made_by and self.made_by[x].type == "assign":
            x = self.made_by[x].reads[0]
        return op.type.removesuffix("_grad"), x, repr(op.attrs)

    def join_total(self, op: OpDesc) -> None:
        b, (out,) = self.flat.builder(self.result.ops, op), op.writes
        local = b.temporary(self.type(out))
        self.result.ops.append(op.renamed(str, lambda _: local.name))
        weight = mean_weight(self.flat, b, op)
        made = b.append(
            "join", {"X": local, "Weight": weight or None, "Peers": PEERS}, {"Out": out}, {"mean": bool(weight)}
        )
        self.shares[self.identity(op)] = made.outputs["Share"][0]

    def with_share(self, op: OpDesc, share: str) -> OpDesc:
        b, (d_out,) = self.flat.builder(self.result.ops, op), op.inputs["DOut"]
        common = b.emit("join", d_out, None, PEERS, mean=True)[0] if d_out in self.result.own else d_out
        scaled = b.emit("elementwise_mul", common, share).name
        self.result.own.add(scaled)
        return replace(op, inputs={**op.inputs, "DOut": (scaled,)})

    def note_collapse(self, op: OpDesc) -> None:
        rows = any(name in self.result.own and self.may_hold_batch(name) for name in op.reads)
        cause = op if rows else next((self.collapsed[name] for name in op.reads if name in self.collapsed), None)
        for name in op.writes:
            summary = self.type(name).kind is Kind.TENSOR and not self.may_hold_batch(name)
            if cause and summary and not declared_merge(self.flat.program, op, name):
                self.collapsed[name] = cause

    def may_hold_batch(self, name: str) -> bool:
        size = self.type(name).size
        return size is None or (self.flat.has_fixed_size and (size > 1 or self.is_single))

    def check(self, op: OpDesc) -> None:
        """Refuse a forward operator that would not see what it sees in one process."""
        for name in op.reads:
            source = self.made_by.get(name)
            if source and source.role is Role.BACKWARD:
                raise refusal(
                    self.flat.program, op, f"it reads the gradient of one trainer's batch. To mend it, {_REMEDY}"
                )
            culprit = self.collapsed.get(name)
            if name in self.result.own and not removes_batch(self.flat, op, self.result.own):
                culprit = culprit or unfinished(self.flat, name)
            if culprit and self.type(name).is_float:
                problem = f"it sums up each trainer's batch, in a way that does not merge. To mend it, {_REMEDY}"
                raise refusal(self.flat.program, culprit, problem)
