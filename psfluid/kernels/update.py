"""Running an optimizer's formula over whole tensors or over some of their rows, in place.

A formula is a plain function `(gradient, *state, *numbers) -> new state`, written with arithmetic and NumPy's ufuncs.
On the host it is compiled for scalars into one fused loop. On a GPU it is traced into one kernel.
On any other device the same function is called on arrays.
It may call other such functions of its own module.
Float literals would widen float32 to float64, so a formula takes its constants as `numbers`.
"""

import functools
import hashlib
import inspect
import marshal
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels import cuda, cuda_formula
from psfluid.kernels.device import on_host, to_device, to_host
from psfluid.kernels.index import flat_ids, frozen
from psfluid.kernels.jit import AHEAD, inlined, numba, overload, prefetch_row
from psfluid.kernels.rows import flat_view
from psfluid.kernels.threads import in_slices

Formula = Callable[..., tuple[Any, ...]]

_ONE_ROW = flat_ids(np.zeros(1))
_inline = functools.cache(functools.partial(inlined, error_model="numpy"))


def update_all(formula: Formula, state: Sequence[Array], gradient: Array, numbers: Sequence[Any]) -> None:
    """Update every element of the contiguous arrays in `state`."""
    for array in state:
        if array.size != gradient.size:
            raise ValueError("a parameter, its gradient and its optimizer state must have the same shape")
    if on_host(gradient):
        loop, scalars = _loop(formula), _scalars(numbers, state[0].dtype)
        flat, values = [array.reshape(-1) for array in state], frozen(gradient).reshape(1, -1)

        def run(part: slice) -> None:
            loop(tuple([array[part] for array in flat]), 0, _ONE_ROW, values[:, part], scalars)

        in_slices(run, values.size, values.nbytes)
    elif cuda.takes(*state):
        cuda_formula.update(formula, state, None, _laid_out_as(state[0], gradient), numbers)
    else:
        for array, new in zip(state, formula(gradient.reshape(state[0].shape), *state, *numbers), strict=True):
            array[...] = new


def update_rows(
    formula: Formula, state: Sequence[Array], rows: np.ndarray, gradient: Array, numbers: Sequence[Any]
) -> None:
    """Update the distinct `rows` of the matrices in `state`, which all have the same shape and strides."""
    if any(matrix.shape != (len(state[0]), gradient.shape[1]) for matrix in state):
        raise ValueError("a table, its gradient and its optimizer state must have the same shape")
    if on_host(gradient):
        loop, scalars = _loop(formula), _scalars(numbers, state[0].dtype)
        (flat, strides), at, values = zip(*map(flat_view, state), strict=True), flat_ids(rows), frozen(gradient)
        in_slices(
            lambda part: loop(flat, strides[0], at[part], values[part], scalars), len(at), values.nbytes * len(flat)
        )
    elif cuda.takes(*state):
        at = to_device(flat_ids(rows), gradient)
        cuda_formula.update(formula, state, at, _laid_out_as(state[0], gradient), numbers)
    else:
        at = to_device(rows, gradient)
        for matrix, new in zip(state, formula(gradient, *(matrix[at] for matrix in state), *numbers), strict=True):
            matrix[at] = new


def _laid_out_as(state: Array, gradient: Array) -> Array:
    return gradient.astype(state.dtype, "C", copy=False)


def _scalars(numbers: Sequence[Any], dtype: np.dtype) -> tuple[Any, ...]:
    # A hash table is on the host even when its learning rate is on a device.
    return tuple([dtype.type(n if isinstance(n, (int, float)) else to_host(n).item()) for n in numbers])


@functools.cache
def _loop(formula: Formula) -> Callable[..., None]:
    parts: list[Formula] = [
        formula,
        *(f for f in inspect.getclosurevars(formula).globals.values() if inspect.isfunction(f)),
    ]
    for part in parts:
        _inline(part)

    def loop(state: tuple[Array, ...], stride: int, rows: np.ndarray, gradient: Array, numbers: Any) -> None:
        dim = gradient.shape[1]
        for i in range(len(rows)):
            if i + AHEAD < len(rows):
                for array in state:
                    prefetch_row(array, rows[i + AHEAD] * stride, dim)
            start = rows[i] * stride
            for j in range(dim):
                at = np.uint64(start + j)
                _store(state, at, formula(*((gradient[i, j],) + _load(state, at) + numbers)))  # noqa: RUF005

    # Numba names the cached code after the function, and would not notice that a formula has changed.
    codes = sorted((part.__code__ for part in parts), key=lambda code: code.co_name)
    digest = hashlib.sha256(marshal.dumps([(c.co_code, c.co_consts, c.co_names) for c in codes], 2)).hexdigest()
    loop.__qualname__ = f"{formula.__name__}_{digest[:12]}"
    # Without reference counts in the way, the inner loop vectorizes.
    return numba.njit(cache=True, nogil=True, error_model="numpy", _nrt=False)(loop)


def _load(arrays: Any, at: Any) -> Any:
    """Element `at` of each array, as a tuple. Numba unrolls the recursion."""
    if len(arrays) == 0:
        return lambda arrays, at: ()
    return lambda arrays, at: (arrays[0][at],) + _load(arrays[1:], at)  # noqa: RUF005


def _store(arrays: Any, at: Any, values: Any) -> Any:
    """The reverse of `_load`."""

    def store(arrays: Any, at: Any, values: Any) -> None:
        arrays[0][at] = values[0]
        _store(arrays[1:], at, values[1:])

    return store if len(arrays) else lambda arrays, at, values: None


for _function in (_load, _store):
    overload(_function, _function, _nrt=False)
