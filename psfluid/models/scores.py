"""Writing a saved model's scores as CSV."""

import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import csv

from psfluid.models.model import SCORE, Model
from psfluid.ps.store import Stored
from psfluid.ps.store.manifest import MANIFEST


def write_scores(batches: Iterable[np.ndarray], file: BinaryIO) -> int:
    """Write a header and then one line for each score, which reads back exactly. Returns how many there were."""
    rows = 0
    file.write(f"{SCORE}\n".encode())
    for scores in batches:
        text = pa.BufferOutputStream()
        csv.write_csv(pa.table({SCORE: scores}), text, csv.WriteOptions(include_header=False))
        file.write(text.getvalue())
        rows += len(scores)
    file.flush()
    return rows


def predict_to_file(directory: Path, files: Sequence[Path], output: Path) -> int:
    """Score `files` with the model in `directory`. `output` appears, or is replaced, only once it is complete."""
    model = Model.load(directory)
    stored = [directory / file.path for file in Stored(directory).manifest.files()]
    for path in (*files, directory / MANIFEST, *stored):
        if output.exists() and path.exists() and output.samefile(path):
            raise ValueError(f"the scores would overwrite {path}, which is an input: choose another output")
    try:
        with _complete_or_absent(output) as file:
            return write_scores(model.predict(files), file)
    except OSError as error:  # the reader and the model raise errors of their own
        error.filename = os.fspath(output)
        raise


@contextmanager
def _complete_or_absent(path: Path) -> Iterator[BinaryIO]:
    if path.exists() and not path.is_file():  # a pipe or a device is written to, not replaced
        with path.open("wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".psfluid-{secrets.token_hex(8)}.part")
    try:
        with draft.open("xb") as file:
            if path.exists():
                draft.chmod(path.stat().st_mode)
            yield file
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
