"""Tracing NumPy code. It is called on symbols, which write down in C what it does to each element.

A symbol has only the methods that it can get right. So code that sorts, multiplies matrices or looks at a value fails.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from psfluid.kernels import cuda_code
from psfluid.kernels.cuda_code import Lengths, Unknown, Untraceable, Value, computed, constant, converted

# Unlike C's fmax and fmin, NumPy's maximum and minimum pass a NaN on.
_ON_NUMBERS: dict[Any, str] = {
    np.add: "{0} + {1}",
    np.subtract: "{0} - {1}",
    np.multiply: "{0} * {1}",
    np.positive: "{0}",
    np.negative: "-{0}",
    np.square: "{0} * {0}",
    np.sign: "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    np.maximum: "{0} > {1} || {0} != {0} ? {0} : {1}",
    np.minimum: "{0} < {1} || {0} != {0} ? {0} : {1}",
    np.less: "{0} < {1}",
    np.less_equal: "{0} <= {1}",
    np.greater: "{0} > {1}",
    np.greater_equal: "{0} >= {1}",
    np.equal: "{0} == {1}",
    np.not_equal: "{0} != {1}",
}
_ON_FLOATS: dict[Any, str] = {
    np.divide: "{0} / {1}",
    np.reciprocal: "1 / {0}",
    np.absolute: "fabs({0})",
    np.power: "pow({0}, {1})",
    np.fmod: "fmod({0}, {1})",
    np.copysign: "copysign({0}, {1})",
    **{ufunc: f"{ufunc.__name__}({{0}})" for ufunc in (np.sqrt, np.exp, np.expm1, np.log, np.log1p, np.tanh)},
    **{ufunc: f"{ufunc.__name__}({{0}})" for ufunc in (np.sin, np.cos, np.floor, np.ceil, np.trunc, np.rint)},
    **{ufunc: f"a{ufunc.__name__[3:]}({{0}})" for ufunc in (np.arcsin, np.arccos, np.arctan)},
}
_ON_BOOLEANS: dict[Any, str] = {
    **dict.fromkeys((np.logical_and, np.bitwise_and), "{0} && {1}"),
    **dict.fromkeys((np.logical_or, np.bitwise_or), "{0} || {1}"),
    **dict.fromkeys((np.logical_xor, np.bitwise_xor, np.not_equal), "{0} != {1}"),
    **dict.fromkeys((np.logical_not, np.invert), "!{0}"),
    np.equal: "{0} == {1}",
}
_IN_C = {"f": _ON_NUMBERS | _ON_FLOATS, "i": _ON_NUMBERS, "b": _ON_BOOLEANS}
_MOST_PARTS = 4  # of a concatenation, whose work grows as their square


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """Stands in for an array. It can be written to, unless its memory would be `shared` with an input or a view."""

    def __init__(self, value: Value, shared: bool = False) -> None:
        self.value, self.shared = value, shared
        self.shape, self.dtype, self.ndim = value.shape, value.dtype, len(value.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> "Symbol":
        (out,), dtype = options.pop("out", (None,)), options.pop("dtype", None)
        if method != "__call__" or options or ufunc.nout != 1:
            raise Untraceable(f"it uses {ufunc.__name__} on more than single elements")
        fixed = {} if dtype is None else {"signature": (*[None] * ufunc.nin, np.dtype(dtype))}
        *loop, result = ufunc.resolve_dtypes((*map(_dtype_of, operands), None), **fixed)  # type: ignore[arg-type]
        template = _IN_C.get(loop[0].kind, {}).get(ufunc)
        if template is None:
            raise Untraceable(f"there is no C for {ufunc.__name__} of {loop[0]}")
        value = computed(template, list(map(_as_value, operands, loop)), result)
        return Symbol(value) if out is None else _copy_to(out, Symbol(value), launches=False)

    def __array_function__(self, function: Any, types: Any, arguments: Any, options: Any) -> Any:
        if function not in _FUNCTIONS:
            raise Untraceable(f"there is no C for {function.__name__}")
        return _FUNCTIONS[function](*arguments, **options)

    def astype(self, dtype: Any, *, copy: bool = True) -> "Symbol":
        if self.dtype == dtype and not copy:
            return self
        return Symbol(computed("{0}", [converted(self.value, np.dtype(dtype))], np.dtype(dtype)))

    def copy(self) -> "Symbol":
        return self.astype(self.dtype)

    def clip(self, low: Any, high: Any, out: "Symbol | None" = None) -> "Symbol":
        dtype = _common_dtype(self, low, high)
        template = "{0} < {1} ? ({1} > {2} ? {2} : {1}) : {0} > {2} ? {2} : {0}"
        if any(isinstance(bound, Symbol) or bound != bound for bound in (low, high)):
            raise Untraceable("a bound may be NaN")
        result = Symbol(computed(template, [_as_value(item, dtype) for item in (self, low, high)], dtype))
        return result if out is None else _copy_to(out, result, launches=False)

    def sum(self, axis: Any, dtype: Any = None, keepdims: bool = False) -> "Symbol":
        if self.dtype.kind != "f" or not (dtype is None or dtype == self.dtype):
            raise Untraceable("it sums in another dtype")
        return self._fold(np.add, axis, keepdims)

    def max(self, axis: Any, *, keepdims: bool = False) -> "Symbol":
        return self._fold(np.maximum, axis, keepdims)

    def min(self, axis: Any, *, keepdims: bool = False) -> "Symbol":
        return self._fold(np.minimum, axis, keepdims)

    def _fold(self, ufunc: np.ufunc, axes: Any, keepdims: bool) -> "Symbol":
        (axis,) = np.lib.array_utils.normalize_axis_tuple(axes, self.ndim)
        value = cuda_code.folded(_IN_C[self.dtype.kind][ufunc], self.value, axis)
        return Symbol(value if keepdims else cuda_code.reshaped(value, self.shape[:axis] + self.shape[axis + 1 :]))

    def erf(self) -> "Symbol":
        """The error function, which NumPy lacks."""
        return Symbol(computed("erf({0})", [self.value], self.dtype))

    def reshape(self, *shape: Any) -> "Symbol":
        lengths = list(shape[0] if isinstance(shape[0], tuple | list) else shape)
        for axis, length in enumerate(lengths):
            if not isinstance(length, Unknown) and length == -1:
                lengths[axis] = _left_over(self.shape, lengths[:axis] + lengths[axis + 1 :])
        return self._view(cuda_code.reshaped(self.value, tuple(lengths)))

    def __getitem__(self, index: Any) -> "Symbol":
        items = index if isinstance(index, tuple) else (index,)
        items = (*items, *[slice(None)] * (self.ndim - len(items)))
        starts, lengths = zip(*(_span(*pair) for pair in zip(items, self.shape, strict=True)), strict=True)
        kept = tuple(length for length, item in zip(lengths, items, strict=True) if isinstance(item, slice))
        return self._view(cuda_code.reshaped(cuda_code.window(self.value, self.shape, lengths, starts), kept))

    def __setitem__(self, index: Any, source: Any) -> None:
        if index is not ...:
            raise Untraceable("it writes to a part of an array")
        _copy_to(self, source, "unsafe")

    def _view(self, value: Value) -> "Symbol":
        self.shared = True
        return Symbol(value, shared=True)

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise Untraceable("it looks at the values of an array")

    __array__ = __bool__ = __iter__ = _refuse


def _dtype_of(operand: Any) -> Any:
    """Python's int and float stand for themselves, since they take the dtype of the array that they meet."""
    if isinstance(operand, Symbol | np.generic):
        return operand.dtype
    if type(operand) not in (bool, int, float):
        raise Untraceable(f"it computes with a {type(operand).__name__}")
    return np.dtype(bool) if type(operand) is bool else type(operand)


