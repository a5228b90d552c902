"""The operator that takes a value from one device to another."""

from typing import Any

from psfluid.ir.tensors import Array
from psfluid.ir.types import VarType
from psfluid.ops.definition import Op, operator
from psfluid.ops.values import moved


@operator("copy")
class Copy(Op):
    """X on this operator's device: itself, if it is there already. `psfluid.passes.placement` inserts it."""

    raw = ("X",)
    aliases = True
    differentiable = False

    def infer(self, x: VarType) -> VarType:
        return x

    def kernel(self, x: Any, *, like: Array) -> Any:
        return moved(x, like)
