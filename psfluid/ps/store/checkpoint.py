"""A checkpoint: stored variables, and the record of where their job stood."""

import json
import logging
import re
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from psfluid.kernels.random import Distribution
from psfluid.ps.store.folders import Folder, Location, folder_at
from psfluid.ps.store.manifest import StoreError, UnreadableError
from psfluid.ps.store.reader import Stored
from psfluid.tables.hashed import RowStore
from psfluid.tables.ledger import LEDGER
from psfluid.tables.memory import limits
from psfluid.tables.table import Bookkeeping, Table

LOSSES, RECORD = "@LOSSES", "record"
"""The variable with the loss of each step, and the attachment with the `Record`."""
MANIFEST_NAME = re.compile(r"checkpoint-([0-9]{6,18})\.json")
MEMORY_SHARE = 0.5
"""Tables that would take more of a caller's free memory than this stay on disk."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Record:
    """All that a job needs, besides its variables, to go on. docs/stored-format.md describes each field."""

    step: int
    examples: int
    epoch: int
    trainer_steps: list[int]
    position: list[int] | None
    replay: list[tuple[int, str]] | None
    evaluations: list[tuple[int, dict[str, float]]]
    best_step: int | None
    seed: int
    program: str
    data: str | None
    rows: dict[str, int]
    stores: list[list[tuple[str, dict[str, Any]]]]
    ledgers: dict[str, dict[str, int]]
    cuts: int
    eval_data: str | None
    metrics: dict[str, str]

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()


class Checkpoint(Stored):
    """The checkpoint of this number. Making one reads its manifest and record, and nothing else."""

    def __init__(self, directory: Location, number: int) -> None:
        self.number, self.path = number, manifest_name(number)
        super().__init__(directory, self.path)
        self.state = {name: v for name, v in self.variables.items() if name != LOSSES and not name.endswith(LEDGER)}
        self.paths = {file.path for file in self.manifest.files()}
        try:
            self.record = record = Record(**json.loads(self.attachment(RECORD)))
            self.initial = {name: Distribution(**law) for store in record.stores for name, law in store}
            """What each hash table gives an id that has no row."""
            tables = {name for name, variable in self.variables.items() if variable.is_table}
            hashed = {name for name in tables & self.state.keys() if self.state[name].shape[0] is None}
            if (
                self.variables[LOSSES].shape != (record.step,)
                or (tables, hashed) != (record.rows.keys(), self.initial.keys())
                or {name + LEDGER for name in record.ledgers} != tables - self.state.keys()
            ):
                raise ValueError("its record and its variables disagree")
        except StoreError:
            raise
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise StoreError(f"{self.folder.name(self.path)} is damaged: {error}") from error

    def mapped(self, names: Collection[str] | None = None) -> dict[str, Any]:
        """The state, or some of it, all verified. Tables stay on disk."""
        values = {name: self._verified(name) for name in self.state if names is None or name in names}
        for name in values.keys() & self.record.ledgers:
            values[name].bookkeeping = Bookkeeping(self._verified(name + LEDGER), self.record.ledgers[name])
        for name in values.keys() & self.initial:
            values[name].initial = self.initial[name]
        return values

    def fits_in_memory(self) -> bool:
        """Whether this process has room for the tables."""
        sizes = ((count, self.variables[name]) for name, count in self.record.rows.items())
        return has_room(sum(count * (table.shape[1] * table.dtype.itemsize + 8) for count, table in sizes))

    def values(self) -> dict[str, Any]:
        """The state as a Scope holds it. Tables that do not fit in memory stay mapped, and read-only."""
        values = self.mapped()
        if not self.fits_in_memory():
            return values
        tables = {name: table for name, table in values.items() if isinstance(table, Table)}
        for names in ([name for name, _ in columns] for columns in self.record.stores):
            store = RowStore(tables[names[0]].dtype)
            store.label = f"the table {names[0]!r}"
            values |= {name: store.add_column(tables[name].dim, self.initial[name]) for name in names}
        for name, table in tables.items():
            values[name] = filled(table, values[name] if table.height is None else None)
        return values

    def _verified(self, name: str) -> Any:
        value = self.load(name)
        if not isinstance(value, np.ndarray):
            value.verify()
        return value


def has_room(size: float) -> bool:
    """Whether tables of this many bytes belong in this process's memory."""
    return size <= MEMORY_SHARE * min(allowed - used for used, allowed in limits())


def filled(source: Table, hashed: Any) -> Any:
    """`source` in memory, with its bookkeeping: in the hash table `hashed`, or if it is sized, in a new matrix."""
    if source.height is not None:
        matrix = np.zeros((source.height, source.dim), source.dtype)
        for ids, rows in source.chunks():
            matrix[ids] = rows
        return matrix
    for ids, rows in source.chunks():
        hashed.write(ids, rows)
    if source.bookkeeping:
        ledger = hashed.store.resume(source.bookkeeping.numbers)
        for ids, records in source.bookkeeping.records.chunks():
            ledger.write(ids, records)
    return hashed


def manifest_name(number: int) -> str:
    return f"checkpoint-{number:06}.json"


def numbers_in(folder: Folder) -> list[int]:
    """The numbers of the checkpoints in a folder, the newest first."""
    return sorted((int(found[1]) for found in map(MANIFEST_NAME.fullmatch, folder.listing()) if found), reverse=True)


def survey(directory: Location) -> dict[int, Checkpoint | StoreError]:
    """Each checkpoint by number, the newest first, or how it is damaged."""
    found: dict[int, Checkpoint | StoreError] = {}
    for number in numbers_in(folder_at(directory)):
        try:
            found[number] = Checkpoint(directory, number)
        except UnreadableError:
            raise
        except StoreError as error:
            found[number] = error
    return found


def first_good(
    candidates: Collection[Checkpoint | StoreError], read: Callable[[Checkpoint], Any]
) -> tuple[Checkpoint, Any]:
    """The first checkpoint of which `read(checkpoint)` finds no damage, and what it read. Falling back is logged."""
    faults = []
    for candidate in candidates:
        try:
            if isinstance(candidate, StoreError):
                raise candidate
            result = read(candidate)
        except UnreadableError:
            raise
        except StoreError as error:
            faults.append(str(error))
        else:
            if faults:
                problems = "; ".join(dict.fromkeys(faults))
                _log.warning("%s. Falling back to the checkpoint of step %d", problems, candidate.record.step)
            return candidate, result
    raise StoreError(f"no checkpoint is whole: {'; '.join(dict.fromkeys(faults))}")


def by_merit(directory: Location) -> list[Checkpoint | StoreError]:
    """The checkpoints in `directory`: the best first if the job had early stopping, and then the newest."""
    found = list(survey(directory).values())
    if not found:
        raise StoreError(f"{folder_at(directory).name()} holds no checkpoint")
    opened = [one for one in found if isinstance(one, Checkpoint)]
    best = [one for one in opened if one.record.step == opened[0].record.best_step]
    if opened and opened[0].record.best_step is not None and not best:
        _log.warning("Step %d was the best, but has no checkpoint. Taking the newest", opened[0].record.best_step)
    return [*best, *(one for one in found if one not in best)]
