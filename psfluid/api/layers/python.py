"""Layers that call back into Python."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from psfluid.api.backward import listed, names_of
from psfluid.api.layer import Layer
from psfluid.api.variable import Variable
from psfluid.ops.values import copied
from psfluid.runtime.tensor import Tensor

__all__ = ["Print", "Variable", "py_func"]


@dataclass(frozen=True)
class _Callback:
    """A user's function, which gets copies and whose results are copied: it may keep or change either."""

    function: Callable[..., Any]
    results: int
    skipped: frozenset[int] = frozenset()
    may_return_none: bool = False

    def __call__(self, values: list[Any]) -> list[Any]:
        returned = self.function(
            *(Tensor.holding(copied(value)) for i, value in enumerate(values) if i not in self.skipped)
        )
        results = listed(returned) if self.results else []
        if len(results) != self.results:
            raise ValueError(f"{self} must return {self.results} value(s), not {len(results)}")
        if not self.may_return_none and any(result is None for result in results):
            raise ValueError(f"{self} returned None for an output")
        return [None if result is None else _as_value(result) for result in results]

    def __repr__(self) -> str:
        return getattr(self.function, "__qualname__", None) or repr(self.function)


def _as_value(result: Any) -> Any:
    return copied(result.value) if isinstance(result, Tensor) else np.array(result, order="C", ndmin=1)


def py_func(
    func: Callable[..., Any],
    x: Any,
    out: Any,
    backward_func: Callable[..., Any] | None = None,
    skip_vars_in_backward_input: Any = None,
) -> Any:
    """Call `func` on LoDTensors of `x` at every run, and put what it returns in `out`, which is declared beforehand.

    `backward_func` gets `x`, `out` and the gradients of `out`, without the skipped variables, and returns a gradient
    or None for each of `x`. Without it, no gradient passes.
    """
    inputs, outputs, skipped = ([] if v is None else listed(v) for v in (x, out, skip_vars_in_backward_input))
    if not callable(func) or not (backward_func is None or callable(backward_func)):
        raise TypeError("func and backward_func must be functions")
    if not all(isinstance(var, Variable) for var in outputs):
        raise TypeError("out holds Variables: make them with program.current_block().create_var")
    if shapeless := [var.name for var in outputs if not var.shape]:
        raise ValueError(f"py_func cannot know the shape of {', '.join(shapeless)}: give create_var a shape")
    names, skipped = names_of(inputs + outputs), names_of(skipped)
    if unknown := set(skipped).difference(names):
        raise ValueError(f"{', '.join(sorted(unknown))} cannot be skipped: only variables of x and out can")
    positions = frozenset(i for i, name in enumerate(names) if name in skipped)
    backward = _Callback(backward_func, len(inputs), positions, may_return_none=True) if backward_func else None
    forward = _Callback(func, len(outputs))
    Layer("py_func").emit("py_func", inputs, out={"Out": outputs}, func=forward, backward_func=backward)
    return out


def Print(
    input: Variable,
    first_n: int = -1,
    message: str | None = None,
    summarize: int = 20,
    print_tensor_name: bool = True,
    print_tensor_type: bool = True,
    print_tensor_shape: bool = True,
    print_tensor_lod: bool = True,
    print_phase: str = "both",
) -> Variable:
    """`input`, with its first `summarize` numbers printed at each run. The result's gradient is printed too."""
    return Layer("print").emit(
        "print",
        input,
        name=getattr(input, "name", ""),
        first_n=first_n,
        message=message or "",
        summarize=summarize,
        print_tensor_name=print_tensor_name,
        print_tensor_type=print_tensor_type,
        print_tensor_shape=print_tensor_shape,
        print_tensor_lod=print_tensor_lod,
        print_phase=print_phase.upper(),
    )
