"""Fully connected layers and embeddings."""

import math
from collections.abc import Sequence
from typing import Any

from psfluid.api.backward import listed
from psfluid.api.initializer import Uniform
from psfluid.api.layer import Layer, emit
from psfluid.api.variable import Variable
from psfluid.ir.types import as_shape

__all__ = ["embedding", "fc", "mul"]


def fc(
    input: Variable | Sequence[Variable],
    size: int,
    num_flatten_dims: int = 1,
    param_attr: Any = None,
    bias_attr: Any = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """`act(sum(x @ w for each input) + b)`. The axes after the first `num_flatten_dims` are one input's features."""
    layer, inputs, attrs = Layer("fc", name), listed(input), listed(param_attr)
    if not all(isinstance(x, Variable) for x in inputs):
        raise TypeError("fc takes a Variable or a list of them")
    if len(attrs) not in (1, len(inputs)):
        raise ValueError(f"fc has {len(inputs)} inputs but {len(attrs)} param_attrs")
    leading = num_flatten_dims % len(inputs[0].shape) if num_flatten_dims < 0 else num_flatten_dims
    products = []
    for x, attr in zip(inputs, attrs * len(inputs), strict=False):
        if -1 in x.shape[leading:]:
            raise ValueError(f"fc needs to know how many features {x.name!r} has, but it is {x.desc.type}")
        weight = layer.parameter(attr, [math.prod(x.shape[leading:]), size], x.dtype)
        products.append(layer.emit("mul", x, weight, x_num_col_dims=leading))
    total = products[0] if len(products) == 1 else layer.emit("sum", products)
    return layer.activate(layer.add_bias(total, bias_attr, leading), act)


def mul(
    x: Variable, y: Variable, x_num_col_dims: int = 1, y_num_col_dims: int = 1, name: str | None = None
) -> Variable:
    """The matrix product of `x` and `y`, each flattened after its first `*_num_col_dims` axes."""
    return emit("mul", x, y, x_num_col_dims=x_num_col_dims, y_num_col_dims=y_num_col_dims, name=name)


def _embedding_layer(type: str, doc: str) -> Any:
    def embedding(
        input: Variable,
        size: Sequence[int | None],
        is_sparse: bool = False,
        is_distributed: bool = False,
        padding_idx: int | None = None,
        param_attr: Any = None,
        dtype: Any = "float32",
    ) -> Variable:
        if len(size) != 2:
            raise ValueError(f"size is [rows, width], or [None, width] for a hash table, not {list(size)}")
        layer, height = Layer("embedding"), as_shape(size)[0]
        if padding_idx is not None and not (-height <= padding_idx < height if height else padding_idx >= 0):
            raise ValueError(f"padding_idx {padding_idx} is outside the table, or counts from the end of a hash table")
        padding = -1 if padding_idx is None else padding_idx % height if height else padding_idx
        table = layer.parameter(param_attr, size, dtype, None if height else Uniform(-0.05, 0.05))
        return layer.emit(type, input, table, is_sparse=is_sparse or is_distributed or not height, padding_idx=padding)

    embedding.__doc__ = f"""Each id's row of a `size` table, {doc}. With None rows, any 64-bit id has one.

    With `is_sparse`, gradients are only the rows that were read, and trainers fetch only the rows that they need.
    """
    return embedding


embedding = _embedding_layer("lookup_table", "in place of the ids' last axis of length 1")
appending_embedding = _embedding_layer("lookup_table_v2", "as a new last axis")
