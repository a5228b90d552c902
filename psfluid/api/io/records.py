"""Fluid's record of one tensor. A variable's file holds one, and a combined file several, without names.

Little-endian: u32 0; u64 LoD levels, each a u64 byte count and u64 offsets; u32 0; i32 size of a TensorDesc message;
that message; the numbers.
"""

import io
import math
import struct
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from psfluid.ir.serialize import tensor_message
from psfluid.ir.tensors import LoDTensor, lod_problem
from psfluid.ir.types import INT64, as_dtype
from psfluid.kernels.device import to_host
from psfluid.ops.values import sequence
from psfluid.proto import framework_pb2 as pb
from psfluid.ps.store import StoreError
from psfluid.tables.table import Table, spans

_MAX_LOD_LEVELS = 64
_MAX_DESC_BYTES = 1024


def write_record(file: BinaryIO, value: Any) -> None:
    """Write a tensor, or a sized table a span at a time."""
    lod: tuple[np.ndarray, ...] = ()
    if isinstance(value, Table):
        assert value.height is not None
        dtype, shape = value.dtype, (value.height, value.dim)
        pieces = (value.read(np.arange(*span)) for span in spans(value.height, value.dim * dtype.itemsize))
    else:
        tensor = sequence(value)
        dtype, shape, lod = tensor.data.dtype, tensor.data.shape, tensor.lod
        pieces = (to_host(array) for array in [tensor.data])
    file.write(struct.pack("<IQ", 0, len(lod)))
    for level in lod:
        file.write(struct.pack("<Q", 8 * len(level)) + level.astype("<u8").tobytes())
    desc = tensor_message(as_dtype(dtype), shape).SerializeToString()
    file.write(struct.pack("<Ii", 0, len(desc)) + desc)
    for piece in pieces:
        file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)


def read_records(file: BinaryIO, source: str, names: list[str]) -> dict[str, Any]:
    """The tensors of a file that holds one record for each name. No more memory is taken than the file has bytes."""
    reader, values = _Reader(file), {}
    for name in names:
        try:
            values[name] = reader.record()
        except (ValueError, TypeError, DecodeError) as problem:
            raise StoreError(f"{source} does not hold a tensor for {name!r}: {problem}") from None
    if reader.left:
        raise StoreError(f"{source} goes on for {reader.left:,} bytes after the {len(names)} tensor(s) asked for")
    return values


class _Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file: Any = file
        self.left = file.seek(0, io.SEEK_END)
        file.seek(0)

    def record(self) -> np.ndarray | LoDTensor:
        version, levels = self._unpack("<IQ")
        _require_format(version == 0 and levels <= _MAX_LOD_LEVELS)
        lod = tuple(self._array(self._unpack("<Q")[0] // 8, INT64) for _ in range(levels))
        version, size = self._unpack("<Ii")
        _require_format(version == 0 and 0 < size <= _MAX_DESC_BYTES)
        desc = pb.VarType.TensorDesc.FromString(self._unpack(f"{size}s")[0])
        _require_format(desc.IsInitialized() and min(desc.dims, default=0) >= 0)
        data = self._array(math.prod(desc.dims), as_dtype(desc.data_type)).reshape(tuple(desc.dims) or (1,))
        # Fluid leaves stale offsets on state that an operator has resized, and never reads them.
        return LoDTensor(data, lod) if lod and not lod_problem(lod, len(data)) else data

    def _unpack(self, layout: str) -> tuple:
        return struct.unpack(layout, self._array(struct.calcsize(layout), np.dtype(np.uint8)).data)

    def _array(self, count: int, dtype: np.dtype) -> np.ndarray:
        size = count * dtype.itemsize
        if size <= self.left:
            array = np.empty(count, dtype)
            if self._file.readinto(array.view(np.uint8)) == size:
                self.left -= size
                return array
        raise ValueError(f"it is truncated, with {self.left:,} bytes left where {size:,} are needed")


def _require_format(condition: bool) -> None:
    if not condition:
        raise ValueError("it is not in Fluid's format")
