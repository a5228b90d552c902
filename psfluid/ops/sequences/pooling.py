"""Reductions over each sequence."""

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import VarType, product
from psfluid.kernels.device import to_device
from psfluid.kernels.segments import (
    as_rows,
    end_rows,
    gathered,
    put,
    segment_max,
    segment_sum,
    segment_wide,
    spread,
    to_first_match,
)
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.sequences.levels import any_rows, innermost
from psfluid.ops.shapes import floating

POWERS = {"SUM": 0.0, "AVERAGE": 1.0, "SQRT": 0.5}
"""The power of a sequence's length that its sum is divided by."""
POOL_TYPES = (*POWERS, "MAX", "FIRST", "LAST")


class Pooling(Op):
    sequences = ("X",)
    pooltype: str = "AVERAGE"
    pad_value: float = 0.0


@operator("sequence_pool")
class SequencePool(Pooling):
    """One row for each innermost sequence, so one level less. An empty sequence gives `pad_value`."""

    def infer(self, x: VarType) -> VarType:
        require(self.pooltype in POOL_TYPES, f"the pool type {self.pooltype} is not one of {', '.join(POOL_TYPES)}")
        return any_rows(floating(x) if POWERS.get(self.pooltype) else x, max(x.lod_level - 1, 0))

    def kernel(self, x: LoDTensor) -> LoDTensor | Array:
        offsets, matrix = innermost(x), as_rows(x.data)
        if self.pooltype in POWERS:
            out = segment_sum(matrix, offsets, POWERS[self.pooltype], float(self.pad_value))
        elif self.pooltype == "MAX":
            out = segment_max(matrix, offsets, float(self.pad_value))
        else:
            rows = end_rows(offsets, self.pooltype == "LAST")
            out = gathered(matrix, rows)
            if self.pad_value:
                out[to_device(rows < 0, out)] = self.pad_value
        out = out.reshape(len(out), *x.data.shape[1:])
        return LoDTensor(out, x.lod[:-1]) if len(x.lod) > 1 else out

    def grad(self, b: Builder, x: Var, out: Var, d_out: Var) -> Var:
        # Only a maximum needs Out, which the next operator is otherwise free to overwrite.
        return b.emit("sequence_pool_grad", x, d_out, out if self.pooltype == "MAX" else None, pooltype=self.pooltype)


@operator("sequence_pool_grad", ("X", "DOut", "Largest?"))
class SequencePoolGrad(Pooling):
    """The gradient of sequence_pool. Of equal maxima, the first gets it."""

    no_grad = ("X", "Largest")

    def infer(self, x: VarType, d_out: VarType, largest: VarType | None) -> VarType:
        return VarType(x.shape, x.dtype)

    def kernel(self, x: LoDTensor, d_out: Array, largest: Array) -> Array:
        offsets, shape = x.lod[-1], x.data.shape
        if self.pooltype in POWERS:
            return spread(as_rows(d_out), offsets, POWERS[self.pooltype]).reshape(shape)
        if self.pooltype == "MAX":
            return to_first_match(as_rows(x.data), as_rows(largest), as_rows(d_out), offsets).reshape(shape)
        return put(np.zeros(shape, d_out.dtype, like=d_out), end_rows(offsets, self.pooltype == "LAST"), d_out)

    def grad(self, *_: Builder | Var) -> None:
        raise NotImplementedError("psfluid has no gradient for sequence_pool_grad, which is itself a gradient")


@operator("sequence_softmax")
class SequenceSoftmax(Op):
    """The softmax of each sequence of numbers."""

    sequences = ("X", "Out")

    def infer(self, x: VarType) -> VarType:
        require(product(x.shape[1:]) in (1, None), "X must have one number in each row")
        return floating(x)

    def kernel(self, x: LoDTensor) -> LoDTensor:
        offsets, column = innermost(x), x.data.reshape(len(x.data), 1)
        out = np.exp(column - segment_wide(column, offsets, largest=True))
        out /= segment_wide(out, offsets)
        return LoDTensor(out.reshape(x.data.shape), x.lod)

    def backward(self, out: LoDTensor, d_out: Array) -> Array:
        offsets = out.lod[-1]
        expected = segment_wide(as_rows(d_out * out.data), offsets)
        return (d_out - expected.reshape(d_out.shape)) * out.data
