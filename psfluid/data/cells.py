"""What a cell means, whatever its Arrow type: a number, an id, or a list of ids.

An id is its text, so 7, 7.0 and "7" are one id, while "007" is another.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from psfluid.kernels.text import find_items, hash_spans, nulls_are_empty, take_runs

_TRIED_CELLS = 256
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$"
THOUSANDS = r"^\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*$"
"""Text that `numbers` reads as a fraction, though in much of the world it is a whole number."""
FORMATTED = (
    r"^\s*([-+\x{2212}(]?[$€£]?\s*(\d+([,'\x{2019}\pZ]\d+)+(\.\d+)?|[1-9]\d{0,2}(\.\d{3})+(,\d+)?|[\d.,]+[eE]\+\d+)\)?"
    r"|([+\x{2212}]|-?[$€£]\s*)\d+(\.\d+)?|\d+(\.\d+)?[\s\pZ]*[%$€£]|\(\d+\))[\s\pZ]*[%$€£]?\s*$"
)
"""An integer as a spreadsheet may show it, such as 14,102,100, 1.41E+07 or $5, which as an id is another text."""
_WORDS = dict.fromkeys(["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "?"], np.nan)
_WORDS |= {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


def stacked(columns: Sequence[pa.Array]) -> pa.Array:
    """Columns of one type laid end to end, so that one call, and one release of the GIL, covers them all."""
    if isinstance(columns[0], pa.DictionaryArray):
        columns = [column.dictionary_decode() for column in columns]
    stack = pa.concat_arrays(columns)
    if types.is_map(stack.type):  # Arrow has few kernels for maps
        return stack.cast(pa.list_(pa.struct([stack.type.key_field, stack.type.item_field])))
    return stack


def is_list(kind: pa.DataType) -> bool:
    """Whether each cell of this type holds several values."""
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def numbers(cells: pa.Array) -> np.ndarray:
    """The cells as float64: NaN where missing, and infinite where a cell is no number."""
    if is_list(cells.type):
        firsts, several = _firsts(cells)
        return np.where(several, np.inf, numbers(firsts))
    if types.is_integer(cells.type) or types.is_floating(cells.type):
        return cells.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
    if types.is_temporal(cells.type) or types.is_binary(cells.type):
        cells = texts(cells)[0]
    with suppress(pa.ArrowInvalid):
        if len(cells) > _TRIED_CELLS:  # Arrow words an error for every cell that fails, not just for the first
            cells[:_TRIED_CELLS].cast(pa.float64())
        return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    # Each distinct text is looked at once.
    coded = pc.dictionary_encode(cells.cast(pa.string()).fill_null(""))
    words = pc.ascii_lower(pc.utf8_trim_whitespace(coded.dictionary))
    values = pc.if_else(pc.match_substring_regex(words, _NUMBER), words, "inf").cast(pa.float64())
    known = pc.index_in(words, pa.array(_WORDS.keys()))
    return pc.coalesce(pa.array(_WORDS.values()).take(known), values).take(coded.indices).to_numpy()


def texts(cells: pa.Array) -> tuple[pa.StringArray, np.ndarray | None]:
    """The cells as strings, and where there are any, a mask of those that cannot be ids."""
    kind, bad = cells.type, None
    if types.is_string(kind):
        return cells, None
    if is_list(kind):
        firsts, several = _firsts(cells)
        strings, bad = texts(firsts)
        return strings, several if bad is None else several | bad
    if types.is_floating(kind):  # pandas makes floats of integers with gaps
        values = cells.to_numpy(zero_copy_only=False)
        bad = np.abs(values) > 2.0 ** (np.finfo(values.dtype).nmant + 1)  # its last digits are lost
        whole = (values == np.floor(values)) & ~bad
        integers = pa.array(np.where(whole, values, 0).astype(np.int64), mask=~whole).cast(pa.string())
        return pc.coalesce(integers, pa.array(values, mask=whole | np.isnan(values)).cast(pa.string())), bad
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return cells.cast(pa.binary()).view(pa.string()), None
    strings = cells.cast(pa.string())
    return pc.replace_substring_regex(strings, r"\.0+(Z|$)", r"\1") if types.is_temporal(kind) else strings, None


def matches(cells: pa.Array, pattern: str) -> np.ndarray | None:
    """Which cells are text that fits `pattern`, if any may be. A plain integer must not fit it."""
    if cells.type not in (pa.string(), pa.large_string(), pa.string_view()):
        return None
    strings = texts(cells)[0]
    text, offsets = spans(strings)
    text = text[offsets[0] : offsets[-1]]
    if np.count_nonzero(text - ord("0") > 9) == np.count_nonzero(text == ord("-")):
        return None
    coded = pc.dictionary_encode(strings.fill_null(""))
    return pc.match_substring_regex(coded.dictionary, pattern).take(coded.indices).to_numpy(zero_copy_only=False)


def spans(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of some strings, and the offsets between them. A missing string is empty."""
    validity, offsets, text = strings.buffers()
    offsets = _frozen(offsets, np.int32)[strings.offset : strings.offset + len(strings) + 1]
    # Arrow lets a null take up bytes, though it seldom does.
    if strings.null_count and not nulls_are_empty(_frozen(validity, np.uint8), strings.offset, offsets):
        return spans(strings.fill_null(""))
    return _frozen(text, np.uint8), offsets


