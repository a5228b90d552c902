"""Arrays as C expressions for their elements, and the statements that evaluate those."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from psfluid.kernels.cuda import C_TYPES

# A thread computes for itself all that its element depends on, so its neighbours repeat much of that.
_MOST_WORK = 600  # statements run for one element
_LONGEST_FOLD = 16


class Untraceable(TypeError):
    """A function has done something that one elementwise kernel cannot."""


class Unknown:
    """A length that a kernel learns at its launch. It equals itself, and any other question about it is refused."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _refuse(self) -> NoReturn:
        raise Untraceable("it depends on a length that is not known yet")

    def __eq__(self, other: object) -> bool:
        return self is other or self._refuse()

    def __repr__(self) -> str:
        return self.name

    __bool__, __hash__ = _refuse, object.__hash__


Lengths = tuple[Any, ...]
"""A shape, of whole numbers and `Unknown`s."""


@functools.cache
def unknown(axis: int) -> Unknown:
    """The length of every input that leaves this axis open."""
    return Unknown(f"d{axis}")


def is_one(length: Any) -> bool:
    """Whether a length is known to be 1."""
    return not isinstance(length, Unknown) and length == 1


def size_of(shape: Lengths) -> str:
    """The number of elements in C, spelled alike for shapes that are sure to have as many."""
    names = sorted(length.name for length in shape if isinstance(length, Unknown))
    known = str(math.prod(length for length in shape if not isinstance(length, Unknown)))
    return f"({' * '.join([known, *names])})" if names else known


@dataclass(frozen=True, eq=False)
class Value:
    """An array. `element(code, index)` is C for its element at a flat index, in row-major order."""

    shape: Lengths
    dtype: np.dtype
    element: Callable[["Code", str], str]
    launches: bool = False  # whether CuPy would run a kernel to make it

    def __post_init__(self) -> None:
        if self.dtype.name not in C_TYPES or any(not isinstance(n, Unknown) and n < 1 for n in self.shape):
            raise Untraceable(f"a kernel cannot hold {self.dtype}{list(self.shape)}")


@dataclass(frozen=True)
class Loop:
    """A loop in `outer` along one axis of `shape`. It begins at the flat index `start`, and is now at `index`."""

    outer: "Code"
    shape: Lengths
    axis: int
    start: str
    index: str


class Code:
    """The statements of one scope, in which nothing is computed twice."""

    def __init__(self, loop: Loop | None = None) -> None:
        self.loop = loop
        self.lines: list[str] = []
        self.used: set[Value] = loop.outer.used if loop else set()
        self._prefix: str = loop.outer._prefix + "v" if loop else "v"
        self._work = 0
        self._elements: dict[tuple[Value, str], str] = {}
        self._declared: dict[tuple[str, str], str] = {}

    def at(self, value: Value, index: str) -> str:
        """The variable that holds an element."""
        if (value, index) not in self._elements:
            self._elements[value, index] = self.variable(C_TYPES[value.dtype.name], value.element(self, index))
            self.used.add(value)
        return self._elements[value, index]

    def variable(self, type: str, expression: str) -> str:
        """The variable that holds `expression`."""
        if (type, expression) not in self._declared:
            self._declared[type, expression] = self._declare(type, expression, 1)
        return self._declared[type, expression]

    def fold(self, template: str, value: Value, axis: int, start: str) -> str:
        """The variable that holds the elements along `axis` from `start`, combined in order by `template`."""
        step, index, length = f"k{self._prefix}", f"i{self._prefix}", value.shape[axis]
        inner = Code(Loop(self, value.shape, axis, start, index))
        element = inner.at(value, index)
        name = self._declare(C_TYPES[value.dtype.name], "0", length * (inner._work + 1))
        body = [
            f"I {index} = {start} + {step} * {size_of(value.shape[axis + 1 :])};",
            *inner.lines,
            f"{name} = {step} ? ({template.format(name, element)}) : {element};",
        ]
        self.lines += [f"for (I {step} = 0; {step} < {length}; {step}++) {{", *(f"    {line}" for line in body), "}"]
        return name

    def _declare(self, type: str, expression: str, work: int) -> str:
        self._work += work
        if self._work > _MOST_WORK:
            raise Untraceable("it is too long for one kernel")
        name = f"{self._prefix}{len(self.lines)}"
        self.lines.append(f"{type} {name} = {expression};")
        self._declared[type, name] = name  # so that a view declares nothing
        return name


def constant(number: Any, dtype: np.dtype) -> Value:
    """`number`, rounded to `dtype` as NumPy rounds it."""
    with np.errstate(over="ignore"):
        exact = dtype.type(number).item()
    if dtype.kind != "f":
        text = f"{exact + 1}LL - 1" if exact < 0 else f"{exact:d}LL"  # the least int64 has no literal
    elif math.isfinite(exact):
        text = repr(exact)
    else:
        text = f"__longlong_as_double({np.float64(exact).view(np.int64)}LL)"
    return Value((), dtype, lambda code, index: text)


def computed(template: str, operands: Sequence[Value], dtype: np.dtype, launches: bool = True) -> Value:
    """`template` filled in with each element of the broadcast operands."""
    rank = max(len(operand.shape) for operand in operands)
    columns = zip(*(_padded(operand.shape, rank) for operand in operands), strict=True)
    shape = tuple(next((length for length in column if not is_one(length)), 1) for column in columns)
    spread = [broadcast(operand, shape) for operand in operands]
    return Value(shape, dtype, lambda code, i: template.format(*[code.at(item, i) for item in spread]), launches)


