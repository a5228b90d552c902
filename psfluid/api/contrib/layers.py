"""`fluid.contrib.layers`: layers for click models, and stacks of recurrent ones."""

from psfluid.api.layer import Layer
from psfluid.api.layers.measures import counter
from psfluid.api.layers.stacks import basic_gru, basic_lstm
from psfluid.api.variable import Variable

__all__ = ["basic_gru", "basic_lstm", "ctr_metric_bundle", "shuffle_batch"]


def ctr_metric_bundle(input: Variable, label: Variable) -> tuple[Variable, ...]:
    """Totals over every batch so far: squared error, absolute error, `input`, `sigmoid(input)`, clicks and rows."""
    totals = [counter([1], "float32") for _ in range(6)]
    absolute, squared, *others = Layer("ctr_metric_bundle").emit("ctr_metric_bundle", input, label, totals, out=totals)
    return squared, absolute, *others


def shuffle_batch(x: Variable, seed: int | Variable | None = None) -> Variable:
    """The vectors along the last axis of `x`, in a new order each step. A Variable `seed` is replaced by the next."""
    layer = Layer("shuffle_batch")
    if isinstance(seed, Variable):
        return layer.emit("shuffle_batch", x, seed, out={"SeedOut": seed})[0]
    return layer.emit("shuffle_batch", x, seed=seed or 0)[0]
