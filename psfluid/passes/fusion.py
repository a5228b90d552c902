"""Making one kernel of each chain of elementwise operators on a GPU.

An operator is elementwise if its own kernel can be traced, on the types that it has in this block.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfluid.ir.program import BlockDesc, OpDesc, ProgramDesc
from psfluid.ir.tensors import Array
from psfluid.ir.types import Kind, VarType
from psfluid.kernels import cuda
from psfluid.kernels.cuda_code import Untraceable, constant
from psfluid.kernels.cuda_fusion import Form, Kernel, traced
from psfluid.kernels.cuda_symbols import Symbol
from psfluid.ops.definition import definition, instantiate, pack, unpack
from psfluid.passes.types import output_types

Compile = Callable[[Mapping[str, VarType], Sequence[OpDesc], list[str]], Callable[..., list[Any]]]
"""Makes `f(keys, *arguments)` of arguments, placed operators and results."""

_LONGEST = 32  # operators in a chain, which is traced again as each one joins
_FEWEST_LAUNCHES = 2  # that a chain replaces: CuPy has a kernel for any one


@dataclass(frozen=True, eq=False)
class _Chain:
    ops: list[OpDesc]
    inputs: list[str]
    outputs: list[str]  # what other operators read, or the block returns
    kernel: Kernel

    @functools.cached_property
    def writes(self) -> set[str]:
        return {name for op in self.ops for name in op.writes}


class Fusion:
    """Fuses one block's placed, single-assignment `ops`. `likes` has an array on each device."""

    def __init__(
        self,
        program: ProgramDesc,
        block: BlockDesc,
        arguments: Mapping[str, VarType],
        ops: Sequence[OpDesc],
        results: Collection[str],
        likes: Mapping[str, Array],
        compile: Compile,
    ) -> None:
        self._ops, self._compile = ops, compile
        self._gpus = {device for device, like in likes.items() if cuda.holds(like)}
        self._types = dict(arguments)
        self._readers: dict[str, set[OpDesc | None]] = defaultdict(set, {name: {None} for name in results})
        for op in ops:
            self._types.update(output_types(program, block, op, self._types.__getitem__)[0])
            for name in op.reads:
                self._readers[name].add(op)

    def fused(self) -> list[OpDesc]:
        """The operators, with a `fused` one in place of each chain.

        A chain stays open, and lets other operators go before it, until one that cannot join it needs its results.
        """
        result: list[OpDesc] = []
        chains: list[_Chain] = []  # none reads what another writes
        for op in self._ops:
            kind = definition(op.type)
            feeding = [chain for chain in chains if not chain.writes.isdisjoint(op.reads)]
            related = [chain for chain in chains if chain in feeding or self._shares_an_input(chain, op)]
            longer = self._chain([*(member for chain in related for member in chain.ops), op]) if related else None
            # A chain that read a parameter after its update would cost a copy of the old value.
            ended = related if longer else chains if kind.consumes or kind.effects or op.blocks else feeding
            chains = [chain for chain in chains if chain not in ended]
            if not longer:
                result += [member for chain in ended for member in self._finished(chain)]
            if chain := longer or self._chain([op]):
                chains.append(chain)
            else:
                result.append(op)
        return result + [member for chain in chains for member in self._finished(chain)]

    def _shares_an_input(self, chain: _Chain, op: OpDesc) -> bool:
        """Whether `op` computes on as many elements as a tensor that `chain` reads too."""
        shapes = {self._types[name].shape for name in op.writes}
        shared = (name for name in op.reads if name in chain.inputs and self._types[name].shape in shapes)
        return not definition(op.type).aliases and any(shared)

    def _chain(self, ops: list[OpDesc]) -> _Chain | None:
        """`ops` as one kernel, if they can be."""
        if len(ops) > _LONGEST or not all(op.device == ops[0].device for op in ops) or not self._may_trace(ops[-1]):
            return None
        written = [name for op in ops for name in op.writes]
        inputs = list({name: None for op in ops for name in op.reads if name not in written})
        outputs = [name for name in written if not self._readers[name].issubset(ops)]

        def function(*symbols: Symbol) -> list[Symbol]:
            values = dict(zip(inputs, symbols, strict=True))
            for op in ops:
                self._trace(op, values)
            return [values[name] for name in outputs]

        declared = tuple(Form(self._types[name].shape, self._types[name].dtype) for name in inputs)
        for forms in dict.fromkeys([declared, _pinned(declared)]):
            if kernel := traced(function, forms):
                return _Chain(ops, inputs, outputs, kernel)
        return None

    def _may_trace(self, op: OpDesc) -> bool:
        """Whether `op` is a function of the elements of dense arrays that are on its GPU, and of nothing else."""
        kind = instantiate(op.type, op.attrs)
        return (
            op.device in self._gpus
            and kind.traceable
            and not (op.blocks or kind.effects or kind.consumes or kind.sequences or kind.relays)
            and op.inputs.keys().isdisjoint([*kind.host_inputs, *kind.measures, *(() if kind.pointwise else kind.raw)])
            and "key" not in kind.extras
            and all(self._types[name].kind is Kind.TENSOR for name in op.reads + op.writes)
        )

    def _trace(self, op: OpDesc, values: dict[str, Symbol]) -> None:
        kind = instantiate(op.type, op.attrs)
        needs = tuple(any(self._readers[name] for name in op.outputs.get(slot.name, ())) for slot in kind.outputs)
        extras = {"like": Symbol(constant(0, np.dtype(bool)), shared=True), "needs": needs, "into": None}
        asked = {name: extra for name, extra in extras.items() if name in kind.extras}
        returned = kind.kernel(*pack(kind.inputs, op.inputs, values.__getitem__), **asked)
        for slot, symbols in unpack(kind.outputs, returned):
            for name, symbol in zip(op.outputs.get(slot.name, ()), symbols, strict=False):
                if self._readers[name]:
                    values[name] = Symbol(symbol.value, shared=True)
                    if (source := self._lod_source(op, name)) and values[source].shape[0] != symbol.shape[0]:
                        raise Untraceable("it changes the rows of sequences")

    def _lod_source(self, op: OpDesc, output: str) -> str | None:
        """The input whose LoD an output keeps."""
        slots = definition(op.type).inputs
        return op.inputs.get(slots[0].name, [None])[0] if slots and self._types[output].lod_level else None

    def _finished(self, chain: _Chain) -> list[OpDesc]:
        """What runs in place of `chain`."""
        first, last = chain.ops[0], chain.ops[-1]
        if chain.kernel.replaces < _FEWEST_LAUNCHES:
            return chain.ops
        # A view costs nothing by itself, but as a kernel's result it would be written out.
        if first is not last and definition(last.type).aliases and (shorter := self._chain(chain.ops[:-1])):
            return [*self._finished(shorter), last]
        sources: dict[str | None, int | None] = {name: k for k, name in enumerate(chain.inputs)}
        for op in chain.ops:
            sources.update({name: sources.get(self._lod_source(op, name)) for name in op.writes})
        arguments = {name: self._types[name] for name in chain.inputs}
        compiled = functools.cache(functools.partial(self._compile, arguments, chain.ops, chain.outputs))
        attrs = {
            "together": chain.kernel,
            "one_by_one": lambda *arrays: compiled()(None, *arrays),
            "types": [self._types[name] for name in chain.outputs],
            "lod_sources": [sources[name] for name in chain.outputs],
        }
        slots = {"X": tuple(chain.inputs)} if chain.inputs else {}, {"Out": tuple(chain.outputs)}
        return [OpDesc("fused", *slots, attrs, first.role, first.origin, first.device)]


def _pinned(forms: Sequence[Form]) -> tuple[Form, ...]:
    """`forms`, in which an open number of rows is taken from another input whose shape ends in the same way."""
    ends = [form.shape[axis:] for form in forms for axis in range(len(form.shape))]
    known = {(None, *end[1:]): end for end in ends if end[0] not in (None, 1)}
    return tuple(Form(known.get(form.shape, form.shape), form.dtype) for form in forms)
