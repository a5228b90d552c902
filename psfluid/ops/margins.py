"""Losses for regression and ranking, which are functions of a difference."""

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import VarType
from psfluid.ops.activations import sigmoid
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.linear import as_matrix
from psfluid.ops.losses import ClassLoss, log1p_exp
from psfluid.ops.shapes import floating, same_dtype, same_shape, shaped


class Comparing(Op):
    """A loss for each element of inputs that have one shape."""

    def infer(self, *inputs: VarType | None) -> VarType:
        given = [floating(x, "every input") for x in inputs if x]
        same_dtype(*given)
        return shaped(given[0], same_shape(*(x.shape for x in given)))

    @staticmethod
    def difference(x: Array, y: Array, *others: Array | None) -> Array:
        require(all(z is None or z.shape == x.shape for z in (y, *others)), "its inputs must have the same shape")
        return x - y


def _huber(error: Array, delta: float) -> Array:
    """Half the square of `error` up to `delta`, and a straight line beyond."""
    slope = np.clip(error, -delta, delta)
    return slope * (error - 0.5 * slope)


@operator("huber_loss", ("X", "Y"))
class HuberLoss(Comparing):
    """Half the squared error up to `delta`, and linear beyond."""

    delta: float = 1.0

    def kernel(self, x: Array, y: Array) -> Array:
        return _huber(self.difference(x, y), self.delta)

    def backward(self, x: Array, y: Array, d_out: Array) -> tuple[Array, Array]:
        d_x = np.clip(x - y, -self.delta, self.delta) * d_out
        return d_x, -d_x


@operator("smooth_l1_loss", ("X", "Y", "InsideWeight?", "OutsideWeight?"))
class SmoothL1Loss(Comparing):
    """Each row's sum of absolute errors, rounded off within `1 / sigma ** 2` of 0, and weighted before and after."""

    no_grad = ("InsideWeight", "OutsideWeight")
    sigma: float = 1.0

    def infer(self, *inputs: VarType | None) -> VarType:
        require(self.sigma, "sigma must not be 0")
        each = super().infer(*inputs)
        return shaped(each, (each.shape[0], 1), lod_level=0)

    def kernel(self, x: Array, y: Array, inside: Array | None, outside: Array | None) -> Array:
        each = _huber(_weighted(self.difference(x, y, inside, outside), inside), self.sigma**-2)
        return np.einsum("ij->i", as_matrix(_weighted(each, outside), 1))[:, None] * self.sigma**2

    def backward(
        self, x: Array, y: Array, inside_weight: Array | None, outside_weight: Array | None, d_out: Array
    ) -> tuple[Array, Array]:
        slope = np.clip(_weighted(x - y, inside_weight) * self.sigma**2, -1, 1)
        d_x = (as_matrix(_weighted(_weighted(slope, inside_weight), outside_weight), 1) * d_out).reshape(x.shape)
        return d_x, -d_x


def _weighted(x: Array, weight: Array | None) -> Array:
    return x if weight is None else x * weight


@operator("margin_rank_loss", ("X1", "X2", "Label"))
class MarginRankLoss(Comparing):
    """`max(0, margin - Label * (X1 - X2))`, where Label is 1 if X1 should be the larger, and else -1."""

    no_grad = ("Label",)
    margin: float = 0.0

    def kernel(self, x1: Array, x2: Array, label: Array) -> Array:
        return np.maximum(self.margin - label * self.difference(x1, x2, label), 0)

    def backward(self, label: Array, out: Array, d_out: Array) -> tuple[Array, Array]:
        d_x2 = d_out * label * (out > 0)
        return -d_x2, d_x2


@operator("rank_loss", ("Label", "Left", "Right"))
class RankLoss(Comparing):
    """RankNet's loss, where Label is the chance that Left should be the larger: Burges and others, 2005."""

    no_grad = ("Label",)

    def kernel(self, label: Array, left: Array, right: Array) -> Array:
        lead = self.difference(left, right, label)
        return log1p_exp(lead) - label * lead

    def backward(self, label: Array, left: Array, right: Array, d_out: Array) -> tuple[Array, Array]:
        d_left = (sigmoid(left - right) - label) * d_out
        return d_left, -d_left


@operator("bpr_loss", ("X", "Label"))
class BprLoss(ClassLoss):
    """The mean, over the wrong classes, of `-log(sigmoid(the right score - that one))`: Rendle and others, 2009."""

    no_grad = ("Label",)

    def infer(self, x: VarType, label: VarType) -> VarType:
        require(x.shape[-1] != 1, "there must be at least two classes")
        return self.loss_type(x, label, -1)

    def leads(self, x: Array, label: Array) -> tuple[Array, Array, Array]:
        """How far each wrong class is ahead, the right classes, and each row's weight."""
        classes, counted = self.classes(x, label, -1)
        leads = x - np.take_along_axis(x, classes, -1)
        np.put_along_axis(leads, classes, -np.inf, -1)
        return leads, classes, counted.astype(x.dtype) / (x.shape[-1] - 1)

    def kernel(self, x: Array, label: Array) -> Array:
        leads, _, weight = self.leads(x, label)
        return log1p_exp(leads).sum(-1, keepdims=True) * weight

    def backward(self, x: Array, label: Array, d_out: Array) -> Array:
        leads, classes, weight = self.leads(x, label)
        d_x = sigmoid(leads) * (d_out * weight)
        np.put_along_axis(d_x, classes, -d_x.sum(-1, keepdims=True), -1)
        return d_x
