"""Moving state between the caller's Scope and the servers."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from psfluid.ir.tensors import SelectedRows
from psfluid.kernels.device import to_host
from psfluid.ops.values import plain
from psfluid.ps import store
from psfluid.ps.client import Client
from psfluid.ps.cuts import Rows
from psfluid.ps.protocol import NUMBER, ROWS, under
from psfluid.ps.remote import RemoteTable
from psfluid.ps.starting import hash_tables
from psfluid.ps.store.checkpoint import filled, has_room
from psfluid.tables.ledger import LEDGER
from psfluid.tables.table import Bookkeeping, Table, spans

_SHARED_BYTES, _MOST_TENSORS = 1 << 20, 256


def load(client: Client, values: Mapping[str, Any]) -> None:
    """Give the servers these starting values."""
    books = {n + LEDGER: v.bookkeeping for n, v in values.items() if isinstance(v, Table) and v.bookkeeping}
    for name, book in books.items():
        client.ask("load", numbers={name + NUMBER + key: number for key, number in book.numbers.items()})
    for name, value in [*values.items(), *((name, book.records) for name, book in books.items())]:
        cut = client.job.cuts[name]
        if isinstance(cut, Rows):
            for ids, rows in _chunks(value):
                client.ask("load", {name: SelectedRows(ids, rows, cut.height)})
    for names in _in_messages(client, (name for name in values if not isinstance(client.job.cuts[name], Rows))):
        client.ask("load", {name: _whole(values[name]) for name in names})


def _whole(value: Any) -> np.ndarray:
    return filled(value, None) if isinstance(value, Table) else to_host(plain(value))


def _in_messages(client: Client, names: Iterable[str]) -> Iterator[list[str]]:
    """The names of dense tensors, in groups: the small ones share a round trip."""
    group: list[str] = []
    room = 0
    for name in names:
        size = (client.job.types[name].size or 0) * client.job.types[name].dtype.itemsize
        if group and (size > room or len(group) == _MOST_TENSORS):
            yield group
            group = []
        room = (room if group else _SHARED_BYTES) - size
        group.append(name)
    if group:
        yield group


def _chunks(value: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if isinstance(value, Table):
        return value.chunks()
    matrix = to_host(plain(value))
    return ((np.arange(start, stop), matrix[start:stop]) for start, stop in spans(len(matrix), matrix[:1].nbytes))


def collect(client: Client) -> dict[str, Any]:
    """All of the servers' state. Tables that the caller has no room for are memory-mapped from a temporary folder."""
    split = client.job.split
    tables = {name: RemoteTable(client, name) for name in split.state if name in split.by_row}
    values: dict[str, Any] = {}
    for names in _in_messages(client, (name for name in split.state if name not in tables)):
        answer = client.ask("dump", numbers=dict.fromkeys(names, -1))
        values |= {name: answer.value(name).copy() for name in names}
    replies = client.ask("status").replies
    booked = {key: number for key, number in replies[0].numbers.items() if LEDGER + NUMBER in key}
    numbers = {name: found for name in tables if (found := under(name + LEDGER + NUMBER, booked))}
    ledgers = {name + LEDGER: RemoteTable(client, name + LEDGER) for name in numbers}
    everything = (tables | ledgers).items()
    size = sum(reply.numbers[ROWS + n] * (t.dim * t.dtype.itemsize + 8) for reply in replies for n, t in everything)
    hashed = hash_tables(client.job)
    if not has_room(size):
        values |= _mapped(tables | ledgers)
        for name, table in hashed.items():
            values[name].initial = table.initial
        for name, found in numbers.items():
            values[name].bookkeeping = Bookkeeping(values.pop(name + LEDGER), found)
        return values
    for name, found in numbers.items():
        tables[name].bookkeeping = Bookkeeping(ledgers[name + LEDGER], found)
    return values | {name: filled(table, hashed.get(name)) for name, table in tables.items()}


def _mapped(tables: Mapping[str, Table]) -> dict[str, Any]:
    mapped = {}
    for name, table in tables.items():
        folder = tempfile.mkdtemp(prefix="psfluid-table-")
        try:
            store.save(folder, {name: table})
            mapped[name] = store.Stored(folder).load(name)
        except BaseException:
            shutil.rmtree(folder)
            raise
        weakref.finalize(mapped[name], shutil.rmtree, folder, ignore_errors=True)
    return mapped
