"""Virtual buckets: a stable hash sends each id to one, and buckets go to servers whole."""

import numpy as np

from psfluid.kernels.index import flat_ids
from psfluid.kernels.jit import compiled, mix

BUCKETS = 1024


def buckets_of(ids: np.ndarray) -> np.ndarray:
    """The bucket of each id."""
    return _buckets_of(flat_ids(ids))


@compiled
def _buckets_of(ids: np.ndarray) -> np.ndarray:
    buckets = np.empty(len(ids), np.int64)
    for i in range(len(ids)):
        # The high bits, because a server's hash index goes by the low ones.
        buckets[i] = (mix(ids[i]) >> np.uint64(48)) % np.uint64(BUCKETS)
    return buckets
