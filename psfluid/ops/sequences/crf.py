"""Linear-chain conditional random fields.

Transition has a row of scores for the first tag, a row for the last, and then one for moving on from each tag.
Sequences have a LoD, or are `[sequences, steps, ...]` with a Length.
"""

from typing import Any

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import INT64, VarType
from psfluid.kernels.chains import best_paths, path_costs, path_gradients
from psfluid.kernels.index import frozen
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.sequences.levels import ids_of, packed, repadded
from psfluid.ops.sequences.steps import require_shapes
from psfluid.ops.shapes import floating, integral, same_dtype

Chain = tuple[np.ndarray, np.ndarray, np.ndarray]
"""Copies of each step's scores and of Transition, for a loop to overwrite; and the offsets of the sequences."""


def _chain(emission: LoDTensor, transition: np.ndarray, length: Array | None, dtype: Any) -> Chain:
    rows, offsets = packed(emission, length, "Emission")
    require(rows.shape[1:] == transition.shape[1:], "Emission must have a score for each tag of Transition")
    require(len(transition) == transition.shape[1] + 2, "Transition must have two more rows than there are tags")
    return rows.astype(dtype, order="C"), transition.astype(dtype, order="C"), offsets


def _tags(chain: Chain, label: LoDTensor, length: Array | None) -> np.ndarray:
    scores, _, offsets = chain
    tags = ids_of(label, length, "Label", scores.shape[1])
    require(len(tags) == len(scores), f"Emission has {len(scores)} steps, but Label {len(tags)}")
    if length is None and label.lod:
        require(label.lod[-1].tolist() == offsets.tolist(), "Emission and Label must have sequences of one length")
    return frozen(tags)


class Crf(Op):
    sequences = ("Emission", "Label")
    on_host = True

    def check(self, emission: VarType, transition: VarType, label: VarType | None, length: VarType | None) -> None:
        same_dtype(floating(emission, "Emission"), transition)
        tags = transition.shape[-1] or 0
        steps = (None, None) if length else (None,)
        require_shapes(Emission=(emission, (*steps, tags)), Transition=(transition, (tags + 2, tags)))
        if label:
            integral(label, "Label")


@operator("linear_chain_crf", ("Emission", "Transition", "Label", "Length?"))
class LinearChainCrf(Crf):
    """The negative log-likelihood of each sequence's labels."""

    no_grad = ("Label", "Length")

    def infer(self, emission: VarType, transition: VarType, label: VarType, length: VarType | None) -> VarType:
        self.check(emission, transition, label, length)
        return VarType((None, 1), emission.dtype)

    def kernel(self, emission: LoDTensor, transition: Array, label: LoDTensor, length: Array | None) -> Array:
        chain = _chain(emission, transition, length, np.float64)
        return path_costs(*chain, _tags(chain, label, length)).astype(transition.dtype)

    def backward(
        self, emission: LoDTensor, transition: Array, label: LoDTensor, length: Array | None, d_out: Array
    ) -> tuple[Array, Array]:
        chain = _chain(emission, transition, length, np.float64)
        d_scores, d_transition = path_gradients(*chain, _tags(chain, label, length), d_out.astype(np.float64, "C"))
        d_emission = d_scores if length is None else repadded(d_scores, emission.data.shape, length)
        return d_emission.astype(transition.dtype), d_transition.astype(transition.dtype)


@operator("crf_decoding", ("Emission", "Transition", "Label?", "Length?"))
class CrfDecoding(Crf):
    """The likeliest tag of each step; or with Label, 1 where that is the label. Padding is 0."""

    differentiable = False

    def infer(self, emission: VarType, transition: VarType, label: VarType | None, length: VarType | None) -> VarType:
        self.check(emission, transition, label, length)
        return (
            VarType(emission.shape[:2], INT64) if length else VarType((emission.shape[0], 1), INT64, emission.lod_level)
        )

    def kernel(
        self, emission: LoDTensor, transition: Array, label: LoDTensor | None, length: Array | None
    ) -> LoDTensor | Array:
        chain = _chain(emission, transition, length, np.promote_types(transition.dtype, np.float32))
        path = best_paths(*chain)
        if label:
            path = (path == _tags(chain, label, length)).astype(np.int64)
        if length is None:
            return LoDTensor(path[:, None], emission.lod)
        return repadded(path, emission.data.shape[:2], length)
