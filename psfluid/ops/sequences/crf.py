"""Linear-chain conditional random fields.

Transition has a row of scores for the first tag, a row for the last, and then one for moving on from each tag.
Sequences have a LoD, or are `[sequences, steps, ...]` with a Length.
"""

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import INT64, VarType
from psfluid.kernels.chains import best_paths, messages
from psfluid.kernels.segments import lengths_of, segment_sum, spread
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.sequences.levels import ids_of, packed, repadded
from psfluid.ops.sequences.steps import require_shapes
from psfluid.ops.shapes import floating, integral, same_dtype


class Chain:
    """A batch of sequences, with the scores of beginning and ending added to those of their first and last steps."""

    def __init__(self, emission: LoDTensor, transition: np.ndarray, length: Array | None, dtype: type) -> None:
        rows, self.offsets = packed(emission, length, "Emission")
        present = lengths_of(self.offsets) > 0
        self.first, self.last = self.offsets[:-1][present], self.offsets[1:][present] - 1
        self.inner = np.delete(np.arange(len(rows)), self.last)  # the steps that have a next
        self.scores: np.ndarray = rows.astype(dtype, order="C")
        self.moves: np.ndarray = transition[2:].astype(dtype, order="C")
        self.scores[self.first] += transition[0]
        self.scores[self.last] += transition[1]

    def tags(self, label: LoDTensor, length: Array | None) -> np.ndarray:
        tags = ids_of(label, length, "Label", len(self.moves))
        require(len(tags) == len(self.scores), f"Emission has {len(self.scores)} steps, but Label {len(tags)}")
        if length is None and label.lod:
            require(np.array_equal(label.lod[-1], self.offsets), "Emission and Label must have sequences of one length")
        return tags

    def potentials(self) -> tuple[np.ndarray, np.ndarray]:
        """The exponentials of the scores and the moves, once both are lowered to at most 0, which changes no odds."""
        self.scores -= self.scores.max(1, keepdims=True)
        self.moves -= self.moves.max()
        return np.exp(self.scores), np.exp(self.moves)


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
        chain = Chain(emission, transition, length, np.float64)
        tags, (potentials, moves) = chain.tags(label, length), chain.potentials()
        totals = np.einsum("ij,ij->i", messages(potentials, moves, chain.offsets, False), potentials)
        costs = np.log(totals) - chain.scores[np.arange(len(tags)), tags]
        costs[chain.inner] -= chain.moves[tags[chain.inner], tags[chain.inner + 1]]
        return segment_sum(costs[:, None], chain.offsets).astype(transition.dtype)

    def backward(
        self, emission: LoDTensor, transition: Array, label: LoDTensor, length: Array | None, d_out: Array
    ) -> tuple[Array, Array]:
        # The gradient of a score is how likely its tag or move is, less 1 if the labels have it.
        chain = Chain(emission, transition, length, np.float64)
        tags, (potentials, moves), inner = chain.tags(label, length), chain.potentials(), chain.inner
        weights = spread(d_out.astype(np.float64), chain.offsets)
        behind = messages(potentials, moves.T.copy(), chain.offsets, True)
        so_far = messages(potentials, moves, chain.offsets, False) * potentials
        scale = weights / np.einsum("ij,ij->i", so_far, behind)[:, None]
        d_scores = so_far * behind * scale
        d_scores[np.arange(len(tags)), tags] -= weights[:, 0]
        onward = (behind * potentials)[inner + 1]
        onward *= scale[inner] / onward.sum(1, keepdims=True)
        d_moves = so_far[inner].T @ onward * moves
        np.subtract.at(d_moves, (tags[inner], tags[inner + 1]), weights[inner, 0])
        d_transition = np.vstack([d_scores[chain.first].sum(0), d_scores[chain.last].sum(0), d_moves])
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
        chain = Chain(emission, transition, length, np.result_type(transition, np.float32).type)
        path = best_paths(chain.scores, chain.moves, chain.offsets)
        if label:
            path = (path == chain.tags(label, length)).astype(np.int64)
        if length is None:
            return LoDTensor(path[:, None], emission.lod)
        return repadded(path, emission.data.shape[:2], length)
