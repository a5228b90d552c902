"""How close predicted sequences are to the true ones. They have a LoD, or are padded and come with their lengths."""

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import FLOAT32, INT64, VarType
from psfluid.kernels.chains import chunk_marks, edit_distances
from psfluid.kernels.segments import lengths_of
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.sequences.levels import ids_of, packed
from psfluid.ops.shapes import integral

SCHEMES = {"IOB": "BI", "IOE": "IE", "IOBES": "BIES", "plain": "I"}
"""The positions in a chunk that each scheme tells apart: begin, inside, end and single."""


@operator(
    "chunk_eval",
    ("Inference", "Label", "SeqLength?"),
    ("Precision", "Recall", "F1Score", "NumInferChunks", "NumLabelChunks", "NumCorrectChunks"),
)
class ChunkEval(Op):
    """Count the chunks that match in extent and type. A tag is `type * positions + position`; the next is outside."""

    sequences = ("Inference", "Label")
    on_host = True
    differentiable = False
    num_chunk_types: int
    chunk_scheme: str = "IOB"
    excluded_chunk_types: tuple[int, ...] = ()

    def infer(self, inference: VarType, label: VarType, seq_length: VarType | None) -> tuple[VarType, ...]:
        integral(inference, "Inference")
        integral(label, "Label")
        require(self.chunk_scheme in SCHEMES, f"the scheme {self.chunk_scheme!r} is not one of {', '.join(SCHEMES)}")
        return (VarType((1,), FLOAT32),) * 3 + (VarType((1,), INT64),) * 3

    def chunks(self, tags: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Marks that are equal, and not 0, where two taggings have the same chunk."""
        letters, skipped = SCHEMES[self.chunk_scheme], (self.num_chunk_types, *self.excluded_chunk_types)
        meanings = [
            (type, letter in "BS", letter in "ES", type not in skipped)
            for type in range(self.num_chunk_types + 1)
            for letter in letters
        ]
        return chunk_marks(tags, offsets, np.array(meanings, np.int64))

    def kernel(self, inference: LoDTensor, label: LoDTensor, seq_length: Array | None) -> tuple[Array, ...]:
        offsets, count = packed(label, seq_length, "Label")[1], self.num_chunk_types * len(SCHEMES[self.chunk_scheme])
        same = np.array_equal(packed(inference, seq_length, "Inference")[1], offsets)
        require(same, "Inference and Label must have sequences of the same lengths")
        found = self.chunks(ids_of(inference, seq_length, "Inference", count + 1), offsets)
        true = self.chunks(ids_of(label, seq_length, "Label", count + 1), offsets)
        inferred, labelled, correct = counts = [
            int(np.count_nonzero(x)) for x in (found, true, found * (found == true))
        ]
        ratios = correct / max(inferred, 1), correct / max(labelled, 1), 2 * correct / max(inferred + labelled, 1)
        return *(np.array([ratio], FLOAT32) for ratio in ratios), *(np.array([n], INT64) for n in counts)


@operator("edit_distance", ("Hyps", "Refs", "HypsLength?", "RefsLength?"), ("Out", "SequenceNum"))
class EditDistance(Op):
    """Levenshtein's distance between each pair of sequences, if `normalized` over the reference's length."""

    sequences = ("Hyps", "Refs")
    on_host = True
    differentiable = False
    normalized: bool = False

    def infer(
        self, hyps: VarType, refs: VarType, hyps_length: VarType | None, refs_length: VarType | None
    ) -> tuple[VarType, VarType]:
        integral(hyps, "Hyps")
        integral(refs, "Refs")
        return VarType((None, 1), FLOAT32), VarType((1,), INT64)

    def kernel(
        self, hyps: LoDTensor, refs: LoDTensor, hyps_length: Array | None, refs_length: Array | None
    ) -> tuple[Array, Array]:
        a, b = packed(hyps, hyps_length, "Hyps")[1], packed(refs, refs_length, "Refs")[1]
        require(len(a) == len(b), f"Hyps has {len(a) - 1} sequences, but Refs {len(b) - 1}")
        distances = edit_distances(ids_of(hyps, hyps_length, "Hyps"), a, ids_of(refs, refs_length, "Refs"), b)
        if self.normalized:
            for i in np.flatnonzero(lengths_of(b) == 0)[:1]:
                raise ValueError(f"reference {i} is empty, so a distance to it cannot be normalized")
            distances = distances / lengths_of(b)
        return distances.astype(FLOAT32)[:, None], np.array([len(distances)], INT64)
