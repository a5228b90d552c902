"""A weighted sum that is put off, so that an optimizer can take it in the same pass as its update."""

from dataclasses import dataclass

import numpy as np

from psfluid.kernels.index import frozen
from psfluid.kernels.jit import compiled
from psfluid.kernels.threads import in_slices


@dataclass(frozen=True, slots=True, eq=False)
class Blend:
    """`a * x + b * y`, of host arrays with one shape and one dtype, which is float32 or float64."""

    x: np.ndarray
    a: float
    y: np.ndarray
    b: float

    def computed(self) -> np.ndarray:
        """The sum itself."""
        out = np.empty(self.x.shape, self.x.dtype)
        total, x, y = out.ravel(), frozen(self.x).ravel(), frozen(self.y).ravel()
        a, b = out.dtype.type(self.a), out.dtype.type(self.b)
        in_slices(lambda part: _blend(total[part], x[part], a, y[part], b), len(total), 3 * total.nbytes)
        return out


@compiled
def _blend(out: np.ndarray, x: np.ndarray, a: float, y: np.ndarray, b: float) -> None:
    for i in range(len(out)):
        out[i] = a * x[i] + b * y[i]
