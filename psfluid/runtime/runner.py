"""Running a Program's main block as a function from (feeds, state) to (fetches, new state)."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from psfluid.ir.devices import HOST
from psfluid.ir.program import ProgramDesc, Role, VarDesc
from psfluid.ir.tensors import LoDTensor
from psfluid.ir.types import Kind, VarType, fits
from psfluid.ops.values import moved, type_of
from psfluid.passes.lower import lower
from psfluid.passes.prune import has_effects, needed
from psfluid.runtime.compiler import Compiler, Watch
from psfluid.runtime.feeds import as_value, feed_type
from psfluid.runtime.generated import Function
from psfluid.runtime.keys import Keys
from psfluid.runtime.place import Place
from psfluid.runtime.scope import Scope

_REMEMBERED = 1024  # signatures of feeds and state that have passed their checks


@dataclass(frozen=True)
class _Listing(Compiler):
    """A Compiler that keeps the source of each function that it makes."""

    sources: list[str] = field(default_factory=list)

    def function(self, *arguments: Any, **options: Any) -> Function:
        made = super().function(*arguments, **options)
        self.sources.append(made.source)
        return made


class Runner:
    """One Program, with one set of feeds and fetches. It compiles on first use, and again for feeds of another type.

    With `prune`, only what the fetches and the optimizer need is run, and only what that reads must be fed.
    A fetch that has an array in `rooms` may come in that array, and then lasts only until the next run.
    """

    def __init__(
        self,
        program: ProgramDesc,
        feeds: Sequence[str],
        fetches: Sequence[str],
        place: Place,
        prune: bool = False,
        watch: Watch | None = None,
        rooms: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        block = program.main
        self._compiler = Compiler(program, place, watch, rooms or {})
        self._on_host = len(self._compiler.likes) == 1
        if unknown := [name for name in feeds if name not in block.vars]:
            warnings.warn(f"the Program has no variable for the feed {', '.join(unknown)}", stacklevel=3)
        self._feeds = [block.vars[name] for name in feeds if name in block.vars]
        self._fetches = [program.var(block, name).name for name in fetches]
        self._ops = needed(block.ops, fetches, lambda op: op.role is Role.OPTIMIZE) if prune else list(block.ops)
        lowered = lower(self._ops)
        for name in fetches:
            lowered.read(name)
        unfed = [program.var(block, name) for name in lowered.inputs if name not in feeds]
        if missing := [var.name for var in unfed if not var.persistable]:
            raise ValueError(f"the Program reads {', '.join(map(repr, missing))}, which was not fed")
        self.writes = [name for name in lowered.latest if lowered.is_written(name) and block.vars[name].persistable]
        live = lower(needed(self._ops, [*self.writes, *fetches], lambda op: has_effects(program, op)))
        self._state = [
            var for var in unfed if var.name in live.inputs or (var.name not in live.latest and var.name in fetches)
        ]
        self._state_names = [var.name for var in self._state]
        self._any_rows = [var.type.shape[:1] == (None,) for var in self._feeds] + [False] * len(self._state)
        self._homes = {var.name: self._compiler.places[var.device].name for var in self._state}
        self._checked: dict[tuple, tuple[Function, bool]] = {}  # and whether any argument is not a host array
        self._compiled: dict[tuple[VarType, ...], Function] = {}

    def __call__(self, feed: Mapping[str, Any], scope: Scope, keys: Keys) -> list[Any]:
        """Run once, keep the new state in `scope`, and return the fetched values, which are the caller's to keep."""
        function, arguments = self.prepare(feed, scope)
        results = function(keys, *arguments)
        scope.put_all(self.writes, results)
        return results[len(self.writes) :]

    def prepare(self, feed: Mapping[str, Any], scope: Scope) -> tuple[Function, list[Any]]:
        """The compiled block for these feeds, and its arguments."""
        arguments = [as_value(var, feed[var.name]) for var in self._feeds]
        arguments += scope.get_all(self._state_names)
        pairs = zip(arguments, self._any_rows, strict=False)
        signature = tuple([(v.shape, v.dtype) if type(v) is np.ndarray else _form(v, rows) for v, rows in pairs])
        checked = self._checked.get(signature)
        if checked is None:
            if len(self._checked) >= _REMEMBERED:
                self._checked.clear()
            boxed = not all(type(value) is np.ndarray or _is_host_sequence(value) for value in arguments)
            checked = self._checked[signature] = self._compile(arguments), boxed
        if checked[1] or not self._on_host:
            arguments = self._at_home(arguments, scope)
        return checked[0], arguments

    def source(self, feed: Mapping[str, Any], scope: Scope) -> str:
        """The Python that runs for these feeds: the main block, then its sub-blocks."""
        lister = copy.copy(self)
        compiler = lister._compiler = _Listing(self._compiler.program, self._compiler.place)
        lister._checked, lister._compiled = {}, {}
        lister.prepare(feed, scope)
        return "\n".join(reversed(compiler.sources))

    def _at_home(self, arguments: list[Any], scope: Scope) -> list[Any]:
        """The arguments, with state where it lives, and stays for the next run. A placed block copies its own feeds."""
        likes, count = self._compiler.likes, len(self._feeds)
        result = moved(arguments[:count], likes[HOST]) if self._on_host else arguments[:count]
        for (name, home), value in zip(self._homes.items(), arguments[count:], strict=True):
            if home != HOST or type(value) is not np.ndarray:
                value = moved(value, likes[home])
                scope.put(name, value)
            result.append(value)
        return result

    def _compile(self, arguments: list[Any]) -> Function:
        fed = [feed_type(var, value) for var, value in zip(self._feeds, arguments, strict=False)]
        types = (*fed, *map(state_type, self._state, arguments[len(fed) :]))
        if types not in self._compiled:
            named = {var.name: type for var, type in zip([*self._feeds, *self._state], types, strict=True)}
            donated = {var.name for var in self._state}.intersection(self.writes)
            results = [*self.writes, *self._fetches]
            self._compiled[types] = self._compiler.function(
                self._compiler.program.main, named, results, self._ops, donated, self._homes
            )
        return self._compiled[types]


def _is_host_sequence(value: Any) -> bool:
    return type(value) is LoDTensor and type(value.data) is np.ndarray


def _form(value: Any, any_rows: bool) -> tuple:
    """All that the checks depend on. Sequences have another number of rows in every batch."""
    if _is_host_sequence(value):
        return value.data.shape[any_rows:], value.data.dtype, len(value.lod)
    return type(value), type_of(value)


def state_type(var: VarDesc, value: Any) -> VarType:
    """The type to compile for, once a Scope's value has been checked against its declaration."""
    if value is None:
        raise ValueError(f"the Scope has no value for {var.name!r}: run the startup Program, or load a model, first")
    found, declared = type_of(value), var.type
    if found is None:
        return declared
    hashed = found.kind is Kind.TABLE, declared.kind is Kind.TABLE
    # Fluid lets a Program reshape its other state, but a parameter of another shape is another model's.
    if var.parameter and not (
        fits(found.shape, declared.shape) and found.dtype == declared.dtype and len(set(hashed)) == 1
    ):
        raise ValueError(f"{var.name!r} is declared as {declared}, but the Scope holds {found}")
    return VarType(
        declared.shape if fits(found.shape, declared.shape) else found.shape, found.dtype, found.lod_level, found.kind
    )
