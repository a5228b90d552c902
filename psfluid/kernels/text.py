"""Compiled loops that turn text into features: finding rows and list items, hashing cells, bucketing numbers.

Saved models are keyed by these hashes, so changing one needs a new version of the feature encoding.
"""

import math

import numpy as np

from psfluid.kernels.jit import compiled, mix

_LINE_FEED, _RETURN, _TAB, _SPACE, _QUOTE, _APOSTROPHE, _POINT, _MINUS, _ZERO, _COLON = b"\n\r\t \"'.-0:"
_OPEN, _CLOSE = b"[]"
_TRUE, _FALSE = (np.uint64(int.from_bytes(word, "little")) for word in (b"true", b"false"))
_LOWER_CASE = np.uint64(0x2020202020)
_MISSING_BUCKET = 1 << 62
_MANTISSA_BITS = 52
_LARGEST = float(np.finfo(np.float32).max)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ONE, _EIGHT = np.uint64(1), np.uint64(8)  # unsigned indices spare the test for negative ones


@compiled
def _absorb(state: np.uint64, word: np.uint64) -> np.uint64:
    """Fold a word into a hash by one step of SplitMix64; under one state, no two words collide."""
    return mix((state ^ word) + _GOLDEN)


@compiled
def hash_integers(values: np.ndarray, salt: np.uint64) -> np.ndarray:
    """Hash each of a vector of integers to a uint64."""
    hashes = np.empty(len(values), np.uint64)
    for i in range(len(values)):
        hashes[i] = _absorb(salt, np.uint64(values[i]))
    return hashes


@compiled
def find_rows(text: np.ndarray, delimiter: int, filler: int, last: bool, found: np.ndarray) -> tuple[int, int, int]:
    """Note in `found` the start, the end and the line index of each row that holds more than spaces and `filler`.

    If `filler` is negative, every line is a row. A row ends in LF, CRLF or CR. With a `delimiter`, a cell that is
    properly quoted may hold line ends.
    Unless this is the `last` of the text, a row that may go on is left. Returns the rows, lines and bytes passed.
    """
    size = len(text)
    rows = lines = inner = start = at = 0
    while True:
        at = _next_mark(text, at)
        if at >= size or (at == size - 1 and text[at] != _LINE_FEED and not last):
            return rows, lines, start
        if text[at] == _QUOTE:
            if delimiter and (at == start or text[at - 1] == delimiter):
                close, breaks = _closing_quote(text, at + 1)
                if close >= size - 1 and not last:
                    return rows, lines, start
                if close < size - 1 and text[close + 1] in (delimiter, _LINE_FEED, _RETURN):
                    at, inner = close, inner + breaks
            at += 1
            continue
        first = start
        while first < at and text[first] in (_SPACE, filler):
            first += 1
        blank = first == at and filler >= 0
        at += 2 if text[at] == _RETURN and at + 1 < size and text[at + 1] == _LINE_FEED else 1
        if not blank:
            found[rows, 0], found[rows, 1], found[rows, 2] = start, at, lines
            rows += 1
        lines, inner, start = lines + inner + 1, 0, at


@compiled
def _next_mark(text: np.ndarray, start: int) -> int:
    """Where the next line end or quote is. Whole runs of 32 bytes are tested without a branch, which vectorizes."""
    at, size, run = np.uint64(start), np.uint64(len(text)), np.uint64(32)
    while at + run <= size:
        marks = np.uint8(0)
        for i in range(run):
            marks |= np.uint8(_is_mark(text[at + np.uint64(i)]))
        if marks:
            break
        at += run
    while at < size and not _is_mark(text[at]):
        at += _ONE
    return int(np.int64(at))


@compiled
def _is_mark(byte: int) -> bool:
    return (byte == _LINE_FEED) | (byte == _RETURN) | (byte == _QUOTE)


@compiled
def _closing_quote(text: np.ndarray, at: int) -> tuple[int, int]:
    """Where a quoted cell closes, and the line feeds in it. One that runs on for 64 KiB is taken for a stray quote."""
    start, breaks = at, 0
    while at < len(text):
        if at - start > 1 << 16:
            return start - 1, 0
        if text[at] == _QUOTE:
            if at + 1 == len(text) or text[at + 1] != _QUOTE:
                break
            at += 1
        breaks += text[at] == _LINE_FEED
        at += 1
    return at, breaks


