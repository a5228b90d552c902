"""Which part of a tensor or table each server has."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from psfluid.ir.types import Kind, VarType, as_dims
from psfluid.passes.split import Split
from psfluid.passes.split.layout import alike_groups
from psfluid.tables.buckets import buckets_of
from psfluid.tables.ledger import LEDGER, Ledger


@dataclass(frozen=True)
class Slices:
    """A tensor, flattened and cut among some of the servers. One of a single element is copied to every server."""

    shape: tuple[int, ...]
    sharers: range  # no step's message names the tensor to any other server
    bounds: tuple[int, ...] = ()  # where each sharer's slice starts, and the last ends; none for a single element

    @classmethod
    def of_line(cls, shape: tuple[int, ...], start: int, stop: int, length: int, servers: int) -> "Slices":
        """The cut of a tensor that lies from `start` to `stop` on a line, of which each server has an equal piece."""
        size, sharers = math.prod(shape), range(start * servers // length, -(-stop * servers // length))
        inner = ((length * server - start * servers) * size // ((stop - start) * servers) for server in sharers[1:])
        return cls(shape, sharers, (0, *inner, size))

    def part(self, array: np.ndarray, server: int) -> np.ndarray:
        return array.reshape(-1)[slice(*self._span(server))]

    def whole(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The tensor, given the part of each of the `sharers`."""
        return (np.concatenate(parts) if len(self.bounds) > 2 else parts[0]).reshape(self.shape)

    def local_shape(self, server: int) -> tuple[int, ...]:
        start, stop = self._span(server)
        return (stop - start,)

    def _span(self, server: int) -> tuple[int, ...]:
        at = server - self.sharers.start
        return (0, 0) if server not in self.sharers else self.bounds[at : at + 2] or (0, 1)


@dataclass(frozen=True)
class Rows:
    """A table, cut by id.

    A hash table's ids go by their bucket. A sized table's go in groups of one per server, each group turned by its
    bucket: so no pattern of ids favours a server, and each server's part is a matrix without gaps.
    """

    height: int | None
    dim: int
    servers: int

    @property
    def sharers(self) -> range:
        return range(self.servers)

    def route(self, ids: np.ndarray) -> list[np.ndarray | slice]:
        """For each server, an index that picks its ids."""
        if self.servers == 1:
            return [slice(None)]
        owners = buckets_of(ids) if self.height is None else ids + buckets_of(ids // self.servers)
        owners = (owners % self.servers).astype(np.uint16)  # which NumPy sorts by radix, in one pass for all servers
        order, ends = owners.argsort(kind="stable"), np.bincount(owners, minlength=self.servers).cumsum().tolist()
        return [order[start:stop] for start, stop in itertools.pairwise([0, *ends])]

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
    """The cut of all that has a type in `types_of`.

    Dense tensors are laid end to end, and that line is cut, so a server has a few whole tensors and not a sliver of
    each: what a tensor costs in a message then falls with more servers, as its bytes do. State that is never pushed
    has a line of its own, so that traffic is balanced as well as memory.
    """
    types, cuts = types_of(split), dict[str, Cut]()
    for name, type in types.items():
        if name.removesuffix(LEDGER) in split.by_row:
            cuts[name] = Rows(type.shape[0], as_dims(type.shape)[1], servers)
        elif type.size == 1:
            cuts[name] = Slices(as_dims(type.shape), range(servers))
    groups = alike_groups(split.server, split.server.main.ops, sorted(types.keys() - cuts.keys()))
    for is_pushed in (True, False):
        line = [group for group in groups if any(name in split.pushed for name in group) == is_pushed]
        counted = split.pushed if is_pushed else types
        weights = (sum(_bytes(types[name]) for name in group if name in counted) for group in line)
        ends = list(itertools.accumulate(weights, initial=0))
        for group, (start, stop) in zip(line, itertools.pairwise(ends), strict=True):
            for name in filter(types.__contains__, group):
                cuts[name] = Slices.of_line(as_dims(types[name].shape), start, stop, ends[-1], servers)
    return {name: cuts[name] for name in types}


def _bytes(type: VarType) -> int:
    return (type.size or 1) * type.dtype.itemsize  # even an empty tensor needs a place


def local_type(type: VarType, cut: Cut, server: int) -> VarType:
    """The type of a server's part. Only what is cut by row stays sparse."""
    return VarType(cut.local_shape(server), type.dtype, kind=type.kind if isinstance(cut, Rows) else Kind.TENSOR)
