"""A trainer in geo mode: it takes several steps on copies of its own, and then pushes how they have changed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from psfluid.ir.tensors import SelectedRows
from psfluid.ir.types import as_dims
from psfluid.kernels.device import to_host
from psfluid.kernels.index import IdSet
from psfluid.kernels.random import Distribution
from psfluid.ops.values import plain
from psfluid.passes.split.geo import CHANGE
from psfluid.ps.client import Answer, Client
from psfluid.ps.worker import Feed, Worker
from psfluid.tables.hashed import HashTable, RowStore


class _Borrowed:
    """The rows of one table, with their optimizer state, that a trainer has touched since its last push."""

    def __init__(self, client: Client, family: Sequence[str]) -> None:
        self._client = client
        types = {name: client.job.split.state[name].type for name in family}
        self.store = RowStore(types[family[0]].dtype)
        self.columns = {
            name: self.store.add_column(as_dims(type.shape)[1], Distribution()) for name, type in types.items()
        }
        self.tables = {name: _Column(self, column, types[name].shape[0]) for name, column in self.columns.items()}
        self._as_borrowed: dict[str, list[np.ndarray]] = {
            name: [column.matrix] for name, column in self.columns.items()
        }

    def add(self, ids: np.ndarray, answer: Answer) -> None:
        for name, column in self.columns.items():
            self._as_borrowed[name].append(answer.rows(name).copy())
            column.write(ids, self._as_borrowed[name][-1])

    def fetch(self, ids: np.ndarray) -> None:
        absent = IdSet(ids[self.store.find(ids) < 0]).ids
        if len(absent):
            self.add(absent, self._client.ask("pull", want=dict.fromkeys(self.columns, absent)))

    def change(self, name: str) -> SelectedRows:
        change = self.columns[name].matrix - np.concatenate(self._as_borrowed[name])
        return SelectedRows(self.store.keys[: self.store.size], change, self.tables[name].height, distinct=True)


class _Column(HashTable):
    """A column that borrows the rows that it lacks."""

    def __init__(self, borrowed: _Borrowed, column: HashTable, height: int | None) -> None:
        super().__init__(column.store, column.offset, column.dim, column.initial)
        self._borrowed, self.height = borrowed, height

    def read(self, ids: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        self._borrowed.fetch(ids)
        return super().read(ids, out)


class GeoWorker(Worker):
    """Its block is the whole Program, optimizer included."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.batches_per_push = self.job.shape.geo_steps
        self._as_served: dict[str, np.ndarray] = {}
        self._losses: list[float] = []
        self._examples = 0.0
        self._forget_rows()

    def compute(self, feed: Feed, fetches: Sequence[str] = ()) -> list[Any]:
        values = super().compute(feed, fetches)
        self._losses.append(plain(self._results[self.split.loss]).item())
        self._examples += self._results[self.split.examples].item()
        return values

    def _computed(self) -> Sequence[str]:
        return ()

    def _to_push(self) -> tuple[dict[str, Any], dict[str, float], dict[str, np.ndarray]]:
        changes: dict[str, Any] = {name: to_host(self.scope.get(name)) - old for name, old in self._as_served.items()}
        changes.update({name: rows.change(name) for rows in self._borrowed for name in rows.columns})
        numbers, common = {"examples": self._examples, "weight": self._examples}, {"losses": np.array(self._losses)}
        self._losses, self._examples = [], 0.0
        return (
            {name + CHANGE: change for name, change in changes.items() if name in self.split.changing},
            numbers,
            common,
        )

    def _wanted(self, upcoming: Sequence[Feed]) -> dict[str, IdSet]:
        wanted = self._prefetch(upcoming)
        return {name: wanted[family[0]] for family in self.split.families if family[0] in wanted for name in family}

    def _take(self, answer: Answer, served: Sequence[str], wanted: Mapping[str, IdSet]) -> None:
        self._as_served = {name: answer.value(name) for name in served if name in self.split.changing}
        for name in served:
            self.scope.put(name, answer.value(name).copy())
        self._forget_rows()
        for family, rows in zip(self.split.families, self._borrowed, strict=True):
            if family[0] in wanted:
                rows.add(wanted[family[0]].ids, answer)

    def _forget_rows(self) -> None:
        self._borrowed = [_Borrowed(self._side, family) for family in self.split.families]
        for rows in self._borrowed:
            for name, table in rows.tables.items():
                self.scope.put(name, table)
