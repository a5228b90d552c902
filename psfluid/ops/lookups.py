"""Reading rows for several tensors of ids at once. `psfluid.passes.lookups` puts this in place of single lookups."""

import numpy as np

from psfluid.ir.tensors import Array, LoDTensor
from psfluid.ir.types import VarType
from psfluid.ops.definition import Op, instantiate, operator
from psfluid.ops.lookup import Lookup, within
from psfluid.ops.values import plain, with_lod_of
from psfluid.tables.table import Table


@operator("lookups", ("Ids*", "W"), ("Out*",))
class Lookups(Op):
    """What the operator `each` gives for each of Ids, from one read of W."""

    raw = ("W",)
    sequences = host_inputs = ("Ids",)
    aliases = ("Ids",)  # the outputs are parts of one array, which is not W
    differentiable = False
    each: str
    padding_idx: int = -1

    def __init__(self, **attrs: object) -> None:
        super().__init__(**attrs)
        one = instantiate(self.each, {"padding_idx": self.padding_idx})
        assert isinstance(one, Lookup)
        self._one = one

    def infer(self, ids: list[VarType], w: VarType) -> list[VarType]:
        return [self._one.infer(part, w) for part in ids]

    def kernel(self, ids: list[LoDTensor], w: Array | Table, *, like: Array) -> list[Array | LoDTensor]:
        joined = np.concatenate([part.data for part in ids], axis=None, dtype=np.int64)
        try:
            rows = self._one.kernel(joined[:, None], w, like=like)
        except ValueError:
            _blame(ids, w.height if isinstance(w, Table) else len(plain(w)))
            raise
        outputs, stop, dim = [], 0, rows.shape[-1]
        for part in ids:
            start, stop = stop, stop + part.data.size
            outputs.append(with_lod_of(part, rows[start:stop].reshape(*self._one.leading(part.data.shape), dim)))
        return outputs


def _blame(ids: list[LoDTensor], height: int | None) -> None:
    for number, part in enumerate(ids, 1):
        try:
            within(part.data.astype(np.int64).ravel(), height)
        except ValueError as problem:
            raise ValueError(f"in number {number} of the Ids, {problem}") from None
