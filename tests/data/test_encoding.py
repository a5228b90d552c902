import json
import pickle
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from psfluid.data.encoding import Column, Encoding
from psfluid.data.errors import DataError
from psfluid.data.feeds import join, take
from psfluid.data.inference import infer_encoding
from psfluid.data.source import FileSource, stream
from psfluid.ir.tensors import LoDTensor

TABLE = pa.table(
    {
        "click": [1, 0, 1, 0],
        "w": [1.0, 0.5, 2.0, 0.0],
        "price": [0.1, None, -3.5, 1e6],
        "user": [7, None, -1, 10**15],
        "big": pa.array([2**64 - 1, 2**64 - 2, 1, 1], pa.uint64()),
        "zip": ["007", "7", None, "7a"],
        "new": [True, False, None, True],
        "genres": [["Film Noir", "Drama"], [], None, ["Film Noir"]],
        "seen": [[1, 2], [3], [4, None, 4], []],
    }
)
CSV = """seen,Genres,NEW,zip,big,user,price,w,click
"[1, 2]",Film Noir|Drama,True,007,18446744073709551615,7.0,0.1,1,true
3,,FALSE,7,18446744073709551614,,NA,.5,false
4 4,,,,1,-1.0,-3.50,2,true
[],"['Film Noir']",true,7a,1,1000000000000000,1e6,0,false
"""
ENCODING = infer_encoding(TABLE, weight="w", categorical="big,new")


def plain(feed):
    return {name: (value.data, value.lod) if isinstance(value, LoDTensor) else value for name, value in feed.items()}


def same(one, other):
    np.testing.assert_equal(plain(one), plain(other))


def sequences(tensor):
    return [part.ravel().tolist() for part in np.split(tensor.data, tensor.lod[0][1:-1])]


def ids(kind, values):
    return Encoding((Column("x", kind),)).ids_of("x", values).tolist()


def test_the_feeds_are_as_declared():
    feed = ENCODING.encode(TABLE)
    assert list(feed) == list(ENCODING.feeds) == ["ids", "dense", "lists", "label", "weight"]
    for name, type in ENCODING.feeds.items():
        array = feed[name].data if type.lod_level else feed[name]
        assert (array.shape[1:], array.dtype) == (type.shape[1:], type.dtype)
    (noir, drama), seen = ENCODING.ids_of("genres", ["Film Noir", "Drama"]), ENCODING.ids_of("seen", [1, 2, 3, 4])
    assert sequences(feed["lists"]) == [[noir, drama], [*seen[:2]], [], [seen[2]], [], [seen[3]] * 2, [noir], []]
    assert feed["ids"][0, 1] == ENCODING.ids_of("USER", ["7"])[0]
    assert feed["weight"].ravel().tolist() == [1, 0.5, 2, 0]


def test_a_row_encodes_the_same_in_any_format_order_and_batch(tmp_path):
    clean = ENCODING.encode(TABLE)
    (tmp_path / "a.csv").write_text(CSV)
    pq.write_table(TABLE, tmp_path / "a.parquet", row_group_size=3)
    for name in ("a.csv", "a.parquet"):
        same(join(list(stream(tmp_path / name, ENCODING, 3))), clean)
    same(ENCODING.encode(TABLE.select(TABLE.column_names[::-1])), clean)
    same(ENCODING.encode(pa.concat_tables([TABLE[:1], TABLE[1:]])), clean)
    same(join([ENCODING.encode(TABLE.to_batches()[0].slice(row, 1)) for row in range(4)]), clean)
    same(ENCODING.encode(TABLE.take([3, 0])), take(clean, np.array([3, 0])))
    same(ENCODING.encode(TABLE.take(np.arange(40_000) % 4)), take(clean, np.arange(40_000) % 4))
    same(ENCODING.encode(TABLE[:0]), take(clean, np.arange(0)))
    del clean["label"], clean["weight"]
    same(ENCODING.encode(TABLE.drop(["click", "w"])), clean)
    same(
        ENCODING.encode({name: [row] for name, row in TABLE.drop("click").to_pylist()[2].items()}),
        take(clean, np.array([2])),
    )


def test_a_data_frame_encodes_like_its_table():
    pytest.importorskip("pandas")
    frame = TABLE.to_pandas().astype({"zip": "category", "price": "float32"})
    assert frame["user"].dtype == np.float64
    same(ENCODING.encode(frame), ENCODING.encode(TABLE))
    assert infer_encoding(frame, weight="w", categorical="big,new") == ENCODING


def test_different_cells_get_different_ids():
    cells = ["7", "07", "7.5", "70", "7.0a", "v7.0", "v7", "-7", "", "a" * 8, "a" * 9, "a" * 16, "a\0", "a", "A", "."]
    assert len(set(ids("categorical", cells))) == len(cells)
    assert ids("categorical", [datetime(2024, 5, 1, 12)]) == ids("categorical", ["2024-05-01 12:00:00"])
    hidden = pa.StringArray.from_buffers(2, pa.py_buffer(np.int32([0, 1, 2])), pa.py_buffer(b"ab"), pa.py_buffer(b"\2"))
    assert ids("categorical", hidden) == ids("categorical", [None, "b"])


