"""Compiles a block, once, to a straight-line Python function that calls its kernels."""

import functools
import keyword
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from psfluid.ir.devices import HOST, devices_of
from psfluid.ir.program import BlockDesc, BlockRef, OpDesc, ProgramDesc
from psfluid.ir.tensors import Array
from psfluid.ir.types import Kind, VarType
from psfluid.kernels.device import on_host, select
from psfluid.ops import values
from psfluid.ops.definition import Op, Slot, instantiate
from psfluid.passes.fusion import Fusion
from psfluid.passes.lookups import merged_lookups
from psfluid.passes.lower import base_name, lower
from psfluid.passes.placement import Placement
from psfluid.passes.prune import has_effects, needed, needed_of_body
from psfluid.passes.types import Typed, output_types
from psfluid.runtime.generated import Function
from psfluid.runtime.lifetimes import Lifetimes
from psfluid.runtime.memory import keep_freed_memory
from psfluid.runtime.place import Place

Watch = Callable[[OpDesc, Callable[..., Any]], Callable[..., Any]]
"""Wraps each operator's kernel, to check it or to time it."""


@dataclass(frozen=True)
class Compiler:
    """Compiles the blocks of one Program for one place."""

    program: ProgramDesc
    place: Place
    watch: Watch | None = None
    rooms: Mapping[str, Array] = field(default_factory=dict)  # host arrays for some of the main block's values

    @functools.cached_property
    def places(self) -> dict[str, Place]:
        """The place that each of the Program's devices stands for, and the host, and "" for this one."""
        return {name: self.place.named(name) for name in ("", HOST, *sorted(devices_of(self.program)))}

    @functools.cached_property
    def likes(self) -> dict[str, Array]:
        """An array on each of those places, by its own name. One that does not exist fails here."""
        return {place.name: place.like for place in self.places.values()}

    def function(
        self,
        block: BlockDesc,
        arguments: Mapping[str, VarType],
        results: Sequence[str],
        ops: Sequence[OpDesc] | None = None,
        donated: Collection[str] = (),
        homes: Mapping[str, str] | None = None,
    ) -> Function:
        """`f(keys, *arguments)`, which runs `ops` (by default the block's) and returns the last values of `results`.

        It may overwrite the arguments in `donated`. The main block's results share memory with nothing else.
        `homes` names the place of each argument that is known to be on one.
        """
        keep_freed_memory()
        lowered = lower(block.ops if ops is None else ops, arguments)
        returned = [lowered.read(name) for name in results]
        live = needed(lowered.ops, returned, functools.partial(has_effects, self.program))
        if missing := (lowered.inputs.keys() - arguments.keys()) & {*returned, *(n for op in live for n in op.reads)}:
            raise ValueError(f"block {block.idx} reads {', '.join(sorted(missing))} before anything writes it")
        live = live if self.watch else merged_lookups(live)
        if len(self.likes) > 1:
            placement = Placement(self.program, {name: place.name for name, place in self.places.items()})
            live = placement.placed(block, live, homes or {}, lowered.write)
            if not self.watch:  # which is to see each operator by itself
                unfused = functools.partial(self._written, block)
                live = Fusion(self.program, block, arguments, live, returned, self.likes, unfused).fused()
        return self._written(block, arguments, live, returned, donated)

    def _written(
        self,
        block: BlockDesc,
        arguments: Mapping[str, VarType],
        live: Sequence[OpDesc],
        returned: list[str],
        donated: Collection[str] = (),
    ) -> Function:
        writer = _Writer(self, block, arguments, Lifetimes(self.program, live, returned, donated))
        for index, op in enumerate(live):
            writer.call(op, index)
        return writer.finish(returned)


