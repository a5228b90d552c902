"""Losses. Each gives one value per example: take their mean."""

from typing import Any

from psfluid.api.layer import Layer, emit
from psfluid.api.variable import Variable

__all__ = [
    "bpr_loss",
    "cross_entropy",
    "huber_loss",
    "label_smooth",
    "log_loss",
    "margin_rank_loss",
    "mse_loss",
    "rank_loss",
    "sigmoid_cross_entropy_with_logits",
    "smooth_l1",
    "softmax_with_cross_entropy",
    "square_error_cost",
]


def cross_entropy(input: Variable, label: Variable, soft_label: bool = False, ignore_index: int = -100) -> Variable:
    """Minus the log of the probability in `input` of the right class."""
    return emit("cross_entropy", input, label, soft_label=soft_label, ignore_index=ignore_index)


def softmax_with_cross_entropy(
    logits: Variable,
    label: Variable,
    soft_label: bool = False,
    ignore_index: int = -100,
    numeric_stable_mode: bool = True,
    return_softmax: bool = False,
    axis: int = -1,
) -> Any:
    """The cross entropy of `softmax(logits)`, computed stably; with `return_softmax`, that and the softmax."""
    softmax, loss = emit(
        "softmax_with_cross_entropy", logits, label, soft_label=soft_label, ignore_index=ignore_index, axis=axis
    )
    return (loss, softmax) if return_softmax else loss


def sigmoid_cross_entropy_with_logits(
    x: Variable, label: Variable, ignore_index: int = -100, name: str | None = None, normalize: bool = False
) -> Variable:
    """The log loss of `sigmoid(x)`, computed stably; with `normalize`, over the number of labels that count."""
    layer = Layer("sigmoid_cross_entropy_with_logits", name)
    loss = layer.emit("sigmoid_cross_entropy_with_logits", x, label, ignore_index=ignore_index)
    if not normalize:
        return loss
    # The count is a sum of its own, so that trainers can add theirs up.
    ignored, one = (layer.emit("fill_constant", dtype=label.dtype, value=float(n)) for n in (ignore_index, 1))
    counted = layer.emit("cast", layer.emit("not_equal", label, ignored), out_dtype=label.dtype)
    count = layer.emit("reduce_sum", counted, reduce_all=True)
    return layer.emit("elementwise_div", loss, layer.emit("elementwise_max", count, one))


def log_loss(input: Variable, label: Variable, epsilon: float = 1e-4, name: str | None = None) -> Variable:
    """Minus the log of the probability that `input` gives to a label of 0 or 1."""
    return emit("log_loss", input, label, epsilon=epsilon, name=name)


def square_error_cost(input: Variable, label: Variable) -> Variable:
    """`(input - label) ** 2`."""
    layer = Layer("square_error_cost")
    return layer.emit("square", layer.emit("elementwise_sub", input, label))


def mse_loss(input: Variable, label: Variable) -> Variable:
    """The mean of `square_error_cost`: one number for the batch."""
    return emit("reduce_mean", square_error_cost(input, label), reduce_all=True)


def huber_loss(input: Variable, label: Variable, delta: float) -> Variable:
    """Half the squared error up to `delta`, and linear beyond."""
    return emit("huber_loss", input, label, delta=float(delta))


def smooth_l1(
    x: Variable,
    y: Variable,
    inside_weight: Variable | None = None,
    outside_weight: Variable | None = None,
    sigma: float | None = None,
) -> Variable:
    """Each row's sum of `outside_weight * |inside_weight * (x - y)|`, rounded off within `1 / sigma ** 2` of 0."""
    return emit("smooth_l1_loss", x, y, inside_weight, outside_weight, sigma=1.0 if sigma is None else float(sigma))


def margin_rank_loss(
    label: Variable, left: Variable, right: Variable, margin: float = 0.1, name: str | None = None
) -> Variable:
    """`max(0, margin - label * (left - right))`, where `label` is 1 if `left` should be the larger, and else -1."""
    return emit("margin_rank_loss", left, right, label, margin=float(margin), name=name)


def rank_loss(label: Variable, left: Variable, right: Variable, name: str | None = None) -> Variable:
    """The log loss of `sigmoid(left - right)`, where `label` is the chance that `left` should be the larger."""
    return emit("rank_loss", label, left, right, name=name)


def bpr_loss(input: Variable, label: Variable, name: str | None = None) -> Variable:
    """The mean, over the wrong classes, of `-log(sigmoid(the right class's score - that one's))`."""
    return emit("bpr_loss", input, label, name=name)


def label_smooth(
    label: Variable,
    prior_dist: Variable | None = None,
    epsilon: float = 0.1,
    dtype: Any = "float32",
    name: str | None = None,
) -> Variable:
    """Soft labels, in `label`'s dtype, with `epsilon` of the probability moved to `prior_dist` or spread evenly."""
    return emit("label_smooth", label, prior_dist, epsilon=float(epsilon), name=name)