def test_buckets_are_half_octaves():
    _, firsts = np.unique(ids("numeric", list(range(24))), return_index=True)
    assert sorted(firsts) == [0, 1, 2, 3, 5, 7, 11, 15, 23]
    assert len(set(ids("numeric", [None, 0, 5, -5]))) == 4


def test_ids_are_those_that_saved_models_have():
    saved = [-8541067277381341119, -1504371378994197923, 6404733997725812469]
    assert ids("categorical", ["68fd1e64", None]) + ids("numeric", [5]) == saved


@pytest.mark.parametrize(
    ("column", "values", "cause"),
    [
        ("user", [1.0, 1e18, 1, 1], "row 2: user must be one id"),
        ("price", ["1", "2", "x", "y"], "row 3: price must be a number or empty, not 'x'"),
        ("price", [{"a": 1}] * 4, "price holds struct"),
        ("w", [1, 1, 1, -1], "row 4: the weight must be"),
        ("click", [None, 1, 1, 1], "row 1: the label must be"),
    ],
)
def test_a_bad_cell_is_refused(column, values, cause):
    with pytest.raises(DataError, match=cause):
        ENCODING.encode(TABLE.drop(column).append_column(column, pa.array(values)))


def test_json_and_pickle_round_trip():
    for copy in (Encoding.from_json(ENCODING.to_json()), pickle.loads(pickle.dumps(ENCODING))):
        assert (copy, str(copy)) == (ENCODING, str(ENCODING))
        same(copy.encode(TABLE), ENCODING.encode(TABLE))
    saved = json.loads(ENCODING.to_json())
    with pytest.raises(ValueError, match="version 99"):
        Encoding.from_json(json.dumps(saved | {"version": 99}))
    del saved["columns"][0]["unit"]
    with pytest.raises(ValueError, match="missing or unknown fields: unit"):
        Encoding.from_json(json.dumps(saved))


def test_libsvm_values_are_weights(tmp_path):
    (tmp_path / "a").write_text("# made by hand\n+1 1:0.5 7:2\r\n-1 qid:3\t3:1e-2 # note\n1\n")
    encoding = infer_encoding(tmp_path / "a")
    [feed] = FileSource(tmp_path / "a", encoding, 9, shuffle=False)(0, 1, 0)
    one, seven, three = encoding.ids_of("features", [1, 7, 3])
    assert sequences(feed["lists"]) == [[one, seven], [three], []]
    assert sequences(feed["list_weights"]) == [[0.5, 2], [np.float32(0.01)], []]
    assert feed.pop("label").ravel().tolist() == [1, 0, 1]
    maps = pa.array([[(1, 0.5), (7, 2)], [(3, 0.01)], []], pa.map_(pa.int64(), pa.float64()))
    same(encoding.encode({"features": maps}), feed)
    assert infer_encoding({"label": [1, 0, 1], "features": maps}).feeds == encoding.feeds
    (tmp_path / "b").write_text("1:0.5 7:2\n3:.01\n")
    same(*stream(tmp_path / "b", encoding.features, 9), take(feed, np.arange(2)))
    for pair in ("2:x", "2:", "2"):
        (tmp_path / "c").write_text(f"1 1:1\n1 1:1\n0 1:1 {pair}\n")
        with pytest.raises(DataError, match="line 3, column 2: features must be"):
            list(stream(tmp_path / "c", encoding, 9))


def test_multislot_encodes_like_a_table(tmp_path):
    text = "1 1 2 11 18446744073709551615 2 0.5 1.5\n1 0 0 2 0.25 2\n"
    (tmp_path / "a").write_text(text)
    encoding = infer_encoding(tmp_path / "a", columns="click,words,v")
    words = pa.array([[11, 2**64 - 1], []], pa.list_(pa.uint64()))
    table = pa.table({"click": [1, 0], "words": words, "v[0]": [0.5, 0.25], "v[1]": [1.5, 2]})
    same(*stream(tmp_path / "a", encoding, 9), encoding.encode(table))
    (tmp_path / "bare").write_text("".join(line[4:] for line in text.splitlines(keepends=True)))
    same(*stream(tmp_path / "bare", encoding.features, 9), encoding.features.encode(table))
    (tmp_path / "a").write_text(text * 3 + "1 1 1 x 2 0 0\n" + text + "2 1 0 0 2 0 0\n")
    with pytest.raises(DataError, match="line 7: the slot 'words'"):
        list(stream(tmp_path / "a", encoding, 9))
    source = FileSource(tmp_path / "a", encoding, 9, shuffle=False, skip_bad_rows=True)
    assert source.skipped == 2
    same(*source(0, 1, 0), encoding.encode(pa.concat_tables([table] * 4)))
