"""Compiled loops that turn text into features: finding lines, hashing cells, bucketing numbers.

Saved models are keyed by these hashes, so changing one needs a new version of the feature encoding.
"""

import math

import numba
import numpy as np

_LINE_FEED, _RETURN, _SPACE = b"\n\r "
_MISSING_BUCKET = 1 << 62
_MANTISSA_BITS = 52
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@numba.njit(cache=True, nogil=True)
def _absorb(state: np.uint64, word: np.uint64) -> np.uint64:
    """Fold a word into a hash by one step of SplitMix64; under one state, no two words collide."""
    z = (state ^ word) + _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@numba.njit(cache=True, nogil=True)
def hash_integers(values: np.ndarray, salt: np.uint64) -> np.ndarray:
    """Hash each of a vector of integers to a uint64."""
    hashes = np.empty(len(values), np.uint64)
    for i in range(len(values)):
        hashes[i] = _absorb(salt, np.uint64(values[i]))
    return hashes


@numba.njit(cache=True, nogil=True)
def find_rows(text: np.ndarray, longest: int, starts: np.ndarray, lines: np.ndarray) -> tuple[int, int, int]:
    """Note the offset and the index of each line that is not blank, up to the first that is too long or has no end.

    Returns how many rows, lines and bytes that makes.
    """
    rows = line = start = 0
    for end in range(len(text)):
        if text[end] == _LINE_FEED:
            if end - start > longest:
                break
            at = start
            while text[at] == _SPACE or text[at] == _RETURN:
                at += 1
            if at < end:
                starts[rows], lines[rows] = start, line
                rows += 1
            line += 1
            start = end + 1
    return rows, line, start


@numba.njit(cache=True, nogil=True)
def hash_cells(text: np.ndarray, offsets: np.ndarray, salts: np.ndarray, ids: np.ndarray) -> None:
    """Fill `ids[row, column]` from an Arrow string array that holds column after column; outer spaces do not count."""
    rows, columns = ids.shape
    one, eight = np.uint64(1), np.uint64(8)  # unsigned indices spare the test for negative ones
    for column in range(columns):
        for row in range(rows):
            cell = np.uint64(column * rows + row)
            start, stop = np.uint64(offsets[cell]), np.uint64(offsets[cell + one])
            while start < stop and text[start] == _SPACE:
                start += one
            while start < stop and text[stop - one] == _SPACE:
                stop -= one
            state = salts[column] + (stop - start) * _GOLDEN
            while stop - start > eight:
                state = _absorb(state, _word(text, start, eight))
                start += eight
            last = _word(text, start, eight) if stop - start == eight else _word(text, start, stop - start)
            ids[row, column] = _absorb(state, last)


@numba.njit(cache=True, nogil=True, inline="always")
def _word(text: np.ndarray, start: np.uint64, size: np.uint64) -> np.uint64:
    """Read up to eight bytes as a little-endian word; a constant size compiles to one load."""
    word = np.uint64(0)
    for i in range(size):
        word |= np.uint64(text[start + np.uint64(i)]) << np.uint64(8 * i)
    return word


@numba.njit(cache=True, nogil=True)
def encode_numbers(
    values: np.ndarray, salts: np.ndarray, per_octave: int, scale: float, ids: np.ndarray, dense: np.ndarray
) -> None:
    """Fill `ids[row, column]` and `dense[row, column]` from `values[column, row]`, where NaN means missing."""
    rows, columns = ids.shape
    for row in range(rows):
        for column in range(columns):
            value = values[column, row]
            bucket, logarithm = _MISSING_BUCKET, 0.0
            if not math.isnan(value):
                sign, size = -1 if value < 0 else 1, 1.0 + abs(value)
                # Buckets come from the float's bits, since a logarithm may round differently on another machine.
                bits = int(np.float64(size).view(np.int64))
                octave, fraction = (bits >> _MANTISSA_BITS) - 1023, bits & ((1 << _MANTISSA_BITS) - 1)
                bucket = sign * (octave * per_octave + (fraction * per_octave >> _MANTISSA_BITS))
                logarithm = sign * math.log(size)
            ids[row, column] = _absorb(salts[column], np.uint64(bucket))
            dense[row, column] = logarithm * scale
