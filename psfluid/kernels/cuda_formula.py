"""An optimizer's formula as one CUDA kernel. The formula is called on symbols, which write down what it does."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels import cuda

# Unlike C's fmax and fmin, NumPy's maximum and minimum pass a NaN on.
_IN_C: dict[Any, str] = {
    np.add: "{0} + {1}",
    np.subtract: "{0} - {1}",
    np.multiply: "{0} * {1}",
    np.divide: "{0} / {1}",
    np.negative: "-{0}",
    np.absolute: "fabs({0})",
    np.sign: "{0} > 0 ? (T)1 : {0} < 0 ? (T)-1 : {0}",
    np.sqrt: "sqrt({0})",
    np.power: "pow({0}, {1})",
    np.maximum: "{0} > {1} || {0} != {0} ? {0} : {1}",
    np.minimum: "{0} < {1} || {0} != {0} ? {0} : {1}",
}


class _Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """A local variable of a kernel, declared at the end of `lines`."""

    def __init__(self, lines: list[str], expression: str) -> None:
        self.lines, self.name = lines, f"v{len(lines)}"
        lines.append(f"T {self.name} = {expression};")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> "_Symbol":
        if ufunc not in _IN_C or method != "__call__" or options:
            raise NotImplementedError(f"an optimizer's formula cannot use {ufunc.__name__} in that way on a GPU")
        names = (item.name if isinstance(item, _Symbol) else f"(T){float(item)!r}" for item in operands)
        return _Symbol(self.lines, _IN_C[ufunc].format(*names))


@functools.cache
def update_source(
    formula: Callable[..., tuple], dtype: np.dtype, states: int, numbers: tuple[np.dtype | None, ...], by_row: bool
) -> str:
    """One thread for each element of the gradient. A number comes by value (None), or in an array of that dtype."""
    lines = [f"I at = {'rows[i / dim] * dim + i % dim' if by_row else 'i'};"]
    parameters = ["I dim", "const I* rows"] * by_row + ["const T* grad", *(f"T* s{k}" for k in range(states))]
    loads = ["grad[i]", *(f"s{k}[at]" for k in range(states))]
    for k, stored in enumerate(numbers):
        parameters.append(f"T n{k}" if stored is None else f"const {cuda.C_TYPES[stored.name]}* n{k}")
        loads.append(f"n{k}" if stored is None else f"(T)n{k}[0]")
    results = formula(*(_Symbol(lines, load) for load in loads))
    lines += [f"s{k}[at] = {result.name};" for k, result in enumerate(results)]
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
