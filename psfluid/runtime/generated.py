"""Generated source as a function that debuggers can step through, and whose errors name the user's line."""

import contextlib
import itertools
import linecache
import os
import weakref
from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any

from psfluid.ir.program import OpDesc
from psfluid.ir.text import OperatorError, explain
from psfluid.ops.builder import infer
from psfluid.ops.definition import instantiate
from psfluid.ops.values import type_of
from psfluid.passes.lower import base_name

FILE_PREFIX = "<psfluid block"
_numbers = itertools.count(1)

# Errors that already say where they come from, or that are signals and no operator's fault.
_PASS_THROUGH = (OperatorError, EOFError, ConnectionError, MemoryError, NotImplementedError)


class Function:
    """A compiled block."""

    def __init__(
        self,
        header: str,
        lines: Sequence[tuple[str, OpDesc | None]],
        namespace: dict[str, Any],
        identifiers: Mapping[str, str],
    ) -> None:
        self.source = "\n    ".join([header, *(text + _comment(op) for text, op in lines)]) + "\n"
        self._ops = [op for _, op in lines]
        self._identifiers = identifiers
        filename = f"{FILE_PREFIX} {next(_numbers)}>"
        linecache.cache[filename] = (len(self.source), None, self.source.splitlines(keepends=True), filename)
        weakref.finalize(self, linecache.cache.pop, filename, None)
        defined: dict[str, Any] = {}
        exec(compile(self.source, filename, "exec"), namespace, defined)
        (self._function,) = defined.values()

    def __call__(self, *arguments: Any) -> list[Any]:
        try:
            return self._function(*arguments)
        except _PASS_THROUGH:
            raise
        except Exception as error:
            raise self._explained(error) from error

    def _explained(self, error: Exception) -> Exception:
        trace: TracebackType | None = error.__traceback__
        while trace and trace.tb_frame.f_code is not self._function.__code__:
            trace = trace.tb_next
        op = self._ops[trace.tb_lineno - 2] if trace else None
        if trace is None or op is None:
            raise error
        values = trace.tb_frame.f_locals
        types = {base_name(name): type_of(values.get(self._identifiers[name])) for name in op.reads}
        op = op.renamed(base_name, base_name)
        known = {name: type for name, type in types.items() if type}
        try:
            # Given the true shapes, the operator's own rule usually says it better than NumPy did.
            with contextlib.suppress(KeyError):
                infer(op, instantiate(op.type, op.attrs), known.__getitem__)
        except OperatorError as better:
            return better
        return explain(op, known, error if type(error) is ValueError else f"{type(error).__name__}: {error}")


def _comment(op: OpDesc | None) -> str:
    # A loaded Program's file name is not to be trusted as source.
    return f"  # {ascii(os.path.basename(op.origin.file))[1:-1]}:{int(op.origin.line)}" if op and op.origin else ""
