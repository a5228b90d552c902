"""Finding a model's files, and replacing them only once all the new ones are written."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from psfluid.ps import store
from psfluid.ps.store.folders import let_go
from psfluid.ps.store.manifest import MANIFEST
from psfluid.tables.table import Table

Location = str | os.PathLike[str]

STAGING = ".psfluid-saving-"


def inside(folder: Path, name: str) -> Path:
    """The path of a variable in `folder`. A name may have slashes, but may not lead out."""
    path = folder / name
    plain = "\0" not in name and not {"", ".", ".."} & set(name.split("/"))
    if not (plain and path.parent.resolve().is_relative_to(folder.resolve())):
        raise store.StoreError(f"the variable name {name!r} is not the name of a file inside {folder}")
    return path


def opened(path: Path) -> BinaryIO:
    """A saved file, for reading."""
    if not path.is_file():
        raise store.StoreError(f"{path} is {'not a file' if path.exists() else 'missing'}")
    return path.open("rb")


def is_table(path: Path) -> bool:
    """Whether a hash table is saved at `path`."""
    return (path / MANIFEST).is_file()


class Draft:
    """New files for `folder`, which wait in `staging`."""

    def __init__(self, folder: Path, staging: Path) -> None:
        self.folder, self._staging = folder, staging
        self._moves: dict[Path, Path] = {}

    @contextmanager
    def file(self, path: Path) -> Iterator[BinaryIO]:
        """Write the file that will be at `path`."""
        with (staged := self._stage(path)).open("wb") as file:
            yield file
        let_go(staged)  # the disk works on it while the next is written

    def table(self, path: Path, name: str, table: Table) -> None:
        """Write the hash table that will be in the folder `path`."""
        store.save(self._stage(path), {name: table})

    def publish(self) -> None:
        """Move everything to its place. If one move fails, those before it are undone."""
        for path, new in self._moves.items():
            _sync(new)
            path.parent.mkdir(parents=True, exist_ok=True)
        try:
            for path, new in self._moves.items():
                if os.path.lexists(path):
                    _set_aside(path, new.with_suffix(".old"))
                os.rename(new, path)
        except BaseException:
            for path, new in self._moves.items():
                if not new.exists():
                    os.rename(path, new)
                if os.path.lexists(new.with_suffix(".old")):
                    os.rename(new.with_suffix(".old"), path)
            raise

    def _stage(self, path: Path) -> Path:
        if path in self._moves:
            raise ValueError(f"two things would be saved as {path}")
        if path.is_dir() and not is_table(path):
            raise IsADirectoryError(f"cannot save {path}: a folder is in the way")
        return self._moves.setdefault(path, self._staging / str(len(self._moves)))


def _sync(path: Path) -> None:
    if path.is_file():  # a table's folder has been seen to
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _set_aside(path: Path, backup: Path) -> None:
    try:
        os.link(path, backup, follow_symlinks=False)  # `path` stays readable until the instant it is replaced
    except OSError:  # a folder, or a file system without links
        os.rename(path, backup)


@contextmanager
def drafting(folder: Location) -> Iterator[Draft]:
    """Save into `folder`, whose files stay as they are unless the `with` succeeds."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=STAGING, dir=folder) as staging:
        draft = Draft(Path(folder), Path(staging))
        yield draft
        draft.publish()
