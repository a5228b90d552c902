"""Running a Program on several places of one process, each with its own part of a batch."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from psfluid.ir.arrays import TensorArray
from psfluid.ir.program import ProgramDesc, Role
from psfluid.ir.tensors import LoDTensor, SelectedRows, offsets_of
from psfluid.kernels.device import select
from psfluid.ops.values import copied, plain, sequence
from psfluid.passes.lower import lower
from psfluid.runtime.compiler import Watch
from psfluid.runtime.feeds import as_value
from psfluid.runtime.keys import Keys
from psfluid.runtime.place import Place
from psfluid.runtime.runner import Runner
from psfluid.runtime.scope import Scope

Feed = Mapping[str, Any]


class Replicas:
    """Places take turns at each phase of a step. Gradients merge after backward, and updates and schedules run once.

    As in Fluid, state that the forward phase writes is each place's own, and the first place's is the Scope's.
    """

    def __init__(
        self, program: ProgramDesc, feeds: Sequence[str], fetches: Sequence[str], place: Place, watch: Watch | None
    ) -> None:
        self._variables, self._fetches = program.main.vars, fetches
        self._phases: list[tuple[Role, Runner, list[str]]] = []
        self._own_state: dict[tuple[int, str], Any] = {}
        known, later = set(feeds), program.main.ops
        groups = [(role, list(ops)) for role, ops in itertools.groupby(later, lambda op: op.role)]
        for number, (role, ops) in enumerate([*groups, (Role.FORWARD, [])]):  # the last phase only fetches
            later = later[len(ops) :]
            wanted = {*lower(later).inputs, *fetches}
            made = dict.fromkeys(n for op in ops for n in op.writes if not self._variables[n].persistable)
            passed = [name for name in made if name in wanted] if ops else list(fetches)
            # The first phase takes every feed, so that each is checked.
            taken = [name for name in (lower(ops).inputs if ops else fetches) if name in known] if number else feeds
            part = replace(program, blocks=[replace(program.main, ops=ops), *program.blocks[1:]])
            self._phases.append((role, Runner(part, taken, passed, place, watch=watch), passed))
            known.update(passed)

    def __call__(self, feeds: Sequence[Feed], scope: Scope, keys: Sequence[Keys], average: bool) -> list[list[Any]]:
        """Run once, with a feed for each place, and return each fetch's value on each place."""
        values = [dict(feed) for feed in feeds]
        for role, runner, passed in self._phases:
            if role in (Role.OPTIMIZE, Role.SCHEDULE):
                results = [runner(values[0], scope, keys[0])] * len(values)
            else:
                results = self._on_each_place(runner, values, scope, keys)
            for name, found in zip(passed, zip(*results, strict=True), strict=True):
                if role is Role.BACKWARD and self._variables[name].gradient_of:
                    found = (_merged(found, average),) * len(found)
                for own, value in zip(values, found, strict=True):
                    own[name] = value
        return [[own[name] for own in values] for name in self._fetches]

    def _on_each_place(self, runner: Runner, values: list[dict], scope: Scope, keys: Sequence[Keys]) -> list[Any]:
        # Once something else has replaced the first place's state, the others start again from that.
        self._own_state = {
            (rank, name): value
            for (rank, name), value in self._own_state.items()
            if self._own_state[0, name] is plain(scope.get(name))
        }
        scopes = [scope, *(scope.new_scope() for _ in values[1:])]
        for rank, name in itertools.product(range(1, len(scopes)), runner.writes):
            if (rank, name) not in self._own_state:
                self._own_state[rank, name] = copied(scope.get(name))
        for (rank, name), value in self._own_state.items():
            if 0 < rank < len(scopes):
                scopes[rank].var(name).value = value
        try:
            return [runner(*arguments) for arguments in zip(values, scopes, keys, strict=False)]
        finally:
            for (rank, own), name in itertools.product(enumerate(scopes), runner.writes):
                self._own_state[rank, name] = own.get(name) if rank else plain(own.get(name))


def split_feed(program: ProgramDesc, feed: Feed, places: int) -> list[Feed]:
    """Equal runs of the batch, the last perhaps shorter. A small batch reaches fewer places; one row reaches all."""
    variables = program.main.vars
    values = {name: as_value(variables[name], fed) for name, fed in feed.items() if name in variables}
    batched = {
        name: _parts(value, places)
        for name, value in values.items()
        if _length(value) > 1 and not variables[name].persistable
    }
    counts = {len(parts) for parts in batched.values()} or {1 if feed else places}
    if len(counts) > 1:
        sizes = ", ".join(f"{name!r} has {_length(values[name])}" for name in batched)
        raise ValueError(f"the feeds do not split alike over {places} places: {sizes}")
    return [{**feed, **{name: parts[i] for name, parts in batched.items()}} for i in range(counts.pop())]


def joined(parts: Sequence[Any]) -> Any:
    """The places' values, one after another."""
    if isinstance(parts[0], TensorArray):
        return [joined(items) for items in zip(*parts, strict=True)]
    tensors = [sequence(part) for part in parts]
    levels = zip(*(tensor.lod for tensor in tensors), strict=True)
    lod = tuple(offsets_of(np.concatenate([np.diff(offsets) for offsets in level])) for level in levels)
    data = np.concatenate([select(tensor.data) for tensor in tensors])
    return LoDTensor(data, lod) if lod else data


def _length(value: Any) -> int:
    return len(value.lod[0]) - 1 if isinstance(value, LoDTensor) and value.lod else len(plain(value))


def _parts(value: Any, places: int) -> list[Any]:
    length = _length(value)
    size = -(-length // places)
    return [_between(sequence(value), start, min(start + size, length)) for start in range(0, length, size)]


def _between(tensor: LoDTensor, start: int, stop: int) -> Any:
    lod = []
    for offsets in tensor.lod:
        lod.append(offsets[start : stop + 1] - offsets[start])
        start, stop = offsets[start], offsets[stop]
    return LoDTensor(tensor.data[start:stop], tuple(lod)) if lod else tensor.data[start:stop]


def _merged(gradients: Sequence[Any], average: bool) -> Any:
    count = len(gradients) if average else 1
    if all(isinstance(gradient, SelectedRows) for gradient in gradients):
        rows = np.concatenate([gradient.rows for gradient in gradients])
        values = np.concatenate([select(gradient.values) for gradient in gradients])
        return SelectedRows(rows, values / count, gradients[0].height)
    return sum(select(plain(gradient)) for gradient in gradients) / count
