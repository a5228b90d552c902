"""Matrix products."""

import math

from psfluid.ir.tensors import Array
from psfluid.ir.types import VarType, product
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import same_dtype, shaped


def as_matrix(x: Array, leading: int) -> Array:
    """`x` with its first `leading` axes as rows and the rest as columns."""
    if x.ndim == 2 and leading == 1:
        return x
    return x.reshape(math.prod(x.shape[:leading]), math.prod(x.shape[leading:]))


def dot(a: Array, b: Array) -> Array:
    """`a @ b`. NumPy does not hand an outer product to BLAS, and broadcasting is faster than its own loop."""
    return a * b if a.shape[-1] == b.shape[-2] == 1 else a @ b


@operator("mul", ("X", "Y"))
class Mul(Op):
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
