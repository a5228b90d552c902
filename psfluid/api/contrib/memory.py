"""Estimating a Program's memory."""

import math

from psfluid.api.program import Program
from psfluid.ir.types import Kind


def memory_usage(program: Program, batch_size: int) -> tuple[float, float, str]:
    """Fluid's estimate, as (least, most, unit): every tensor that the main block writes, and 5 to 10 percent more."""
    if not isinstance(program, Program):
        raise TypeError(f"memory_usage takes a Program, not {type(program).__name__}")
    if batch_size <= 0:
        raise ValueError(f"batch_size must be positive, not {batch_size}")
    block = program.ir.main
    written = [block.vars[name].type for name in {name for op in block.ops for name in op.writes}]
    size = sum(
        type.dtype.itemsize * math.prod(batch_size if dim is None else dim for dim in type.shape)
        for type in written
        if type.kind is Kind.TENSOR
    )
    unit, scale = ("MB", 2**20) if size > 2**20 else ("KB", 2**10) if size > 2**10 else ("B", 1)
    return 1.05 * size / scale, 1.1 * size / scale, unit
