"""Fully connected layers and embeddings."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from psfluid.api.backward import listed
from psfluid.api.initializer import Uniform
from psfluid.api.layer import Layer, emit
from psfluid.api.program import default_startup_program
from psfluid.api.variable import Variable
from psfluid.ir.types import as_shape
from psfluid.tables.policy import Policy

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


def _manage(table: str, policy: Policy) -> None:
    """Record a hash table's policy in the startup Program. Of the layers that share it, any one may give that."""
    startup = default_startup_program().global_block()
    earlier = [op for op in startup.ops if op.type == "manage_table" and op.attr("name") == table]
    known = Policy(*map(earlier[-1].attr, asdict(policy))) if earlier else None
    if known and policy and policy != known:
        raise ValueError(f"{table!r} already has {known}, so it cannot also have {policy}")
    if known is None or (policy and not known):
        startup.append_op("manage_table", {"X": table}, {"Out": table}, {"name": table, **asdict(policy)})


def _embedding_layer(type: str, doc: str) -> Any:
    def embedding(
        input: Variable,
        size: Sequence[int | None],
        is_sparse: bool = False,
        is_distributed: bool = False,
        padding_idx: int | None = None,
        param_attr: Any = None,
        dtype: Any = "float32",
        *,
        admit_after: int | None = None,
        expire_after: int | None = None,
        max_bytes: int | None = None,
    ) -> Variable:
        if len(size) != 2:
            raise ValueError(f"size is [rows, width], or [None, width] for a hash table, not {list(size)}")
        layer, height = Layer("embedding"), as_shape(size)[0]
        if padding_idx is not None and not (-height <= padding_idx < height if height else padding_idx >= 0):
            raise ValueError(f"padding_idx {padding_idx} is outside the table, or counts from the end of a hash table")
        padding = -1 if padding_idx is None else padding_idx % height if height else padding_idx
        policy = Policy.of(admit_after=admit_after, expire_after=expire_after, max_bytes=max_bytes)
        if policy and height is not None:
            raise ValueError(f"admit_after, expire_after and max_bytes are for hash tables: use size=[None, {size[1]}]")
        table = layer.parameter(param_attr, size, dtype, None if height else Uniform(-0.05, 0.05))
        if height is None:
            _manage(table.name, policy)
        return layer.emit(type, input, table, is_sparse=is_sparse or is_distributed or not height, padding_idx=padding)

    embedding.__doc__ = f"""Each id's row of a `size` table, {doc}. With None rows, any 64-bit id has one.

    With `is_sparse`, gradients are only the rows that were read, and trainers fetch only the rows that they need.
    A hash table can give an id its row only in the `admit_after`th step that has it, drop it after `expire_after` steps
    that do not, and stay within `max_bytes` by dropping the rows seen least recently. See docs/tables.md.
    """
    return embedding


embedding = _embedding_layer("lookup_table", "in place of the ids' last axis of length 1")
appending_embedding = _embedding_layer("lookup_table_v2", "as a new last axis")
