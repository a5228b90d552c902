"""What every row store can do, wherever its rows are."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

CHUNK_BYTES = 16 << 20
"""About how much of a table is moved or copied at a time."""


class Bookkeeping(NamedTuple):
    """All that a table with a policy needs, besides its rows, to go on elsewhere. See `Ledger`."""

    records: "Table"
    numbers: Mapping[str, float]


class Table(ABC):
    """Rows of `dim` numbers, keyed by int64 id. Every 64-bit value is a legal id of a hash table."""

    dim: int
    dtype: np.dtype
    height: int | None  # a sized table has the ids 0 to height - 1; None for a hash table
    bookkeeping: Bookkeeping | None = None

    @abstractmethod
    def read(self, ids: np.ndarray) -> np.ndarray:
        """A new `[len(ids), dim]` array. Ids may repeat, and the caller has checked a sized table's bounds."""

    @abstractmethod
    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """(ids, rows) of every stored row, once, in bounded pieces and in any order."""


def spans(rows: int, row_bytes: int) -> Iterator[tuple[int, int]]:
    """The (start, stop) of each chunk of a table."""
    step = max(1, CHUNK_BYTES // (row_bytes + 8))
    return ((start, min(start + step, rows)) for start in range(0, rows, step))
