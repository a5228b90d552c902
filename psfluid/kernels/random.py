"""Counter-based random numbers: each is a function of (key, row, column), so any process can make any part."""

import math
from dataclasses import dataclass

import numpy as np

from psfluid.kernels.aligned import aligned_empty
from psfluid.kernels.index import flat_ids
from psfluid.kernels.jit import compiled, mix

LAWS = ("constant", "uniform", "normal", "truncated_normal")
_UNIFORM, _TRUNCATED = LAWS.index("uniform"), LAWS.index("truncated_normal")
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Distribution:
    """`location + scale * z`, where z is 0, uniform on [0, 1), standard normal, or that within two deviations."""

    law: str = "constant"
    location: float = 0.0
    scale: float = 0.0
    key: int = 0

    def rows(self, ids: np.ndarray, dim: int, dtype: np.dtype) -> np.ndarray:
        """The rows with these ids, on the host."""
        if self.law == "constant":
            return np.full((len(ids), dim), self.location, dtype)
        out = aligned_empty((len(ids), dim), np.dtype(np.float64 if dtype == np.float64 else np.float32))
        _draw(LAWS.index(self.law), float(self.location), float(self.scale), np.uint64(self.key), flat_ids(ids), out)
        return out.astype(dtype, copy=False)

    def sample(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """Rows 0, 1, 2, ... as a host tensor."""
        return self.rows(np.arange(shape[0]), math.prod(shape[1:]), dtype).reshape(shape)


@compiled
def _draw(law: int, location: float, scale: float, key: np.uint64, ids: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(ids)):
        row = mix(mix(ids[i]) + key)
        if law == _UNIFORM:
            for j in range(out.shape[1]):
                # 24 bits, so that no number rounds up to 1 in float32.
                bits = mix(row + np.uint64(j + 1) * _GOLDEN) >> np.uint64(40)
                out[i, j] = location + scale * (np.int32(bits) * 2.0**-24)
            continue
        for j in range(out.shape[1]):
            bits = row + np.uint64(j + 1) * _GOLDEN
            while True:  # Box and Muller's transform
                bits = mix(bits + _GOLDEN)
                radius = math.sqrt(-2 * math.log((np.int64(bits >> np.uint64(32)) + 1) * 2.0**-32))
                z = radius * math.cos(np.int64(bits & np.uint64(0xFFFFFFFF)) * (2 * math.pi * 2.0**-32))
                if law != _TRUNCATED or abs(z) <= 2:
                    break
            out[i, j] = location + scale * z
