"""Reverse-mode differentiation: one walk that asks each operator to emit its own gradient.

The gradient of a loop or a branch is another walk, over its body. That makes a new sub-block, which runs once for each
step, and the body gains as results the values that it reads.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from psfluid.ir.program import BlockDesc, BlockRef, OpDesc, ProgramDesc, Role, VarDesc
from psfluid.ir.types import Kind, fits
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import definition, instantiate, pack, unpack
from psfluid.passes.dependence import Dependence, through, union
from psfluid.passes.lower import SEPARATOR, base_name
from psfluid.passes.prune import needed
from psfluid.passes.types import Typed, passed, typed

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
    forward = typed(program, block, {})
    for name in (*sources, *targets, *filter(None, targets.values())):
        forward.types.setdefault(forward.lowered.read(name), program.var(block, name).type)
    walk = _Walk(program, forward, sources, Dependence(program, no_grad))
    for target, seed in targets.items():
        walk.seed(target, seed)
    walk.run()
    return walk.commit({name: var for name in sources if (var := walk.gradient(name))})


class _Walk:
    """Gradients are built in a scratch block, in terms of single-assignment values, and then moved to a real one."""

    def __init__(self, program: ProgramDesc, forward: Typed, sources: Sequence[str], dependence: Dependence) -> None:
        self.program, self.block, self.typed, self.forward = program, forward.block, forward, forward.lowered
        counter = itertools.count()
        self.scratch = BlockDesc(self.block.idx, self.block.idx)  # it sees the variables of the block
        self.b = Builder(program, self.scratch, lambda: f"grad.tmp_{next(counter)}", Role.BACKWARD)
        self.terms: dict[str, list[Var]] = defaultdict(list)
        self.totals: dict[str, Var] = {}
        self.dependence = dependence
        self.active = set(dependence.of_values(forward, sources))

    def value(self, name: str) -> Var:
        """The declaration of a single-assignment value."""
        if name not in self.scratch.vars:
            self.scratch.vars[name] = VarDesc(name, self.typed.types[name])
        return self.scratch.vars[name]

    def seed(self, target: str, seed: str | None) -> None:
        value = self.forward.read(target)
        maker = next((op for op in reversed(self.forward.ops) if value in op.writes), None)
        self.b.origin, self.b.device = (maker.origin, maker.device) if maker else (None, "")
        if value not in self.active:
            return
        var, given = self.value(value), self.value(self.forward.read(seed)) if seed else None
        if given and given.type.kind is var.type.kind is Kind.TENSOR:
            if not fits(given.type.shape, var.type.shape):
                raise ValueError(f"{target!r} is {var.type}, but its target gradient is {given.type}")
            given = self.b.emit("reshape_like", given, var)  # gradient kernels trust its size, and check no bounds
        self.terms[value].append(given or self.b.emit("fill_any_like", var, value=1.0))

    def gradient(self, name: str) -> Var | None:
        """The sum of what has flowed back to a value, or None if nothing has."""
        if name not in self.totals and (terms := self.terms.get(name)):
            add = "array_sum_grad" if terms[0].type.kind is Kind.ARRAY else "sum"
            if name in self.forward.inputs:  # such as a parameter, whose terms meet where it lives
                self.b.device = self.program.var(self.block, name).device
            self.totals[name] = terms[0] if len(terms) == 1 else self.b.emit(add, terms)
        return self.totals.get(name)

    def gradient_or_zeros(self, name: str) -> Var:
        value = self.value(name)
        if gradient := self.gradient(name):
            return gradient
        if value.type.kind is not Kind.ARRAY:
            return self.b.emit("zero_grad", value)
        empty = self.b.temporary(self.b.gradient_type(value.type))  # it needs no array to be kept for it
        self.b.append("create_array", {}, {"Out": empty}, {})
        return empty

    def run(self) -> None:
        """Pass the gradients of each operator's outputs on to its inputs, from the last to the first."""
        for op in reversed(self.forward.ops):
            wanted = self.active.intersection(through(op, op.inputs))
            if wanted and definition(op.type).differentiable and not self.terms.keys().isdisjoint(op.writes):
                self.b.origin, self.b.device = op.origin, op.device
                for name, gradient in self._through_body(op) if op in self.typed.bodies else self._through_rule(op):
                    if gradient and name in wanted:
                        self.terms[name].append(gradient)

    def _through_rule(self, op: OpDesc) -> Iterable[tuple[str, Var | None]]:
        instance = instantiate(op.type, op.attrs)
        d_outputs = pack(instance.outputs, op.outputs, self.gradient)
        for slot, group in zip(instance.outputs, d_outputs, strict=True):
            if slot.many:  # a list has no way to say which of its items are absent
                group[:] = map(self.gradient_or_zeros, op.outputs.get(slot.name, ()))
        inputs, outputs = pack(instance.inputs, op.inputs, self.value), pack(instance.outputs, op.outputs, self.value)
        for slot, gradients in unpack(instance.inputs, instance.grad(self.b, *inputs, *outputs, *d_outputs)):
            yield from zip(op.inputs.get(slot.name, ()), gradients, strict=False)

    def _through_body(self, op: OpDesc) -> Iterable[tuple[str, Var | None]]:
        body, given, outs = self.typed.bodies[op], passed(op), op.outputs["Out"]
        arguments, count = body.block.arguments, len(outs)
        carried, captured = self._differentiated(op)
        inner = _Walk(self.program, body, [arguments[i] for i in carried + captured], self.dependence)
        inner.b.origin, inner.b.device = op.origin, op.device
        seeds = [inner.b.temporary(self.b.gradient_type(self.value(outs[i]).type)) for i in carried]
        for i, seed in zip(carried, seeds, strict=True):
            inner.terms[body.results[i]].append(seed)
        inner.run()
        terms = {i: term for i in captured if (term := inner.gradient(arguments[i]))}
        results = [*(inner.gradient_or_zeros(arguments[i]) for i in carried), *terms.values()]
        reverse, shared, saved = inner.as_sub_block(seeds, results, [arguments[i] for i in terms], count)
        inputs = {
            "StepScopes": self.value(op.outputs["StepScopes"][0]),
            "DOut": [self.gradient_or_zeros(outs[i]) for i in carried],
            "X": [self.value(given[arguments.index(name)]) for name in shared],
        }
        d_init = [self.b.temporary(self.b.gradient_type(self.value(given[i]).type)) for i in carried]
        d_x = [
            self.b.temporary(replace(self.value(given[i]).type, lod_level=0, kind=terms[i].type.kind)) for i in terms
        ]
        sparse = [term.type.kind is Kind.ROWS for term in terms.values()]
        attrs = {"sub_block": BlockRef(reverse.idx), "saved": saved, "sparse": sparse}
        self.b.append("block_grad", inputs, {"DInit": d_init, "DX": d_x}, attrs)
        return zip((given[i] for i in (*carried, *terms)), d_init + d_x, strict=True)

    def _differentiated(self, op: OpDesc) -> tuple[list[int], list[int]]:
        """The positions of the carried and the other arguments of a body that lie between a source and a target."""
        masks, given = self.dependence.of_carried(self.typed, op), passed(op)
        active = union(1 << i for i, name in enumerate(given) if name in self.active)
        useful = union(masks[i] | 1 << i for i, name in enumerate(op.outputs["Out"]) if name in self.terms)
        carried = [i for i, mask in enumerate(masks) if useful >> i & 1 and mask & active]
        return carried, [i for i in range(len(masks), len(given)) if (useful & active) >> i & 1]

    def as_sub_block(
        self, seeds: list[Var], results: list[Var], sources: list[str], count: int
    ) -> tuple[BlockDesc, list[str], list[int]]:
        """Move the operators that `results` need to a new block, for a body that carries `count` values.

        It takes `seeds`, then some of the body's unchanging arguments, starting with `sources`, and then values that
        the body keeps for it. Returns it, those arguments, and the positions of those values in a step's scope.
        """
        ops = needed(self.scratch.ops, [var.name for var in results])
        names = {name: name for name in (*(seed.name for seed in seeds), *(n for op in ops for n in op.writes))}
        read = [*sources, *(name for op in ops for name in op.reads), *(var.name for var in results)]
        forward = [value for value in dict.fromkeys(read) if value not in names]
        names |= self._keep_overwritten(forward)
        shared = [value for value in forward if value in self.block.arguments[count:]]
        kept = [names[value] for value in forward if value not in shared]
        self.block.results += tuple(name for name in kept if name not in self.block.results[count:])
        block = self.program.add_block(self.block)
        block.vars = {name: VarDesc(name, self.value(value).type) for value, name in names.items()}
        block.ops = [op.renamed(names.__getitem__, names.__getitem__) for op in ops]
        block.arguments = (*(seed.name for seed in seeds), *shared, *kept)
        block.results = tuple(names[var.name] for var in results)
        return block, shared, [self.block.results[count:].index(name) for name in kept]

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
        names |= self._keep_overwritten(name for op in self.scratch.ops for name in op.reads if name not in names)
        self.block.ops += [op.renamed(names.__getitem__, names.__getitem__) for op in self.scratch.ops]
        self.program.revision += 1
        return {source: declared[source] for source in gradients}

    def _declare(self, wish: str, like: Var) -> str:
        candidates = itertools.chain([wish], (f"{wish}_{n}" for n in itertools.count()))
        name = next(name for name in candidates if not self.program.find_var(self.block, name))
        self.block.vars[name] = VarDesc(name, like.type)
        return name

    def _keep_overwritten(self, values: Iterable[str]) -> dict[str, str]:
        """The variable that holds each forward value at the end of the block. An overwritten one is saved first."""
        position = {name: i + 1 for i, op in enumerate(self.forward.ops) for name in op.writes}
        names, saves = {}, defaultdict(list)
        for value in dict.fromkeys(values):
            names[value] = variable = base_name(value)
            if self.forward.latest.get(variable, variable) != value:
                names[value] = self._declare(f"{variable}@SAVED", self.value(value))
                save = OpDesc("assign", {"X": (variable,)}, {"Out": (names[value],)}, role=Role.BACKWARD)
                saves[position.get(value, 0)].append(save)
        ops = saves[0]
        for i, op in enumerate(self.block.ops, 1):
            ops += [op, *(replace(save, origin=op.origin, device=op.device) for save in saves.get(i, ()))]
        self.block.ops = ops
        return names
