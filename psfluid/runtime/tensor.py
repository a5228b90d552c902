"""The tensor that users hold: what they feed, what they fetch, and what a Scope keeps under a name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from psfluid.ir.tensors import LoD, LoDTensor, lod_problem, offsets_of
from psfluid.kernels.device import to_host
from psfluid.ops.values import is_array, plain
from psfluid.tables.table import Table


class Tensor:
    """Fluid's `LoDTensor`: a cell that holds a value, and its LoD. `np.array(tensor)` is a copy of its numbers."""

    __slots__ = ("data", "offsets")

    def __init__(self, recursive_sequence_lengths: Sequence[Sequence[int]] | None = None) -> None:
        self.value = None
        if recursive_sequence_lengths is not None:
            if not all(np.ndim(n) == 1 and np.all(np.mod(n, 1) == 0) for n in recursive_sequence_lengths):
                raise TypeError("LoDTensor takes each level's lengths, such as [[2, 3]]: give it its data with set")
            self.set_recursive_sequence_lengths(recursive_sequence_lengths)

    @classmethod
    def holding(cls, value: Any) -> "Tensor":
        """A tensor with this value, which is not copied."""
        tensor = cls()
        tensor.value = value
        return tensor

    @property
    def value(self) -> Any:
        """What operators compute with, or None."""
        return LoDTensor(self.data, self.offsets) if self.offsets and self.data is not None else self.data

    @value.setter
    def value(self, value: Any) -> None:
        self.data: Any
        self.offsets: LoD
        self.data, self.offsets = (value.data, value.lod) if isinstance(value, LoDTensor) else (value, ())

    def get_tensor(self) -> "Tensor":
        """Itself: a Scope's variables are tensors."""
        return self

    def set(self, array: Any, place: object = None) -> None:
        """Take a copy of `array`. It moves to a device when a Program first needs it there."""
        self.data = np.array(array, order="C", ndmin=1)

    def shape(self) -> list[int]:
        if isinstance(self.data, Table):
            return [self.data.height or -1, self.data.dim]
        return [] if self.data is None else list(plain(self.data).shape)

    _get_dims = shape

    def _is_initialized(self) -> bool:
        return self.data is not None

    def _dtype(self) -> np.dtype:
        return plain(self.data).dtype

    def lod(self) -> list[list[int]]:
        """Each level's offsets."""
        return [level.tolist() for level in self.offsets]

    def recursive_sequence_lengths(self) -> list[list[int]]:
        """Each level's lengths."""
        return [np.diff(level).tolist() for level in self.offsets]

    def set_lod(self, lod: Sequence[Sequence[int]]) -> None:
        offsets = tuple(np.array(level, np.int64) for level in lod)
        rows = self.shape()[:1] or [level[-1] for level in offsets[-1:] if level.size] or [0]
        if problem := lod_problem(offsets, rows[0]):
            raise ValueError(problem)
        self.offsets = offsets

    def set_recursive_sequence_lengths(self, recursive_sequence_lengths: Sequence[Sequence[int]]) -> None:
        self.set_lod([offsets_of(list(level)).tolist() for level in recursive_sequence_lengths])

    def has_valid_recursive_sequence_lengths(self) -> bool:
        return self.data is not None and lod_problem(self.offsets, self.shape()[0]) is None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        data = plain(self.data)
        if isinstance(data, Table) and data.height is not None:
            data = data.read(np.arange(data.height))
        if isinstance(data, Table):
            raise TypeError("a hash table has no dense form: use tensor.value.read(ids) or tensor.value.chunks()")
        if not is_array(data):
            raise ValueError("the tensor holds no array" + (": run the startup Program first" if data is None else ""))
        return np.array(to_host(data), dtype)

    def __repr__(self) -> str:
        return f"LoDTensor(shape={self.shape()}, lod={self.lod()})"
