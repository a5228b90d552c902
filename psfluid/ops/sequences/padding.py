"""Between sequences and rectangles."""

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import INT64, VarType
from psfluid.kernels.device import to_device, to_host
from psfluid.kernels.segments import lengths_of, picked, put
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.sequences.levels import innermost, packed, repadded, steps_as_rows, unpadded
from psfluid.ops.shapes import integral


@operator("sequence_pad", ("X", "PadValue"), ("Out", "Length"))
class SequencePad(Op):
    """`[sequences, steps, ...]` and each sequence's length. With `padded_length` -1, the longest sets the steps."""

    sequences = ("X",)
    no_grad = ("PadValue", "Length")
    padded_length: int = -1

    def infer(self, x: VarType, pad_value: VarType) -> tuple[VarType, VarType]:
        require(self.padded_length >= -1, f"sequences cannot be padded to {self.padded_length} steps")
        steps = None if self.padded_length == -1 else self.padded_length
        return VarType((None, steps, *x.shape[1:]), x.dtype), VarType((None,), INT64)

    def kernel(self, x: LoDTensor, pad_value: Array) -> tuple[Array, Array]:
        lengths, row = lengths_of(innermost(x)), x.data.shape[1:]
        if pad_value.size != 1 and pad_value.shape != row:
            raise ValueError(f"PadValue must be one number or one row, {list(row)}")
        steps = int(lengths.max(initial=0)) if self.padded_length == -1 else self.padded_length
        real = unpadded((len(lengths), steps), lengths)
        out = np.empty((len(lengths), steps, *row), x.data.dtype, like=x.data)
        out[...] = pad_value.reshape(()) if pad_value.size == 1 else pad_value
        put(steps_as_rows(out), real, x.data)
        return out, to_device(lengths, out)

    def backward(self, length: Array, d_out: Array) -> Array:
        return picked(steps_as_rows(d_out), unpadded(d_out.shape, length))


@operator("sequence_unpad", ("X", "Length"))
class SequenceUnpad(Op):
    """The first `Length[i]` steps of each `X[i]`, as sequences."""

    sequences = ("Out",)
    no_grad = ("Length",)

    def infer(self, x: VarType, length: VarType) -> VarType:
        integral(length, "Length")
        require(x.rank >= 2, "X must be [sequences, steps, ...]")
        return VarType((None, *(x.shape[2:] or (1,))), x.dtype, 1)

    def kernel(self, x: Array, length: Array) -> LoDTensor:
        rows, offsets = packed(LoDTensor(x), length, "X")
        return LoDTensor(rows.reshape(len(rows), *(x.shape[2:] or (1,))), (offsets,))

    def backward(self, x: Array, length: Array, d_out: Array) -> Array:
        return repadded(d_out, x.shape, length)


@operator("sequence_mask", ("X", "MaxLenTensor?"))
class SequenceMask(Op):
    """For each length in X, a new last axis that is 1 before that length and 0 from it on."""

    differentiable = False
    maxlen: int = -1
    out_dtype: np.dtype = INT64

    def infer(self, x: VarType, max_len_tensor: VarType | None) -> VarType:
        return VarType((*x.shape, None if max_len_tensor or self.maxlen < 0 else self.maxlen), self.out_dtype)

    def kernel(self, x: Array, max_len_tensor: Array | None) -> Array:
        steps = self.maxlen if max_len_tensor is None else int(to_host(max_len_tensor).item())
        if steps < 0:
            steps = int(to_host(x).max(initial=0))
        return (np.arange(steps, like=x) < x[..., None]).astype(self.out_dtype)
