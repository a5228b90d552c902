"""Operators that rearrange elements without changing them."""

import itertools

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import Dim, Shape, VarType, product
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import agreed, axis_of, same_dtype, shaped


class Reshaping(Op):
    """The elements of X, in order, in another shape."""

    aliases = True

    def grad(self, b: Builder, x: Var, *others: Var) -> Var | tuple[Var | None, ...]:
        d_x = b.emit("reshape_like", others[-1], x)
        return (d_x, *[None] * (len(self.inputs) - 1)) if len(self.inputs) > 1 else d_x


@operator("reshape")
class Reshape(Reshaping):
    """In `shape`, 0 copies X's length on that axis, and one -1 takes what is left."""

    shape: tuple[int, ...] = ()

    def target(self, source: Shape) -> list[Dim]:
        require(self.shape.count(-1) <= 1 and min(self.shape) >= -1, "shape may hold one -1, and nothing smaller")
        require(0 not in self.shape[len(source) :], "a 0 in shape has no axis of X to copy")
        dims = [source[i] if n == 0 else None if n == -1 else n for i, n in enumerate(self.shape)]
        # Copied axes cancel, so the rest can be checked even where their lengths are unknown.
        have = product(tuple(dim for i, dim in enumerate(source) if self.shape[i : i + 1] != (0,)))
        want = product(tuple(n for n in self.shape if n > 0))
        if have is not None and want is not None:
            fits = have % want == 0 if -1 in self.shape else have == want
            require(fits, f"the elements of X do not fill the shape {list(self.shape)}")
            if -1 in self.shape:
                dims[self.shape.index(-1)] = have // want
        return dims

    def infer(self, x: VarType) -> VarType:
        return shaped(x, self.target(x.shape))

    def kernel(self, x: Array) -> Array:
        return x.reshape(self.target(x.shape) if 0 in self.shape else self.shape)  # type: ignore[arg-type]


@operator("reshape_like", ("X", "Like"))
class ReshapeLike(Reshaping):
    """X in the shape of Like."""

    def infer(self, x: VarType, like: VarType) -> VarType:
        return VarType(like.shape, x.dtype)

    def kernel(self, x: Array, like: Array) -> Array:
        return x.reshape(like.shape)


@operator("concat", ("X*",))
class Concat(Op):
    """Join tensors along an axis."""

    aliases = True  # the gradients are views
    axis: int = 0

    def infer(self, x: list[VarType]) -> VarType:
        require(len({part.rank for part in x}) == 1, "X must be one or more tensors with as many dimensions")
        same_dtype(*x)
        axis = axis_of(self.axis, x[0].rank)
        shape = [
            (None if None in dims else sum(dims)) if i == axis else agreed(list(dims), f"the lengths of axis {i}")
            for i, dims in enumerate(zip(*(part.shape for part in x), strict=True))
        ]
        return shaped(x[0], shape, lod_level=x[0].lod_level if axis else 0)

    def kernel(self, x: list[Array]) -> Array:
        return np.concatenate(x, self.axis)

    def backward(self, x: list[Array], d_out: Array) -> list[Array]:
        before = (slice(None),) * (self.axis % d_out.ndim)
        bounds = itertools.accumulate((part.shape[self.axis] for part in x), initial=0)
        return [d_out[(*before, slice(start, stop))] for start, stop in itertools.pairwise(bounds)]
