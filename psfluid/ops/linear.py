"""Matrix products."""

import math

from psfluid.ir.tensors import Array
from psfluid.ir.types import Shape, VarType, product
from psfluid.ops.definition import operator, require
from psfluid.ops.elementwise import broadcast, sum_to
from psfluid.ops.multilinear import Multilinear
from psfluid.ops.shapes import agreed, same_dtype, shaped


def as_matrix(x: Array, leading: int) -> Array:
    """`x` with its first `leading` axes as rows and the rest as columns."""
    if x.ndim == 2 and leading == 1:
        return x
    return x.reshape(math.prod(x.shape[:leading]), math.prod(x.shape[leading:]))


def dot(a: Array, b: Array) -> Array:
    """`a @ b`. NumPy does not hand an outer product to BLAS, and broadcasting is faster than its own loop."""
    return a * b if a.shape[-1] == b.shape[-2] == 1 else a @ b


def flipped(x: Array, flip: bool = True) -> Array:
    """A view of `x` with each matrix transposed, if `flip`."""
    return x.swapaxes(-1, -2) if flip else x


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` on matrices or batches of them. A batch times one matrix is a single product."""
    if a.ndim > 2 and b.ndim == 2:
        return dot(as_matrix(a, a.ndim - 1), b).reshape(*a.shape[:-1], b.shape[1])
    if a.ndim == 2 and b.ndim > 2:
        return flipped(matmul(flipped(b), a.T)).copy()
    return dot(a, b)


def matmul_to(a: Array, b: Array, shape: tuple[int, ...]) -> Array:
    """`a @ b`, summed over the batch axes that `shape` lacks. The sum over a whole batch is a single product."""
    if len(shape) == 2 and a.ndim > 2:
        return dot(as_matrix(flipped(a), a.ndim - 1).T, as_matrix(b, b.ndim - 1))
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
        columns, rows = product(x.shape[i:]), product(y.shape[:j])
        require(None in (columns, rows) or columns == rows, f"X has {columns} columns but Y has {rows} rows")
        return shaped(x, x.shape[:i] + y.shape[j:])

    def kernel(self, x: Array, y: Array) -> Array:
        i, j = self.x_num_col_dims, self.y_num_col_dims
        return dot(as_matrix(x, i), as_matrix(y, j)).reshape(x.shape[:i] + y.shape[j:])

    def backward(
        self, x: Array, y: Array, d_out: Array, *, needs: tuple[bool, bool]
    ) -> tuple[Array | None, Array | None]:
        d_out = as_matrix(d_out, self.x_num_col_dims)
        d_x = dot(d_out, as_matrix(y, self.y_num_col_dims).T).reshape(x.shape) if needs[0] else None
        d_y = dot(as_matrix(x, self.x_num_col_dims).T, d_out).reshape(y.shape) if needs[1] else None
        return d_x, d_y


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

    def scaled(self, product: Array) -> Array:
        if self.alpha != 1:
            product *= product.dtype.type(self.alpha)
        return product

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
