"""Losses. Each gives one value per example: take their mean."""

from typing import Any

from psfluid.api.layer import Layer, emit
from psfluid.api.variable import Variable

__all__ = [
    "cross_entropy",
    "log_loss",
    "sigmoid_cross_entropy_with_logits",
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
    """The log loss of `sigmoid(x)`, computed stably."""
    return emit(
        "sigmoid_cross_entropy_with_logits", x, label, ignore_index=ignore_index, normalize=normalize, name=name
    )


def log_loss(input: Variable, label: Variable, epsilon: float = 1e-4, name: str | None = None) -> Variable:
    """Minus the log of the probability that `input` gives to a label of 0 or 1."""
    return emit("log_loss", input, label, epsilon=epsilon, name=name)


def square_error_cost(input: Variable, label: Variable) -> Variable:
    """`(input - label) ** 2`."""
    layer = Layer("square_error_cost")
    return layer.emit("square", layer.emit("elementwise_sub", input, label))
