"""Operators that the split adds to a trainer's block, so that N batches count as one joined batch."""

from collections.abc import Callable

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import FLOAT64, VarType
from psfluid.ops.definition import Op, operator


@operator("count", ("X*",))
class Count(Op):
    """The fewest elements that any X has, or with `examples`, the fewest rows or outermost sequences."""

    sequences = measures = ("X",)
    on_host = True
    differentiable = False
    examples: bool = False

    def infer(self, x: list[VarType]) -> VarType:
        return VarType((1,), FLOAT64)

    def kernel(self, x: list[LoDTensor]) -> Array:
        counts = (t.data.size if not self.examples else len(t.lod[0]) - 1 if t.lod else len(t.data) for t in x)
        return np.array([min(counts)], FLOAT64)


@operator("join", ("X", "Weight?", "Peers"), ("Out", "Share"))
class Join(Op):
    """The sum of X over all trainers, or its `mean`, weighted if there is a Weight. Peers adds up a vector over them.

    Share is the factor by which this trainer's X enters Out, times the number of trainers.
    """

    raw = ("Peers",)
    on_host = True
    differentiable = False
    mean: bool = False

    def infer(self, x: VarType, weight: VarType | None, peers: VarType) -> tuple[VarType, VarType]:
        return VarType(x.shape, x.dtype), VarType((1,), x.dtype)

    def kernel(self, x: Array, weight: Array | None, peers: Callable[[np.ndarray], np.ndarray]) -> tuple[Array, Array]:
        own = 1.0 if weight is None else weight.item()
        # The mean of nothing is NaN, and must not spoil the others'.
        terms = x.reshape(-1).astype(FLOAT64) * own if own else np.zeros(x.size)
        sums = peers(np.concatenate([[1.0, own], terms]))
        divisor = max(sums[1], 1.0) if self.mean else 1.0
        out, share = (sums[2:] / divisor).reshape(x.shape), sums[:1] * own / divisor
        return out.astype(x.dtype), share.astype(x.dtype)
