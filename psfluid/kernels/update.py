"""Running an optimizer's formula over whole tensors or over some of their rows, in place.

A formula is a plain function `(gradient, *state, *numbers) -> new state`, written with arithmetic and NumPy's ufuncs.
On the host it is compiled for scalars into one fused loop. On a GPU it is traced into one kernel.
On any other device the same function is called on arrays.
It may call other such functions of its own module.
Float literals would widen float32 to float64, so a formula takes its constants as `numbers`.
A subnormal result is stored as zero: a moment that decays would stay subnormal for ever, which slows many processors.
"""

import functools
import hashlib
import inspect
import marshal
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.kernels import cuda, cuda_formula
from psfluid.kernels.blend import Blend, computed
from psfluid.kernels.device import on_host, to_device, to_host
from psfluid.kernels.index import flat_ids, frozen
from psfluid.kernels.jit import AHEAD, compiled, inlined, overload, prefetch_row
from psfluid.kernels.rows import flat_view, has_flat_view
from psfluid.kernels.threads import in_slices, is_one_slice

Formula = Callable[..., tuple[Any, ...]]

_inline = functools.cache(functools.partial(inlined, error_model="numpy"))


def update_all(formula: Formula, state: Sequence[Array], gradient: Array | Blend, numbers: Sequence[Any]) -> None:
    """Update every element of the arrays in `state`. On a GPU they are contiguous."""
    x, blend = (
        (gradient.x, (gradient.y.ravel(), gradient.a, gradient.b)) if isinstance(gradient, Blend) else (gradient, None)
    )
    size = x.size
    for array in state:
        if array.size != size:
            raise ValueError("a parameter, its gradient and its optimizer state must have the same shape")
    if type(x) is np.ndarray:
        for array in state:
            if not array.flags.c_contiguous or array.itemsize < 4:
                return _update_copies(formula, state, ..., gradient, numbers)
        _update_on_host(formula, state, x, blend, numbers)
    elif cuda.takes(*state):
        cuda_formula.update(formula, state, None, _laid_out_as(state[0], x), numbers)
    else:
        for array, new in zip(state, formula(x.reshape(state[0].shape), *state, *numbers), strict=True):
            array[...] = new
    return None


def _update_on_host(formula: Formula, state: Sequence[Array], x: Array, blend: Any, numbers: Sequence[Any]) -> None:
    size, loop = x.size, _loops(formula).dense
    flat, x, floats = tuple([array.ravel() for array in state]), x.ravel(), _floats(numbers)
    traffic = x.nbytes * (len(flat) + 1)
    if is_one_slice(traffic):
        loop(flat, x, blend, floats, 0, size)
    else:
        in_slices(lambda part: loop(flat, x, blend, floats, *part.indices(size)[:2]), size, traffic)


def _update_copies(
    formula: Formula, state: Sequence[Array], at: Any, gradient: Array | Blend, numbers: Sequence[Any]
) -> None:
    """Update the part `at` of host arrays that no loop can write: those of float16, or laid out in another order."""
    dtype = np.promote_types(state[0].dtype, np.float32)
    copies = [np.ascontiguousarray(array[at], dtype) for array in state]
    update_all(formula, copies, np.asarray(computed(gradient), dtype), numbers)
    for array, copy in zip(state, copies, strict=True):
        array[at] = copy


def update_rows(
    formula: Formula, state: Sequence[Array], rows: np.ndarray, gradient: Array | Blend, numbers: Sequence[Any]
) -> None:
    """Update the distinct `rows` of the matrices in `state`, which all have the same shape."""
    shape = len(state[0]), gradient.shape[1]
    for matrix in state:
        if matrix.shape != shape:
            raise ValueError("a table, its gradient and its optimizer state must have the same shape")
    if isinstance(gradient, Blend) or on_host(gradient):
        if not has_flat_view(state[0]) or len({matrix.strides for matrix in state}) > 1:
            return _update_copies(formula, state, rows, gradient, numbers)
        loop, floats, at = _loops(formula).by_row, _floats(numbers), flat_ids(rows)
        flat, strides = zip(*map(flat_view, state), strict=True)

        def run(part: slice) -> None:
            some = gradient[part]
            x, blend = (
                (some.x, (some.y, some.a, some.b, some.picks)) if isinstance(some, Blend) else (frozen(some), None)
            )
            loop(flat, strides[0], at[part], x, blend, floats)

        in_slices(run, len(at), math.prod(gradient.shape) * flat[0].itemsize * (len(flat) + 1))
    elif cuda.takes(*state):
        at = to_device(flat_ids(rows), gradient)
        cuda_formula.update(formula, state, at, _laid_out_as(state[0], gradient), numbers)
    else:
        at = to_device(rows, gradient)
        for matrix, new in zip(state, formula(gradient, *(matrix[at] for matrix in state), *numbers), strict=True):
            matrix[at] = new
    return None


