"""A table over all 64-bit ids, in memory, that stores only the rows that have been written."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from psfluid.kernels.random import Distribution
from psfluid.kernels.rows import take_rows
from psfluid.tables.ledger import Ledger
from psfluid.tables.policy import Policy
from psfluid.tables.slab import reserved
from psfluid.tables.slots import Slots
from psfluid.tables.table import Bookkeeping, Table, spans


class RowStore(Slots):
    """Each row holds its weights and, next to them, their optimizer state. Without a policy, rows never move."""

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(dtype)
        self.columns: list[HashTable] = []
        self.ledger: Ledger | None = None

    def add_column(self, dim: int, initial: Distribution) -> "HashTable":
        """Widen every row by `dim` numbers."""
        width = self.values.shape[1]
        wider = reserved(self.size, (width + dim,), self.values.dtype)
        wider[: self.size, :width] = self.values[: self.size]
        if self.size:
            wider[: self.size, width:] = initial.rows(self.keys[: self.size], dim, wider.dtype)
        self.values, self._room = wider, 0
        self.columns.append(HashTable(self, width, dim, initial))
        if self.ledger is not None:
            self.ledger.quotas()  # refuses a cap that such rows do not fit
        return self.columns[-1]

    def follow(self, policy: Policy) -> None:
        """Take on a policy, unless there is one already."""
        if policy and self.ledger is None:
            self.ledger = Ledger(self, self._create, policy)
            self.ledger.quotas()

    def resume(self, numbers: Mapping[str, float]) -> Ledger:
        """Take on the numbers of some `Bookkeeping`. Its records go to the result, once the rows are written."""
        self.follow(Policy(**{field.name: int(numbers[field.name]) for field in fields(Policy)}))
        if self.ledger is None:
            raise ValueError(f"the bookkeeping of {self.label} has no policy")
        self.ledger.clock = int(numbers["clock"])
        return self.ledger

    def insert(self, ids: np.ndarray) -> np.ndarray:
        """The slot of each id, after giving those that had none a row of initial values, whatever the policy."""
        old = self.size
        slots = self._create(ids)
        if self.ledger is not None and self.size > old:
            self.ledger.welcome(old)
        return slots

    def clear(self) -> None:
        """Forget every row."""
        if self.ledger is not None:
            self.ledger.forget_all()
        super().clear()

    def _create(self, ids: np.ndarray) -> np.ndarray:
        old = self.size
        slots = self.place(ids)
        if self.size > old:
            for column in self.columns:
                column.matrix[old:] = column.initial.rows(self.keys[old : self.size], column.dim, column.dtype)
        return slots


class HashTable(Table):
    """One variable's columns of a row store. An id that has no row reads as its initial value."""

    height: int | None = None

    def __init__(self, store: RowStore, offset: int, dim: int, initial: Distribution) -> None:
        self.store, self.offset, self.dim, self.initial = store, offset, dim, initial
        self.dtype = store.values.dtype

    def __len__(self) -> int:
        return self.store.size

    @property
    def matrix(self) -> np.ndarray:
        """A view of the stored rows, by slot. It is good until a row is added or dropped."""
        return self.store.values[: self.store.size, self.offset : self.offset + self.dim]

    @property
    def bookkeeping(self) -> Bookkeeping | None:  # type: ignore[override]
        """That of the store, if it has a policy and these are its weights."""
        ledger = self.store.ledger
        return None if ledger is None or self.offset else Bookkeeping(ledger, ledger.numbers)

    def learning(self, ids: np.ndarray, gradient: Any) -> tuple[np.ndarray, Any]:
        """The slots that a gradient for these distinct ids updates, and its rows for those.

        For the weights this is a step of the policy. Columns that are updated apart from them must come after.
        """
        if self.store.ledger is None:
            return self.store.insert(ids), gradient
        slots = self.store.find(ids) if self.offset else self.store.ledger.step(ids)
        kept = np.flatnonzero(slots >= 0)
        return (slots, gradient) if len(kept) == len(slots) else (slots[kept], gradient[kept])

    def read(self, ids: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        slots = self.store.find(ids)
        rows = take_rows(self.matrix, slots, out)
        absent = np.flatnonzero(slots < 0)
        if len(absent):
            rows[absent] = self.initial.rows(ids[absent], self.dim, self.dtype)
        return rows

    def write(self, ids: np.ndarray, rows: np.ndarray) -> None:
        """Set the rows of these ids."""
        slots = self.store.insert(ids)
        self.matrix[slots] = rows

    def reset(self) -> None:
        """Give every stored row its initial value in these columns."""
        for start, stop in spans(len(self), self.dim * self.dtype.itemsize):
            self.matrix[start:stop] = self.initial.rows(self.store.keys[start:stop], self.dim, self.dtype)

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for start, stop in spans(len(self), self.dim * self.dtype.itemsize):
            yield self.store.keys[start:stop].copy(), self.matrix[start:stop].copy()
