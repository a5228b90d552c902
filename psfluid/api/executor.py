"""Running Programs in this process."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from psfluid.api import profiler
from psfluid.api.compiled import CompiledProgram
from psfluid.api.part import Part, Run
from psfluid.api.program import Operator, Program, default_main_program
from psfluid.api.readers.datasets import DatasetBase
from psfluid.api.readers.running import FetchHandler, run_dataset, with_drawn
from psfluid.api.variable import Variable
from psfluid.ir.arrays import TensorArray
from psfluid.ir.program import OpDesc, ProgramDesc, Role
from psfluid.ir.tensors import LoDTensor
from psfluid.ir.types import Kind
from psfluid.kernels.device import to_host
from psfluid.ops import custom
from psfluid.ops.values import copied, map_arrays
from psfluid.passes.prune import needed
from psfluid.runtime.compiler import Watch
from psfluid.runtime.feeds import as_value
from psfluid.runtime.keys import Keys
from psfluid.runtime.place import CPUPlace, Place
from psfluid.runtime.replicas import Feed, Replicas, joined, split_feed
from psfluid.runtime.runner import Runner, state_type
from psfluid.runtime.scope import Scope
from psfluid.runtime.tensor import Tensor
from psfluid.runtime.watches import combined, stop_at_nan_or_inf

_SEVERAL = (list, tuple)
_scope = Scope()


def global_scope() -> Scope:
    """The Scope that Programs run in unless they are given another."""
    return _scope


@contextlib.contextmanager
def scope_guard(scope: Scope) -> Iterator[None]:
    """Make `scope` the global one inside the `with`."""
    global _scope
    old, _scope = _scope, scope
    try:
        yield
    finally:
        _scope = old


@dataclass
class _History:
    """What an Executor remembers of one Program."""

    revision: tuple[int, int] = (-1, -1)
    runs: int = 0
    state: frozenset[str] = frozenset()  # its persistable variables
    runners: dict[tuple, Any] = field(default_factory=dict)


class Executor:
    """Compiles each Program once for `place`, and runs it.

    `watch` wraps every kernel. With `check_nan_inf`, the first operator that returns a NaN or an infinity fails.
    """

    def __init__(self, place: Place | None = None, watch: Watch | None = None, *, check_nan_inf: bool = False) -> None:
        if not isinstance(place, Place | None):
            raise TypeError(f"an Executor takes a place, such as fluid.CPUPlace(), not {place!r}")
        self.place, self._watch = place or CPUPlace(), combined(watch, stop_at_nan_or_inf if check_nan_inf else None)
        _ = self.place.like  # a device that does not exist is refused at once
        self._histories: weakref.WeakKeyDictionary[Program, _History] = weakref.WeakKeyDictionary()
        self._part: Part | None = None

    def run(
        self,
        program: Program | CompiledProgram | None = None,
        feed: Feed | Sequence[Feed] | None = None,
        fetch_list: Any = None,
        feed_var_name: str = "feed",
        fetch_var_name: str = "fetch",
        scope: Scope | None = None,
        return_numpy: bool = True,
        use_program_cache: bool = False,  # compiled code is always kept
        return_merged: bool = True,
        use_prune: bool = False,
    ) -> list[Any]:
        """Run `program` once on `feed`, and return the values of `fetch_list`, as arrays or else as LoDTensors.

        A data-parallel CompiledProgram splits a feed over its places, or takes a list with a feed for each.
        With `use_prune`, only what the fetches need is run, with the optimizer operators among them, or else all.
        """
        program, compiled = _unwrapped(program)
        places = len(compiled._places or ()) if compiled else 0
        if program.readers:
            feed = with_drawn(program.readers, feed, places)
        feeds = _per_place(program, {} if feed is None else feed, places)
        fetches, updates = _fetched(fetch_list)
        scope = scope or _scope
        if part := program.part or scope.part:
            self._part = part
            found = part.run(Run(program, scope, self.place, feeds, fetches, not compiled or compiled.averages))
            if found is not None:
                if return_merged or not places:
                    found = [parts[0] if len(parts) == 1 else joined(parts) for parts in found]
                return list(map(_as_numpy, fetches, found) if return_numpy else map(_as_tensor, found))
        history = self._history(program)
        if not history.state.isdisjoint(feeds[0]):
            _keep_fed(program.ir, history.state.intersection(feeds[0]), feeds[0], scope)
        key = tuple(feeds[0]), fetches, updates if use_prune else None, len(feeds) > 1, profiler.running
        runner = history.runners.get(key) or history.runners.setdefault(key, self._runner(program.ir, *key))
        seed, step = program.ir.random_seed, history.runs
        history.runs += 1
        if compiled and len(feeds) > 1:
            values = runner(feeds, scope, [Keys(seed, step, rank) for rank in range(len(feeds))], compiled.averages)
            values = [joined(parts) for parts in values] if return_merged else values
        else:
            values = runner(feeds[0], scope, Keys(seed, step))
            values = [[value] for value in values] if places and not return_merged else values
        return list(map(_as_numpy, fetches, values) if return_numpy else map(_as_tensor, values))

    def train_from_dataset(
        self,
        program: Program | CompiledProgram | None = None,
        dataset: DatasetBase | None = None,
        scope: Scope | None = None,
        thread: int = 0,
        debug: bool = False,  # Fluid then prints timings: see `profiler`
        fetch_list: Sequence[Any] | None = None,
        fetch_info: Sequence[str] | None = None,
        print_period: int = 100,
        fetch_handler: FetchHandler | None = None,
    ) -> None:
        """Run `program` on each batch of `dataset` in turn, while `thread` files are read ahead."""

        def run(feed: Feed, fetches: Any) -> list[Any]:
            return self.run(plain, feed, fetches, scope=scope, return_numpy=False)

        plain, where = _unwrapped(program)[0], scope or _scope
        part = plain.part or where.part
        with part.stretch(plain, where) if part else contextlib.nullcontext():
            run_dataset(run, dataset, where, thread, fetch_list, fetch_info, print_period, fetch_handler)

    def infer_from_dataset(self, program: Program | CompiledProgram | None = None, *args: Any, **kwargs: Any) -> None:
        """`train_from_dataset`, with its arguments, but a Program that trains is replaced by its test clone."""
        program = _unwrapped(program)[0]
        trains = any(op.role is Role.OPTIMIZE for op in program.ir.main.ops)
        self.train_from_dataset(program.clone(for_test=True) if trains else program, *args, **kwargs)

    def source(
        self,
        program: Program | None = None,
        feed: Feed | None = None,
        fetch_list: Any = None,
        scope: Scope | None = None,
    ) -> str:
        """The Python that `run` generates for these arguments. Nothing is run."""
        runner = Runner(_unwrapped(program)[0].ir, tuple(feed or ()), _fetched(fetch_list)[0], self.place)
        return runner.source(feed or {}, scope or _scope)

    def close(self) -> None:
        """Forget the compiled code. A trainer leaves its job."""
        self._histories.clear()
        if part := self._part or _scope.part:
            part.close()

    def _history(self, program: Program) -> _History:
        history = self._histories.get(program) or self._histories.setdefault(program, _History())
        revision = program.ir.revision, custom.redefinitions
        if history.revision != revision:
            history.revision, history.runners = revision, {}
            history.state = frozenset(name for name, var in program.ir.main.vars.items() if var.persistable)
        return history

    def _runner(
        self,
        program: ProgramDesc,
        feeds: tuple[str, ...],
        fetches: tuple[str, ...],
        updates: tuple[OpDesc, ...] | None,
        parallel: bool,
        profile: Watch | None,
    ) -> Runner | Replicas:
        """`updates` is None to run everything, and otherwise the optimizer operators to keep, or none for all."""
        if updates is not None:
            if not set(updates).issubset(program.main.ops):
                raise ValueError("fetch_list holds an operator of another Program")
            keep = set(updates or (op for op in program.main.ops if op.role is Role.OPTIMIZE))
            # An operator that only advances the state of those updates, such as Adamax's powers, goes with them.
            state = {name for op in keep for name in op.reads if program.main.vars[name].persistable}
            keep.update(op for op in program.main.ops if _advances(op, state))
            program = program.copy()
            program.main.ops = needed(program.main.ops, fetches, keep.__contains__)
        watch = combined(profile, self._watch)
        if parallel:
            return Replicas(program, feeds, fetches, self.place, watch)
        return Runner(program, feeds, fetches, self.place, watch=watch)


def _keep_fed(program: ProgramDesc, names: Iterable[str], feed: Feed, scope: Scope) -> None:
    """A persistable variable that is fed, such as a learning rate, keeps that value for later runs."""
    for name in names:
        var = program.main.vars[name]
        if var.type.kind is Kind.TENSOR:
            value = as_value(var, feed[name])
            state_type(var, value)  # a wrong one is refused before it replaces a parameter
            scope.put(name, copied(value))


def _advances(op: OpDesc, state: set[str]) -> bool:
    return op.role is Role.OPTIMIZE and state.issuperset(op.writes)


def _unwrapped(program: Any) -> tuple[Program, CompiledProgram | None]:
    if program is None or isinstance(program, Program):
        return program or default_main_program(), None
    if isinstance(program, CompiledProgram):
        return program._program, program
    raise TypeError(f"an Executor runs a Program or a CompiledProgram, not {type(program).__name__}")


def _per_place(program: Program, feed: Any, places: int) -> Sequence[Feed]:
    """A feed for each place that has work."""
    if type(feed) is dict or isinstance(feed, Mapping):
        return split_feed(program.ir, feed, places) if places > 1 else [feed]
    if not isinstance(feed, list | tuple) or not all(isinstance(item, Mapping) for item in feed):
        raise TypeError(f"feed is a dict by variable name, or a list of one for each place, not {type(feed).__name__}")
    if len(feed) > max(places, 1):
        raise ValueError(f"there are {len(feed)} feeds but {max(places, 1)} place(s): see with_data_parallel")
    if any(item.keys() != feed[0].keys() for item in feed):
        raise ValueError("every place must be fed the same variables")
    return feed or _per_place(program, {}, places)


def _fetched(fetch_list: Any) -> tuple[tuple[str, ...], tuple[OpDesc, ...]]:
    """The variables and the operators in a fetch list, where what `minimize` returns stands for its operators."""
    names: list[str] = []
    ops: list[OpDesc] = []
    for item in fetch_list if isinstance(fetch_list, _SEVERAL) else () if fetch_list is None else [fetch_list]:
        if isinstance(item, Variable):
            names.append(item.desc.name)
        elif isinstance(item, str):
            names.append(item)
        elif isinstance(item, Operator):
            ops.append(item.desc)
        elif isinstance(item, _SEVERAL):
            minimized = isinstance(item, tuple) and item and isinstance(item[0], list)
            inner_names, inner_ops = _fetched(item[0] if minimized else item)
            names += inner_names
            ops += inner_ops
        else:
            raise TypeError(f"fetch_list holds variables, their names and optimizer operators, not {item!r}")
    return tuple(names), tuple(ops)


def _as_numpy(name: str, value: Any) -> Any:
    if type(value) is np.ndarray:
        return value
    if isinstance(value, list | TensorArray):
        return [np.empty(0) if item is None else _as_numpy(name, item) for item in value]
    if isinstance(value, LoDTensor) and value.lod:
        raise RuntimeError(f"{name!r} has a LoD, which an array would lose: fetch it with return_numpy=False")
    return np.array(Tensor.holding(value))


def _as_tensor(value: Any) -> Any:
    if isinstance(value, list | TensorArray):
        return [_as_tensor(item) for item in value]
    return Tensor.holding(map_arrays(to_host, value))