def _laid_out_as(state: Array, gradient: Array) -> Array:
    return gradient.astype(state.dtype, "C", copy=False)


def _floats(numbers: Sequence[Any]) -> tuple[float, ...]:
    # A hash table is on the host even when its learning rate is on a device.
    return tuple([float(n if isinstance(n, (float, int)) else to_host(n).item()) for n in numbers])


class _Loops(NamedTuple):
    dense: Callable[..., None]
    by_row: Callable[..., None]


@functools.cache
def _loops(formula: Formula) -> _Loops:
    parts: list[Formula] = [
        formula,
        *(f for f in inspect.getclosurevars(formula).globals.values() if inspect.isfunction(f)),
    ]
    for part in parts:
        _inline(part)

    def dense(state: tuple[Array, ...], x: Array, blend: Any, floats: Any, start: int, stop: int) -> None:
        numbers = _cast(state[0], floats)
        for i in range(start, stop):
            at = np.uint64(i)
            _store(state, at, formula(*((_blended(x, blend, at),) + _load(state, at) + numbers)))  # noqa: RUF005

    def by_row(state: tuple[Array, ...], stride: int, rows: np.ndarray, x: Array, blend: Any, floats: Any) -> None:
        dim, numbers = x.shape[1], _cast(state[0], floats)
        for i in range(len(rows)):
            if i + AHEAD < len(rows):
                for array in state:
                    prefetch_row(array, rows[i + AHEAD] * stride, dim)
            start, row = rows[i] * stride, _row(x, blend, i)
            for j in range(dim):
                at = np.uint64(start + j)
                _store(state, at, formula(*((_blended(row[0], row[1], np.uint64(j)),) + _load(state, at) + numbers)))  # noqa: RUF005

    # Numba names the cached code after the function, and would not notice that a formula has changed.
    codes = sorted((part.__code__ for part in parts), key=lambda code: code.co_name)
    digest = hashlib.sha256(marshal.dumps([(c.co_code, c.co_consts, c.co_names) for c in codes], 2)).hexdigest()
    for loop in (dense, by_row):
        loop.__qualname__ = f"{formula.__name__}_{loop.__name__}_{digest[:12]}"
    # Without reference counts in the way, the inner loop vectorizes.
    return _Loops(compiled(dense, _nrt=False), compiled(by_row, _nrt=False))


# Numba calls each of these with its arguments' types, and inlines the function that it returns.


def _cast(like: Any, floats: Any) -> Any:
    """Each number in the dtype of `like`, as a tuple."""
    if len(floats) == 0:
        return lambda like, floats: ()
    return lambda like, floats: (like.dtype.type(floats[0]),) + _cast(like, floats[1:])  # noqa: RUF005


def _blended(x: Any, blend: Any, at: Any) -> Any:
    """Element `at` of `x`, or if `blend` is (y, a, b), of `a * x + b * y`."""
    if not hasattr(blend, "types"):
        return lambda x, blend, at: x[at]
    return lambda x, blend, at: x.dtype.type(blend[1]) * x[at] + x.dtype.type(blend[2]) * blend[0][at]


def _row(x: Any, blend: Any, i: Any) -> Any:
    """The `x` and `blend` of row i alone, where `blend` is None or (y, a, b, picks)."""

    def picked(x: Any, blend: Any, i: Any) -> Any:
        y, a, b, picks = blend
        p, q = picks[i, 0], picks[i, 1]
        return x[max(p, 0)], (y[max(q, 0)], a if p >= 0 else 0.0, b if q >= 0 else 0.0)

    return picked if hasattr(blend, "types") else lambda x, blend, i: (x[i], None)


def _load(arrays: Any, at: Any) -> Any:
    """Element `at` of each array, as a tuple."""
    if len(arrays) == 0:
        return lambda arrays, at: ()
    return lambda arrays, at: (arrays[0][at],) + _load(arrays[1:], at)  # noqa: RUF005


def _store(arrays: Any, at: Any, values: Any) -> Any:
    """The reverse of `_load`."""
    if len(arrays) == 0:
        return lambda arrays, at, values: None
    least = np.finfo(arrays[0].dtype.name).tiny
    zero = least - least

    def store(arrays: Any, at: Any, values: Any) -> None:
        arrays[0][at] = zero if abs(values[0]) < least else values[0]
        _store(arrays[1:], at, values[1:])

    return store


for _function in (_cast, _blended, _row, _load, _store):
    overload(_function, _function, _nrt=False)
