"""Which values depend differentiably on which, through loops and branches too."""

import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence

from psfluid.ir.program import OpDesc, ProgramDesc
from psfluid.ops.definition import definition
from psfluid.passes.lower import base_name
from psfluid.passes.types import Typed, passed, repeats

Mask = int
"""A set of positions in a list of sources, as bits."""


def union(masks: Iterable[Mask]) -> Mask:
    return functools.reduce(operator.or_, masks, 0)


def through(op: OpDesc, side: Mapping[str, tuple[str, ...]]) -> list[str]:
    """The variables on one side of `op` that gradients pass through."""
    blocked = definition(op.type).no_grad
    return [name for slot, names in side.items() if slot not in blocked for name in names]


def _chosen(masks: Sequence[Mask], choice: Mask) -> Mask:
    return union(mask for position, mask in enumerate(masks) if choice >> position & 1)


class Dependence:
    """Gradients pass through floats, except those in `no_grad` and the first value of a variable that stops them."""

    def __init__(self, program: ProgramDesc, no_grad: Collection[str]) -> None:
        self._program, self._no_grad = program, no_grad
        self._carried: dict[OpDesc, list[Mask]] = {}

    def of_values(self, block: Typed, sources: Sequence[str]) -> dict[str, Mask]:
        """The sources of each value that has any."""

        def passes(name: str) -> bool:
            # An argument is not a variable's first value: whether it passes was decided outside.
            first = name == base_name(name) and name not in block.block.arguments
            stopped = first and self._program.var(block.block, name).stop_gradient
            return block.types[name].is_float and not stopped and base_name(name) not in self._no_grad

        masks = {name: 1 << i for i, name in enumerate(sources) if name in block.types and passes(name)}
        for op in block.lowered.ops:
            reaching = union(masks.get(name, 0) for name in through(op, op.inputs))
            if reaching and definition(op.type).differentiable:
                found = dict.fromkeys(through(op, op.outputs), reaching)
                if op in block.bodies:
                    given = [masks.get(name, 0) for name in passed(op)]
                    for name, mask in zip(op.outputs.get("Out", ()), self.of_carried(block, op), strict=True):
                        found[name] = _chosen(given, mask)
                masks.update({n: mask | masks.get(n, 0) for n, mask in found.items() if mask and passes(n)})
        return masks

    def of_carried(self, block: Typed, op: OpDesc) -> list[Mask]:
        """For each value that a loop or branch carries, the arguments that its last value may depend on."""
        if op not in self._carried:
            body, kind, count = block.bodies[op], repeats(op), len(op.outputs.get("Out", ()))
            masks = self.of_values(body, body.block.arguments)
            ends = zip(body.results[:count], body.block.arguments, strict=False)
            found, fewer = [masks.get(last, 0) | masks.get(first, 0) for last, first in ends], None
            while kind and kind.loops and found != fewer:
                found, fewer = [mask | _chosen(found, mask) for mask in found], found
            self._carried[op] = found
        return self._carried[op]