def _common_dtype(*operands: Any) -> np.dtype:
    return np.result_type(*(kind if isinstance(kind := _dtype_of(item), np.dtype) else item for item in operands))


def _as_value(operand: Any, dtype: np.dtype) -> Value:
    _dtype_of(operand)
    return converted(operand.value, dtype) if isinstance(operand, Symbol) else constant(operand, dtype)


def _span(item: Any, length: Any) -> tuple[int, Any]:
    """The start and the length of what one index takes of its axis."""
    if type(item) is int:
        return range(length)[item], 1
    if not isinstance(item, slice) or item.step not in (None, 1):
        raise Untraceable("it picks elements that are not side by side")
    if item.start is None and item.stop is None:
        return 0, length
    return range(length)[item].start, len(range(length)[item])


def _left_over(shape: Lengths, others: Sequence[Any]) -> Any:
    """What -1 stands for beside `others`, which `reshaped` then checks."""
    left = [n for n in shape if isinstance(n, Unknown) and not any(n is other for other in others)]
    have, used = (math.prod(n for n in lengths if not isinstance(n, Unknown)) for lengths in (shape, others))
    return left[0] if left else have // used


def _copy_to(target: Symbol, source: Any, casting: Any = "same_kind", launches: bool = True) -> Symbol:
    if target.shared or not np.can_cast(_common_dtype(source), target.dtype, casting):
        raise Untraceable("it writes to shared memory, or to a narrower kind of number")
    value = cuda_code.broadcast(_as_value(source, target.dtype), target.shape)
    target.value = computed("{0}", [value], target.dtype, launches)
    return target


def _empty(shape: Any, dtype: Any = float) -> Symbol:
    def unset(code: Any, index: str) -> NoReturn:
        raise Untraceable("it reads memory that it has not written")

    lengths = shape if isinstance(shape, tuple | list) else [shape]
    return Symbol(
        Value(tuple(n if isinstance(n, Unknown) else operator.index(n) for n in lengths), np.dtype(dtype), unset)
    )


def _where(condition: Symbol, yes: Any, no: Any) -> Symbol:
    dtype = _common_dtype(yes, no)
    operands = _as_value(condition, np.dtype(bool)), _as_value(yes, dtype), _as_value(no, dtype)
    return Symbol(computed("{0} ? {1} : {2}", operands, dtype))


def _concatenate(parts: Sequence[Symbol], axis: int = 0) -> Symbol:
    if len(parts) > _MOST_PARTS:
        raise Untraceable("it joins too many arrays")
    return Symbol(cuda_code.joined([part.value for part in parts], range(parts[0].ndim)[axis]))


def _put_along_axis(target: Symbol, places: Symbol, source: Any, axis: int) -> None:
    new = cuda_code.replaced(target.value, places.value, _as_value(source, target.dtype), range(target.ndim)[axis])
    _copy_to(target, Symbol(new), launches=False)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.clip: Symbol.clip,
    np.concatenate: _concatenate,
    np.copyto: _copy_to,
    np.empty: _empty,
    np.put_along_axis: _put_along_axis,
    np.take_along_axis: lambda x, places, axis: Symbol(cuda_code.picked(x.value, places.value, range(x.ndim)[axis])),
    np.where: _where,
    np.zeros: lambda shape, dtype=float: _copy_to(_empty(shape, dtype), 0, "unsafe"),
    np.zeros_like: lambda x: _copy_to(_empty(x.shape, x.dtype), 0, "unsafe"),
}
