"""Reverse-mode differentiation: one walk that asks each operator to emit its own gradient."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from psfluid.ir.program import BlockDesc, OpDesc, ProgramDesc, Role, VarDesc
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import definition, instantiate, pack, unpack
from psfluid.passes.lower import SEPARATOR, base_name, lower
from psfluid.passes.prune import needed

SUFFIX = "@GRAD"


def append_gradients(
    program: ProgramDesc,
    block: BlockDesc,
    targets: Mapping[str, str | None],
    sources: Sequence[str],
    no_grad: Collection[str] = (),
) -> dict[str, str]:
    """Append to `block` the gradients of `targets`, each weighted by its own gradient or else by ones.

    Returns the name of the gradient of each source that the targets depend on. Where a variable is overwritten, its
    gradient and its `stop_gradient` are those of its first value.
    """
    walk = _Walk(program, block, sources, no_grad)
    for target, seed in targets.items():
        walk.seed(target, seed)
    for op in reversed(walk.forward.ops):
        walk.step(op)
    return walk.commit({name: var for name in sources if (var := walk.gradient(name))})


class _Walk:
    """Gradients are built in a scratch block, in terms of single-assignment values, and then moved to the real one."""

    def __init__(
        self, program: ProgramDesc, block: BlockDesc, sources: Sequence[str], no_grad: Collection[str]
    ) -> None:
        self.program, self.block = program, block
        self.forward = lower(block.ops)
        counter = itertools.count()
        self.scratch = BlockDesc(block.idx, block.idx)  # it sees the variables of `block`
        self.b = Builder(program, self.scratch, lambda: f"grad.tmp_{next(counter)}", Role.BACKWARD)
        self.terms: dict[str, list[Var]] = defaultdict(list)
        self.totals: dict[str, Var] = {}
        self.active = self._downstream(sources, no_grad)

    def value(self, name: str) -> Var:
        """The declaration of a single-assignment value."""
        if name != base_name(name) and name not in self.scratch.vars:
            self.scratch.vars[name] = VarDesc(name, self.b.var(base_name(name)).type)
        return self.b.var(name)

    def _downstream(self, sources: Sequence[str], no_grad: Collection[str]) -> set[str]:
        """The values that depend, differentiably, on a source."""

        def passes(name: str) -> bool:
            var = self.value(name)
            return var.type.is_float and not var.stop_gradient and base_name(name) not in no_grad

        active = set(filter(passes, sources))
        for op in self.forward.ops:
            if definition(op.type).differentiable and not active.isdisjoint(_through(op, op.inputs)):
                active.update(filter(passes, _through(op, op.outputs)))
        return active

    def seed(self, target: str, seed: str | None) -> None:
        value = self.forward.read(target)
        self.b.origin = next((op.origin for op in reversed(self.forward.ops) if value in op.writes), None)
        if value in self.active:
            given = self.value(self.forward.read(seed)) if seed else None
            self.terms[value].append(given or self.b.emit("fill_any_like", self.value(value), value=1.0))

    def gradient(self, name: str) -> Var | None:
        """The sum of what has flowed back to a value, or None if nothing has."""
        if name not in self.totals and (terms := self.terms.get(name)):
            self.totals[name] = terms[0] if len(terms) == 1 else self.b.emit("sum", terms)
        return self.totals.get(name)

    def step(self, op: OpDesc) -> None:
        """Pass the gradients of an operator's outputs on to its inputs."""
        wanted = self.active.intersection(_through(op, op.inputs))
        if not wanted or not definition(op.type).differentiable or self.terms.keys().isdisjoint(op.writes):
            return
        instance, self.b.origin = instantiate(op.type, op.attrs), op.origin
        d_outputs = pack(instance.outputs, op.outputs, self.gradient)
        for slot, group in zip(instance.outputs, d_outputs, strict=True):
            if slot.many:  # a list has no way to say which of its items are absent
                names = op.outputs.get(slot.name, ())
                group[:] = [d or self.b.emit("fill_any_like", self.value(y)) for d, y in zip(group, names, strict=True)]
        inputs, outputs = pack(instance.inputs, op.inputs, self.value), pack(instance.outputs, op.outputs, self.value)
        for slot, gradients in unpack(instance.inputs, instance.grad(self.b, *inputs, *outputs, *d_outputs)):
            for name, gradient in zip(op.inputs.get(slot.name, ()), gradients, strict=False):
                if gradient and name in wanted:
                    self.terms[name].append(gradient)

    def commit(self, gradients: Mapping[str, Var]) -> dict[str, str]:
        """Move the operators that `gradients` need to the real block. Returns the names of those gradients there."""
        self.scratch.ops = needed(self.scratch.ops, [var.name for var in gradients.values()])
        made = {name for op in self.scratch.ops for name in op.writes}
        names: dict[str, str] = {}  # from the scratch block's to the real one's
        declared = {}
        # Sources choose first, so that a parameter's gradient is the output of the operator that computes it.
        for value, total in {**gradients, **self.totals}.items():
            if total.name in made or value in gradients:
                declared[value] = self._declare(value.replace(SEPARATOR, "@") + SUFFIX, total)
                taken = total.name not in made or total.name in names
                names[(self.b.emit("assign", total) if taken else total).name] = declared[value]
        for value in (name for op in self.scratch.ops for name in op.writes if name not in names):
            names[value] = self._declare(value, self.scratch.vars[value])
        self._keep_overwritten(names)
        self.block.ops += [op.renamed(names.__getitem__, names.__getitem__) for op in self.scratch.ops]
        self.program.revision += 1
        return {source: declared[source] for source in gradients}

    def _declare(self, wish: str, like: Var) -> str:
        candidates = itertools.chain([wish], (f"{wish}_{n}" for n in itertools.count()))
        name = next(name for name in candidates if not self.program.find_var(self.block, name))
        self.block.vars[name] = VarDesc(name, like.type)
        return name

    def _keep_overwritten(self, names: dict[str, str]) -> None:
        """Name the forward values that the gradients read, saving each that is overwritten before they run."""
        position = {name: i + 1 for i, op in enumerate(self.forward.ops) for name in op.writes}
        saves = defaultdict(list)
        for value in dict.fromkeys(name for op in self.scratch.ops for name in op.reads if name not in names):
            names[value] = variable = base_name(value)
            if self.forward.latest.get(variable, variable) != value:
                names[value] = self._declare(f"{variable}@SAVED", self.value(value))
                save = OpDesc("assign", {"X": (variable,)}, {"Out": (names[value],)}, role=Role.BACKWARD)
                saves[position.get(value, 0)].append(save)
        ops = saves[0]
        for i, op in enumerate(self.block.ops, 1):
            ops += [op, *(replace(save, origin=op.origin) for save in saves.get(i, ()))]
        self.block.ops = ops


def _through(op: OpDesc, side: Mapping[str, tuple[str, ...]]) -> list[str]:
    """The variables on one side of `op` that gradients pass through."""
    blocked = definition(op.type).no_grad
    return [name for slot, names in side.items() if slot not in blocked for name in names]
