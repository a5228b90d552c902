"""Operators that make tensors and tables out of nothing: constants and random numbers."""

from collections.abc import Sequence

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import FLOAT32, Kind, VarType, as_dims, as_shape
from psfluid.kernels.aligned import aligned_empty
from psfluid.kernels.device import filled, on_host, to_device, to_host
from psfluid.kernels.random import Distribution
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.integers import resolved
from psfluid.ops.shapes import axis_of, same_dtype
from psfluid.ops.values import sequence
from psfluid.tables.hashed import HashTable, RowStore
from psfluid.tables.policy import Policy


class Fill(Op):
    """A tensor in which each row is a function of its number, so that a server can make just its own.

    With -1 rows it is a hash table, which makes each row when it is first asked for. Beside another table, its rows are
    stored next to that one's. ShapeTensorList takes the place of `shape`.
    """

    raw = ("Beside",)
    differentiable = False
    shape: tuple[int, ...] = (1,)
    dtype: np.dtype = FLOAT32

    def distribution(self, key: int) -> Distribution:
        raise NotImplementedError

    def infer(self, beside: VarType | None, lengths: Sequence[VarType] = (), *_: VarType | None) -> VarType:
        if lengths:
            return VarType(as_shape(self.shape), self.dtype)
        hashed = len(self.shape) == 2 and self.shape[0] == -1
        require(min(self.shape[hashed:], default=0) >= 0, f"every length in {list(self.shape)} must be known")
        return VarType(as_shape(self.shape) or (1,), self.dtype, kind=Kind.TABLE if hashed else Kind.TENSOR)

    def table(self, beside: HashTable | None, key: int) -> HashTable:
        store = RowStore(self.dtype) if beside is None else beside.store
        return store.add_column(self.shape[1], self.distribution(key))


@operator("fill_constant", ("Beside?", "ShapeTensorList*", "ValueTensor?"))
class FillConstant(Fill):
    value: float = 0.0

    def distribution(self, key: int) -> Distribution:
        return Distribution("constant", self.value)

    def kernel(
        self, beside: HashTable | None, lengths: Sequence[Array] = (), value: Array | None = None, *, like: Array
    ) -> Array | HashTable:
        if -1 in self.shape and not lengths:
            return self.table(beside, 0)
        constant = self.value if value is None else to_host(value).item()
        shape = resolved(self.shape, lengths) or (1,)
        if not on_host(like):
            return filled(shape, constant, self.dtype, like)
        np.copyto(out := aligned_empty(shape, self.dtype), constant, "unsafe")  # it may be a table's optimizer state
        return out


class RandomFill(Fill):
    """A seed of 0 defers to the Program's."""

    seed: int = 0

    def kernel(
        self, beside: HashTable | None, lengths: Sequence[Array] = (), *, key: int, like: Array
    ) -> Array | HashTable:
        if -1 in self.shape and not lengths:
            return self.table(beside, key)
        return to_device(self.distribution(key).sample(resolved(self.shape, lengths) or (1,), self.dtype), like)


@operator("uniform_random", ("Beside?", "ShapeTensorList*"))
class UniformRandom(RandomFill):
    min: float = -1.0
    max: float = 1.0

    def distribution(self, key: int) -> Distribution:
        return Distribution("uniform", self.min, self.max - self.min, key)


@operator("gaussian_random", ("Beside?", "ShapeTensorList*"))
class GaussianRandom(RandomFill):
    mean: float = 0.0
    std: float = 1.0

    def distribution(self, key: int) -> Distribution:
        return Distribution("normal", self.mean, self.std, key)


@operator("truncated_gaussian_random", ("Beside?", "ShapeTensorList*"))
class TruncatedGaussianRandom(GaussianRandom):
    """Normal numbers, drawn again until they are within two deviations of the mean."""

    def distribution(self, key: int) -> Distribution:
        return Distribution("truncated_normal", self.mean, self.std, key)


@operator("manage_table")
class ManageTable(Op):
    """Give a new hash table the name that errors call it by, and its `Policy`."""

    raw = consumes = ("X",)
    differentiable = False
    name: str
    admit_after: int = 0
    expire_after: int = 0
    max_bytes: int = 0

    def infer(self, x: VarType) -> VarType:
        require(x.kind is Kind.TABLE, "X must be a hash table")
        return x

    def kernel(self, x: HashTable) -> HashTable:
        x.store.label = f"the hash table {self.name!r}"
        x.store.follow(Policy(self.admit_after, self.expire_after, self.max_bytes))
        return x


@operator("fill_any_like")
class FillAnyLike(Op):
    """A constant with the shape and dtype of X."""

    differentiable = False
    pointwise = True
    value: float = 0.0

    def infer(self, x: VarType) -> VarType:
        return x

    def kernel(self, x: Array) -> Array:
        return filled(x.shape, self.value, x.dtype, x)


@operator("fill_constant_batch_size_like", ("Input",))
class FillConstantBatchSizeLike(Op):
    """A constant of `shape`, except that its axis `output_dim_idx` is as long as Input's axis `input_dim_idx`.

    The batch size of sequences is their number, not that of their rows.
    """

    raw = ("Input",)
    differentiable = False
    shape: tuple[int, ...] = (1,)
    dtype: np.dtype = FLOAT32
    value: float = 0.0
    input_dim_idx: int = 0
    output_dim_idx: int = 0

    def dims(self, batch: int) -> list[int]:
        dims = list(self.shape)
        dims[axis_of(self.output_dim_idx, len(dims))] = batch
        return dims

    def infer(self, input: VarType) -> VarType:
        require(min(self.dims(0)) >= 0, f"only axis {self.output_dim_idx} of {list(self.shape)} may be unknown")
        axis = axis_of(self.input_dim_idx, input.rank)
        batch = -1 if input.lod_level and axis == 0 else as_dims(input.shape)[axis]
        return VarType(as_shape(self.dims(batch)), self.dtype)

    def kernel(self, input: Array | LoDTensor, *, like: Array) -> Array:
        tensor = sequence(input)
        counts_sequences = tensor.lod and self.input_dim_idx % tensor.data.ndim == 0
        batch = len(tensor.lod[-1]) - 1 if counts_sequences else tensor.data.shape[self.input_dim_idx]
        return filled(self.dims(batch), self.value, self.dtype, like)


@operator("range", ("Start", "End", "Step"))
class Range(Op):
    """Start, Start + Step, and so on, stopping before End."""

    differentiable = False

    def infer(self, start: VarType, end: VarType, step: VarType) -> VarType:
        same_dtype(start, end, step)
        require(all(bound.size in (1, None) for bound in (start, end, step)), "each input must have one element")
        return VarType((None,), start.dtype)

    def kernel(self, start: Array, end: Array, step: Array) -> Array:
        first, last, stride = (to_host(bound).reshape(-1)[0] for bound in (start, end, step))
        require(stride != 0, "Step must not be 0")
        # Floats are counted in their own precision, in which 0.3 / 0.1 is no more than 3.
        count = np.ceil((last - first) / stride) if start.dtype.kind == "f" else len(range(first, last, stride))
        return np.arange(max(int(count), 0), dtype=start.dtype, like=start) * stride + first


@operator("assign_value", ())
class AssignValue(Op):
    """The array in the attribute `values`."""

    aliases = True
    values: np.ndarray

    def infer(self) -> VarType:
        return VarType(self.values.shape, self.values.dtype)

    def kernel(self, *, like: Array) -> Array:
        return to_device(self.values, like)
