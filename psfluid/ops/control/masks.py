"""Sending each item of a batch down one of two branches, and joining the results."""

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import BOOL, VarType
from psfluid.kernels.device import to_host
from psfluid.ops.control import items
from psfluid.ops.definition import Op, operator, require
from psfluid.ops.shapes import same_dtype, shaped


def _sides(mask: Array) -> tuple[np.ndarray, np.ndarray]:
    chosen = to_host(mask).reshape(-1)
    return np.flatnonzero(chosen), np.flatnonzero(~chosen)


def _some_of(x: VarType, mask: VarType) -> VarType:
    require(mask.dtype == BOOL, f"Mask must hold bools, not {mask.dtype}")
    return shaped(x, (None, *x.shape[1:]))


@operator("split_lod_tensor", ("X", "Mask"), ("OutTrue", "OutFalse"))
class SplitLoDTensor(Op):
    """The rows or outermost sequences of X for which Mask holds, and the others."""

    sequences = ("X",)
    no_grad = ("Mask",)

    def infer(self, x: VarType, mask: VarType) -> tuple[VarType, VarType]:
        return _some_of(x, mask), _some_of(x, mask)

    def kernel(self, x: LoDTensor, mask: Array) -> tuple[LoDTensor | Array, ...]:
        require(mask.size == items.count(x), f"Mask has {mask.size} elements for {items.count(x)} rows or sequences")
        return tuple(items.bare(items.take(x, side)) for side in _sides(mask))

    def backward(self, x: LoDTensor, mask: Array, d_out_true: Array | None, d_out_false: Array | None) -> Array:
        return items.put_back(x, *zip(_sides(mask), (d_out_true, d_out_false), strict=True))


@operator("merge_lod_tensor", ("InTrue", "InFalse", "Mask"))
class MergeLoDTensor(Op):
    """For each element of Mask, the next item of InTrue or of InFalse. A side that Mask never chooses is ignored."""

    sequences = ("InTrue", "InFalse")
    no_grad = ("Mask",)

    def infer(self, in_true: VarType, in_false: VarType, mask: VarType) -> VarType:
        same_dtype(in_true, in_false)
        return _some_of(in_true, mask)

    def _plan(self, branches: tuple[LoDTensor, LoDTensor], mask: Array) -> tuple[list[int], np.ndarray]:
        """The branches that are used, and the position of each result among their items."""
        sides = _sides(mask)
        used = [k for k in (0, 1) if len(sides[k])] or [0]
        for k in used:
            have, want = items.count(branches[k]), len(sides[k])
            require(have == want or not want, f"the {('true', 'false')[k]} branch gives {have} results for {want} rows")
        return used, items.inverse(np.concatenate(sides))

    def kernel(self, in_true: LoDTensor, in_false: LoDTensor, mask: Array) -> LoDTensor | Array:
        used, positions = self._plan(branches := (in_true, in_false), mask)
        return items.bare(items.take(items.join([branches[k] for k in used]), positions))

    def backward(self, in_true: LoDTensor, in_false: LoDTensor, mask: Array, d_out: Array) -> tuple[Array, ...]:
        used, positions = self._plan(branches := (in_true, in_false), mask)
        found = dict(zip(used, items.part_gradients([branches[k] for k in used], positions, d_out), strict=True))
        return tuple(found[k] if k in found else np.zeros_like(branches[k].data) for k in (0, 1))
