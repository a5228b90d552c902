"""Variables that are fed."""

from collections.abc import Sequence
from typing import Any

from psfluid.api.program import default_main_program
from psfluid.api.variable import Variable
from psfluid.ir.program import VarDesc
from psfluid.ir.types import Kind, VarType, as_dtype, as_shape

__all__ = ["data"]


def _declare(name: str, shape: Sequence[int | None], dtype: Any, lod_level: int, stop: bool, check: bool) -> Variable:
    type = VarType(as_shape(shape), as_dtype(dtype), lod_level)
    desc = VarDesc(name, type, stop_gradient=stop, is_data=True, check_feed=check)
    block = default_main_program().global_block()
    if block.has_var(name) and block.var(name).desc.type != type:
        raise ValueError(f"{name!r} is already {block.var(name).desc.type}, so it cannot also be {type}")
    return block.var(name) if block.has_var(name) else block.declare(desc)


def checked_data(name: str, shape: Sequence[int | None], dtype: Any = "float32", lod_level: int = 0) -> Variable:
    """`fluid.data`: an input whose feeds must have this dtype and shape. None or -1 stands for any length."""
    return _declare(name, shape, dtype, lod_level, stop=True, check=True)


def data(
    name: str,
    shape: Sequence[int | None],
    append_batch_size: bool = True,
    dtype: Any = "float32",
    lod_level: int = 0,
    type: Any = Kind.TENSOR,
    stop_gradient: bool = True,
) -> Variable:
    """An input whose feeds are not checked. It gets a batch axis in front, unless `shape` has an unknown length."""
    if type is not Kind.TENSOR:
        raise NotImplementedError(f"psfluid can be fed only a LOD_TENSOR, not {type}")
    batched = append_batch_size and None not in as_shape(shape)
    return _declare(name, [None, *shape] if batched else shape, dtype, lod_level, stop_gradient, check=False)
