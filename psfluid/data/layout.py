"""The names of columns, and what has to be known of a file that does not name its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from psfluid.data.errors import DataError

FORMATS = ("csv", "tsv", "criteo", "parquet", "libsvm", "multislot")
TASKS = ("binary", "regression")
CRITEO_COLUMNS = ("label", *(f"I{i + 1}" for i in range(13)), *(f"C{i + 1}" for i in range(26)))


@dataclass(frozen=True)
class Layout:
    """What is not set here is told from each file's content, and a Parquet file or a header speaks for itself."""

    format: str | None = None
    names: tuple[str, ...] = ()
    """The columns of a file with no header, or the slots of a MultiSlot file."""
    optional: tuple[str, ...] = ()
    """The label, and then the weight, which such a file may leave out."""
    slots: tuple[str, ...] = ()
    """For each slot, "uint64", "int64", or "float" and the count of its values."""

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {self.format!r}")

    def fitted(self, count: int) -> tuple[str, ...]:
        """The names of a file whose rows have `count` cells: all of them, unless it lacks just the optional ones."""
        for dropped in range(1, len(self.optional) + 1):
            names = tuple(name for name in self.names if name not in self.optional[:dropped])
            if len(names) == count:
                return names
        return self.names


@lru_cache(4096)
def folded(name: str) -> str:
    """What is compared of a column's name: neither its case nor the spaces around it."""
    return name.strip().casefold()


def locate(wanted: Sequence[str], names: Sequence[str], path: str) -> list[int]:
    """The place of each wanted column among a table's `names`."""
    places: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        places.setdefault(folded(name), []).append(at)
    if missing := [name for name in wanted if folded(name) not in places]:
        raise DataError(path, f"there is no column {listed(missing)}; the columns are {listed(names)}")
    if twice := [name for name in wanted if len(places[folded(name)]) > 1]:
        raise DataError(path, f"more than one column is called {listed(twice)}")
    return [places[folded(name)][0] for name in wanted]


def listed(names: Sequence[str]) -> str:
    """Some names, for a message."""
    return ", ".join(f"{name!r:.40}" for name in names[:30]) + ", ..." * (len(names) > 30)
