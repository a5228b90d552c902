"""Running Programs in this process."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from psfluid.api.backward import listed, names_of
from psfluid.api.program import Program, default_main_program
from psfluid.ir.tensors import LoDTensor
from psfluid.kernels.device import to_host
from psfluid.ops.values import map_arrays
from psfluid.runtime.compiler import Watch
from psfluid.runtime.keys import Keys
from psfluid.runtime.place import CPUPlace, Place
from psfluid.runtime.runner import Runner
from psfluid.runtime.scope import Scope
from psfluid.runtime.tensor import Tensor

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

    revision: int = -1
    runs: int = 0
    runners: dict[tuple, Runner] = field(default_factory=dict)


class Executor:
    """Compiles each Program once for `place`, and runs it. `watch` wraps every kernel."""

    def __init__(self, place: Place | None = None, watch: Watch | None = None) -> None:
        self.place, self._watch = place or CPUPlace(), watch
        self._histories: weakref.WeakKeyDictionary[Program, _History] = weakref.WeakKeyDictionary()

    def run(
        self,
        program: Program | None = None,
        feed: Mapping[str, Any] | None = None,
        fetch_list: Any = None,
        feed_var_name: str = "feed",
        fetch_var_name: str = "fetch",
        scope: Scope | None = None,
        return_numpy: bool = True,
        use_program_cache: bool = False,  # compiled code is always kept
        return_merged: bool = True,
        use_prune: bool = False,
    ) -> list[Any]:
        """Run `program` once on `feed`, and return the values of `fetch_list`, as arrays or else as LoDTensors."""
        program, feed = program or default_main_program(), feed or {}
        fetches = () if fetch_list is None else tuple(names_of(listed(fetch_list)))
        history = self._histories.get(program) or self._histories.setdefault(program, _History())
        if history.revision != program.ir.revision:
            history.revision, history.runners = program.ir.revision, {}
        key = tuple(feed), fetches, use_prune
        if key not in history.runners:
            history.runners[key] = Runner(program.ir, tuple(feed), fetches, self.place, use_prune, self._watch)
        history.runs += 1
        values = history.runners[key](feed, scope or _scope, Keys(program.ir.random_seed, history.runs - 1))
        if return_numpy:
            return [v if type(v) is np.ndarray else _as_numpy(name, v) for name, v in zip(fetches, values, strict=True)]
        return [Tensor(map_arrays(to_host, value)) for value in values]

    def close(self) -> None:
        """Forget the compiled code."""
        self._histories.clear()


def _as_numpy(name: str, value: Any) -> np.ndarray:
    if isinstance(value, LoDTensor) and value.lod:
        raise RuntimeError(f"{name!r} has a LoD, which an array would lose: fetch it with return_numpy=False")
    return np.array(Tensor(value))
