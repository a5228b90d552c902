"""The values that operators pass to each other, beside bare arrays."""

from dataclasses import dataclass

import numpy as np

Array = np.ndarray
"""An array on any device. NumPy's functions dispatch on their arguments, so a kernel is written once."""

LoD = tuple[np.ndarray, ...]
"""Levels of int64 offsets, outermost first. Each indexes the next, and the last the rows. Always on the host."""

_FEW_OFFSETS = 64  # up to which Python's lists are quicker than a call of NumPy


# Neither of these is ever changed. They are not frozen, since that doubles the cost of making one.
@dataclass(slots=True, eq=False)
class LoDTensor:
    """Nested sequences, their rows laid end to end without padding."""

    data: Array
    lod: LoD = ()


@dataclass(slots=True, eq=False)
class SelectedRows:
    """A matrix that is zero outside `rows`. A row that is listed twice has the sum of its values."""

    rows: np.ndarray  # int64, on the host
    values: Array
    height: int | None  # None for a hash table's
    distinct: bool = False  # whether no row is known to repeat


def offsets_of(lengths: np.ndarray | list[int]) -> np.ndarray:
    """One level of a LoD, from the lengths of its sequences."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, 0, np.int64, offsets[1:])
    return offsets


def lod_problem(lod: LoD, rows: int) -> str | None:
    """Why `lod` does not describe `rows` rows, or None if it does."""
    for depth, level in enumerate(lod):
        if level.ndim != 1 or not len(level) or level[0] != 0 or _falls(level):
            return f"level {depth} of the LoD must be offsets that start at 0 and never fall"
        below, what = (len(lod[depth + 1]) - 1, "sequences") if depth + 1 < len(lod) else (rows, "rows")
        if level[-1] != below:
            return f"level {depth} of the LoD covers {level[-1]} {what}, but there are {below}"
    return None


def _falls(offsets: np.ndarray) -> bool:
    if len(offsets) > _FEW_OFFSETS:
        return bool(np.count_nonzero(offsets[1:] < offsets[:-1]))
    listed = offsets.tolist()
    return listed != sorted(listed)
