"""Saves a model: new files first, in a folder of their own, and then the manifest, in one rename."""

import fcntl
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

import numpy as np

from psfluid.ps.store.chunks import CHUNK_BYTES, ChunkWriter
from psfluid.ps.store.folders import Disk, sync_directory, write_durably
from psfluid.ps.store.manifest import DTYPES, MANIFEST, Chunk, Manifest, StoreError, Variable
from psfluid.ps.store.reader import read_manifest
from psfluid.ps.store.sorting import sorted_chunks
from psfluid.tables.table import Table


def check_writable(directory: str | os.PathLike[str], overwrite: bool = False) -> None:
    """Raise an OSError that says why `save` would refuse `directory`, if it would. Changes nothing."""
    directory = Path(directory)
    nearest = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise NotADirectoryError(f"cannot save to {directory}: {nearest} is not a directory")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise type(error)(f"cannot save to {directory}: cannot write in {nearest}: {error.strerror}") from error
    if (directory / MANIFEST).is_dir():
        raise IsADirectoryError(f"cannot save to {directory}: the directory {directory / MANIFEST} is in the way")
    if os.path.lexists(directory / MANIFEST) and not overwrite:
        raise FileExistsError(f"{directory} already holds a saved model: choose another directory, or overwrite it")


def save(
    directory: str | os.PathLike[str],
    variables: Mapping[str, np.ndarray | Table],
    attachments: Mapping[str, bytes] = {},
    overwrite: bool = False,
    *,
    chunk_bytes: int = CHUNK_BYTES,
) -> None:
    """Store tensors, tables and attachments in `directory`, which at every moment holds a whole model or none."""
    for name in (*variables, *attachments):
        if not isinstance(name, str):
            raise TypeError(f"a stored name must be text, not {name!r}")
    for name, value in variables.items():
        if not isinstance(value, np.ndarray | np.generic | Table) or value.dtype.name not in DTYPES:
            kind = getattr(value, "dtype", type(value).__name__)
            raise TypeError(f"cannot save {name!r} ({kind}): it is not an array or table of {', '.join(DTYPES)}")
    check_writable(directory, overwrite)
    with _Draft(Path(directory).resolve(), chunk_bytes).removed_on_failure() as draft:
        manifest = Manifest(
            {name: draft.add_variable(name, value) for name, value in variables.items()},
            {name: draft.writer.file(data) for name, data in attachments.items()},
        )
        draft.publish(manifest, overwrite)


class _Draft:
    """The files of one save, which no reader sees until they are published."""

    def __init__(self, directory: Path, chunk_bytes: int) -> None:
        self._directory = directory
        self._folder = directory / f"data-{secrets.token_hex(8)}"
        self.writer = ChunkWriter(
            lambda path, data: write_durably(directory / path, data), f"{self._folder.name}/", chunk_bytes
        )
        self._staged = False

    @contextmanager
    def removed_on_failure(self) -> Iterator["_Draft"]:
        """Make the draft's folder, and take away all that was made if the block fails before publishing."""
        made = list(takewhile(lambda path: not path.exists(), (self._folder, *self._folder.parents)))
        try:
            self._folder.mkdir(parents=True)
            for path in made:
                sync_directory(path.parent)
            yield self
        except BaseException:
            # Ask the disk, since Ctrl-C can land between the rename and any flag that would record it.
            if not self._staged or (self._folder / MANIFEST).exists():
                shutil.rmtree(self._folder, ignore_errors=True)
                for path in made:
                    with suppress(OSError):
                        path.rmdir()
            raise

    def add_variable(self, name: str, value: np.ndarray | Table) -> Variable:
        """Write a variable's chunks."""
        dtype = DTYPES[value.dtype.name]
        if not isinstance(value, Table):
            return Variable(dtype, value.shape, False, tuple(self.writer.tensor(np.asarray(value))))
        try:
            shape = (None if value.height is None else int(value.height), int(value.dim))
            return Variable(dtype, shape, True, tuple(self._add_table(value)))
        except ValueError as error:
            error.add_note(f"while saving the table {name!r}")
            raise

    def publish(self, manifest: Manifest, overwrite: bool) -> None:
        """Make `manifest` the directory's model, and then remove the files of the one before."""
        write_durably(self._folder / MANIFEST, manifest.encode())
        self._staged = True
        sync_directory(self._folder)
        with _open_directory(self._directory) as descriptor:
            fcntl.flock(descriptor, fcntl.LOCK_EX)  # another save may have finished, or be finishing, by now
            check_writable(self._directory, overwrite)
            try:
                old_files = read_manifest(Disk(self._directory)).files()
            except StoreError:
                old_files = []
            os.replace(self._folder / MANIFEST, self._directory / MANIFEST)
            os.fsync(descriptor)
        with suppress(OSError):
            self._folder.rmdir()  # succeeds only for a model without any file
        Disk(self._directory).remove([file.path for file in old_files])

    def _add_table(self, table: Table) -> Iterator[Chunk]:
        # Beside the model, because the system's temporary directory may be small or in memory.
        with tempfile.TemporaryFile(dir=self._folder) as scratch:
            for records in sorted_chunks(table, self.writer.chunk_bytes, scratch):
                yield self.writer.rows(records["id"], records["row"])


@contextmanager
def _open_directory(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
