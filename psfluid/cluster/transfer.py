"""Moving state between the caller's Scope and the servers."""

import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from psfluid.ir.tensors import SelectedRows
from psfluid.ir.types import Kind, as_dims
from psfluid.kernels.device import to_host
from psfluid.ops.values import plain
from psfluid.ps import store
from psfluid.ps.client import Client
from psfluid.ps.cuts import Rows
from psfluid.ps.protocol import NUMBER, ROWS, under
from psfluid.ps.remote import RemoteTable
from psfluid.ps.starting import hash_tables
from psfluid.tables.ledger import LEDGER
from psfluid.tables.memory import limits
from psfluid.tables.table import Bookkeeping, Table, spans

MEMORY_SHARE = 0.5
"""Tables that would take more of the caller's free memory than this stay on disk."""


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
        else:
            whole = value.read(np.arange(value.height or 0)) if isinstance(value, Table) else to_host(plain(value))
            client.ask("load", {name: whole})


def _chunks(value: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if isinstance(value, Table):
        return value.chunks()
    matrix = to_host(plain(value))
    return ((np.arange(start, stop), matrix[start:stop]) for start, stop in spans(len(matrix), matrix[:1].nbytes))


def collect(client: Client) -> dict[str, Any]:
    """All of the servers' state. Tables that the caller has no room for are memory-mapped from a temporary folder."""
    split = client.job.split
    tables = {name: RemoteTable(client, name) for name in split.state if name in split.by_row}
    values: dict[str, Any] = {
        name: client.ask("dump", numbers={name: -1}).value(name).copy() for name in split.state if name not in tables
    }
    replies = client.ask("status").replies
    numbers = {name: found for name in tables if (found := under(name + LEDGER + NUMBER, replies[0].numbers))}
    ledgers = {name + LEDGER: RemoteTable(client, name + LEDGER) for name in numbers}
    everything = (tables | ledgers).items()
    size = sum(reply.numbers[ROWS + n] * (t.dim * t.dtype.itemsize + 8) for reply in replies for n, t in everything)
    if size > MEMORY_SHARE * min(allowed - used for used, allowed in limits()):
        values |= _mapped(tables | ledgers)
        for name, found in numbers.items():
            values[name].bookkeeping = Bookkeeping(values.pop(name + LEDGER), found)
        return values
    values |= hash_tables(client.job)
    for name in tables:
        type = split.state[name].type
        if type.kind is not Kind.TABLE:
            values[name] = np.empty(as_dims(type.shape), type.dtype)
        for ids, rows in client.chunks(name):
            if type.kind is Kind.TABLE:
                values[name].write(ids, rows)
            else:
                values[name][ids] = rows
    for name, found in numbers.items():
        ledger = values[name].store.resume(found)
        for ids, records in client.chunks(name + LEDGER):
            ledger.write(ids, records)
    return values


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
