import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from psfluid.data import inference
from psfluid.data.errors import DataError
from psfluid.data.inference import infer_encoding
from psfluid.data.source import FileSource

ROWS = 4000
RANDOM = np.random.default_rng(0)
CLICKS = RANDOM.integers(0, 2, ROWS)


def kinds(encoding):
    return {column.name: column.kind for column in encoding.columns}


def test_kinds_are_the_same_from_a_table_parquet_and_csv(tmp_path):
    columns = {
        "a": ("numeric", RANDOM.lognormal(2, 1.5, ROWS).astype(int)),
        "b": ("numeric", RANDOM.normal(size=ROWS)),
        "age": ("numeric", RANDOM.integers(18, 80, ROWS)),
        "c": ("categorical", RANDOM.integers(0, 500, ROWS)),
        "d": ("categorical", RANDOM.permutation(3000)[RANDOM.zipf(1.3, ROWS) % 3000]),
        "userId": ("categorical", RANDOM.lognormal(2, 1.5, ROWS).astype(int)),
        "e": ("categorical", [f"{n:04}" for n in RANDOM.geometric(0.1, ROWS)]),
        "f": ("categorical", RANDOM.choice(["New York", "Rome, GA"], ROWS)),
        "g": ("list", RANDOM.choice(["a|b", "c"], ROWS)),
        "h": ("list", RANDOM.choice(["1 22 3", "4"], ROWS)),
        "time": ("ignored", RANDOM.integers(10**9, 2 * 10**9, ROWS)),
        "Click": ("label", CLICKS),
    }
    table = pa.table({name: values for name, (_, values) in columns.items()})
    csv.write_csv(table, tmp_path / "a.csv")
    pq.write_table(table, tmp_path / "a.parquet")
    encoding = infer_encoding(table)
    assert kinds(encoding) == {name: kind for name, (kind, _) in columns.items()}
    assert infer_encoding(tmp_path / "a.csv") == infer_encoding(tmp_path / "a.parquet") == encoding
    assert str(encoding).splitlines()[2].split() == ["b", "numeric", "fractions"]
    asked = infer_encoding(table, numeric=["C"], categorical="a,g", lists="f", ignore="b", weight="age")
    changed = {"c": "numeric", "a": "categorical", "g": "categorical", "f": "list", "b": "ignored", "age": "weight"}
    assert kinds(asked) == kinds(encoding) | changed


@pytest.mark.parametrize(("centre", "spread"), [(0, 1e-4), (40.7, 0.1), (1e6, 1e4)])
def test_numbers_of_any_scale_fill_several_buckets(centre, spread):
    table = pa.table({"label": CLICKS, "x": RANDOM.normal(centre, spread, ROWS)})
    feed = infer_encoding(table).encode(table)
    assert np.unique(feed["ids"], return_counts=True)[1].max() < ROWS / 2
    assert 0.05 < feed["dense"].std() < np.abs(feed["dense"]).max() < 2


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_the_sample_is_spread_over_a_file(tmp_path, monkeypatch, name):
    monkeypatch.setattr(inference, "SAMPLE_BYTES", 20_000)
    table = pa.table({"rating": np.repeat([1, 2, 3, 4, 5], 10_000), "x": ["1"] * 40_000 + ["a"] * 10_000})
    csv.write_csv(table, tmp_path / "a.csv")
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=2000)
    encoding = infer_encoding(tmp_path / name)
    assert [column.why for column in encoding.columns] == ["regression, from 1 to 5", "text"]


@pytest.mark.parametrize(
    ("text", "arguments", "cause"),
    [
        ("a,b\n1,2\n", {}, "say which column is the label"),
        ("y,b\n1,2\n", {"ignore": "c"}, "no column 'c'; the columns are 'y', 'b'"),
        ("y,b\n1,2\n", {"ignore": "b"}, "no column is left"),
        ("y,b\n1,2\n", {"ignore": "y"}, "both label and ignored"),
        ("y,b\n1,2\n", {"task": "ranking"}, "task must be"),
        ("y,b\n1,2\n", {"format": "xml"}, "format must be"),
        ("y,b,B\n1,2,3\n", {}, "more than one column"),
        ("y,b\n", {}, "no rows"),
        ("1,2\n3,4\n", {}, "no header: name the 2 columns"),
        ("1,2\n3,4\n", {"columns": "y,a,b"}, "line 1, column 3: expected 3 cells"),
        ("y,b\n1,a\n2,a\n2,a\n", {}, "values 1, 2: write two classes as 0/1"),
        ("y,b\n1,a\n0,a\n-1,a\n", {}, "values -1, 0, 1"),
        ("y,b\nspam,a\nham,a\n", {}, "cells like 'spam'"),
        ("y;b\n1;950\n0;2.610\n", {}, "may be thousands or fractions"),
        ("y;b\n1;1,5\n0;2,25\n", {}, "may be numbers or ids"),
        ("y;b\n1;1\u202f500.5\n0;2\u202f000\n", {}, "may be numbers or ids"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_refused(tmp_path, text, arguments, cause):
    (tmp_path / "a").write_text(text, encoding="utf-8")
    with pytest.raises(ValueError, match=cause):
        infer_encoding(tmp_path / "a", **arguments)


def test_a_row_of_totals_is_a_bad_row_and_not_a_regression(tmp_path):
    (tmp_path / "a").write_text("site,click\n" + "a,1\nb,0\n" * 10 + "Total,10\n")
    with pytest.raises(DataError, match="line 22: this looks like a row of totals"):
        list(FileSource(tmp_path / "a", infer_encoding(tmp_path / "a"), 99)(0, 1, 0))


def test_real_codes_and_counts_are_told_apart_without_their_names(shared, tmp_path):
    def anonymous(rows, skip):
        rows = [row[skip:] for row in rows]
        names = ["label", *(f"x{at}" for at in range(len(rows[0]) - 1))]
        (tmp_path / "a").write_text("\n".join(map(",".join, [names, *rows])))
        return list(kinds(infer_encoding(tmp_path / "a")).values())[1:]

    avazu = (shared / "data/avazu/train.csv").read_text().splitlines()[1:]
    assert anonymous([row.split(",") for row in avazu], 1) == ["categorical"] * 22
    criteo = gzip.decompress((shared / "data/criteo/train.tsv.gz").read_bytes()).decode().splitlines()
    assert anonymous([row.split("\t") for row in criteo], 0) == ["numeric"] * 13 + ["categorical"] * 26
    ratings = infer_encoding(shared / "data/movielens/u.data", columns="a,b,rating,time")
    assert (ratings.task, *kinds(ratings).values()) == ("regression", "categorical", "categorical", "label", "ignored")


def test_real_multislot_takes_its_names_from_the_descriptor_beside_it(shared):
    path = shared / "data/multislot/part-0000.gz"
    encoding = infer_encoding(path, ignore="show")
    [feed] = FileSource(path, encoding, 999, shuffle=False)(0, 1, 0)
    rows = [line.split() for line in gzip.decompress(path.read_bytes()).decode().splitlines()]
    assert feed["label"].ravel().tolist() == [int(row[3]) for row in rows]
    assert len(feed["lists"].lod[0]) == 100 * 100 + 1
    assert len(feed["lists"].data) == sum(len(row) - 104 for row in rows)
    np.testing.assert_equal(feed["lists"].data[:2, 0], encoding.ids_of("0", rows[0][5:7]))
