"""Operators that keep the numbers where they are, and change where sequences begin and end."""

from dataclasses import replace

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor, lod_problem
from psfluid.ir.types import VarType
from psfluid.kernels.segments import lengths_of
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.sequences.levels import innermost, integers


@operator("lod_reset", ("X", "Y?"))
class LodReset(Op):
    """X with the LoD of Y, if that has one.

    Otherwise the offsets in Y, or in `target_lod`, are Out's only level, or with `append` its new innermost one.
    """

    sequences = ("X", "Y")
    no_grad = ("Y",)
    aliases = True
    target_lod: tuple[int, ...] = ()
    append: bool = False

    def infer(self, x: VarType, y: VarType | None) -> VarType:
        require(y or self.target_lod, "it needs Y or target_lod")
        return replace(x, lod_level=y.lod_level if y and y.lod_level else x.lod_level * self.append + 1)

    def kernel(self, x: LoDTensor, y: LoDTensor | None) -> LoDTensor:
        if y and y.lod:
            lod = y.lod
        else:
            require(not y or y.data.dtype.kind in "iu", "Y must have a LoD, or hold integer offsets")
            level = integers(y.data).copy() if y else np.array(self.target_lod, np.int64)
            lod = (*x.lod, level) if self.append else (level,)
        if problem := lod_problem(lod, len(x.data)):
            raise ValueError(problem)
        return LoDTensor(x.data, lod)

    def grad(self, b: Builder, x: Var, y: Var | None, out: Var, d_out: Var) -> tuple[Var, None]:
        return d_out, None


@operator("sequence_reshape")
class SequenceReshape(Op):
    """The numbers of each sequence, in rows of `new_dim`."""

    sequences = ("X",)
    aliases = True
    new_dim: int

    def infer(self, x: VarType) -> VarType:
        require(x.rank == 2, "X must be a matrix")
        require(self.new_dim > 0, f"new_dim must be positive, not {self.new_dim}")
        return replace(x, shape=(None, self.new_dim))

    def kernel(self, x: LoDTensor) -> LoDTensor:
        numbers = innermost(x) * x.data.shape[1]
        offsets, left = np.divmod(numbers, self.new_dim)
        for i in np.flatnonzero(left[1:])[:1]:
            raise ValueError(f"sequence {i} has {lengths_of(numbers)[i]} numbers, not whole rows of {self.new_dim}")
        return LoDTensor(x.data.reshape(offsets[-1], self.new_dim), (*x.lod[:-1], offsets))

    def backward(self, x: LoDTensor, d_out: Array) -> Array:
        return d_out.reshape(x.data.shape)
