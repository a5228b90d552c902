"""Tagging sequences, and scoring the result. Sequences have a LoD, or are padded and come with their lengths."""

from collections.abc import Sequence
from typing import Any

from psfluid.api.layer import Layer
from psfluid.api.layers.sequences import sequence_unpad
from psfluid.api.param_attr import ParamAttr
from psfluid.api.program import default_main_program
from psfluid.api.variable import Variable

__all__ = ["chunk_eval", "crf_decoding", "edit_distance", "linear_chain_crf"]


def linear_chain_crf(
    input: Variable, label: Variable, param_attr: Any = None, length: Variable | None = None
) -> Variable:
    """The negative log-likelihood of each sequence's labels, given a score for each step and tag.

    The parameter's rows score the first tag, the last tag, and then the moves from each tag.
    """
    layer, tags = Layer("linear_chain_crf"), input.shape[-1]
    transition = layer.parameter(param_attr, [tags + 2, tags], input.dtype)
    return layer.emit("linear_chain_crf", input, transition, label, length)


def crf_decoding(
    input: Variable, param_attr: Any, label: Variable | None = None, length: Variable | None = None
) -> Variable:
    """The likeliest tags under the CRF parameter that `param_attr` names; with `label`, 1 where they are right."""
    name, block = ParamAttr.of(param_attr).name, default_main_program().global_block()
    if name is None or not block.has_var(name):
        raise ValueError(f"param_attr must name the parameter of a linear_chain_crf, but there is none named {name!r}")
    return Layer("crf_decoding").emit("crf_decoding", input, block.var(name), label, length)


def chunk_eval(
    input: Variable,
    label: Variable,
    chunk_scheme: str,
    num_chunk_types: int,
    excluded_chunk_types: Sequence[int] | None = None,
    seq_length: Variable | None = None,
) -> tuple[Variable, ...]:
    """Precision, recall and F1 over chunks; then the numbers of inferred, labelled and correct chunks.

    `chunk_scheme` is "IOB", "IOE", "IOBES" or "plain".
    """
    return Layer("chunk_eval").emit(
        "chunk_eval",
        *(input, label, seq_length),
        num_chunk_types=num_chunk_types,
        chunk_scheme=chunk_scheme,
        excluded_chunk_types=list(excluded_chunk_types or ()),
    )


def edit_distance(
    input: Variable,
    label: Variable,
    normalized: bool = True,
    ignored_tokens: Sequence[int] | None = None,
    input_length: Variable | None = None,
    label_length: Variable | None = None,
) -> tuple[Variable, Variable]:
    """Each sequence's edit distance to its label, if `normalized` over the label's length; and how many there are."""
    layer = Layer("edit_distance")
    if ignored_tokens is None or not len(ignored_tokens):
        return layer.emit("edit_distance", input, label, input_length, label_length, normalized=normalized)
    kept = [
        layer.emit("sequence_erase", x if length is None else sequence_unpad(x, length), tokens=list(ignored_tokens))
        for x, length in ((input, input_length), (label, label_length))
    ]
    return layer.emit("edit_distance", *kept, normalized=normalized)
