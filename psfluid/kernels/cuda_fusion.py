"""An elementwise function of arrays as one CUDA kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import Shape
from psfluid.kernels import cuda
from psfluid.kernels.cuda_code import Code, Unknown, Untraceable, Value, size_of, unknown
from psfluid.kernels.cuda_symbols import Symbol

Results = TypeVar("Results", bound=tuple[Any, ...])
_MOST_ARRAYS = 400  # a kernel's parameters must fit in 4 KB


class Form(NamedTuple):
    """What a kernel knows of an input. Inputs that leave the same axis open must agree on its length."""

    shape: Shape
    dtype: np.dtype


class Kernel:
    """`function`, traced on inputs of these forms. That raises an error if it is not elementwise.

    Thread i computes element i of each result that has so many, from the inputs alone. So threads share nothing.
    """

    def __init__(self, function: Callable[..., Sequence[Any]], forms: Sequence[Form]) -> None:
        self._inputs = [_input(f"x{k}", form) for k, form in enumerate(forms)]
        self._results: list[Value] = [item.value for item in function(*(Symbol(x, True) for x in self._inputs))]
        scopes: dict[str, Code] = {}
        for k, result in enumerate(self._results):
            code = scopes.setdefault(size_of(result.shape), Code())
            element = code.at(result, "i")
            code.lines.append(f"y{k}[i] = {element};")
        used = {value for code in scopes.values() for value in code.used}
        self.replaces = sum(value.launches for value in used)
        """How many kernels CuPy would launch for the function."""
        self._read = [k for k, value in enumerate(self._inputs) if value in used]
        if len(self._read) + len(self._results) > _MOST_ARRAYS:
            raise Untraceable("it has too many arrays for one kernel")
        self._unknowns = list({n: None for value in self._inputs for n in value.shape if isinstance(n, Unknown)})
        parameters = [
            *(f"I {length}" for length in self._unknowns),
            *(f"const {cuda.C_TYPES[forms[k].dtype.name]}* x{k}" for k in self._read),
            *(f"{cuda.C_TYPES[result.dtype.name]}* y{k}" for k, result in enumerate(self._results)),
        ]
        blocks = ("\n        ".join([f"if (i < {size}) {{", *code.lines]) + "\n    }" for size, code in scopes.items())
        self.source = cuda.kernel_source(", ".join(parameters), "\n    ".join(blocks))
        self._plan = functools.lru_cache(maxsize=256)(self._plan_for)

    def __call__(self, arrays: Sequence[Array], like: Array) -> list[Array] | None:
        """The results, as new arrays on the current device. None, if `arrays` do not have the forms."""
        plan = self._plan(*[(array.shape, array.dtype) for array in arrays])
        if plan is None:
            return None
        count, lengths, forms = plan
        results = [np.empty(shape, dtype, like=like) for shape, dtype in forms]
        read = [arrays[k] if arrays[k].flags.c_contiguous else arrays[k].copy() for k in self._read]
        cuda.launch(self.source, count, *lengths, *read, *results)
        return results

    def _plan_for(self, *given: tuple[tuple[int, ...], np.dtype]) -> tuple[int, list[Any], list[Any]] | None:
        """The number of threads, the unknown lengths, and each result's shape and dtype."""
        found: dict[Unknown, int] = {}
        for value, (shape, dtype) in zip(self._inputs, given, strict=True):
            pairs = zip(value.shape, shape, strict=False)
            wanted = tuple(found.setdefault(m, n) if isinstance(m, Unknown) else m for m, n in pairs)
            if (len(value.shape), wanted, value.dtype) != (len(shape), shape, dtype):
                return None
        shapes = [tuple(found[n] if isinstance(n, Unknown) else n for n in result.shape) for result in self._results]
        forms = [(shape, result.dtype) for shape, result in zip(shapes, self._results, strict=True)]
        return max(map(math.prod, shapes)), [np.int64(found[length]) for length in self._unknowns], forms


def _input(name: str, form: Form) -> Value:
    shape = tuple(unknown(axis) if length is None else length for axis, length in enumerate(form.shape))
    return Value(shape, form.dtype, lambda code, index: f"{name}[{index}]")


def traced(function: Callable[..., Sequence[Any]], forms: Sequence[Form]) -> Kernel | None:
    """The kernel for `function`, if it can have one."""
    try:
        return Kernel(function, forms)
    except Exception:  # it fails in a way of its own, at the first thing that symbols lack
        return None


def at_once(function: Callable[..., Results], *arguments: Any, batched: int = 0, axis: int = -1) -> Results:
    """`function(*arguments)`, which returns a tuple of new arrays: on a GPU by one kernel, if it can be traced.

    The first argument is an array. The first `batched` are arrays that differ in length only along `axis`, and one
    kernel serves whatever their other lengths. The rest is built into the kernel, so it must seldom change: the shapes
    of other arrays, and the values of what is not one.
    """
    if type(arguments[0]) is np.ndarray:
        return function(*arguments)
    arrays = [item for item in arguments if hasattr(item, "shape")]
    if not all(map(cuda.holds, arrays)):
        return function(*arguments)
    described = (
        Form(_open_but(item.shape, axis) if k < batched else item.shape, item.dtype) if cuda.holds(item) else item
        for k, item in enumerate(arguments)
    )
    kernel = _kernel(function, *described)
    results = kernel and kernel(arrays, arrays[0])
    return cast(Results, tuple(results)) if results else function(*arguments)


def _open_but(shape: tuple[int, ...], axis: int) -> Shape:
    return tuple([length if k == axis % len(shape) else None for k, length in enumerate(shape)])


@functools.lru_cache(maxsize=1024)
def _kernel(function: Callable[..., Sequence[Any]], *described: Any) -> Kernel | None:
    def on_arrays(*symbols: Symbol) -> Sequence[Any]:
        given = iter(symbols)
        return function(*[next(given) if isinstance(item, Form) else item for item in described])

    return traced(on_arrays, [item for item in described if isinstance(item, Form)])
