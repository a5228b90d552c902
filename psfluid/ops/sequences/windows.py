"""Operators on a window that slides along each sequence."""

from dataclasses import replace

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import VarType, fits
from psfluid.ir.types import product as size_of
from psfluid.kernels.products import product
from psfluid.kernels.segments import gathered, scattered, window_rows, windows_of
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.sequences.levels import innermost
from psfluid.ops.shapes import floating, integral, same_dtype


@operator("sequence_conv", ("X", "Filter"))
class SequenceConv(Op):
    """Each row's window, with zeros beyond the ends of its sequence, times Filter."""

    sequences = ("X",)
    context_length: int
    context_start: int = 0

    def infer(self, x: VarType, filter: VarType) -> VarType:
        same_dtype(floating(x), filter)
        require(x.rank == 2 and self.context_length > 0, "X must be a matrix, and the window at least one row")
        height = size_of((self.context_length, x.shape[1]))
        require(fits(filter.shape, (height, None)), f"Filter must be a matrix of {height} rows")
        return replace(x, shape=(x.shape[0], filter.shape[1]))

    def rows(self, x: LoDTensor) -> np.ndarray:
        return window_rows(innermost(x), self.context_start, self.context_length)

    def kernel(self, x: LoDTensor, filter: Array) -> LoDTensor:
        return LoDTensor(product(gathered(x.data, self.rows(x)).reshape(len(x.data), len(filter)), filter), x.lod)

    def backward(
        self, x: LoDTensor, filter: Array, d_out: Array, *, needs: tuple[bool, bool]
    ) -> tuple[Array | None, Array | None]:
        rows = self.rows(x)
        d_x = scattered(product(d_out, filter.T), rows, x.data.shape) if needs[0] else None
        return d_x, product(gathered(x.data, rows).reshape(len(d_out), len(filter)).T, d_out) if needs[1] else None


@operator("sequence_enumerate")
class SequenceEnumerate(Op):
    """For each id, the `win_size` ids from it on, with `pad_value` beyond the end of its sequence."""

    sequences = ("X",)
    differentiable = False
    win_size: int
    pad_value: int = 0

    def infer(self, x: VarType) -> VarType:
        require(size_of(x.shape[1:]) in (1, None), "X must have one id in each row")
        require(self.win_size > 0, f"win_size must be positive, not {self.win_size}")
        return replace(integral(x, "X"), shape=(x.shape[0], self.win_size))

    def kernel(self, x: LoDTensor) -> LoDTensor:
        require(x.data.size == len(x.data), "X must have one id in each row")
        return LoDTensor(windows_of(x.data.reshape(-1), innermost(x), self.win_size, self.pad_value), x.lod)
