"""Writing results: never over an input, and never by half."""

import json
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from psfluid.cluster.uploads import require_lasting
from psfluid.data.storage import find_files
from psfluid.models.model import SCORE
from psfluid.ps.store import Stored
from psfluid.ps.store.manifest import MANIFEST


def write_scores(batches: Iterable[np.ndarray], file: BinaryIO) -> tuple[int, int]:
    """Write a header and then one line for each score, which reads back exactly. Counts the lines, and the NaNs."""
    rows = skipped = 0
    file.write(f"{SCORE}\n".encode())
    for scores in batches:
        text = pa.BufferOutputStream()
        csv.write_csv(pa.table({SCORE: scores}), text, csv.WriteOptions(include_header=False))
        file.write(text.getvalue())
        rows, skipped = rows + len(scores), skipped + int(np.isnan(scores).sum())
    file.flush()
    return rows, skipped


def write_parquet(batches: pa.RecordBatchReader, file: BinaryIO) -> int:
    """Write some batches, and count their rows."""
    rows = 0
    with parquet.ParquetWriter(file, batches.schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
            rows += len(batch)
    return rows


@contextmanager
def output_file(path: Path, model: str, data: Sequence[str]) -> Iterator[BinaryIO]:
    """Open `path` for the results of a model on some data. It appears, or is replaced, only if the block succeeds."""
    require_lasting(path)
    stored = Stored(model)
    inputs = [stored.folder.name(name) for name in (MANIFEST, *(file.path for file in stored.manifest.files()))]
    inputs += [file.name for file in (find_files(data) if data else ())]
    for name in inputs if path.exists() else ():
        if os.path.exists(name) and path.samefile(name):
            raise ValueError(f"the output would overwrite {name}, which is an input: choose another")
    try:
        with complete_or_absent(path) as file:
            yield file
    except OSError as error:  # the reader and the model raise errors of their own
        error.filename = os.fspath(path)
        raise


@contextmanager
def complete_or_absent(path: Path) -> Iterator[BinaryIO]:
    """Open a draft, which becomes `path` if the block succeeds."""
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


def as_json(value: Any) -> str:
    """JSON has no NaN and no infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(value, default=os.fspath), parse_constant=lambda _: None), indent=1) + "\n"
