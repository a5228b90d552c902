"""Reading rows of a table by id."""

from typing import ClassVar

import numpy as np

from psfluid.ir.tensors import Array, SelectedRows
from psfluid.ir.types import Kind, VarType, as_shape
from psfluid.kernels.device import on_host, to_device
from psfluid.kernels.index import IdSet, flat_ids
from psfluid.kernels.rows import densified, take_rows
from psfluid.ops.builder import Builder, Var
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import integral
from psfluid.ops.values import plain
from psfluid.tables.table import Table


class Lookup(Op):
    """The row of W for each id. W is a matrix, or any `Table`, which may be in another process.

    The id `padding_idx`, unless that is -1, reads as zeros.
    """

    raw = ("W",)
    host_inputs = ("Ids",)
    looks_up: ClassVar = {"W": "Ids"}
    replaces_last_axis: ClassVar[bool]
    is_sparse: bool = False
    padding_idx: int = -1

    def leading(self, ids: tuple) -> tuple:
        return ids[:-1] if self.replaces_last_axis and ids[-1] == 1 else ids

    def infer(self, ids: VarType, w: VarType) -> VarType:
        integral(ids, "Ids")
        require(w.rank == 2 and w.kind in (Kind.TENSOR, Kind.TABLE), "W must be a matrix or a table")
        return VarType((*self.leading(ids.shape), w.shape[1]), w.dtype, ids.lod_level)

    def kernel(self, ids: Array, w: Array | Table, *, like: Array) -> Array:
        wanted = flat_ids(ids)
        if isinstance(w, Table):
            rows = read_rows(w, within(wanted, w.height), like)
        else:
            rows = take_rows(plain(w), within(wanted, len(plain(w))))
        if self.padding_idx != -1:
            rows[to_device(np.flatnonzero(wanted == self.padding_idx), rows)] = 0
        return rows.reshape(*self.leading(ids.shape), rows.shape[1])

    def grad(self, b: Builder, ids: Var, w: Var, out: Var, d_out: Var) -> tuple[None, Var]:
        hashed, height = w.type.kind is Kind.TABLE, w.type.shape[0]
        # As in Fluid, a sized table's sparse gradient includes the padding row, which no lookup ever shows.
        padding = -1 if self.is_sparse and height else self.padding_idx
        attrs = {"is_sparse": self.is_sparse or hashed, "padding_idx": padding, "height": height or -1}
        # The gradient reads the table only to learn a height that its type does not give.
        return None, b.emit("lookup_table_grad", ids, d_out, None if hashed or height else w, **attrs)


def read_rows(table: Table, ids: np.ndarray, like: Array) -> Array:
    """The rows with these ids on the device that holds `like`. Each crosses to it once, however often it is read."""
    if on_host(like):
        return table.read(ids)
    distinct = IdSet(ids)
    return take_rows(to_device(table.read(distinct.ids), like), distinct.inverse)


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


@operator("lookup_table_grad", ("Ids", "DOut", "W?"))
class LookupTableGrad(Op):
    """The gradient of a table: one row for each id that was read, or if not `is_sparse`, their dense sum."""

    aliases = True
    no_grad = ("Ids", "W")
    host_inputs = ("Ids",)
    is_sparse: bool = False
    padding_idx: int = -1
    height: int = -1  # -1: that of W, or with no W, a hash table

    def infer(self, ids: VarType, d_out: VarType, w: VarType | None) -> VarType:
        shape = as_shape([self.height, d_out.shape[-1]])
        return VarType(shape, d_out.dtype, kind=Kind.ROWS if self.is_sparse and not w else Kind.TENSOR)

    def kernel(self, ids: Array, d_out: Array, w: Array | None) -> Array | SelectedRows:
        rows = flat_ids(ids)
        values = d_out.reshape(len(rows), d_out.shape[-1])
        if self.padding_idx != -1:
            kept = np.flatnonzero(rows != self.padding_idx)
            rows, values = rows[kept], take_rows(values, kept)
        if w is not None:
            return densified(SelectedRows(rows, values, len(w)))
        selected = SelectedRows(rows, values, None if self.height < 0 else self.height)
        return selected if self.is_sparse else densified(selected)

    def grad(self, b: Builder, ids: Var, d_out: Var, w: Var, out: Var, d_gradient: Var) -> tuple[None, Var, None]:
        rows = b.emit("lookup_table_v2", ids, d_gradient, padding_idx=self.padding_idx)
        return None, b.emit("reshape_like", rows, d_out), None
