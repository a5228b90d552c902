"""Losses over too many classes to score them all. With `is_sparse`, their weights are sharded as embeddings are."""

from typing import Any

import numpy as np

from psfluid.api.initializer import NumpyArrayInitializer
from psfluid.api.layer import Layer
from psfluid.api.param_attr import ParamAttr
from psfluid.api.variable import Variable
from psfluid.ops.sampled import SAMPLERS, alias_table

__all__ = ["hsigmoid", "nce"]


def _tables(layer: Layer, x: Variable, height: int, param_attr: Any, bias_attr: Any) -> tuple[Variable | None, ...]:
    weight = layer.parameter(param_attr, [height, x.shape[-1]], x.dtype)
    return weight, None if bias_attr is False else layer.parameter(bias_attr, [height, 1], x.dtype, is_bias=True)


def _custom_noise(layer: Layer, distribution: Any, classes: int) -> list[Variable]:
    weights = np.asarray(distribution, np.float64)
    if weights.shape != (classes,) or not (weights >= 0).all() or not 0 < weights.sum() < np.inf:
        raise ValueError(f"custom_dist must hold a probability for each of the {classes} classes")
    chances = weights / weights.sum()
    return [
        layer.parameter(ParamAttr(initializer=NumpyArrayInitializer(array), trainable=False), [classes], array.dtype)
        for array in (chances.astype(np.float32), *alias_table(chances))
    ]


def nce(
    input: Variable,
    label: Variable,
    num_total_classes: int,
    sample_weight: Variable | None = None,
    param_attr: Any = None,
    bias_attr: Any = None,
    num_neg_samples: int | None = None,
    name: str | None = None,
    sampler: str = "uniform",
    custom_dist: Any = None,
    seed: int = 0,
    is_sparse: bool = False,
) -> Variable:
    """Noise-contrastive estimation: the cost of telling `label` from random classes, 10 by default, per class scored.

    `sampler` draws them: "uniform", "log_uniform" for classes sorted by falling frequency, or "custom_dist".
    """
    if sampler not in SAMPLERS:
        raise ValueError(f"sampler is one of {', '.join(SAMPLERS)}, not {sampler!r}")
    layer, classes = Layer("nce", name), int(num_total_classes)
    negatives = 10 if num_neg_samples is None else int(num_neg_samples)
    tables = _tables(layer, input, classes, param_attr, bias_attr)
    noise = _custom_noise(layer, custom_dist, classes) if sampler == "custom_dist" else []
    cost, *_ = layer.emit(
        "nce",
        *(input, *tables, label, sample_weight, *noise),
        num_total_classes=classes,
        num_neg_samples=negatives,
        sampler=SAMPLERS.index(sampler),
        seed=seed,
        is_sparse=is_sparse,
    )
    return layer.emit("scale", cost, scale=1 / (negatives + 1))


def hsigmoid(
    input: Variable,
    label: Variable,
    num_classes: int,
    param_attr: Any = None,
    bias_attr: Any = None,
    name: str | None = None,
    path_table: Variable | None = None,
    path_code: Variable | None = None,
    is_custom: bool = False,
    is_sparse: bool = False,
) -> Variable:
    """The cost of each turn on the way to `label` in a complete binary tree of `num_classes` leaves.

    With `is_custom` the tree has `num_classes` inner nodes: `path_table` lists each example's, padded with -1, and
    `path_code` its turns.
    """
    if any((path is not None) != bool(is_custom) for path in (path_table, path_code)):
        raise ValueError("is_custom, path_table and path_code go together")
    if not num_classes or num_classes < (1 if is_custom else 2):
        raise ValueError(f"a tree cannot have {num_classes} classes")
    layer = Layer("hierarchical_sigmoid", name)
    tables = _tables(layer, input, num_classes if is_custom else num_classes - 1, param_attr, bias_attr)
    inputs = input, *tables, label, path_table, path_code
    return layer.emit("hierarchical_sigmoid", *inputs, num_classes=num_classes, is_sparse=is_sparse)[0]
