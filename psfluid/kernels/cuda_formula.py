"""An optimizer's formula as one CUDA kernel, which updates in place."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels import cuda
from psfluid.kernels.cuda_code import Code, Value
from psfluid.kernels.cuda_symbols import Symbol


@functools.cache
def update_source(
    formula: Callable[..., tuple], dtype: np.dtype, states: int, numbers: tuple[np.dtype | None, ...], by_row: bool
) -> str:
    """One thread for each element of the gradient. A number comes by value (None), or in an array of that dtype."""

    def symbol(load: str) -> Symbol:
        return Symbol(Value((), dtype, lambda code, index: load), shared=True)

    parameters = ["I dim", "const I* rows"] * by_row + ["const T* grad", *(f"T* s{k}" for k in range(states))]
    loads = ["grad[i]", *(f"s{k}[at]" for k in range(states))]
    for k, stored in enumerate(numbers):
        parameters.append(f"T n{k}" if stored is None else f"const {cuda.C_TYPES[stored.name]}* n{k}")
        loads.append(f"n{k}" if stored is None else f"(T)n{k}[0]")
    code = Code()
    stores = [f"s{k}[at] = {code.at(result.value, '0')};" for k, result in enumerate(formula(*map(symbol, loads)))]
    lines = [f"I at = {'rows[i / dim] * dim + i % dim' if by_row else 'i'};", *code.lines, *stores]
    return cuda.kernel_source(", ".join(parameters), "\n    ".join(lines), dtype)


def update(
    formula: Callable[..., tuple], state: Sequence[Array], rows: Array | None, gradient: Array, numbers: Sequence[Any]
) -> None:
    """Update all of `state` in place, or its distinct `rows`."""
    stored = tuple(n.dtype if cuda.holds(n) else None for n in numbers)
    source = update_source(formula, gradient.dtype, len(state), stored, rows is not None)
    where = () if rows is None else (np.int64(gradient.shape[1]), rows)
    given = (n if cuda.holds(n) else gradient.dtype.type(n) for n in numbers)
    cuda.launch(source, gradient.size, *where, gradient, *state, *given)
