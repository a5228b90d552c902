"""Normalization: over the batch, over each example, by running totals, and to unit length."""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import VarType, product
from psfluid.kernels.channels import standardized, standardized_by_batch, standardized_gradients
from psfluid.kernels.device import to_host
from psfluid.kernels.sums import summed
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.linear import as_matrix
from psfluid.ops.shapes import agreed, axis_of, floating, same_dtype, shaped


def channel_axis(layout: str) -> int:
    """Where a data layout keeps its channels."""
    require(layout in ("NCHW", "NHWC"), f"the data layout must be NCHW or NHWC, not {layout!r}")
    return 1 if layout == "NCHW" else -1


def row_dots(a: Array, b: Array) -> Array:
    """The dot product of each pair of rows, as a column."""
    return np.einsum("ij,ij->i", a, b)[:, None]


def _column_sums(matrix: Array) -> Array:
    return summed(matrix, (0,))[0]


def _vector_type(x: VarType, length: int | None, *vectors: VarType | None) -> VarType:
    same_dtype(floating(x), *vectors)
    lengths = [length, *(product(vector.shape) for vector in vectors if vector)]
    return VarType((agreed(lengths, "the features of X and the lengths of its parameters"),), x.dtype)


def _by_channel(x: Array, layout: str) -> Array:
    axis = channel_axis(layout) % x.ndim
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


@operator(
    "batch_norm",
    ("X", "Scale", "Bias", "Mean", "Variance", "MomentumTensor?"),
    ("Y", "MeanOut", "VarianceOut", "SavedMean", "SavedVariance"),
)
class BatchNorm(Op):
    """Standardize each channel by the batch's statistics, or in a test by their moving averages.

    SavedMean is the mean that was used, and SavedVariance one over the deviation. A training batch with one value
    for each channel has no variance, and passes through unchanged.
    """

    no_grad = ("Mean", "Variance", "MomentumTensor", "MeanOut", "VarianceOut", "SavedMean", "SavedVariance")
    merges: ClassVar[dict[str, str]] = {"MeanOut": "mean", "VarianceOut": "mean"}
    momentum: float = 0.9
    epsilon: float = 1e-5
    is_test: bool = False
    use_global_stats: bool = False
    data_layout: str = "NCHW"

    @property
    def frozen(self) -> bool:
        return self.is_test or self.use_global_stats

    def infer(self, x: VarType, *others: VarType | None) -> tuple[VarType, ...]:
        require(x.rank >= 2, "X needs an axis of examples and one of channels")
        return x, *[_vector_type(x, x.shape[channel_axis(self.data_layout)], *others[:4])] * 4

    def kernel(
        self, x: Array, scale: Array, bias: Array, mean: Array, variance: Array, momentum: Array | None
    ) -> tuple[Array, ...]:
        channels, epsilon = _by_channel(x, self.data_layout), float(self.epsilon)
        shape = channels.shape[1:2]
        require(scale.shape == bias.shape == mean.shape == variance.shape == shape, "each channel needs its parameters")
        if self.frozen:
            y, inverse = standardized(channels, scale, bias, epsilon, mean, variance)
            return y.reshape(x.shape), mean.copy(), variance.copy(), mean.copy(), inverse
        if x.size <= len(scale):
            return x.copy(), mean.copy(), variance.copy(), np.zeros_like(mean), np.ones_like(mean)
        y, centre, spread, inverse = standardized_by_batch(channels, scale, bias, epsilon, x.size / len(scale))
        kept = self.momentum if momentum is None else momentum.astype(x.dtype)
        moved = mean * kept + centre * (1 - kept), variance * kept + spread * (1 - kept)
        return y.reshape(x.shape), *moved, centre, inverse

    def backward(
        self, x: Array, scale: Array, saved_mean: Array, saved_variance: Array, d_y: Array
    ) -> tuple[Array, Array, Array]:
        if x.size <= len(scale) and not self.frozen:
            return d_y.copy(), np.zeros_like(scale), np.zeros_like(scale)
        channels, share = _by_channel(x, self.data_layout), 0.0 if self.frozen else len(scale) / x.size
        statistics = saved_mean, saved_variance
        d_x, d_scale, d_bias = standardized_gradients(channels, scale, *statistics, d_y.reshape(channels.shape), share)
        return d_x.reshape(x.shape), d_scale, d_bias


@operator("layer_norm", ("X", "Scale?", "Bias?"), ("Y", "Mean", "Variance"))
class LayerNorm(Op):
    """Standardize over the axes from `begin_norm_axis` on."""

    no_grad = ("Mean", "Variance")
    epsilon: float = 1e-5
    begin_norm_axis: int = 1

    def infer(self, x: VarType, scale: VarType | None, bias: VarType | None) -> tuple[VarType, VarType, VarType]:
        axis = axis_of(self.begin_norm_axis, x.rank)
        _vector_type(x, product(x.shape[axis:]), scale, bias)
        statistic = VarType((product(x.shape[:axis]),), x.dtype)
        return x, statistic, statistic

    def kernel(self, x: Array, scale: Array | None, bias: Array | None) -> tuple[Array, Array, Array]:
        rows = as_matrix(x, self.begin_norm_axis)
        mean = summed(rows, (1,)) / rows.shape[1]
        y = rows - mean
        variance = row_dots(y, y) / rows.shape[1]
        y *= 1 / np.sqrt(variance + self.epsilon)
        if scale is not None:
            y *= scale
        if bias is not None:
            y += bias
        return y.reshape(x.shape), mean[:, 0], variance[:, 0]

    def backward(
        self, x: Array, scale: Array | None, mean: Array, variance: Array, d_y: Array, *, needs: tuple[bool, ...]
    ) -> tuple[Array, Array | None, Array | None]:
        d_y, inverse = as_matrix(d_y, self.begin_norm_axis), 1 / np.sqrt(variance[:, None] + self.epsilon)
        standard = as_matrix(x, self.begin_norm_axis) - mean[:, None]
        standard *= inverse
        d_scale = np.einsum("ij,ij->j", d_y, standard) if needs[1] else None
        d_standard = d_y if scale is None else d_y * scale
        d_x = np.multiply(standard, row_dots(d_standard, standard) / -d_y.shape[1], out=standard)
        d_x += d_standard
        d_x -= summed(d_standard, (1,)) / d_y.shape[1]
        d_x *= inverse
        return d_x.reshape(x.shape), d_scale, _column_sums(d_y) if needs[2] else None


