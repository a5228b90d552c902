"""A made-up click log in Criteo's format, for trying psfluid out and for benchmarks."""

import gzip
import os

import numpy as np
import pyarrow as pa
from pyarrow import csv

from psfluid.data.hashing import salt, uniform
from psfluid.data.layout import CRITEO_COLUMNS
from psfluid.kernels.text import hash_integers

_CHUNK_ROWS = 1 << 15
_INTEGERS = 13
_VOCABULARIES = np.geomspace(4, 4_000_000, 26)[np.arange(26) * 7 % 26]
_MISSING_SHARES = np.resize([0.4, 0.0, 0.2, 0.0, 0.03, 0.0, 0.0], len(CRITEO_COLUMNS) - 1)
_HEX_PAIRS = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)

# The hidden truth, in log odds: a bias, a slope on each integer's logarithm, a weight on each id, and products of
# the weights in neighbouring columns, which a linear model cannot learn.
_BIAS, _SLOPE, _ID_WEIGHT, _PAIR_WEIGHT = -1.6, 0.26, 0.46, 0.25


def generate_click_log(path: str | os.PathLike[str], rows: int, seed: int = 1) -> None:
    """Write `rows` rows, as gzip if the name ends in .gz. Every seed samples the same hidden truth."""
    if rows < 1:
        raise ValueError(f"a click log needs at least 1 row, not {rows}")
    random = np.random.default_rng(int(salt("click log", seed)))
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with gzip.GzipFile(path, "wb", compresslevel=1, mtime=0) if str(path).endswith(".gz") else open(path, "wb") as file:
        for start in range(0, rows, _CHUNK_ROWS):
            csv.write_csv(_sample(random, min(_CHUNK_ROWS, rows - start)), file, options)


def _sample(random: np.random.Generator, rows: int) -> pa.Table:
    present = random.random((len(_MISSING_SHARES), rows), np.float32) >= _MISSING_SHARES[:, None]
    log_odds = np.full(rows, _BIAS)
    columns = []
    for column, there in enumerate(present[:_INTEGERS]):
        size = random.standard_normal(rows, np.float32)
        counts = np.exp(1 + column % 5 + 1.3 * size).astype(np.int64) - (column == 1)  # Criteo's I2 can be negative
        log_odds += (-1) ** column * _SLOPE * size * there
        columns.append(pa.array(counts, mask=~there))
    previous = np.zeros(rows)
    for column, (vocabulary, there) in enumerate(zip(_VOCABULARIES, present[_INTEGERS:], strict=True)):
        ranks = np.exp(np.log(vocabulary) * random.random(rows)).astype(np.int64)  # rank k has a chance near 1 / k
        weights = (2 * uniform(ranks, salt("weight", column)) - 1) * there
        log_odds += weights * (_ID_WEIGHT + _PAIR_WEIGHT * previous)
        previous = weights
        columns.append(_hex(hash_integers(ranks, salt("name", column)), there))
    labels = random.random(rows) < 1 / (1 + np.exp(-log_odds))
    return pa.table([labels.astype(np.int8), *columns], names=CRITEO_COLUMNS)


def _hex(hashes: np.ndarray, present: np.ndarray) -> pa.Array:
    """Eight hexadecimal digits of each hash, or an empty string where it is not present."""
    digits = _HEX_PAIRS.take(hashes[present].astype("<u4").view(np.uint8))
    offsets = np.concatenate([[0], 8 * present.cumsum()]).astype(np.int32)
    return pa.StringArray.from_buffers(len(hashes), pa.py_buffer(offsets), pa.py_buffer(digits))