def converted(value: Value, dtype: np.dtype) -> Value:
    """`value` in another dtype."""
    return value if value.dtype == dtype else computed(f"({C_TYPES[dtype.name]}){{0}}", [value], dtype, False)


def broadcast(value: Value, shape: Lengths) -> Value:
    """`value`, repeated to fill `shape`."""
    own = _padded(value.shape, len(shape))
    if len(own) > len(shape) or not all(is_one(m) or m == n for m, n in zip(own, shape, strict=True)):
        raise Untraceable(f"{list(value.shape)} does not broadcast to {list(shape)}")
    return reshaped(value, shape) if size_of(own) == size_of(shape) else window(value, own, shape, [0] * len(shape))


def reshaped(value: Value, shape: Lengths) -> Value:
    """The same elements in another shape."""
    if size_of(shape) != size_of(value.shape):
        raise Untraceable(f"{list(value.shape)} may not fill {list(shape)}")
    return Value(shape, value.dtype, lambda code, index: code.at(value, index))


def window(value: Value, whole: Lengths, shape: Lengths, starts: Sequence[int]) -> Value:
    """The block of `shape` from `starts` on, of `value` seen as `whole`. An axis of length 1 is repeated."""

    def element(code: Code, index: str) -> str:
        loop = code.loop
        if loop and (loop.index, repr(loop.shape)) == (index, repr(shape)) and is_one(whole[loop.axis]):
            return element(loop.outer, loop.start)  # the same at every turn, so it is computed before the loop
        terms = [
            f"({_coordinate(index, shape, axis)} + {start}) * {size_of(whole[axis + 1 :])}"
            for axis, start in enumerate(starts)
            if not is_one(whole[axis])
        ]
        return code.at(value, code.variable("I", " + ".join(terms)) if terms else "0")

    return Value(shape, value.dtype, element)


def joined(parts: Sequence[Value], axis: int) -> Value:
    """Values of one shape and dtype, end to end along `axis`. Every part is evaluated for each element."""
    each = parts[0].shape
    if any(part.shape != each or part.dtype != parts[0].dtype for part in parts):
        raise Untraceable("it joins arrays that differ")
    run = size_of(each[axis:])

    def element(code: Code, index: str) -> str:
        which = code.variable("I", f"{index} / {run} % {len(parts)}")
        inside = code.variable("I", f"{index} / {run} / {len(parts)} * {run} + {index} % {run}")
        *others, last = (code.at(part, inside) for part in parts)
        return "".join(f"{which} == {k} ? {name} : " for k, name in enumerate(others)) + last

    return Value((*each[:axis], each[axis] * len(parts), *each[axis + 1 :]), parts[0].dtype, element, True)


def folded(template: str, value: Value, axis: int) -> Value:
    """The elements along a short axis, combined by `template`. The axis stays, with length 1."""
    if isinstance(value.shape[axis], Unknown) or value.shape[axis] > _LONGEST_FOLD:
        raise Untraceable("it reduces an axis that may be long")

    def element(code: Code, index: str) -> str:
        return code.fold(template, value, axis, code.variable("I", _first_along(index, value.shape, axis)))

    return Value(_one_along(value.shape, axis), value.dtype, element, True)


def picked(value: Value, places: Value, axis: int) -> Value:
    """One element from each line along `axis`."""
    wanted, stride = _wrapped(places, value.shape, axis), size_of(value.shape[axis + 1 :])

    def element(code: Code, index: str) -> str:
        start = _first_along(index, value.shape, axis)
        return code.at(value, code.variable("I", f"{start} + {code.at(wanted, index)} * {stride}"))

    return Value(wanted.shape, value.dtype, element, True)


def replaced(value: Value, places: Value, new: Value, axis: int) -> Value:
    """`value`, with one element of each line along `axis` taken from `new`."""
    wanted = _wrapped(places, value.shape, axis)
    position = Value(value.shape, np.dtype(np.int64), lambda code, index: _coordinate(index, value.shape, axis))
    return computed("{0} == {1} ? {2} : {3}", [position, wanted, broadcast(new, wanted.shape), value], value.dtype)


def _wrapped(places: Value, shape: Lengths, axis: int) -> Value:
    """A position on each line along `axis`. As in CuPy, one that is out of bounds wraps around."""
    if places.dtype.kind != "i" or places.shape != _one_along(shape, axis) or isinstance(shape[axis], Unknown):
        raise Untraceable("it needs one index for each line, and lines that cannot be empty")
    return computed(f"({{0}} % {shape[axis]} + {shape[axis]}) % {shape[axis]}", [places], places.dtype, False)


def _one_along(shape: Lengths, axis: int) -> Lengths:
    return (*shape[:axis], 1, *shape[axis + 1 :])


def _first_along(index: str, shape: Lengths, axis: int) -> str:
    """C for the flat index at which a line along `axis` begins, given the line's number."""
    stride = size_of(shape[axis + 1 :])
    return f"{index} / {stride} * {size_of(shape[axis:])} + {index} % {stride}"


def _coordinate(index: str, shape: Lengths, axis: int) -> str:
    """C for the position along `axis` of the element at a flat index."""
    return f"{index} / {size_of(shape[axis + 1 :])} % {shape[axis]}"


def _padded(shape: Lengths, rank: int) -> Lengths:
    return (1,) * (rank - len(shape)) + shape