def pieces(text: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> pa.StringArray:
    """Ascending spans of some bytes, as strings with nothing between them."""
    edges = np.column_stack([starts, stops]).ravel().astype(np.int64)
    if (starts[1:] == stops[:-1]).all() and len(starts):
        data, offsets = text[starts[0] : stops[-1]], np.append(starts, stops[-1]) - starts[0]
    else:
        data, offsets = take_runs(text, edges, np.arange(0, len(edges), 2))
    return pa.StringArray.from_buffers(len(starts), pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data))


@dataclass(frozen=True)
class Items:
    """The items of some lists: list i has those from `offsets[i]` to `offsets[i + 1]`."""

    offsets: np.ndarray
    text: np.ndarray
    starts: np.ndarray
    stops: np.ndarray
    weights: np.ndarray
    """Not finite for an item that is bad."""

    @classmethod
    def of(cls, cells: pa.Array, separators: str, weighted: bool) -> "Items":
        """Read lists, lists of (id, weight), or text such as `a|b`, `[1, 2]` and, if `weighted`, `7:0.5 9:2`."""
        if not is_list(cells.type):
            strings, bad = texts(cells)
            text, offsets = spans(strings)
            separates = np.zeros(256, bool)
            separates[list(separators.encode())] = True
            offsets, (starts, colons, stops) = find_items(text, offsets, separates, weighted)
            weights = numbers(pieces(text, np.minimum(colons + 1, stops), stops)) if weighted else np.ones(len(starts))
            if bad is not None:
                weights = np.where(np.repeat(bad, np.diff(offsets)), np.inf, weights)
            return cls(offsets, text, starts, colons, weights)
        flat = cells.flatten()
        keys, values = flat.flatten() if types.is_struct(flat.type) else (flat, None)
        strings, bad = texts(stacked([keys]))
        text, edges = spans(strings)
        weights = np.ones(len(flat)) if values is None else numbers(values)
        offsets = np.concatenate([[0], lengths(cells)]).cumsum()
        there = edges[1:] > edges[:-1]
        offsets = np.concatenate([[0], there]).cumsum()[offsets]
        weights = weights if bad is None else np.where(bad, np.inf, weights)
        return cls(offsets, text, edges[:-1][there], edges[1:][there], weights[there])

    def ids(self, salts: np.ndarray) -> np.ndarray:
        """Each item's hash, where the lists lie column after column and each column has a salt."""
        ids = np.empty(len(self.starts), np.int64)
        rows = (len(self.offsets) - 1) // len(salts)
        for column, salt in enumerate(salts):
            part = slice(self.offsets[column * rows], self.offsets[(column + 1) * rows])
            hash_spans(self.text, self.starts[part], self.stops[part], salt, ids[part])
        return ids


def _frozen(buffer: pa.Buffer | None, dtype: type) -> np.ndarray:
    array: np.ndarray = np.frombuffer(buffer or b"", dtype, len(buffer or b"") // np.dtype(dtype).itemsize)
    array.flags.writeable = False  # one type for Numba to compile for
    return array


def lengths(lists: pa.Array) -> np.ndarray:
    """How many values each list has."""
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def _firsts(lists: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Each list's first value, and whether it has more."""
    sizes = lengths(lists)
    return lists.flatten().take(pa.array(sizes.cumsum() - sizes, mask=sizes == 0)), sizes > 1
