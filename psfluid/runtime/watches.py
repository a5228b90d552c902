"""Checks that wrap every kernel of a compiled block."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from psfluid.ir.program import Arguments, OpDesc
from psfluid.ir.tensors import Array
from psfluid.kernels.device import to_host
from psfluid.ops.definition import Slot, definition, unpack
from psfluid.ops.values import map_arrays
from psfluid.passes.lower import base_name
from psfluid.runtime.compiler import Watch


def combined(*watches: Watch | None) -> Watch | None:
    """One watch that applies all of these, the first innermost."""
    given = [watch for watch in watches if watch]

    def all_of_them(op: OpDesc, kernel: Callable[..., Any]) -> Callable[..., Any]:
        for watch in given:
            kernel = watch(op, kernel)
        return kernel

    return all_of_them if given else None


def stop_at_nan_or_inf(op: OpDesc, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Fail in the first operator that returns a NaN or an infinity, and say whether it was given one."""
    inputs, outputs = definition(op.type).inputs, definition(op.type).outputs

    def checked(*arguments: Any, **extras: Any) -> Any:
        # Inputs are looked at first, since a kernel may overwrite them.
        given = _first_fault(inputs, op.inputs, arguments[0] if len(inputs) == 1 else arguments)
        with np.errstate(all="ignore"):
            results = kernel(*arguments, **extras)
        if made := _first_fault(outputs, op.outputs, results):
            cause = f"its input {given} already" if given else "its inputs are finite"
            raise ValueError(f"its output {made}; {cause}")
        return results

    return checked


def _first_fault(slots: Sequence[Slot], names: Arguments, values: Any) -> str | None:
    for slot, group in unpack(slots, values):
        for name, value in zip(names.get(slot.name, ()), group, strict=False):
            for array in _arrays_in(value):
                if array.dtype.kind == "f" and not to_host(np.isfinite(array).all()):
                    nan, inf = (int(to_host(test(array).sum())) for test in (np.isnan, np.isinf))
                    return f"{base_name(name)} has {nan} NaN and {inf} infinite of {array.size} values"
    return None


def _arrays_in(value: Any) -> list[Array]:
    found: list[Array] = []

    def note(array: Array) -> Array:
        found.append(array)
        return array

    map_arrays(note, value)
    return found