@compiled
def hash_spans(text: np.ndarray, starts: np.ndarray, stops: np.ndarray, salt: np.uint64, ids: np.ndarray) -> None:
    """Fill `ids` with each span's hash, less outer spaces, an integer's ".0" and the case of true and false."""
    for i in range(len(ids)):
        start, stop = np.uint64(starts[i]), np.uint64(stops[i])
        while start < stop and text[start] == _SPACE:
            start += _ONE
        while start < stop and text[stop - _ONE] == _SPACE:
            stop -= _ONE
        point = stop
        while point > start and text[point - _ONE] == _ZERO:
            point -= _ONE
        if start + _ONE < point < stop and text[point - _ONE] == _POINT:
            digit = start + np.uint64(text[start] == _MINUS)
            while _ZERO <= text[digit] <= _ZERO + 9:
                digit += _ONE
            if digit + _ONE == point:
                stop = digit
        state = salt + (stop - start) * _GOLDEN
        while stop - start >= _EIGHT:
            word = np.uint64(0)
            for byte in range(8):  # compiles to one load
                word |= np.uint64(text[start + np.uint64(byte)]) << np.uint64(8 * byte)
            state, start = _absorb(state, word), start + _EIGHT
        word = np.uint64(0)
        while stop > start:
            stop -= _ONE
            word = word << _EIGHT | np.uint64(text[stop])
        if word | _LOWER_CASE >> _EIGHT == _TRUE:
            word = _TRUE
        elif word | _LOWER_CASE == _FALSE:
            word = _FALSE
        ids[i] = _absorb(state, word)


@compiled
def hash_cells(text: np.ndarray, offsets: np.ndarray, salts: np.ndarray, fields: np.ndarray, ids: np.ndarray) -> None:
    """Fill some `fields` of `ids[row, field]` from strings that lie column after column."""
    rows = len(ids)
    for first in range(0, rows, 256):  # so that the rows being filled stay in the cache
        last = min(rows, first + 256)
        for column, field in enumerate(fields):
            spans = offsets[column * rows + first :]
            hash_spans(text, spans, spans[1:], salts[field], ids[first:last, field])


@compiled
def find_items(
    text: np.ndarray, offsets: np.ndarray, separates: np.ndarray, weighted: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The offsets of each cell's items, and each item's start, colon (or end) and end, less brackets and quotes."""
    spans = np.empty((3, (offsets[-1] - offsets[0] + len(offsets)) // 2 + 1), np.int32)
    bounds, count = np.zeros(len(offsets), np.int64), 0
    wrappers = (_SPACE, _TAB, _QUOTE, _APOSTROPHE, _OPEN, _CLOSE)
    for cell in range(len(offsets) - 1):
        at, end = int(offsets[cell]), int(offsets[cell + 1])
        while at < end:
            start = at
            while at < end and not separates[text[at]]:
                at += 1
            stop, at = at, at + 1
            while start < stop and text[start] in wrappers:
                start += 1
            while start < stop and text[stop - 1] in wrappers:
                stop -= 1
            colon = stop - 1
            while weighted and colon >= start and text[colon] != _COLON:
                colon -= 1
            if start < stop:
                spans[0, count], spans[1, count] = start, colon if weighted and colon > start else stop
                spans[2, count] = stop
                count += 1
        bounds[cell + 1] = count
    return bounds, spans[:, :count].copy()


@compiled
def encode_numbers(
    values: np.ndarray, salts: np.ndarray, scales: np.ndarray, fields: np.ndarray, ids: np.ndarray, dense: np.ndarray
) -> bool:
    """Fill some `fields` of `ids` and `dense` from `values[column, row]`, where NaN means missing.

    `scales[field]` is an origin and the inverse of a unit. `dense` gets sign(x) * (1 + |x|), whose logarithm NumPy
    takes faster. Returns whether every value fits a float32.
    """
    fit = True
    for row in range(len(ids)):
        for column, field in enumerate(fields):
            value: float = np.float64(np.float32(values[column, row]))  # or float32 columns would differ from text
            fit &= not math.isinf(value)
            there = math.isfinite(value)
            value = (value - scales[field, 0]) * scales[field, 1] if there else 0.0
            size = min(1.0 + abs(value), _LARGEST)
            # Two buckets for each doubling, from the float's bits: a logarithm may round otherwise elsewhere.
            bucket = (int(np.float64(size).view(np.int64)) >> _MANTISSA_BITS - 1) - 2 * 1023
            bucket = (-bucket if value < 0 else bucket) if there else _MISSING_BUCKET
            ids[row, field] = _absorb(salts[field], np.uint64(bucket))
            dense[row, field] = math.copysign(size, value)
    return fit


@compiled
def nulls_are_empty(validity: np.ndarray, first: int, offsets: np.ndarray) -> bool:
    """Whether no string takes up bytes if its bit, counted from `first`, is clear."""
    hidden = 0
    for i in range(np.uint64(len(offsets) - 1)):
        bit = np.uint64(first) + np.uint64(i)
        valid = np.int64(validity[bit >> np.uint64(3)] >> (bit & np.uint64(7))) & 1
        hidden |= (offsets[np.uint64(i) + _ONE] - offsets[i]) & (valid - 1)
    return hidden == 0


@compiled
def take_runs(values: np.ndarray, offsets: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The chosen runs of a vector laid end to end, and their offsets."""
    bounds = np.zeros(len(order) + 1, np.int64)
    for i, run in enumerate(order):
        bounds[i + 1] = bounds[i] + offsets[run + 1] - offsets[run]
    taken = np.empty(bounds[-1], values.dtype)
    for i, run in enumerate(order):
        for j in range(bounds[i + 1] - bounds[i]):
            taken[bounds[i] + j] = values[offsets[run] + j]
    return taken, bounds
