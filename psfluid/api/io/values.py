"""Taking values out of a Scope to save them, and putting loaded ones in: all of them, or none."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from psfluid.api.io.files import Draft, inside, is_table
from psfluid.ir.program import VarDesc
from psfluid.ir.types import Kind, fits
from psfluid.ops.values import type_of
from psfluid.ps.store import Stored, StoreError
from psfluid.runtime.scope import Scope
from psfluid.tables.hashed import HashTable
from psfluid.tables.mapped import MappedTable


def is_hashed(var: VarDesc) -> bool:
    """Whether `var` is a hash table or its optimizer state, which Fluid's files cannot hold."""
    return var.type.kind is Kind.TABLE


def held(scope: Scope, var: VarDesc) -> Any:
    """The value to save for `var`."""
    value = scope.get(var.name)
    if value is None:
        raise ValueError(f"the Scope has no value for {var.name!r} to save: run the startup Program first")
    if type_of(value) is None:
        raise ValueError(f"{var.name!r} is {var.type}, but only tensors and tables can be saved")
    return value


def write_tables(draft: Draft, folder: Path, scope: Scope, variables: Iterable[VarDesc]) -> None:
    """Save each hash table among `variables` in a folder of its name."""
    for var in filter(is_hashed, variables):
        draft.table(inside(folder, var.name), var.name, held(scope, var))


def read_table(folder: Path, name: str) -> Any:
    """The hash table that `write_tables` saved, of which no row is read yet."""
    path = inside(folder, name)
    if not is_table(path) or name not in (stored := Stored(path)).variables:
        raise StoreError(f"the hash table {name!r} is not saved in {path}")
    return stored.load(name)


def checked(var: VarDesc, value: Any, source: object) -> Any:
    """`value`, which came from `source`, if it is what `var` declares."""
    found, declared = type_of(value), var.type
    shaped = found and (not declared.shape or fits(found.shape, declared.shape))
    if not (found and shaped and found.dtype == declared.dtype and (found.kind is Kind.TABLE) == is_hashed(var)):
        raise StoreError(f"{var.name!r} is declared as {declared}, but {source} holds {found or type(value).__name__}")
    return value


def install(scope: Scope, values: Mapping[str, Any]) -> None:
    """Give the Scope these values. Hash tables that it has are refilled, so that training can go on."""
    columns = {name: old for name in values if isinstance(old := scope.get(name), HashTable)}
    refills = {name: old for name, old in columns.items() if isinstance(values[name], MappedTable)}
    for name, column in refills.items():
        if type_of(values[name]) != type_of(column):
            raise StoreError(f"the Scope's {name!r} is {type_of(column)}, but the saved one is {type_of(values[name])}")
        for _ in values[name].chunks():  # checks every chunk before a row is lost
            pass
    for column in refills.values():
        if set(column.store.columns) <= set(refills.values()):
            column.store.clear()
        else:  # the rows also hold columns that are not being loaded
            column.reset()
    for name, value in values.items():
        if name in refills:
            for ids, rows in value.chunks():
                refills[name].write(ids, rows)
        else:
            scope.put(name, value)
