"""What happens to a gradient before its update: clipping and weight decay. Sparse ones stay sparse where they can."""

from dataclasses import replace
from typing import Any

import numpy as np

from psfluid.ir.tensors import Array, SelectedRows
from psfluid.ir.types import Kind, VarType, fits
from psfluid.kernels.device import to_device
from psfluid.kernels.rows import densified, merged, take_rows
from psfluid.kernels.update import update_all
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import floating, same_dtype
from psfluid.ops.values import plain
from psfluid.tables.table import Table

_TERMS = 1 << 18  # BLAS adds in the operands' precision, which loses digits over a longer sum


def squared_norm(x: Array) -> Array:
    """The sum of the squares of `x`, as one element."""
    flat, total = x.reshape(-1), np.zeros(1, np.float64, like=x)
    for start in range(0, len(flat), _TERMS):
        part = flat[start : start + _TERMS]
        total += np.dot(part, part)
    return total.astype(x.dtype)


@operator("squared_l2_norm")
class SquaredL2Norm(Op):
    """The sum of the squares of a tensor, or of the matrix that a sparse gradient stands for."""

    raw = ("X",)
    total = "sum"

    def infer(self, x: VarType) -> VarType:
        require(x.kind in (Kind.TENSOR, Kind.ROWS), "X must be a tensor or a gradient: a hash table has no norm")
        return VarType((1,), floating(x).dtype)

    def kernel(self, x: Any) -> Array:
        return squared_norm(merged(x).values if isinstance(x, SelectedRows) else plain(x))

    def backward(self, x: Any, d_out: Array) -> Array:
        return plain(x) * (2 * d_out)


@operator("clip_by_norm")
class ClipByNorm(Op):
    """X, scaled down if its norm is above `max_norm`: the form that this has in a model that Fluid saved."""

    max_norm: float

    def infer(self, x: VarType) -> VarType:
        require(self.max_norm > 0, "max_norm must be above 0")
        return floating(x)

    def kernel(self, x: Array) -> Array:
        return x * (self.max_norm / np.maximum(np.sqrt(squared_norm(x)), self.max_norm))

    def backward(self, x: Array, d_out: Array) -> Array:
        norm = np.maximum(np.sqrt(squared_norm(x)), self.max_norm)
        along = (norm > self.max_norm) * (x * d_out).sum() / (norm * norm)
        return (d_out - along * x) * (self.max_norm / norm)


class OnRows(Op):
    """A function of a sparse gradient that leaves its absent rows absent."""

    raw = ("X",)
    differentiable = False
    pointwise = True

    def infer(self, x: VarType, *numbers: VarType) -> VarType:
        require(x.kind is Kind.ROWS, "X must be a sparse gradient")
        same_dtype(x, *numbers)
        return x


@operator("merge_selected_rows")
class MergeSelectedRows(OnRows):
    """X with each row listed once."""

    def kernel(self, x: SelectedRows) -> SelectedRows:
        return merged(replace(x, distinct=False))  # always in new memory


@operator("clip_rows")
class ClipRows(OnRows):
    """Each row's sum, held between `min` and `max`."""

    min: float
    max: float

    def kernel(self, x: SelectedRows) -> SelectedRows:
        x = merged(x)
        return replace(x, values=np.clip(x.values, self.min, self.max))


@operator("scale_rows", ("X", "Factor"))
class ScaleRows(OnRows):
    """X times one number."""

    def kernel(self, x: SelectedRows, factor: Array) -> SelectedRows:
        return replace(x, values=x.values * factor)


def l1_decay(param: Any, grad: Any, coeff: Any) -> tuple[Any]:
    return (grad + coeff * np.sign(param),)


def l2_decay(param: Any, grad: Any, coeff: Any) -> tuple[Any]:
    return (grad + coeff * param,)


@operator("weight_decay", ("Grad", "Param"))
class WeightDecay(Op):
    """`Grad + coeff * Param`, or with `l1`, `Grad + coeff * sign(Param)`.

    If Grad is sparse, then with `lazy_mode` or on a hash table only its rows decay, and the result is sparse too.
    """

    raw = ("Grad", "Param")
    differentiable = False
    pointwise = True
    coeff: float = 0.0
    l1: bool = False
    lazy_mode: bool = False

    def infer(self, grad: VarType, param: VarType) -> VarType:
        same_dtype(floating(param, "Param"), grad)
        require(fits(param.shape, grad.shape), "Param and Grad must have the same shape")
        sparse = grad.kind is Kind.ROWS and (self.lazy_mode or param.kind is Kind.TABLE)
        require(sparse or param.kind is not Kind.TABLE, "a hash table needs a sparse gradient")
        return grad if sparse else param

    def kernel(self, grad: Any, param: Any, *, into: Array | None = None) -> Array | SelectedRows:
        stored = isinstance(param, Table)
        require(not stored or param.height is None, "this table is read-only: train it with fluid.train")
        if not isinstance(grad, SelectedRows):
            contiguous = into is not None and into.flags.c_contiguous
            return self.decayed(plain(grad) if contiguous else plain(grad).copy(), plain(param))
        if not (stored or self.lazy_mode):
            return self.decayed(densified(grad), plain(param))
        grad = merged(grad)
        rows = to_device(param.read(grad.rows), grad.values) if stored else take_rows(plain(param), grad.rows)
        return replace(grad, values=self.decayed(grad.values.copy(), rows))

    def decayed(self, grad: Array, weights: Array) -> Array:
        """Add the decay of `weights` to `grad`, in place."""
        update_all(l1_decay if self.l1 else l2_decay, [grad], weights, [self.coeff])
        return grad
