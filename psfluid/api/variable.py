"""Variables as users see them: views of a Program's declarations."""

from typing import TYPE_CHECKING, Any

import numpy as np

from psfluid.ir.program import ParameterInfo, VarDesc
from psfluid.ir.text import format_var
from psfluid.ir.types import Kind, as_dims

if TYPE_CHECKING:
    from psfluid.api.program import Block, Operator


class Variable:
    """A named tensor of a Program. It has a value only while the Program runs, or in a Scope if it is persistable.

    `psfluid.api.arithmetic` gives it Python's operators.
    """

    __array_ufunc__ = None  # so that `np.float32(2) * variable` builds an operator

    def __init__(self, block: "Block", desc: VarDesc) -> None:
        self.block, self.desc = block, desc

    @property
    def name(self) -> str:
        return self.desc.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The lengths of the axes, with -1 for one that is not known until the Program runs."""
        return as_dims(self.desc.type.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.desc.type.dtype

    @property
    def type(self) -> Kind:
        """What it holds, as in `core.VarDesc.VarType.LOD_TENSOR`."""
        return self.desc.type.kind

    @property
    def lod_level(self) -> int:
        return self.desc.type.lod_level

    @property
    def persistable(self) -> bool:
        return self.desc.persistable

    @persistable.setter
    def persistable(self, value: bool) -> None:
        self.desc.persistable = bool(value)
        self.block.program.ir.revision += 1

    @property
    def stop_gradient(self) -> bool:
        return self.desc.stop_gradient

    @stop_gradient.setter
    def stop_gradient(self, value: bool) -> None:
        self.desc.stop_gradient = bool(value)

    @property
    def is_data(self) -> bool:
        return self.desc.is_data

    @property
    def op(self) -> "Operator | None":
        """The last operator of its block that writes it."""
        return next((op for op in reversed(self.block.ops) if self.name in op.output_arg_names), None)

    def to_string(self, throw_on_error: bool = True, with_details: bool = False) -> str:
        return format_var(self.desc, with_details)

    def __repr__(self) -> str:
        return self.to_string()

    def __bool__(self) -> bool:
        """True, since models write `if mask:` to ask whether one was given. What could be a condition is refused."""
        if self.dtype.kind == "b" or self.desc.type.size == 1:
            raise TypeError(f"{self.name!r} has no value while the Program is built: use layers.cond, or `is None`")
        return True

    __hash__ = object.__hash__

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __add__(self, other: Any) -> "Variable": ...
        def __neg__(self) -> "Variable": ...
        def __getitem__(self, index: Any) -> "Variable": ...

        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __pow__ = __rpow__ = __mod__ = __floordiv__ = __lt__ = __le__ = __gt__ = __ge__ = __add__


class Parameter(Variable):
    """A persistable variable that an optimizer may update."""

    regularizer: Any = None
    gradient_clip_attr: Any = None
    optimizer: Any = None
    do_model_average: bool | None = True

    @property
    def _info(self) -> ParameterInfo:
        assert self.desc.parameter
        return self.desc.parameter

    @property
    def trainable(self) -> bool:
        return self._info.trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        self._info.trainable = bool(value)

    @property
    def optimize_attr(self) -> dict[str, float]:
        """`{"learning_rate": factor}`, which may be changed until an optimizer reads it."""
        return self._info.optimize_attr

    @optimize_attr.setter
    def optimize_attr(self, value: dict[str, float]) -> None:
        self._info.optimize_attr = dict(value)
