"""Metrics that a Program computes."""

from typing import Any

from psfluid.api import unique_name
from psfluid.api.initializer import Constant
from psfluid.api.layer import Layer, create_state
from psfluid.api.variable import Variable

__all__ = ["accuracy", "auc"]


def counter(shape: list[int], dtype: Any) -> Variable:
    """Persistable zeros. Scripts reset them by these names: `_generated_var_0` and so on."""
    return create_state(unique_name.generate("_generated_var"), shape, dtype, Constant())


def accuracy(
    input: Variable, label: Variable, k: int = 1, correct: Variable | None = None, total: Variable | None = None
) -> Variable:
    """The share of examples whose label has one of the `k` highest scores. `correct` and `total` get the counts."""
    _, best = Layer("top_k").emit("top_k", input, k=k)
    counts = {slot: var for slot, var in {"Correct": correct, "Total": total}.items() if var is not None}
    return Layer("accuracy").emit("accuracy", best, label, out=counts)[0]


def auc(
    input: Variable,
    label: Variable,
    curve: str = "ROC",
    num_thresholds: int = 2**12 - 1,
    topk: int = 1,
    slide_steps: int = 1,
) -> tuple[Variable, Variable, list[Variable]]:
    """The AUC of every batch so far, that of the last `slide_steps`, and their four states, to zero for a fresh start.

    The last column of `input` is the probability of a 1. A test Program adds to the same states.
    """
    if curve != "ROC":
        raise NotImplementedError(f"auc has only the ROC curve, not {curve!r}")
    layer, bins = Layer("auc"), num_thresholds + 1

    def measure(steps: int) -> tuple[Variable, Variable, Variable]:
        shape = [(steps + 1) * bins + 1] if steps else [1, bins]
        stats = {"StatPosOut": counter(shape, "int64"), "StatNegOut": counter(shape, "int64")}
        type = "sliding_auc" if steps else "auc"
        return layer.emit(type, input, label, *stats.values(), out=stats, num_thresholds=bins - 1, slide_steps=steps)

    recent, *recent_states = measure(slide_steps)
    overall, *overall_states = measure(0)
    return overall, recent, recent_states + overall_states
