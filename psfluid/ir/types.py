"""What is known of a variable before it has a value."""

import math
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

Dim = int | None
"""A length, or None where only the running Program knows it."""
Shape = tuple[Dim, ...]

FLOAT32, FLOAT64, INT32, INT64, BOOL = map(np.dtype, ("float32", "float64", "int32", "int64", "bool"))

_CODES = {
    "bool": 0,
    "int16": 1,
    "int32": 2,
    "int64": 3,
    "float16": 4,
    "float32": 5,
    "float64": 6,
    "uint8": 20,
    "int8": 21,
}
DTYPE_CODES: dict[np.dtype, int] = {np.dtype(name): code for name, code in _CODES.items()}
"""The element types, with their numbers in `framework.proto`."""
_BY_CODE = {code: dtype for dtype, code in DTYPE_CODES.items()}


class Kind(Enum):
    """What a variable holds."""

    TENSOR = "tensor"  # an array, or a LoDTensor
    ROWS = "rows"  # SelectedRows: the gradient of a table
    TABLE = "table"  # a hash table, or one column of its optimizer state
    ARRAY = "array"  # a list of tensors; shape, dtype and LoD level are an element's
    OPAQUE = "opaque"  # something that only the operators that pass it on understand


@dataclass(frozen=True, slots=True)
class VarType:
    """The shape, element type and LoD depth of a variable. There are no 0-d tensors."""

    shape: Shape
    dtype: np.dtype
    lod_level: int = 0
    kind: Kind = Kind.TENSOR

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return product(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    def __str__(self) -> str:
        text = f"{self.dtype}[{', '.join('?' if dim is None else str(dim) for dim in self.shape)}]"
        text += f" lod={self.lod_level}" if self.lod_level else ""
        return text if self.kind is Kind.TENSOR else f"{self.kind.value} of {text}"


def product(dims: Shape) -> Dim:
    """The number of elements, or None if a dimension is unknown."""
    return None if None in dims else math.prod(dim for dim in dims if dim is not None)


def as_shape(dims: Any) -> Shape:
    """Read a shape in which None or a negative number stands for an unknown length."""
    return tuple(None if dim is None or dim < 0 else int(dim) for dim in dims)


def as_dims(shape: Shape) -> tuple[int, ...]:
    """Spell a shape as Fluid does, with -1 for an unknown length."""
    return tuple(-1 if dim is None else dim for dim in shape)


def as_dtype(value: Any) -> np.dtype:
    """Read an element type from a name, a NumPy type or its number in `framework.proto`."""
    # Fluid's "float" is 32 bits wide, and NumPy's 64.
    spelled = "float32" if isinstance(value, str) and value == "float" else value
    dtype = _BY_CODE.get(spelled) if isinstance(spelled, int) else np.dtype(spelled)
    if dtype is None or dtype not in DTYPE_CODES:
        raise TypeError(f"{value!r} is not one of the element types {', '.join(map(str, DTYPE_CODES))}")
    return dtype


def fits(a: Shape, b: Shape) -> bool:
    """Whether two shapes can turn out to be the same."""
    return len(a) == len(b) and all(m is None or n is None or m == n for m, n in zip(a, b, strict=True))
