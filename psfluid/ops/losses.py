"""Losses for classification. Each gives one value per example."""

import numpy as np

from psfluid.ir.tensors import Array
from psfluid.ir.types import VarType, product
from psfluid.kernels.cuda_fusion import at_once
from psfluid.kernels.device import to_device
from psfluid.ops.activations import log_softmax, sigmoid, softmax_gradient
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import agreed, axis_of, floating, integral, same_dtype, same_shape, shaped


def log1p_exp(x: Array) -> Array:
    """`log(1 + exp(x))`, without overflow."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


class ClassLoss(Op):
    """Label is the number of the right class, or with `soft_label` a probability for each class."""

    soft_label: bool = False
    ignore_index: int = -100

    def loss_type(self, scores: VarType, label: VarType, axis: int) -> VarType:
        axis = axis_of(axis, floating(scores, "the scores").rank)
        before, after = scores.shape[:axis], scores.shape[axis + 1 :]
        if self.soft_label:
            same_dtype(scores, label)
            same_shape(scores.shape, label.shape)
        else:
            squeezed = integral(label, "Label").rank < scores.rank
            same_shape(label.shape, before + after if squeezed else (*before, 1, *after))
        return shaped(scores, (*before, 1, *after))

    @property
    def host_inputs(self) -> tuple[str, ...]:  # type: ignore[override]
        """Checking hard labels on a GPU would stall it."""
        return () if self.soft_label else ("Label",)

    def classes(self, scores: Array, label: Array, axis: int) -> tuple[Array, Array]:
        """Hard labels as indices along `axis`, and whether each counts."""
        shape = list(scores.shape)
        count, shape[axis] = shape[axis], 1
        require(label.size * count == scores.size, "there must be one label for each row of scores")
        label = label.reshape(shape)
        counted = label != self.ignore_index
        label = label * counted
        wrong = label[(label < 0) | (label >= count)]
        if len(wrong):
            raise ValueError(f"the label {wrong[0]} is outside the {count} classes")
        return to_device(label, scores), to_device(counted, scores)


def _hard_loss(logits: Array, classes: Array, counted: Array, axis: int) -> tuple[Array, Array]:
    log_p = log_softmax(logits, axis)
    return np.exp(log_p), np.where(counted, -np.take_along_axis(log_p, classes, axis), 0)


def _hard_gradient(softmax: Array, classes: Array, counted: Array, d_loss: Array, axis: int) -> tuple[Array]:
    weight = d_loss * counted
    d_logits = softmax * weight
    np.put_along_axis(d_logits, classes, np.take_along_axis(d_logits, classes, axis) - weight, axis)
    return (d_logits,)


@operator("softmax_with_cross_entropy", ("Logits", "Label"), ("Softmax", "Loss"))
class SoftmaxWithCrossEntropy(ClassLoss):
    axis: int = -1

    def infer(self, logits: VarType, label: VarType) -> tuple[VarType, VarType]:
        return logits, self.loss_type(logits, label, self.axis)

    def kernel(self, logits: Array, label: Array) -> tuple[Array, Array]:
        if self.soft_label:
            log_p = log_softmax(logits, self.axis)
            same_shape(logits.shape, label.shape)
            return np.exp(log_p), -(label * log_p).sum(self.axis, keepdims=True)
        classes, counted = self.classes(logits, label, self.axis)
        return at_once(_hard_loss, logits, classes, counted, self.axis, batched=3, axis=self.axis)

    def backward(
        self,
        logits: Array,
        label: Array,
        softmax: Array,
        d_softmax: Array | None,
        d_loss: Array | None,
        *,
        needs: tuple,
    ) -> tuple[Array, Array | None]:
        d_loss = np.zeros(1, softmax.dtype, like=softmax) if d_loss is None else d_loss
        if self.soft_label:
            d_logits = (softmax * label.sum(self.axis, keepdims=True) - label) * d_loss
        else:
            arrays = softmax, *self.classes(softmax, label, self.axis), d_loss
            (d_logits,) = at_once(_hard_gradient, *arrays, self.axis, batched=4, axis=self.axis)
        if d_softmax is not None:
            d_logits += softmax_gradient(softmax, d_softmax, self.axis)
        return d_logits, -log_softmax(logits, self.axis) * d_loss if needs[1] else None


@operator("cross_entropy", ("X", "Label"))
class CrossEntropy(ClassLoss):
    """X holds probabilities. One that is 0 counts as the smallest normal float, so that the loss stays finite.

    Where Label has no axis for the classes, Out has none either.
    """

    def infer(self, x: VarType, label: VarType) -> VarType:
        loss = self.loss_type(x, label, -1)
        return shaped(loss, loss.shape[: label.rank])

    def kernel(self, x: Array, label: Array) -> Array:
        if self.soft_label:
            same_shape(x.shape, label.shape)
            return -(label * np.log(_positive(x))).sum(-1, keepdims=True)
        classes, counted = self.classes(x, label, -1)
        loss = -np.log(_positive(np.take_along_axis(x, classes, -1))) * counted
        return loss.reshape(loss.shape[: label.ndim])

    def backward(self, x: Array, label: Array, d_out: Array, *, needs: tuple[bool, bool]) -> tuple[Array, Array | None]:
        if self.soft_label:
            return -label * d_out / _positive(x), -np.log(_positive(x)) * d_out if needs[1] else None
        classes, counted = self.classes(x, label, -1)
        d_x, d_out = np.zeros_like(x), d_out.reshape(classes.shape)
        np.put_along_axis(d_x, classes, -d_out * counted / _positive(np.take_along_axis(x, classes, -1)), -1)
        return d_x, None


def _positive(probability: Array) -> Array:
    return np.maximum(probability, np.finfo(probability.dtype).tiny)


class PairedLoss(Op):
    """A loss for each element of a prediction, against a label of the same shape."""

    def infer(self, x: VarType, label: VarType) -> VarType:
        same_dtype(floating(x), label)
        return shaped(x, same_shape(x.shape, label.shape))

    @staticmethod
    def paired(x: Array, label: Array) -> None:
        require(x.shape == label.shape, "the prediction and the label must have the same shape")


@operator("sigmoid_cross_entropy_with_logits", ("X", "Label"))
class SigmoidCrossEntropyWithLogits(PairedLoss):
    """With `normalize`, divided by the number of labels that are not `ignore_index`."""

    ignore_index: int = -100
    normalize: bool = False

    def weights(self, label: Array) -> Array:
        counted = (label != self.ignore_index).astype(label.dtype)
        return counted / np.maximum(counted.sum(), 1) if self.normalize else counted

    def kernel(self, x: Array, label: Array) -> Array:
        self.paired(x, label)
        # Not `log1p_exp(x) - x * label`, which would round a confident, right answer's small loss away.
        return (np.maximum(x, 0) - x * label + np.log1p(np.exp(-np.abs(x)))) * self.weights(label)

    def backward(self, x: Array, label: Array, d_out: Array, *, needs: tuple[bool, bool]) -> tuple[Array, Array | None]:
        weighted = d_out * self.weights(label)
        return (sigmoid(x) - label) * weighted, -x * weighted if needs[1] else None


@operator("log_loss", ("X", "Label"))
class LogLoss(PairedLoss):
    """X holds the probability of a 1."""

    epsilon: float = 1e-4

    def kernel(self, x: Array, label: Array) -> Array:
        self.paired(x, label)
        return -label * np.log(x + self.epsilon) - (1 - label) * np.log(1 - x + self.epsilon)

    def backward(self, x: Array, label: Array, d_out: Array, *, needs: tuple[bool, bool]) -> tuple[Array, Array | None]:
        yes, no = x + self.epsilon, 1 - x + self.epsilon
        return d_out * ((1 - label) / no - label / yes), d_out * np.log(no / yes) if needs[1] else None


@operator("label_smooth", ("X", "PriorDist?"))
class LabelSmooth(Op):
    """Move `epsilon` of each row's probability to PriorDist, or else to a uniform distribution."""

    differentiable = False
    epsilon: float = 0.0

    def infer(self, x: VarType, prior: VarType | None) -> VarType:
        require(0 <= self.epsilon <= 1, f"epsilon must be from 0 to 1, not {self.epsilon}")
        same_dtype(floating(x), prior)
        agreed([x.shape[-1], product(prior.shape) if prior else None], "the classes of X and PriorDist")
        return x

    def kernel(self, x: Array, prior: Array | None) -> Array:
        out = x * (1 - self.epsilon)
        out += self.epsilon * (1 / x.shape[-1] if prior is None else prior.reshape(-1))
        return out
