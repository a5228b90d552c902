"""Operators that rearrange elements without changing them."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import INT32, Dim, Shape, VarType, as_shape, product
from psfluid.kernels.device import filled, to_device
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.elementwise import sum_to
from psfluid.ops.integers import resolved
from psfluid.ops.shapes import axis_of, shaped


def rearranged(x: VarType, shape: Sequence[Dim]) -> VarType:
    """`x` in another shape, with its LoD if it has as many rows."""
    return shaped(x, shape, lod_level=x.lod_level if tuple(shape[:1]) == x.shape[:1] else 0)


@operator("shape", ("Input",))
class ShapeOf(Op):
    """The lengths of the axes of Input."""

    differentiable = False

    def infer(self, input: VarType) -> VarType:
        return VarType((input.rank,), INT32)

    def kernel(self, input: Array) -> Array:
        return to_device(np.array(input.shape, INT32), input)


class Reshaping(Op):
    """The elements of X, in order, in another shape."""

    aliases: ClassVar[bool | tuple[str, ...]] = True

    def grad(self, b: Builder, x: Var, *others: Var) -> Var | tuple[Var | None, ...]:
        d_x = b.emit("reshape_like", others[-1], x)
        return (d_x, *[None] * (len(self.inputs) - 1)) if len(self.inputs) > 1 else d_x


def reshaped(source: Shape, shape: tuple[int, ...]) -> list[Any]:
    """What `shape` stands for, when it is asked of a tensor of the shape `source`."""
    require(shape and shape.count(-1) <= 1 and min(shape) >= -1, "shape may hold one -1, and nothing smaller")
    require(0 not in shape[len(source) :], "a 0 in shape has no axis of X to copy")
    dims = [source[i] if n == 0 else None if n == -1 else n for i, n in enumerate(shape)]
    # Copied axes cancel, so the rest can be checked even where their lengths are unknown.
    have = product(tuple(dim for i, dim in enumerate(source) if shape[i : i + 1] != (0,)))
    want = math.prod(n for n in shape if n > 0)
    if have is not None:
        require(have % want == 0 if -1 in shape else have == want, f"the elements of X do not fill {list(shape)}")
        if -1 in shape:
            dims[shape.index(-1)] = have // want
    return dims


@operator("reshape", ("X", "ShapeTensor*"))
class Reshape(Reshaping):
    """In `shape`, or ShapeTensor, 0 copies X's length on that axis, and one -1 takes what is left."""

    shape: tuple[int, ...] = ()

    def infer(self, x: VarType, lengths: Sequence[VarType] = ()) -> VarType:
        if lengths:
            return shaped(
                x, [dim or (None if dim is None else x.shape[i]) for i, dim in enumerate(as_shape(self.shape))]
            )
        return shaped(x, reshaped(x.shape, self.shape))

    def kernel(self, x: Array, lengths: Sequence[Array] = ()) -> Array:
        shape = resolved(self.shape, lengths)
        return x.reshape(reshaped(x.shape, shape) if 0 in shape else shape)


@operator("reshape_like", ("X", "Like"))
class ReshapeLike(Reshaping):
    """X in the shape of Like."""

    aliases = ("X",)

    def infer(self, x: VarType, like: VarType) -> VarType:
        return VarType(like.shape, x.dtype)

    def kernel(self, x: Array, like: Array) -> Array:
        return x.reshape(like.shape)


@operator("flatten")
class Flatten(Reshaping):
    """A matrix whose rows are the axes before `axis`."""

    axis: int = 1

    def infer(self, x: VarType) -> VarType:
        require(0 <= self.axis <= x.rank, f"axis must be from 0 to {x.rank}, not {self.axis}")
        return rearranged(x, [product(x.shape[: self.axis]), product(x.shape[self.axis :])])

    def kernel(self, x: Array) -> Array:
        return x.reshape(math.prod(x.shape[: self.axis]), math.prod(x.shape[self.axis :]))


@operator("squeeze")
class Squeeze(Reshaping):
    """X without `axes`, which have length 1, or if none is named, without every such axis."""

    axes: tuple[int, ...] = ()

    def target(self, source: Shape) -> list[Any]:
        axes = {axis_of(axis, len(source)) for axis in self.axes} or {i for i, dim in enumerate(source) if dim == 1}
        for axis in axes:
            require(source[axis] in (1, None), f"axis {axis} has length {source[axis]}, not 1")
        return [dim for i, dim in enumerate(source) if i not in axes] or [1]

    def infer(self, x: VarType) -> VarType:
        return rearranged(x, self.target(x.shape))

    def kernel(self, x: Array) -> Array:
        return x.reshape(self.target(x.shape))


@operator("unsqueeze", ("X", "AxesTensorList*"))
class Unsqueeze(Reshaping):
    """X with an axis of length 1 inserted at each of `axes` in turn."""

    axes: tuple[int, ...] = ()

    @staticmethod
    def target(source: Shape, axes: tuple[int, ...]) -> list[Any]:
        dims = list(source)
        for axis in axes:
            dims.insert(axis_of(axis, len(dims) + 1), 1)
        return dims

    def infer(self, x: VarType, axes: Sequence[VarType]) -> VarType:
        if axes:
            return VarType((None,) * (x.rank + len(self.axes)), x.dtype)
        return rearranged(x, self.target(x.shape, self.axes))

    def kernel(self, x: Array, axes: Sequence[Array]) -> Array:
        return x.reshape(self.target(x.shape, resolved(self.axes, axes)))


