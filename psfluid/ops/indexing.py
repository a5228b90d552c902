"""Reading and writing by index, and conversions to and from indices."""

import math
from dataclasses import replace

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import FLOAT32, INT64, Shape, VarType, fits
from psfluid.kernels.device import to_device, to_host
from psfluid.kernels.rows import add_rows
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.integers import resolved_one, within
from psfluid.ops.linear import as_matrix
from psfluid.ops.shapes import integral, same_dtype, shaped


def _row_shape(x: VarType, index: VarType, slot: str) -> Shape:
    """The shape of the rows of `x` that `index` lists."""
    require(integral(index, slot).shape[1:] in ((), (1,), (None,)), f"{slot} must be a vector or one column")
    return (index.shape[0], *x.shape[1:])


def _taken(x: Array, rows: np.ndarray) -> Array:
    return x.take(to_device(rows, x), 0)


def _spread(values: Array, rows: np.ndarray, shape: tuple[int, ...], leading: int) -> Array:
    """Zeros of `shape`, to whose rows `values` are added. Its first `leading` axes number the rows."""
    total = np.zeros(shape, values.dtype, like=values)
    matrix = as_matrix(total, leading)
    add_rows(matrix, rows, values.reshape(len(rows), matrix.shape[1]))
    return total


@operator("gather", ("X", "Index"))
class Gather(Op):
    """The rows of X that Index lists."""

    no_grad = ("Index",)

    def infer(self, x: VarType, index: VarType) -> VarType:
        return VarType(_row_shape(x, index, "Index"), x.dtype)

    def kernel(self, x: Array, index: Array) -> Array:
        return _taken(x, within(index, len(x)).reshape(len(index)))

    def backward(self, x: Array, index: Array, d_out: Array) -> Array:
        return _spread(d_out, within(index, len(x)).reshape(-1), x.shape, 1)


@operator("gather_nd", ("X", "Index"))
class GatherNd(Op):
    """The parts of X whose coordinates lie along the last axis of Index."""

    no_grad = ("Index",)

    def infer(self, x: VarType, index: VarType) -> VarType:
        depth = integral(index, "Index").shape[-1]
        require(depth is not None and depth <= x.rank, f"the last axis of Index must be known, and at most {x.rank}")
        return shaped(x, index.shape[:-1] + x.shape[depth:], lod_level=0)

    @staticmethod
    def rows(x: Array, index: Array) -> np.ndarray:
        coordinates = as_matrix(to_host(index), index.ndim - 1)
        rows = np.zeros(len(coordinates), INT64)
        for column, length in zip(coordinates.T, x.shape, strict=False):
            rows = rows * length + within(column, length)
        return rows

    def kernel(self, x: Array, index: Array) -> Array:
        depth = index.shape[-1]
        return _taken(as_matrix(x, depth), self.rows(x, index)).reshape(index.shape[:-1] + x.shape[depth:] or 1)

    def backward(self, x: Array, index: Array, d_out: Array) -> Array:
        return _spread(d_out, self.rows(x, index), x.shape, index.shape[-1])


@operator("scatter", ("X", "Ids", "Updates"))
class Scatter(Op):
    """X with its rows Ids replaced by Updates: by the last for each row, or without `overwrite`, by their sum."""

    no_grad = ("Ids",)
    overwrite: bool = True

    @staticmethod
    def check(updates: Shape, rows: Shape) -> None:
        require(fits(updates, rows), "Updates must have one row for each of Ids, shaped as those of X")

    def infer(self, x: VarType, ids: VarType, updates: VarType) -> VarType:
        same_dtype(x, updates)
        self.check(updates.shape, _row_shape(x, ids, "Ids"))
        return replace(x, lod_level=0)

    def effective(self, rows: np.ndarray) -> np.ndarray:
        """The positions of the updates that no later one overwrites."""
        if not self.overwrite:
            return np.arange(len(rows))
        return len(rows) - 1 - np.unique(rows[::-1], return_index=True)[1]

    def kernel(self, x: Array, ids: Array, updates: Array) -> Array:
        self.check(updates.shape, (ids.size, *x.shape[1:]))
        rows, out = within(ids, len(x)).reshape(-1), x.copy()
        if self.overwrite:
            kept = self.effective(rows)
            out[to_device(rows[kept], x)] = _taken(updates, kept)
        else:
            out[to_device(rows, x)] = 0
            add_rows(as_matrix(out, 1), rows, as_matrix(updates, 1))
        return out

    def backward(self, ids: Array, d_out: Array) -> tuple[Array, Array]:
        rows, d_x = to_host(ids).reshape(-1), d_out.copy()
        d_x[to_device(rows, d_x)] = 0
        kept = self.effective(rows)
        return d_x, _spread(_taken(d_out, rows[kept]), kept, (len(rows), *d_out.shape[1:]), 1)


@operator("one_hot_v2", ("X", "DepthTensor?"))
class AppendingOneHot(Op):
    """Each id as a new last axis of `depth` floats, which is 1 at the id. An id out of range, if allowed, is all 0."""

    differentiable = False
    depth: int = -1
    allow_out_of_range: bool = False

    def leading(self, shape: Shape) -> Shape:
        return shape

    def infer(self, x: VarType, depth_tensor: VarType | None) -> VarType:
        require(depth_tensor or self.depth > 0, f"depth must be positive, not {self.depth}")
        shape = (*self.leading(integral(x, "X").shape), None if depth_tensor else self.depth)
        return shaped(x, shape, dtype=FLOAT32)

    def kernel(self, x: Array, depth_tensor: Array | None) -> Array:
        depth = resolved_one(self.depth, depth_tensor)
        ids = (to_host(x) if self.allow_out_of_range else within(x, depth)).reshape(-1)
        places = np.arange(len(ids)) * depth + ids
        if self.allow_out_of_range:
            places = places[(ids >= 0) & (ids < depth)]
        out = np.zeros(len(ids) * depth, FLOAT32, like=x)
        out[to_device(places, x)] = 1
        return out.reshape(*self.leading(x.shape), depth)  # type: ignore[arg-type]


@operator("one_hot", ("X", "DepthTensor?"))
class OneHot(AppendingOneHot):
    """The same, in place of the ids' last axis of length 1."""

    def leading(self, shape: Shape) -> Shape:
        require(len(shape) > 1 and shape[-1] in (1, None), "X needs a last axis of length 1; fluid.one_hot does not")
        return shape[:-1]


@operator("shard_index")
class ShardIndex(Op):
    """Each id's place in part `shard_id` of `nshards` equal ranges of ids, or `ignore_value` if it is in another."""

    differentiable = False
    pointwise = True
    index_num: int
    nshards: int
    shard_id: int
    ignore_value: int = -1

    def infer(self, x: VarType) -> VarType:
        require(0 <= self.shard_id < self.nshards, f"shard_id {self.shard_id} is outside [0, {self.nshards})")
        return integral(x, "X")

    def kernel(self, x: Array) -> Array:
        within(x, self.index_num)
        size = math.ceil(self.index_num / self.nshards)
        local = x - self.shard_id * size
        return np.where((local >= 0) & (local < size), local, self.ignore_value)


@operator("where_index", ("Condition",))
class WhereIndex(Op):
    """One row of coordinates for each true element."""

    differentiable = False

    def infer(self, condition: VarType) -> VarType:
        return VarType((None, condition.rank), INT64)

    def kernel(self, condition: Array) -> Array:
        return np.stack(condition.nonzero(), 1)
