"""A weighted sum that is put off, so that an optimizer can take it in the same pass as its update."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from psfluid.ir.tensors import SelectedRows
from psfluid.kernels.index import IdSet, frozen
from psfluid.kernels.jit import compiled
from psfluid.kernels.rows import take_rows
from psfluid.kernels.threads import in_slices


@dataclass(slots=True, eq=False)
class Blend:
    """`a * x + b * y`, of contiguous host arrays of float32 or float64.

    With `picks`, row i is made of the row `picks[i, 0]` of x and the row `picks[i, 1]` of y, where -1 is zeros.
    """

    x: np.ndarray
    a: float
    y: np.ndarray
    b: float
    picks: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.x.shape if self.picks is None else (len(self.picks), self.x.shape[1])

    def __getitem__(self, rows: Any) -> "Blend":
        """Some rows of a Blend that has `picks`."""
        return Blend(self.x, self.a, self.y, self.b, self.picks[rows])


def blend_rows(x: SelectedRows, a: float, y: SelectedRows, b: float) -> SelectedRows:
    """`a * x + b * y`, with a Blend for its values. Each has some rows, and lists none twice."""
    rows = IdSet(np.concatenate([x.rows, y.rows]))
    picks = _picks(rows.inverse, len(x.rows), len(rows.ids))
    values: Any = Blend(frozen(x.values), a, frozen(y.values), b, picks)
    return SelectedRows(rows.ids, values, x.height, distinct=True)


def computed(value: Any) -> Any:
    """`value`, with the sum taken if it is a Blend or has one."""
    if isinstance(value, SelectedRows) and isinstance(value.values, Blend):
        return replace(value, values=computed(value.values))
    if not isinstance(value, Blend):
        return value
    x, y = value.x, value.y
    if value.picks is not None:
        x, y = take_rows(x, value.picks[:, 0]), take_rows(y, value.picks[:, 1])
    total, a, b = np.empty(x.size, x.dtype), x.dtype.type(value.a), x.dtype.type(value.b)
    x, y = frozen(x).ravel(), frozen(y).ravel()
    in_slices(lambda part: _blend(total[part], x[part], a, y[part], b), len(total), 3 * total.nbytes)
    return total.reshape(value.shape)


@compiled
def _blend(out: np.ndarray, x: np.ndarray, a: float, y: np.ndarray, b: float) -> None:
    for i in range(len(out)):
        out[i] = a * x[i] + b * y[i]


@compiled
def _picks(places: np.ndarray, first: int, count: int) -> np.ndarray:
    """`places` are those of x's `first` rows in the sum, and then of y's."""
    picks = np.full((count, 2), -1, np.int32)
    for i in range(first):
        picks[places[i], 0] = i
    for i in range(first, len(places)):
        picks[places[i], 1] = i - first
    return picks