@operator("transpose")
class Transpose(Op):
    """Axis i of Out is axis `axis[i]` of X."""

    axis: tuple[int, ...]

    def order(self, rank: int) -> list[int]:
        order = [axis_of(axis, rank) for axis in self.axis]
        require(sorted(order) == list(range(rank)), f"{list(self.axis)} is not an order of {rank} axes")
        return order

    def infer(self, x: VarType) -> VarType:
        return VarType(tuple(x.shape[axis] for axis in self.order(x.rank)), x.dtype)

    def kernel(self, x: Array) -> Array:
        return x.transpose(self.axis).copy()  # a view would pass its order in memory on to every later result

    def grad(self, b: Builder, x: Var, out: Var, d_out: Var) -> Var:
        return b.emit("transpose", d_out, axis=np.argsort(self.order(x.type.rank)).tolist())


@operator("reverse")
class Reverse(Op):
    """X, backwards along each of `axis`."""

    axis: tuple[int, ...]

    def infer(self, x: VarType) -> VarType:
        for axis in self.axis:
            axis_of(axis, x.rank)
        return VarType(x.shape, x.dtype)

    def kernel(self, x: Array) -> Array:
        return np.flip(x, self.axis).copy()

    def grad(self, b: Builder, x: Var, out: Var, d_out: Var) -> Var:
        return b.emit("reverse", d_out, axis=self.axis)


def interleaved(counts: Sequence[int], lengths: Sequence[int]) -> tuple[int, ...]:
    """The shape in which each axis of a tiled tensor is two: which tile, and where in it."""
    return tuple(n for pair in zip(counts, lengths, strict=True) for n in pair)


def tiled(x: Array, counts: Sequence[int]) -> Array:
    """`np.tile` in one pass."""
    out = np.empty(interleaved(counts, x.shape), x.dtype, like=x)
    out[...] = x.reshape(interleaved([1] * x.ndim, x.shape))
    return out.reshape([count * n for count, n in zip(counts, x.shape, strict=True)])


class Tiling(Op):
    """Copies of X, side by side along each axis."""

    aliases = True  # the gradient of a single copy is a view

    def backward(self, x: Array, d_out: Array) -> Array:
        counts = [total // n if n else 0 for total, n in zip(d_out.shape, x.shape, strict=True)]
        tiles = d_out.reshape(interleaved(counts, x.shape))
        return sum_to(tiles, interleaved([1] * x.ndim, x.shape), -1).reshape(x.shape)


@operator("expand", ("X", "ExpandTimesTensor*"))
class Expand(Tiling):
    """X, repeated `expand_times[i]` times along each axis i."""

    no_grad = ("ExpandTimesTensor",)
    expand_times: tuple[int, ...]

    def infer(self, x: VarType, times: Sequence[VarType]) -> VarType:
        require(len(self.expand_times) == x.rank, f"expand_times needs {x.rank} numbers, one for each axis")
        require(times or min(self.expand_times) > 0, "expand_times must be positive")
        return rearranged(x, [product(pair) for pair in zip(x.shape, as_shape(self.expand_times), strict=True)])

    def kernel(self, x: Array, times: Sequence[Array]) -> Array:
        return tiled(x, resolved(self.expand_times, times))


@operator("expand_as", ("X", "TargetTensor"))
class ExpandAs(Tiling):
    """X, repeated to fill the shape of TargetTensor."""

    no_grad = ("TargetTensor",)

    @staticmethod
    def counts(source: Shape, target: Shape) -> list[int]:
        require(len(source) == len(target), "X and TargetTensor must have as many dimensions")
        known = [(m, n) for m, n in zip(source, target, strict=True) if m is not None and n is not None]
        require(all(n % m == 0 if m else n == 0 for m, n in known), "copies of X do not fill TargetTensor")
        return [n // m if m else 1 for m, n in known]

    def infer(self, x: VarType, target: VarType) -> VarType:
        self.counts(x.shape, target.shape)
        return VarType(target.shape, x.dtype)

    def kernel(self, x: Array, target: Array) -> Array:
        return tiled(x, self.counts(x.shape, target.shape))


@operator("pad")
class Pad(Op):
    """X, with `paddings[2 * i]` elements before it and `paddings[2 * i + 1]` after it along each axis i."""

    aliases = True  # the gradient is a view
    paddings: tuple[int, ...]
    pad_value: float = 0.0

    def target(self, source: Shape) -> list[Any]:
        return [None if n is None else n + sum(self.paddings[2 * i : 2 * i + 2]) for i, n in enumerate(source)]

    def inside(self, padded: tuple[int, ...]) -> tuple[slice, ...]:
        return tuple(slice(self.paddings[2 * i], n - self.paddings[2 * i + 1]) for i, n in enumerate(padded))

    def infer(self, x: VarType) -> VarType:
        require(len(self.paddings) == 2 * x.rank, f"paddings needs {2 * x.rank} numbers, two for each axis")
        require(min(self.paddings) >= 0, "paddings must not be negative")
        return shaped(x, self.target(x.shape), lod_level=0 if any(self.paddings[:2]) else x.lod_level)

    def kernel(self, x: Array) -> Array:
        out = filled(self.target(x.shape), self.pad_value, x.dtype, x)
        out[self.inside(out.shape)] = x
        return out

    def backward(self, d_out: Array) -> Array:
        return d_out[self.inside(d_out.shape)]
