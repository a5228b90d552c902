"""Matrix products."""

import math

from psfluid.ir.tensors import Array
from psfluid.ir.types import Shape, VarType
from psfluid.ir.types import product as size_of
from psfluid.kernels.products import product
from psfluid.ops.definition import operator, require
from psfluid.ops.elementwise import broadcast, sum_to
from psfluid.ops.multilinear import Multilinear
from psfluid.ops.shapes import agreed, same_dtype, shaped


def as_matrix(x: Array, leading: int) -> Array:
    """`x` with its first `leading` axes as rows and the rest as columns."""
    if x.ndim == 2 and leading == 1:
        return x
    return x.reshape(math.prod(x.shape[:leading]), math.prod(x.shape[leading:]))


def flipped(x: Array, flip: bool = True) -> Array:
    """A view of `x` with each matrix transposed, if `flip`."""
    return x.swapaxes(-1, -2) if flip else x


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` on matrices or batches of them. A batch times one matrix is a single product."""
    if a.ndim > 2 and b.ndim == 2:
        return product(as_matrix(a, a.ndim - 1), b).reshape(*a.shape[:-1], b.shape[1])
    if a.ndim == 2 and b.ndim > 2:
        return flipped(matmul(flipped(b), a.T)).copy()
    return product(a, b)


def matmul_to(a: Array, b: Array, shape: tuple[int, ...]) -> Array:
    """`a @ b`, summed over the batch axes that `shape` lacks. The sum over a whole batch is a single product."""
    if len(shape) == 2 and a.ndim > 2:
        return product(as_matrix(flipped(a), a.ndim - 1).T, as_matrix(b, b.ndim - 1))
    return sum_to(matmul(a, b), shape, -1)


@operator("mul", ("X", "Y"))
class Mul(Multilinear):
    """The product of X and Y, each flattened to a matrix after its first `*_num_col_dims` axes."""

    x_num_col_dims: int = 1
    y_num_col_dims: int = 1

    def infer(self, x: VarType, y: VarType) -> VarType:
        same_dtype(x, y)
        i, j = self.x_num_col_dims, self.y_num_col_dims
        require(0 < i < x.rank and 0 < j < y.rank, f"X needs more than {i} dimensions, and Y more than {j}")
        columns, rows = size_of(x.shape[i:]), size_of(y.shape[:j])
        require(None in (columns, rows) or columns == rows, f"X has {columns} columns but Y has {rows} rows")
        return shaped(x, x.shape[:i] + y.shape[j:])

    def kernel(self, x: Array, y: Array) -> Array:
        if x.ndim == y.ndim == 2:
            return product(x, y)
        i, j = self.x_num_col_dims, self.y_num_col_dims
        return product(as_matrix(x, i), as_matrix(y, j)).reshape(x.shape[:i] + y.shape[j:])

    def backward(
        self, x: Array, y: Array, d_out: Array, *, needs: tuple[bool, bool], rooms: tuple = (None, None)
    ) -> tuple[Array | None, Array | None]:
        if x.ndim > 2 or y.ndim > 2:
            i, j = self.x_num_col_dims, self.y_num_col_dims
            rooms = tuple(room if room is None else as_matrix(room, n) for room, n in zip(rooms, (i, j), strict=True))
            d_x, d_y = self.backward(as_matrix(x, i), as_matrix(y, j), as_matrix(d_out, i), needs=needs, rooms=rooms)
            return d_x if d_x is None else d_x.reshape(x.shape), d_y if d_y is None else d_y.reshape(y.shape)
        return product(d_out, y.T, rooms[0]) if needs[0] else None, product(x.T, d_out, rooms[1]) if needs[1] else None


@operator("matmul", ("X", "Y"))
class MatMul(Multilinear):
    """`alpha * X @ Y` over the last two axes; the others broadcast. A vector is a row as X, and a column as Y."""

    transpose_x: bool = False
    transpose_y: bool = False
    alpha: float = 1.0

    def result_shape(self, x: Shape, y: Shape) -> Shape:
        rows, inner = (1, *x)[-2:][:: -1 if self.transpose_x else 1]
        depth, columns = (y[-2:] if len(y) > 1 else (*y, 1))[:: -1 if self.transpose_y else 1]
        agreed([inner, depth], "the columns of X and the rows of Y")
        kept = [dim for dim, operand in ((rows, x), (columns, y)) if len(operand) > 1 or dim != 1]
        return (*broadcast(x[:-2], y[:-2], -1), *kept) or (1,)

    def infer(self, x: VarType, y: VarType) -> VarType:
        same_dtype(x, y)
        return shaped(x, self.result_shape(x.shape, y.shape))

    def operands(self, x: Array, y: Array) -> tuple[Array, Array]:
        left, right = x[None] if x.ndim == 1 else x, y[:, None] if y.ndim == 1 else y
        return flipped(left, self.transpose_x), flipped(right, self.transpose_y)

    def scaled(self, out: Array) -> Array:
        if self.alpha != 1:
            out *= out.dtype.type(self.alpha)
        return out

    def kernel(self, x: Array, y: Array) -> Array:
        out = self.scaled(matmul(*self.operands(x, y)))
        return out if min(x.ndim, y.ndim) > 1 else out.reshape(self.result_shape(x.shape, y.shape))  # type: ignore[arg-type]

    def backward(
        self, x: Array, y: Array, d_out: Array, *, needs: tuple[bool, bool]
    ) -> tuple[Array | None, Array | None]:
        def gradient(a: Array, b: Array, operand: Array, transposed: bool) -> Array:
            a, b = (flipped(b), flipped(a)) if transposed else (a, b)
            shape = (*operand.shape[:-2], a.shape[-2], b.shape[-1])
            return self.scaled(matmul_to(a, b, shape)).reshape(operand.shape)

        left, right = self.operands(x, y)
        batch = d_out.shape[: max(left.ndim, right.ndim) - 2]
        d_out = d_out.reshape(*batch, left.shape[-2], right.shape[-1])
        d_x = gradient(d_out, flipped(right), x, self.transpose_x) if needs[0] else None
        d_y = gradient(flipped(left), d_out, y, self.transpose_y) if needs[1] else None
        return d_x, d_y
