"""Dicts and DataFrames encode as Arrow tables do, whether they have few rows or many."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from psfluid.data.encoding import Column, Encoding
from psfluid.data.errors import DataError

ENCODING = Encoding((Column("n", "numeric"), Column("c", "categorical")))


@pytest.mark.parametrize("repeats", [1, 20])
@pytest.mark.parametrize("form", [dict, pd.DataFrame])
@pytest.mark.parametrize(
    ("cells", "texts"),
    [
        ([2**64 - 1], ["18446744073709551615"]),
        ([2**60 + 1], ["1152921504606846977"]),
        ([7, "a", None], ["7", "a", None]),
        (["a", np.nan], ["a", None]),
        ([7.0, np.nan], ["7", None]),
        (np.float32([0.1]), ["0.1"]),
    ],
)
@pytest.mark.parametrize("other", [1.5, object()], ids=["plain", "unreadable"])
def test_cells_mean_their_text(form, repeats, cells, texts, other):
    rows = len(cells) * repeats
    cells = cells * repeats if isinstance(cells, list) else np.tile(cells, repeats)
    found = ENCODING.encode(form({"other": [other] * rows, "C": cells, "n": [2.5] * rows}))
    wanted = ENCODING.encode(pa.table({"n": ["2.5"] * rows, "c": texts * repeats}))
    np.testing.assert_equal(found, wanted)


@pytest.mark.parametrize(
    "cells",
    [
        pd.Categorical(["x", None]),
        pd.array([7, None], "Int64"),
        pd.array([True, None], "boolean"),
        pd.array(["x", None], "string[python]"),
        pd.to_datetime(["2020-01-01", None]).tz_localize("UTC"),
    ],
)
def test_a_frames_own_types_are_read_as_arrow_reads_them(cells):
    frame = pd.DataFrame({"n": [1.5, 2], "c": cells})[::-1]
    np.testing.assert_equal(ENCODING.encode(frame), ENCODING.encode(pa.table(frame)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"n": [1], "c": "a"}, "c must be a list with a cell for each row"),
        ({"n": [1, 2], "c": ["a", 0.5]}, "the cells of c are not of one type"),
        ({"n": [1, 2], "c": ["a"]}, "differ in length"),
        ({"m": [1] * 20, "c": ["a"] * 20}, "there is no column 'n'; the columns are 'm', 'c'"),
    ],
)
def test_a_fault_is_named(data, message):
    with pytest.raises(DataError, match=message):
        ENCODING.encode(data)
