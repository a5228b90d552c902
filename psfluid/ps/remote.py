"""Tables whose rows are on the servers."""

from collections.abc import Iterator

import numpy as np

from psfluid.ir.types import as_dims
from psfluid.kernels.index import IdSet
from psfluid.kernels.rows import take_rows
from psfluid.ps.client import Client
from psfluid.tables.table import Table


class RemoteTable(Table):
    """Reads from the rows that came with the last reply, and pulls any others when they are asked for."""

    def __init__(self, client: Client, name: str) -> None:
        type = client.job.types[name]
        self.height, self.dim, self.dtype = type.shape[0], as_dims(type.shape)[1], type.dtype
        self._client, self._name = client, name
        self._ids: IdSet | None = None
        self._rows = np.empty((0, self.dim), self.dtype)

    def hold(self, ids: IdSet | None = None, rows: np.ndarray | None = None) -> None:
        """Have these rows at hand, in place of any others."""
        self._ids, self._rows = ids, self._rows[:0] if rows is None else rows

    def read(self, ids: np.ndarray) -> np.ndarray:
        places = self._ids.find(ids) if self._ids else np.full(len(ids), -1)
        rows = take_rows(self._rows, places)
        if len(ids) and places.min() < 0:
            absent = np.flatnonzero(places < 0)
            late = IdSet(ids[absent])
            rows[absent] = take_rows(
                self._client.ask("pull", want={self._name: late.ids}).rows(self._name), late.inverse
            )
        return rows

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return ((ids.copy(), rows.copy()) for ids, rows in self._client.chunks(self._name))
