"""Operators that make tensors and tables out of nothing: constants and random numbers."""

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import FLOAT32, Kind, VarType, as_shape
from psfluid.kernels.device import to_device
from psfluid.kernels.random import Distribution
from psfluid.ops.definition import Op, operator, require
from psfluid.tables.hashed import HashTable, RowStore


class Fill(Op):
    """A tensor in which each row is a function of its number, so that a server can make just its own.

    With -1 rows it is a hash table, which makes each row when it is first asked for. Beside another table, its rows are
    stored next to that one's.
    """

    raw = ("Beside",)
    differentiable = False
    shape: tuple[int, ...] = (1,)
    dtype: np.dtype = FLOAT32

    def distribution(self, key: int) -> Distribution:
        raise NotImplementedError

    def infer(self, beside: VarType | None) -> VarType:
        hashed = len(self.shape) == 2 and self.shape[0] == -1
        require(min(self.shape[hashed:], default=0) >= 0, f"every length in {list(self.shape)} must be known")
        return VarType(as_shape(self.shape) or (1,), self.dtype, kind=Kind.TABLE if hashed else Kind.TENSOR)

    def table(self, beside: HashTable | None, key: int) -> HashTable:
        store = RowStore(self.dtype) if beside is None else beside.store
        return store.add_column(self.shape[1], self.distribution(key))


@operator("fill_constant", ("Beside?",))
class FillConstant(Fill):
    value: float = 0.0

    def distribution(self, key: int) -> Distribution:
        return Distribution("constant", self.value)

    def kernel(self, beside: HashTable | None, *, like: Array) -> Array | HashTable:
        if -1 in self.shape:
            return self.table(beside, 0)
        return np.full(self.shape or (1,), self.value, self.dtype, like=like)


class RandomFill(Fill):
    """A seed of 0 defers to the Program's."""

    seed: int = 0

    def kernel(self, beside: HashTable | None, *, key: int, like: Array) -> Array | HashTable:
        if -1 in self.shape:
            return self.table(beside, key)
        return to_device(self.distribution(key).sample(self.shape or (1,), self.dtype), like)


@operator("uniform_random", ("Beside?",))
class UniformRandom(RandomFill):
    min: float = -1.0
    max: float = 1.0

    def distribution(self, key: int) -> Distribution:
        return Distribution("uniform", self.min, self.max - self.min, key)


@operator("gaussian_random", ("Beside?",))
class GaussianRandom(RandomFill):
    mean: float = 0.0
    std: float = 1.0

    def distribution(self, key: int) -> Distribution:
        return Distribution("normal", self.mean, self.std, key)


@operator("truncated_gaussian_random", ("Beside?",))
class TruncatedGaussianRandom(GaussianRandom):
    """Normal numbers, drawn again until they are within two deviations of the mean."""

    def distribution(self, key: int) -> Distribution:
        return Distribution("truncated_normal", self.mean, self.std, key)


@operator("fill_any_like")
class FillAnyLike(Op):
    """A constant with the shape and dtype of X."""

    differentiable = False
    pointwise = True
    value: float = 0.0

    def infer(self, x: VarType) -> VarType:
        return x

    def kernel(self, x: Array) -> Array:
        return np.full(x.shape, self.value, x.dtype, like=x)


@operator("assign_value", ())
class AssignValue(Op):
    """The array in the attribute `values`."""

    aliases = True
    values: np.ndarray

    def infer(self) -> VarType:
        return VarType(self.values.shape, self.values.dtype)

    def kernel(self, *, like: Array) -> Array:
        return to_device(self.values, like)
