"""The names of `fluid.framework` that have no other home."""

import contextlib
from collections.abc import Iterator

from psfluid.api.variable import Parameter
from psfluid.ir.types import as_dtype as convert_np_dtype_to_dtype_
from psfluid.passes.backward import SUFFIX

__all__ = ["Parameter", "convert_np_dtype_to_dtype_", "grad_var_name", "in_dygraph_mode", "name_scope"]


@contextlib.contextmanager
def name_scope(prefix: str | None = None) -> Iterator[None]:
    """Fluid's label for a group of operators. It renames nothing, and an operator is known by its line instead."""
    yield


def grad_var_name(var_name: str) -> str:
    """The name of a variable's gradient."""
    return var_name + SUFFIX


def in_dygraph_mode() -> bool:
    """False: psfluid runs Programs only."""
    return False
