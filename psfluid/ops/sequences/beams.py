"""Beam search: one step of it, and reading whole sentences back from the steps."""

import numpy as np

from psfluid.ir.arrays import TensorArray
from psfluid.ir.tensors import Array, LoD, LoDTensor, offsets_of
from psfluid.ir.types import INT32, INT64, VarType
from psfluid.kernels.beams import best_candidates
from psfluid.ops.control.arrays import element_of, elements
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import agreed, floating, integral, same_shape
from psfluid.ops.values import plain, sequence


def _in_rows(lod: LoD) -> np.ndarray:
    """The first level of `lod` as offsets of rows."""
    return _in_rows(lod[1:])[lod[0]] if lod[1:] else lod[0]


def _owners(offsets: np.ndarray, items: np.ndarray) -> np.ndarray:
    """The sequence that holds each of `items`."""
    return np.searchsorted(offsets, items, "right") - 1


@operator("beam_search", ("PreIds", "PreScores", "Ids?", "Scores"), ("SelectedIds", "SelectedScores", "ParentIdx"))
class BeamSearch(Op):
    """The `beam_size` best ways to extend each source's prefixes, which are the rows of Scores that `level` gives it.

    The results' two levels group them by source and by prefix. A prefix that ends in `end_id` can only repeat it, at
    the same score, and a source whose best prefixes have all ended gets nothing.
    """

    sequences = ("Scores",)
    on_host = True
    differentiable = False
    beam_size: int
    end_id: int
    level: int = 0
    is_accumulated: bool = True

    def infer(
        self, pre_ids: VarType, pre_scores: VarType, ids: VarType | None, scores: VarType
    ) -> tuple[VarType, VarType, VarType]:
        integral(pre_ids, "PreIds")
        floating(pre_scores, "PreScores")
        require(self.beam_size > 0, f"beam_size must be positive, not {self.beam_size}")
        dtype = floating(scores, "Scores").dtype
        return VarType((None, 1), INT64, 2), VarType((None, 1), dtype, 2), VarType((None,), INT32)

    def kernel(
        self, pre_ids: Array, pre_scores: Array, ids: Array | None, scores: LoDTensor
    ) -> tuple[LoDTensor, LoDTensor, Array]:
        require(0 <= self.level < len(scores.lod), f"Scores needs a LoD with a level {self.level}, for the sources")
        require(ids is None or ids.size == scores.data.size, "Ids and Scores must have the same shape")
        rows = agreed([pre_ids.size, pre_scores.size, len(scores.data)], "the numbers of prefixes")
        columns, sources = int(np.prod(scores.data.shape[1:])), _in_rows(scores.lod[self.level :])
        require(columns, "Scores has no candidates")
        ended, before = pre_ids.reshape(-1) == self.end_id, pre_scores.reshape(-1, 1)
        totals = scores.data.reshape(-1, columns).copy()
        if not self.is_accumulated:
            with np.errstate(divide="ignore"):
                np.log(totals, out=totals)
            totals += before
        totals[ended, :1] = before[ended]
        best = best_candidates(totals, np.where(ended, 1, columns), sources, self.beam_size)
        going = np.append(~ended, False)[best // columns].any(1, keepdims=True)  # -1 finds the False
        chosen = best[going & (best >= 0)]
        chosen = chosen[np.argsort(chosen // columns, kind="stable")]
        parents = chosen // columns
        words = np.where(ended[parents], self.end_id, chosen % columns if ids is None else ids.reshape(-1)[chosen])
        lod = sources, offsets_of(np.bincount(parents, minlength=rows or 0))
        selected = words.astype(INT64)[:, None], totals.reshape(-1, 1)[chosen]
        return LoDTensor(selected[0], lod), LoDTensor(selected[1], lod), parents.astype(INT32)


@operator("beam_search_decode", ("Ids", "Scores"), ("SentenceIds", "SentenceScores"))
class BeamSearchDecode(Op):
    """The sentences in the arrays of `beam_search`'s results, and the score at each word, by source and best first."""

    raw = ("Ids", "Scores")
    on_host = True
    differentiable = False
    beam_size: int
    end_id: int

    def infer(self, ids: VarType, scores: VarType) -> tuple[VarType, VarType]:
        integral(element_of(ids), "Ids")
        return VarType((None,), ids.dtype, 2), VarType((None,), floating(element_of(scores), "Scores").dtype, 2)

    def kernel(self, ids: TensorArray, scores: TensorArray) -> tuple[LoDTensor, LoDTensor]:
        steps = list(map(sequence, elements(ids)))
        require(agreed([len(ids), len(scores)], "the numbers of steps"), "the arrays are empty")
        require(all(len(step.lod) == 2 for step in steps), "each step of Ids needs a LoD of two levels")
        agreed([len(step.lod[0]) - 1 for step in steps], "the numbers of sources")
        words = np.concatenate([step.data.reshape(-1) for step in steps])
        values = np.concatenate([plain(step).reshape(-1) for step in elements(scores)])
        require(len(words) == len(values), "Ids and Scores must have the same shapes")
        paths, sources = self.traced(steps)
        last = paths.max(1)
        order = np.lexsort((-values[last], sources))
        paths, last = paths[order], last[order, None]
        kept = (paths >= 0) & ((words[paths] != self.end_id) | (paths == last))  # a sentence has its end_id once
        lod = offsets_of(np.bincount(sources, minlength=len(steps[0].lod[0]) - 1)), offsets_of(kept.sum(1))
        return LoDTensor(words[paths[kept]], lod), LoDTensor(values[paths[kept]], lod)

    @staticmethod
    def traced(steps: list[LoDTensor]) -> tuple[np.ndarray, np.ndarray]:
        """Each sentence's row at each step (counted through all the steps, and -1 after its last), and its source."""
        starts, columns = offsets_of([len(step.data) for step in steps]), []
        rows = sources = np.zeros(0, INT64)
        for step, start in zip(steps[::-1], starts[-2::-1], strict=True):
            require(rows.max(initial=-1) < len(step.data), "a step has more prefixes than the one before it has rows")
            # A source's sentences end at the last step that has any rows for it.
            owners = _owners(_in_rows(step.lod), np.arange(len(step.data)))
            ends = np.flatnonzero(~np.isin(owners, sources))
            rows, sources = np.append(rows, ends), np.append(sources, owners[ends])
            columns.append(start + rows)
            rows = _owners(step.lod[1], rows)
        paths = np.full((len(sources), len(steps)), -1)
        for index, column in enumerate(reversed(columns)):
            paths[: len(column), index] = column
        return paths, sources


@operator("gather_tree", ("Ids", "Parents"))
class GatherTree(Op):
    """The sentence that ends in each beam. All are [steps, batch, beams], and Parents says which beam each extends."""

    on_host = True
    differentiable = False

    def infer(self, ids: VarType, parents: VarType) -> VarType:
        same_shape(integral(ids, "Ids").shape, integral(parents, "Parents").shape)
        require(ids.rank == 3, "Ids must have axes for the step, the example and the beam")
        return ids

    def kernel(self, ids: Array, parents: Array) -> Array:
        require(ids.shape == parents.shape, "Ids and Parents must have the same shape")
        require(((parents[1:] >= 0) & (parents[1:] < ids.shape[2])).all(), "one of Parents is not a beam")
        out, examples, beams = np.empty_like(ids), np.arange(ids.shape[1])[:, None], np.arange(ids.shape[2])
        for step in reversed(range(len(ids))):
            out[step], beams = ids[step, examples, beams], parents[step, examples, beams]
        return out
