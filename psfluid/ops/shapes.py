"""Rules that the definitions of many operators share."""

from dataclasses import replace
from typing import Any

from psfluid.ir.types import Dim, Shape, VarType, fits
from psfluid.ops.definition import require


def shaped(like: VarType, shape: Any, **changes: Any) -> VarType:
    """`like` with another shape; a scalar is `[1]`."""
    return replace(like, shape=tuple(shape) or (1,), **changes)


def axis_of(axis: int, rank: int) -> int:
    """`axis`, counted from the front."""
    require(-rank <= axis < rank, f"axis {axis} is outside a tensor of {rank} dimensions")
    return axis % rank


def agreed(dims: list[Dim], what: str) -> Dim:
    """The one length that `dims` stand for."""
    known = sorted({dim for dim in dims if dim is not None})
    require(len(known) <= 1, f"{what} differ: {' and '.join(map(str, known))}")
    return known[0] if known else None


def same_shape(*shapes: Shape) -> Shape:
    """The one shape that `shapes` stand for."""
    require(all(fits(shapes[0], shape) for shape in shapes), "its inputs must have the same shape")
    return tuple(agreed(list(dims), "lengths") for dims in zip(*shapes, strict=True))


def same_dtype(*types: VarType | None) -> None:
    dtypes = sorted({str(type.dtype) for type in types if type})
    require(len(dtypes) <= 1, f"its inputs must have one dtype, not {' and '.join(dtypes)}: cast one of them")


def floating(type: VarType, slot: str = "X") -> VarType:
    require(type.is_float, f"{slot} must hold floats, not {type.dtype}")
    return type


def integral(type: VarType, slot: str) -> VarType:
    require(type.dtype.kind in "iu", f"{slot} must hold integers, not {type.dtype}")
    return type
