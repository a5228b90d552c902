"""Compiled loops for MultiSlot text, in which a line is, for each slot, a count and then that many values.

A parsed row is the same sequence as int64 words. A float's word holds the bits of a float64.
"""

import numpy as np

from psfluid.kernels.jit import compiled

FINE, ENDS_EARLY, BAD_COUNT, WRONG_COUNT, BAD_VALUE, GOES_ON = range(6)

_LINE_FEED, _RETURN, _TAB, _SPACE, _PLUS, _MINUS, _POINT, _ZERO, _LOWER_E, _UPPER_E = b"\n\r\t +-.0eE"
_POWERS = 10.0 ** np.arange(309)
_TENTH, _LAST_DIGIT = map(np.uint64, divmod(2**64 - 1, 10))
_FULL_MANTISSA = 10**17


@compiled
def _is_blank(byte: int) -> bool:
    return byte in (_SPACE, _TAB, _RETURN)


@compiled
def _is_digit(byte: int) -> bool:
    return _ZERO <= byte <= _ZERO + 9


@compiled
def _skip_blanks(text: np.ndarray, at: int) -> int:
    while _is_blank(text[at]):
        at += 1
    return at


@compiled
def _sign(text: np.ndarray, at: int) -> tuple[bool, int]:
    return text[at] == _MINUS, at + (text[at] == _MINUS or text[at] == _PLUS)


@compiled
def _integer(text: np.ndarray, at: int) -> tuple[np.int64, int, bool]:
    """A signed or unsigned 64-bit number as an int64, where it ends, and whether there is one."""
    negative, at = _sign(text, at)
    value, valid = np.uint64(0), _is_digit(text[at])
    while _is_digit(text[at]):
        digit = np.uint64(text[at] - _ZERO)
        if value >= _TENTH and (value > _TENTH or digit > _LAST_DIGIT):
            valid = False
        value, at = value * np.uint64(10) + digit, at + 1
    if negative:
        return -np.int64(value), at, bool(valid and value <= np.uint64(1) << np.uint64(63))
    return np.int64(value), at, valid


@compiled
def _decimal(text: np.ndarray, at: int) -> tuple[float, int, bool]:
    """A decimal number, within a few float64 roundings, where it ends, and whether there is one."""
    negative, at = _sign(text, at)
    mantissa = exponent = 0
    valid = fraction = False
    while _is_digit(text[at]) or (text[at] == _POINT and not fraction):
        if text[at] == _POINT:
            fraction = True
        elif mantissa < _FULL_MANTISSA:
            mantissa, exponent, valid = mantissa * 10 + (text[at] - _ZERO), exponent - fraction, True
        else:
            exponent += not fraction
        at += 1
    if text[at] == _LOWER_E or text[at] == _UPPER_E:
        power, at, whole = _integer(text, at + 1)
        exponent, valid = exponent + max(-999, min(999, int(power))), valid and whole
    value, last = float(mantissa), len(_POWERS) - 1
    while exponent:
        step = max(-last, min(last, exponent))
        value, exponent = value * _POWERS[step] if step > 0 else value / _POWERS[-step], exponent - step
    return -value if negative else value, at, valid


@compiled
def parse(
    text: np.ndarray, rules: np.ndarray, limits: np.ndarray, words: np.ndarray, starts: np.ndarray
) -> tuple[int, int, int, int]:
    """Fill `words`, and `starts` with where each row begins and the last ends. `text` ends in a line feed.

    Slot i has `rules[i]`: whether it holds floats, the size of an element, and whether it is exactly one element.
    Its values must lie within `limits[i]`. Returns the number of rows, or at a fault also its kind, slot and offset.
    """
    floats = words.view(np.float64)
    at = rows = used = starts[0] = 0
    while at < len(text):
        at = _skip_blanks(text, at)
        if text[at] != _LINE_FEED:
            for slot in range(len(rules)):
                is_float, size, single = rules[slot, 0], rules[slot, 1], rules[slot, 2]
                count = index = 0
                while index <= count:
                    if text[at] == _LINE_FEED:
                        return rows, ENDS_EARLY, slot, at
                    if index and is_float:
                        value, end, valid = _decimal(text, at)
                        floats[used] = value
                    else:
                        words[used], end, valid = _integer(text, at)
                        value = float(words[used])
                    valid = valid and (_is_blank(text[end]) or text[end] == _LINE_FEED)
                    if index == 0:
                        count = words[used]
                        if not valid or count < 0:
                            return rows, BAD_COUNT, slot, at
                        if count != size and (single or count % size):
                            return rows, WRONG_COUNT, slot, at
                    elif not (valid and limits[slot, 0] <= value <= limits[slot, 1]):
                        return rows, BAD_VALUE, slot, at
                    at, used, index = _skip_blanks(text, end), used + 1, index + 1
            if text[at] != _LINE_FEED:
                return rows, GOES_ON, len(rules) - 1, at
            rows += 1
            starts[rows] = used
        at += 1
    return rows, FINE, 0, 0


@compiled
def by_slot(words: np.ndarray, starts: np.ndarray, slots: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values of the rows that begin at `starts`, slot after slot; where each slot begins; the rows' offsets."""
    offsets = np.zeros((slots, len(starts) + 1), np.int64)
    for row, at in enumerate(starts):
        for slot in range(slots):
            offsets[slot, row + 1] = offsets[slot, row] + words[at]
            at += words[at] + 1
    bounds = np.zeros(slots + 1, np.int64)
    bounds[1:] = np.cumsum(offsets[:, -1])
    values = np.empty(bounds[-1], np.int64)
    for row, at in enumerate(starts):
        for slot in range(slots):
            to = bounds[slot] + offsets[slot, row]
            for index in range(words[at]):
                values[to + index] = words[at + 1 + index]
            at += words[at] + 1
    return values, bounds, offsets
