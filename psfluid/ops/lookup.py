"""Reading rows of a table by id."""

from typing import ClassVar

import numpy as np

from psfluid.ir.tensors import Array, SelectedRows
from psfluid.ir.types import Kind, VarType
from psfluid.kernels.device import to_device, to_host
from psfluid.kernels.index import flat_ids
from psfluid.kernels.rows import densified, take_rows
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import integral
from psfluid.ops.values import plain
from psfluid.tables.table import Table


class Lookup(Op):
    """The row of W for each id. W is a matrix, or any `Table`, which may be in another process.

    The id `padding_idx`, unless that is -1, reads as zeros and learns nothing.
    """

    raw = ("W",)
    replaces_last_axis: ClassVar[bool]
    is_sparse: bool = False
    padding_idx: int = -1

    def leading(self, ids: tuple) -> tuple:
        return ids[:-1] if self.replaces_last_axis and ids[-1] == 1 else ids

    def infer(self, ids: VarType, w: VarType) -> VarType:
        integral(ids, "Ids")
        require(w.rank == 2 and w.kind in (Kind.TENSOR, Kind.TABLE), "W must be a matrix or a table")
        return VarType((*self.leading(ids.shape), w.shape[1]), w.dtype, ids.lod_level)

    def kernel(self, ids: Array, w: Array | Table) -> Array:
        wanted = flat_ids(to_host(ids))
        if isinstance(w, Table):
            rows = to_device(w.read(within(wanted, w.height)), ids)
        else:
            rows = take_rows(plain(w), within(wanted, len(plain(w))))
        if self.padding_idx != -1:
            rows[to_device(wanted == self.padding_idx, rows)] = 0
        return rows.reshape(*self.leading(ids.shape), rows.shape[1])

    def grad(self, b: Builder, ids: Var, w: Var, out: Var, d_out: Var) -> tuple[None, Var]:
        sparse = self.is_sparse or w.type.kind is Kind.TABLE
        return None, b.emit("lookup_table_grad", ids, w, d_out, is_sparse=sparse, padding_idx=self.padding_idx)


def within(ids: np.ndarray, height: int | None) -> np.ndarray:
    """`ids`, if a table of that height has them all."""
    # Seen as unsigned, a negative id is a huge one, so one pass checks both ends.
    if height is not None and len(ids) and ids.view(np.uint64).max() >= height:
        raise ValueError(f"the id {ids[ids.view(np.uint64) >= height][0]} is outside a table of {height} rows")
    return ids


@operator("lookup_table", ("Ids", "W"))
class LookupTable(Lookup):
    """The rows take the place of the ids' last axis, if its length is 1."""

    replaces_last_axis = True


@operator("lookup_table_v2", ("Ids", "W"))
class LookupTableV2(Lookup):
    """The rows are a new last axis."""

    replaces_last_axis = False


@operator("lookup_table_grad", ("Ids", "W", "DOut"))
class LookupTableGrad(Op):
    """The gradient of a table: one row for each id that was read, or if not `is_sparse`, their dense sum."""

    raw = ("W",)
    aliases = True
    no_grad = ("Ids", "W")
    is_sparse: bool = False
    padding_idx: int = -1

    def infer(self, ids: VarType, w: VarType, d_out: VarType) -> VarType:
        return VarType(w.shape, w.dtype, kind=Kind.ROWS if self.is_sparse else Kind.TENSOR)

    def kernel(self, ids: Array, w: Array | Table, d_out: Array) -> Array | SelectedRows:
        rows = flat_ids(to_host(ids))
        values = d_out.reshape(len(rows), d_out.shape[-1])
        if self.padding_idx != -1:
            kept = np.flatnonzero(rows != self.padding_idx)
            rows, values = rows[kept], take_rows(values, kept)
        selected = SelectedRows(rows, values, w.height if isinstance(w, Table) else len(plain(w)))
        return selected if self.is_sparse else densified(selected)

    def grad(self, b: Builder, ids: Var, w: Var, d_out: Var, out: Var, d_gradient: Var) -> tuple[None, None, Var]:
        rows = b.emit("lookup_table_v2", ids, d_gradient, padding_idx=self.padding_idx)
        return None, None, b.emit("reshape_like", rows, d_out)