_TOTALS = ("BatchSize", "BatchSum", "BatchSquareSum")
Peers = Callable[[np.ndarray], np.ndarray]
_NEW_TOTALS = tuple(f"{slot}Out" for slot in _TOTALS)


@operator("data_norm", ("X", *_TOTALS, "ScaleW?", "Bias?", "Peers?"), ("Y", "Means", "Scales", *_NEW_TOTALS))
class DataNorm(Op):
    """Standardize each column by the totals of earlier batches; then, unless in a test, decay them and add this one.

    With `slot_dim`, each run of that many columns is a slot, which is absent where its first column is 0. An absent
    slot gives zeros, and the rows of a batch in which a slot is present count, together, as one example. Given
    Peers, which adds up a vector over all trainers, it adds this batch's share of their joined one.
    """

    raw = ("Peers",)
    no_grad = (*_TOTALS, "Peers", "Means", "Scales", *_NEW_TOTALS)
    merges = dict.fromkeys(_NEW_TOTALS, "sum")
    ages = ("X",)
    epsilon: float = 1e-5
    slot_dim: int = -1
    summary_decay_rate: float = 0.9999999
    is_test: bool = False

    def infer(self, x: VarType, *vectors: VarType | None) -> tuple[VarType, ...]:
        require(x.rank == 2, "X must be a matrix")
        vector = _vector_type(x, x.shape[1], *vectors[:5])
        require(self.slot_dim <= 0 or not (vector.shape[0] or 0) % self.slot_dim, "slot_dim must divide X's columns")
        return x, *[vector] * 5

    @property
    def needs_peers(self) -> bool:
        """Whether the totals of a joined batch are other than the sum of its parts'."""
        return self.slot_dim > 0 and not self.is_test

    def present(self, x: Array) -> Array:
        return (np.abs(x[:, :: self.slot_dim]) >= 1e-7).repeat(self.slot_dim, 1)

    def batch_totals(self, x: Array, centred: Array, peers: Peers | None) -> tuple[Array | int, Array, Array]:
        if self.slot_dim <= 0:
            return len(x), _column_sums(x), np.einsum("ij,ij->j", centred, centred) + len(x) * self.epsilon
        present = self.present(x).astype(x.dtype)
        count = present.sum(0)
        joined = count if peers is None else np.asarray(peers(to_host(count).astype(np.float64)), x.dtype, like=x)
        share = present / np.maximum(joined, 1)
        return (
            count / np.maximum(joined, 1),
            (x * share).sum(0),
            (centred * centred * share).sum(0) + count * self.epsilon,
        )

    def kernel(
        self,
        x: Array,
        size: Array,
        total: Array,
        squares: Array,
        scale: Array | None,
        bias: Array | None,
        peers: Peers | None,
    ) -> tuple[Array, ...]:
        means, scales = total / size, np.sqrt(size / squares)
        y = x - means
        decay, added = (1, (0, 0, 0)) if self.is_test else (self.summary_decay_rate, self.batch_totals(x, y, peers))
        y *= scales if scale is None else scales * scale
        if bias is not None:
            y += bias
        if self.slot_dim > 0:
            y *= self.present(x)
        return y, means, scales, *(old * decay + new for old, new in zip((size, total, squares), added, strict=True))

    def backward(
        self, x: Array, scale_w: Array | None, means: Array, scales: Array, d_y: Array, *, needs: tuple[bool, ...]
    ) -> tuple[Array, Array | None, Array | None]:
        d_y = d_y * self.present(x) if self.slot_dim > 0 else d_y
        d_scale = np.einsum("ij,ij->j", d_y, x - means) * scales if needs[1] else None
        return d_y * (scales if scale_w is None else scales * scale_w), d_scale, _column_sums(d_y) if needs[2] else None


@operator("norm", ("X",), ("Out", "Norm"))
class Norm(Op):
    """X over Norm, which is `sqrt(sum(X ** 2) + epsilon)` along `axis`."""

    no_grad = ("Norm",)
    axis: int = 1
    epsilon: float = 1e-10

    def infer(self, x: VarType) -> tuple[VarType, VarType]:
        axis = axis_of(self.axis, floating(x).rank)
        return shaped(x, x.shape, lod_level=0), shaped(x, (*x.shape[:axis], 1, *x.shape[axis + 1 :]), lod_level=0)

    def dots(self, a: Array, b: Array) -> Array:
        return np.expand_dims(
            np.einsum("...i,...i", np.moveaxis(a, self.axis, -1), np.moveaxis(b, self.axis, -1)), self.axis
        )

    def kernel(self, x: Array) -> tuple[Array, Array]:
        norm = np.sqrt(self.dots(x, x) + self.epsilon)
        return x / norm, norm

    def backward(self, out: Array, norm: Array, d_out: Array) -> Array:
        d_x = out * -self.dots(d_out, out)
        d_x += d_out
        d_x /= norm
        return d_x
