"""What an Executor does with a transpiled Program: a trainer's part in the job, or a server's."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from psfluid.api.distributed.plan import Plan, plan
from psfluid.api.distributed.server import serve
from psfluid.api.distributed.session import Session
from psfluid.api.io.values import checked
from psfluid.api.part import Part, Run
from psfluid.api.program import Program
from psfluid.ir.program import Role
from psfluid.passes.lower import lower
from psfluid.passes.prune import needed, with_ops
from psfluid.ps.job import Shape
from psfluid.runtime.keys import Keys
from psfluid.runtime.runner import Runner
from psfluid.runtime.scope import Scope
from psfluid.runtime.tensor import Tensor


class Script:
    """What `transpile` was told. The split waits for its first use, since scripts go on adding to their Programs."""

    def __init__(self, main: Program, startup: Program, shape: Shape, endpoints: Sequence[str]) -> None:
        self.main, self.startup, self.shape, self.endpoints = main, startup, shape, endpoints

    @cached_property
    def plan(self) -> Plan:
        return plan(self.main.ir, self.startup.ir, self.main.loss, self.shape)

    def set_by_hand(self, values: dict[str, Any]) -> dict[str, Any]:
        """`values`, each checked to be what the job declares."""
        return {name: checked(self.plan.job.split.state[name], value, "the Scope") for name, value in values.items()}


class ServerStartup(Part):
    """A server makes its starting values when it starts to serve. Until then the script can give it others."""

    def __init__(self, script: Script) -> None:
        self._script = script

    def run(self, run: Run) -> list[list[Any]]:
        for name in self._script.plan.job.split.state:
            run.scope.put(name, None)
        return []


class Serving(Part):
    """Serves until the job ends."""

    def __init__(self, script: Script, index: int) -> None:
        self._script, self._index = script, index

    def run(self, run: Run) -> list[list[Any]]:
        script = self._script
        given = {name: value for name in script.plan.job.split.state if (value := run.scope.get(name)) is not None}
        serve(script.plan, script.endpoints, self._index, script.set_by_hand(given))
        return []


class _Served(Tensor):
    """A Scope's variable whose value is on the servers, unless the script has just given it one."""

    __slots__ = ("_handed_out", "_read", "given")

    def __init__(self, read: Callable[[], Any], given: Any) -> None:
        self._read, self.given, self._handed_out, self.offsets = read, given, None, ()

    @property
    def data(self) -> Any:
        self._handed_out = self._read() if self.given is None else self.given
        return self._handed_out

    @data.setter
    def data(self, value: Any) -> None:
        if value is not self._handed_out:  # a run puts back the state that it has read
            self.given = value


class Training(Part):
    """A trainer. The job's state in its Scope is a view of the servers', so whatever it runs or saves reads theirs."""

    def __init__(self, script: Script, rank: int) -> None:
        self._script, self._rank = script, rank
        self._scope: Scope | None = None
        self._views: dict[str, _Served] = {}
        self._in_stretch = False
        self._kinds: weakref.WeakKeyDictionary[Program, tuple[int, str]] = weakref.WeakKeyDictionary()

    @cached_property
    def session(self) -> Session:
        """It connects on first use."""
        session = Session(self._script.plan, self._script.endpoints, self._rank)
        atexit.register(_leave_at_exit, session, os.getpid())
        return session

    def run(self, run: Run) -> list[list[Any]] | None:
        kind = self._kind(run.program)
        if kind == "trains":
            return self._step(run)
        return self._initialize(run) if kind == "initializes" and self._scope in (None, run.scope) else None

    @contextmanager
    def stretch(self, program: Program, scope: Scope) -> Iterator[None]:
        if trains := self._kind(program) == "trains":
            self._take_over(scope)
        self._in_stretch = trains
        try:
            yield
        finally:
            self._in_stretch = False
        if trains:
            self.session.barrier()

    def close(self) -> None:
        self.session.leave()

    def _step(self, run: Run) -> list[list[Any]]:
        self._take_over(run.scope)
        names, self.session.worker.place = self._script.plan.names, run.place
        fetches = [names.get(name, name) for name in run.fetches]
        values = self.session.step(run.feeds, fetches, run.averages, self._in_stretch)
        return [list(parts) for parts in zip(*values, strict=True)]

    def _initialize(self, run: Run) -> list[list[Any]]:
        """Run a startup Program, less what the servers hold."""
        self._attach(run.scope)
        program = run.program.ir
        own = [name for name, var in program.main.vars.items() if var.persistable and name not in self._views]
        ops = needed(program.main.ops, [*own, *(name for name in run.fetches if name not in self._views)])
        runner = Runner(with_ops(program, ops, run.fetches), (), run.fetches, run.place)
        return [[value] for value in runner({}, run.scope, Keys(program.random_seed))]

    def _take_over(self, scope: Scope) -> None:
        """Before training, send the servers what the script has set: a warm start, a frozen table, a learning rate.

        Once training is under way, what it changes is the servers' alone, so that a trainer that loads a model to
        evaluate it does not set the others back.
        """
        if scope is not self._scope:
            self._attach(scope)
        if given := {name: view.given for name, view in self._views.items() if view.given is not None}:
            kept = self._script.plan.job.split.changing if self.session.worker.steps else ()
            self.session.write(self._script.set_by_hand({n: value for n, value in given.items() if n not in kept}))
            for name in given:
                self._views[name].given = None

    def _attach(self, scope: Scope) -> None:
        session, split = self.session, self._script.plan.job.split
        for name in split.state:
            # A startup Program may have run before `transpile`. What training leaves alone may have been set since.
            old = scope.find_var(name)
            given = None if name in split.changing or old is None or isinstance(old, _Served) else old.value
            self._views[name] = _Served(lambda name=name: session.read(name), given)  # type: ignore[misc]
            scope.hold(name, self._views[name])
        from_servers = {*split.served, *split.tables}
        for var in self._script.main.ir.main.vars.values():
            if var.persistable and var.name not in from_servers:
                session.worker.scope.hold(var.name, scope.find_var(var.name) or scope.var(var.name))
        self._scope, scope.part = scope, self

    def _kind(self, program: Program) -> str:
        revision, kind = self._kinds.get(program, (-1, ""))
        if revision != program.ir.revision:
            kind = self._classify(program)
            self._kinds[program] = program.ir.revision, kind
        return kind

    def _classify(self, program: Program) -> str:
        ops, plan = program.ir.main.ops, self._script.plan
        writers = [op for op in ops if not plan.job.split.state.keys().isdisjoint(op.writes)]
        if not any(op.role is Role.OPTIMIZE for op in writers):
            return "initializes" if writers and not lower(ops).inputs else "reads"
        if ops != plan.ops[: len(ops)] or not set(ops).issuperset(op for op in plan.ops if op.role is Role.OPTIMIZE):
            raise ValueError(
                "this Program updates the servers' parameters, but is not the one that was transpiled: "
                "finish building that before running the startup Program, and evaluate with clone(for_test=True)"
            )
        return "trains"


def _leave_at_exit(session: Session, pid: int) -> None:
    """A script that ends well has left. One that dies of an exception has not, so its servers fail too."""
    if os.getpid() == pid and not hasattr(sys, "last_value"):
        session.leave()
