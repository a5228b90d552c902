"""Layers on sequences. They work on the innermost level of a LoD of any depth, unless they say otherwise."""

from collections.abc import Sequence
from typing import Any

from psfluid.api.backward import listed
from psfluid.api.layer import Layer, emit
from psfluid.api.variable import Variable

__all__ = [
    "lod_append",
    "lod_reset",
    "sequence_concat",
    "sequence_conv",
    "sequence_enumerate",
    "sequence_expand",
    "sequence_expand_as",
    "sequence_first_step",
    "sequence_last_step",
    "sequence_mask",
    "sequence_pad",
    "sequence_pool",
    "sequence_reshape",
    "sequence_reverse",
    "sequence_slice",
    "sequence_softmax",
    "sequence_tile",
    "sequence_unpad",
]


def sequence_pool(input: Variable, pool_type: str, is_test: bool = False, pad_value: float = 0.0) -> Variable:
    """One row for each sequence: its sum, average, sqrt (the sum over the root of its length), max, first or last.

    An empty sequence gives `pad_value`. The result has one LoD level less.
    """
    return emit("sequence_pool", input, pooltype=pool_type.upper(), pad_value=float(pad_value))


def sequence_first_step(input: Variable) -> Variable:
    """The first row of each sequence."""
    return sequence_pool(input, "first")


def sequence_last_step(input: Variable) -> Variable:
    """The last row of each sequence."""
    return sequence_pool(input, "last")


def sequence_softmax(input: Variable, use_cudnn: bool = False, name: str | None = None) -> Variable:
    """The softmax of each sequence, whose rows are single numbers."""
    return emit("sequence_softmax", input, name=name)


def sequence_conv(
    input: Variable,
    num_filters: int,
    filter_size: int = 3,
    filter_stride: int = 1,
    padding: bool = True,
    padding_start: int | None = None,
    bias_attr: Any = None,
    param_attr: Any = None,
    act: str | None = None,
    name: str | None = None,
) -> Variable:
    """A convolution along each sequence. A row's window starts `padding_start` rows after it, or is centred on it.

    As in Fluid, there is a result for every row, whatever `padding` says.
    """
    if filter_stride != 1:
        raise NotImplementedError(f"sequence_conv supports only a filter_stride of 1, not {filter_stride}")
    layer = Layer("sequence_conv", name)
    weight = layer.parameter(param_attr, [filter_size * input.shape[-1], num_filters], input.dtype)
    start = -(filter_size // 2) if padding_start is None else padding_start
    out = layer.emit("sequence_conv", input, weight, context_length=filter_size, context_start=start)
    return layer.activate(layer.add_bias(out, bias_attr), act)


def sequence_enumerate(input: Variable, win_size: int, pad_value: int = 0, name: str | None = None) -> Variable:
    """For each id, the `win_size` ids from it on, with `pad_value` beyond the end of its sequence."""
    return constant(emit("sequence_enumerate", input, win_size=win_size, pad_value=pad_value, name=name))


def sequence_expand(x: Variable, y: Variable, ref_level: int = -1, name: str | None = None) -> Variable:
    """The i-th sequence (or row) of `x`, as many times as the i-th length at `ref_level` of `y`.

    Each copy is a sequence of its own. If `x` has no LoD, neither has the result.
    """
    return emit("sequence_expand", x, y, ref_level=ref_level, name=name)


def sequence_expand_as(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """The i-th row of `x`, repeated to fill the i-th sequence of `y`. The result has the LoD of `y`."""
    return emit("sequence_expand_as", x, y, name=name)


def sequence_tile(x: Variable, y: Variable, name: str | None = None) -> Variable:
    """The i-th sequence (or row) of `x`, repeated a whole number of times to fill the i-th sequence of `y`.

    `[a] [b c]` and lengths 2 and 4 give `[a a] [b c b c]`. The result has the LoD of `y`.
    """
    return emit("sequence_tile", x, y, name=name)


def sequence_concat(input: Sequence[Variable], name: str | None = None) -> Variable:
    """Join the i-th outermost sequences of all the inputs, for each i."""
    return emit("sequence_concat", listed(input), name=name)


def sequence_reverse(x: Variable, name: str | None = None) -> Variable:
    """Each sequence, last row first."""
    return emit("sequence_reverse", x, name=name)


def sequence_slice(input: Variable, offset: Variable, length: Variable, name: str | None = None) -> Variable:
    """Of the i-th sequence, `length[i]` rows from its row `offset[i]` on."""
    return emit("sequence_slice", input, offset, length, name=name)


def sequence_reshape(input: Variable, new_dim: int) -> Variable:
    """The numbers of each sequence, in rows of `new_dim`."""
    return emit("sequence_reshape", input, new_dim=new_dim)


def sequence_pad(
    x: Variable, pad_value: Variable, maxlen: int | None = None, name: str | None = None
) -> tuple[Variable, Variable]:
    """`[sequences, maxlen, ...]`, filled out with one number or one row, and the length of each sequence."""
    out, length = Layer("sequence_pad", name).emit(
        "sequence_pad", x, pad_value, padded_length=-1 if maxlen is None else maxlen
    )
    return out, constant(length)


def sequence_unpad(x: Variable, length: Variable, name: str | None = None) -> Variable:
    """The first `length[i]` steps of each `x[i]`, as sequences."""
    return emit("sequence_unpad", x, length, name=name)


def sequence_mask(
    x: Variable, maxlen: int | Variable | None = None, dtype: Any = "int64", name: str | None = None
) -> Variable:
    """For each length in `x`, `maxlen` values: that many ones, then zeros. `maxlen` defaults to the longest."""
    if isinstance(maxlen, Variable):
        return constant(emit("sequence_mask", x, maxlen, out_dtype=dtype, name=name))
    return constant(emit("sequence_mask", x, maxlen=-1 if maxlen is None else maxlen, out_dtype=dtype, name=name))


def lod_reset(x: Variable, y: Variable | None = None, target_lod: Sequence[int] | None = None) -> Variable:
    """`x` with the LoD of `y`; or with one level, whose offsets are the numbers in `y` or else `target_lod`."""
    return emit("lod_reset", x, y, target_lod=list(target_lod) if y is None and target_lod is not None else [])


def lod_append(x: Variable, level: Variable | Sequence[int]) -> Variable:
    """`x` with the offsets in `level` as a new innermost level. A `level` that has a LoD gives that LoD whole."""
    y, offsets = (level, []) if isinstance(level, Variable) else (None, list(level))
    return Layer("lod_append").emit("lod_reset", x, y, target_lod=offsets, append=True)


def constant(variable: Variable) -> Variable:
    """`variable`, marked as having no gradient."""
    variable.stop_gradient = True
    return variable
