"""Which part of a tensor or table each server has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from psfluid.ir.types import Kind, VarType, as_dims
from psfluid.passes.split import Split
from psfluid.tables.buckets import buckets_of
from psfluid.tables.ledger import LEDGER, Ledger


@dataclass(frozen=True)
class Slices:
    """A tensor, flattened and cut into equal slices. One of a single element is copied to every server."""

    shape: tuple[int, ...]
    servers: int

    def part(self, array: np.ndarray, server: int) -> np.ndarray:
        flat = array.reshape(-1)
        return flat if flat.size == 1 else flat[slice(*self._bounds(server))]

    def whole(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        return (parts[0] if self.servers == 1 or math.prod(self.shape) == 1 else np.concatenate(parts)).reshape(
            self.shape
        )

    def local_shape(self, server: int) -> tuple[int, ...]:
        start, stop = self._bounds(server)
        return (1 if math.prod(self.shape) == 1 else stop - start,)

    def _bounds(self, server: int) -> tuple[int, int]:
        size = math.prod(self.shape)
        return size * server // self.servers, size * (server + 1) // self.servers


@dataclass(frozen=True)
class Rows:
    """A table, cut by id.

    A hash table's ids go by their bucket. A sized table's go in groups of one per server, each group turned by its
    bucket: so no pattern of ids favours a server, and each server's part is a matrix without gaps.
    """

    height: int | None
    dim: int
    servers: int

    def route(self, ids: np.ndarray) -> list[np.ndarray | slice]:
        """For each server, an index that picks its ids."""
        if self.servers == 1:
            return [slice(None)]
        owners = buckets_of(ids) if self.height is None else ids + buckets_of(ids // self.servers)
        owners %= self.servers
        return [np.flatnonzero(owners == server) for server in range(self.servers)]

    def local(self, ids: np.ndarray) -> np.ndarray:
        """What their server calls these ids."""
        return ids if self.height is None or self.servers == 1 else ids // self.servers

    def ids(self, server: int, start: int, stop: int) -> np.ndarray:
        """The ids of some rows of a server's part of a sized table."""
        return self.ids_of(server, np.arange(start, stop))

    def ids_of(self, server: int, groups: np.ndarray) -> np.ndarray:
        """The ids that `local` turned into these."""
        return groups * self.servers + (server - buckets_of(groups)) % self.servers

    def local_shape(self, server: int) -> tuple[int | None, int]:
        if self.height is None:
            return None, self.dim
        full = self.height // self.servers
        return full + int(self.ids(server, full, full + 1)[0] < self.height), self.dim

    def part(self, array: np.ndarray, server: int) -> np.ndarray:
        return array if self.servers == 1 else array[self._all_ids(server)]

    def whole(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        if self.servers == 1:
            return parts[0]
        array = np.empty((sum(map(len, parts)), self.dim), parts[0].dtype)
        for server, part in enumerate(parts):
            array[self._all_ids(server)] = part
        return array

    def _all_ids(self, server: int) -> np.ndarray:
        return self.ids(server, 0, self.local_shape(server)[0] or 0)


Cut = Slices | Rows


def types_of(split: Split) -> dict[str, VarType]:
    """The type of all state, of every pushed value, and of the ledger that each hash table may have."""
    ledger = VarType((None, Ledger.dim), Ledger.dtype, kind=Kind.TABLE)
    types = {name: split.server.main.vars[name].type for name in [*split.state, *split.pushed]}
    return types | {name + LEDGER: ledger for name in split.state if types[name].kind is Kind.TABLE}


def cuts_of(split: Split, servers: int) -> dict[str, Cut]:
    """The cut of all that has a type in `types_of`."""
    return {
        name: Rows(type.shape[0], as_dims(type.shape)[1], servers)
        if name.removesuffix(LEDGER) in split.by_row
        else Slices(as_dims(type.shape), servers)
        for name, type in types_of(split).items()
    }


def local_type(type: VarType, cut: Cut, server: int) -> VarType:
    """The type of a server's part. Only what is cut by row stays sparse."""
    return VarType(cut.local_shape(server), type.dtype, kind=type.kind if isinstance(cut, Rows) else Kind.TENSOR)