class _Writer:
    """Writes one function, following the type of each value so that only those that need it are converted."""

    def __init__(self, compiler: Compiler, block: BlockDesc, arguments: Mapping[str, VarType], lifetimes: Lifetimes):
        self.compiler, self.block, self.lifetimes = compiler, block, lifetimes
        self.types = dict(arguments)
        # Values that may be something other than a bare array. A sub-block cannot know what it will be given.
        self.boxed = {name for name, type in arguments.items() if block.idx or _is_boxed(type)}
        self.namespace: dict[str, Any] = {
            "plain": values.plain,
            "sequence": values.sequence,
            "with_lod_of": values.with_lod_of,
            "copied": values.copied,
            **{_like(device): like for device, like in compiler.likes.items()},
        }
        self.taken = {"keys", "_", *self.namespace, *keyword.kwlist}
        self.locals: dict[str, str] = {}
        self.lines: list[tuple[str, OpDesc | None]] = []
        self.header = f"def block_{block.idx}({', '.join(['keys', *map(self.local, arguments)])}):"

    def identifier(self, wish: str) -> str:
        name = re.sub(r"\W|^(?=\d)", "_", wish, flags=re.ASCII)
        while name in self.taken:
            name += f"_{len(self.taken)}"
        self.taken.add(name)
        return name

    def local(self, value: str) -> str:
        if value not in self.locals:
            self.locals[value] = self.identifier(value)
        return self.locals[value]

    def declared(self, value: str) -> Any:
        return self.compiler.program.var(self.block, base_name(value))

    def device(self, op: OpDesc) -> str:
        return op.device if len(self.compiler.likes) > 1 else HOST

    def call(self, op: OpDesc, index: int) -> None:
        instance = instantiate(op.type, op.attrs)
        written, body = output_types(self.compiler.program, self.block, op, self.types.__getitem__)
        self.types.update(written)
        arguments = [self.argument(op, index, instance, slot) for slot in instance.inputs]
        arguments += self.extras(op, index, instance)
        kernel = self.identifier(f"{op.type}_{index}")
        self.namespace[kernel] = self.kernel(op, instance, body)
        targets = ", ".join(self.target(op, slot) for slot in instance.outputs)
        self.lines.append((f"{targets + ' = ' if targets else ''}{kernel}({', '.join(arguments)})", op))
        self.pass_on_lod(op, instance)
        if dying := self.lifetimes.dying(op, index):
            self.lines.append((f"del {', '.join(map(self.local, dying))}", None))

    def target(self, op: OpDesc, slot: Slot) -> str:
        names = ", ".join(map(self.local, op.outputs.get(slot.name, ())))
        return f"[{names}]" if slot.many and names else names or "_"

    def argument(self, op: OpDesc, index: int, instance: Op, slot: Slot) -> str:
        def converted(name: str) -> str:
            text = self.local(name)
            if slot.name in instance.consumes and not self.lifetimes.may_overwrite(name, op, index):
                text = f"copied({text})"
            if slot.name in instance.sequences:
                return f"sequence({text})"
            return f"plain({text})" if name in self.boxed and slot.name not in instance.raw else text

        items = ", ".join(map(converted, op.inputs.get(slot.name, ())))
        return f"[{items}]" if slot.many else items or "None"

    def extras(self, op: OpDesc, index: int, instance: Op) -> list[str]:
        extras = []
        if "like" in instance.extras:
            extras.append(f"like={_like(self.device(op))}")
        if "key" in instance.extras:
            output = self.declared(op.writes[0])
            method = "initial" if output.persistable and not instance.differentiable else "next"
            extras.append(f"key=keys.{method}({output.name!r}, {int(op.attrs.get('seed') or 0)})")
        if "needs" in instance.extras:
            needs = (not self.lifetimes.used.isdisjoint(op.outputs.get(slot.name, ())) for slot in instance.outputs)
            extras.append(f"needs={tuple(needs)}")
        if "rooms" in instance.extras and not self.block.idx and self.device(op) == HOST:
            rooms = tuple(self.compiler.rooms.get(op.outputs.get(slot.name, ("",))[0]) for slot in instance.outputs)
            if any(room is not None for room in rooms):
                self.namespace[name := self.identifier(f"rooms_{index}")] = rooms
                extras.append(f"rooms={name}")
        if "into" in instance.extras:
            first = op.inputs[instance.inputs[0].name][0]
            if self.types[first].kind is Kind.TENSOR and self.lifetimes.may_overwrite(first, op, index):
                extras.append(
                    f"into=plain({self.local(first)})" if first in self.boxed else f"into={self.local(first)}"
                )
        return ["keys=keys", *extras] if op.blocks else extras

    def pass_on_lod(self, op: OpDesc, instance: Op) -> None:
        first = op.inputs.get(instance.inputs[0].name, ("",))[0] if instance.inputs else ""
        for name in op.writes:
            if self.types[name].lod_level and first in self.boxed and not instance.sequences and not op.blocks:
                self.lines.append((f"{self.local(name)} = with_lod_of({self.local(first)}, {self.local(name)})", op))
            if (
                _is_boxed(self.types[name])
                or instance.sequences
                or (instance.raw and not self.boxed.isdisjoint(op.reads))
            ):
                self.boxed.add(name)
        if op.blocks:
            self.boxed.update(op.writes)

    def kernel(self, op: OpDesc, instance: Op, body: Typed | None) -> Callable[..., Any]:
        kernel = self.with_blocks(op, instance, body) if op.blocks else instance.kernel
        if not on_host(like := self.compiler.likes[self.device(op)]):
            kernel = _on_device(kernel, like)
        return self.compiler.watch(op, kernel) if self.compiler.watch else kernel

    def with_blocks(self, op: OpDesc, instance: Op, body: Typed | None) -> Callable[..., Any]:
        """A kernel that sees each of its sub-blocks as a function."""
        bodies = {name: self.sub_block(op, ref, body) for name, ref in op.attrs.items() if isinstance(ref, BlockRef)}

        def kernel(*arguments: Any, keys: Any, **extras: Any) -> Any:
            bound = object.__new__(type(instance))
            vars(bound).update(vars(instance), **{name: functools.partial(f, keys) for name, f in bodies.items()})
            return bound.kernel(*arguments, **extras)

        return kernel

    def sub_block(self, op: OpDesc, ref: BlockRef, body: Typed | None) -> Function:
        program = self.compiler.program
        block = program.blocks[ref.idx]
        if body is None:
            declared = {name: program.var(block, name).type for name in block.arguments}
            return self.compiler.function(block, declared, block.results)
        ops, results = needed_of_body(program, op, self.lifetimes.used)
        return self.compiler.function(block, {name: body.types[name] for name in block.arguments}, results, ops)

    def finish(self, results: list[str]) -> Function:
        def result(name: str) -> str:
            return (
                self.local(name) if self.block.idx or self.lifetimes.give_away(name) else f"copied({self.local(name)})"
            )

        self.lines.append((f"return [{', '.join(map(result, results))}]", None))
        return Function(self.header, self.lines, self.namespace, self.locals)


def _is_boxed(type: VarType) -> bool:
    return type.lod_level > 0 or type.kind is not Kind.TENSOR


def _like(device: str) -> str:
    return "like" if device == HOST else device.replace(":", "_")


def _on_device(kernel: Callable[..., Any], like: Array) -> Callable[..., Any]:
    def on_device(*arguments: Any, **extras: Any) -> Any:
        select(like)
        return kernel(*arguments, **extras)

    return on_device
