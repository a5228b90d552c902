import gzip
import pickle
import re
import zlib

import numpy as np
import pytest

from psfluid.data.criteo import COLUMNS, CriteoReader
from psfluid.data.encoding import Encoding
from psfluid.data.errors import DataError
from psfluid.data.generate import generate_click_log
from psfluid.data.source import FileSource, stream

READER = CriteoReader()


def by_stream(path):
    return list(stream(path, READER, 10**6))


def by_splits(path):
    return list(FileSource(path, READER, 10**6, shuffle=False)(0, 1, 0))


def by_three_trainers(path):
    source = FileSource(path, READER, 512)
    return [list(source(rank, 3, 1)) for rank in range(3)]


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    """Enough text for more than one block."""
    path = tmp_path_factory.mktemp("criteo") / "log.tsv"
    generate_click_log(path, 12_000)
    return path.read_bytes()


@pytest.fixture
def small(log):
    return b"".join(log.splitlines(keepends=True)[:40])


@pytest.fixture
def save(tmp_path):
    def save(text, name="log.tsv"):
        (tmp_path / name).write_bytes(text)
        return tmp_path / name

    return save


def each_cell(text, change):
    rows = (line.split(b"\t") for line in text.splitlines())
    return b"".join(b"\t".join(change(at, cell) for at, cell in enumerate(row)) + b"\n" for row in rows)


def refusal(read, path):
    with pytest.raises(DataError) as caught:
        read(path)
    return caught.value


SAME = {
    "bom": lambda text: b"\xef\xbb\xbf" + text,
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "no final newline": lambda text: text[:-1],
    "blank lines": lambda text: b"\n" + text.replace(b"\n1", b"\n\n  \r\n1") + b"\n ",
    "pandas floats": lambda text: each_cell(text, lambda at, cell: cell + b".0" if cell and at < 14 else cell),
    "quoted": lambda text: each_cell(text, lambda at, cell: b'"' + cell + b'"'),
    "padded": lambda text: each_cell(text, lambda at, cell: b" " + cell + b" " if cell else cell),
    "gzip by any name": lambda text: gzip.compress(text, 1),
    "gzip members": lambda text: gzip.compress(text[:999], 1) + gzip.compress(text[999:], 1),
    "gzip, bom and no final newline": lambda text: gzip.compress(b"\xef\xbb\xbf" + text[:-1], 1),
}


@pytest.mark.parametrize("form", SAME)
def test_files_as_people_save_them_give_the_clean_result(log, save, form):
    [clean] = by_stream(save(log))
    path = save(SAME[form](log))
    for [feed] in (by_stream(path), by_splits(path)):
        np.testing.assert_equal(feed, clean)


REFUSED = {
    "header row": lambda text: "\t".join(COLUMNS).encode() + b"\n" + text,
    "commas": lambda text: text.replace(b"\t", b","),
    "semicolons": lambda text: text.replace(b"\t", b";"),
    "is UTF-16": lambda text: text.decode().encode("utf-16"),
    "or UTF-16": lambda text: text.decode().encode("utf-16-le"),
    "CR alone": lambda text: text.replace(b"\n", b"\r"),
    "CR alone; use": lambda text: text.replace(b"\n", b"\r") * 100,
    "extra tab": lambda text: text.replace(b"\n", b"\t\n"),
    "empty": lambda text: b"",
    "is empty": lambda text: gzip.compress(b"\n \n"),
    "zip archive": lambda text: b"PK\x03\x04" + text,
    "longer than": lambda text: b"0" * 5_000_000,
    "found 39": lambda text: re.sub(rb"\t\w*\n", b"\n", text, count=1),
}


@pytest.mark.parametrize("read", [by_stream, by_splits])
@pytest.mark.parametrize("cause", REFUSED)
def test_other_forms_are_refused_by_cause(small, save, read, cause):
    error = refusal(read, save(REFUSED[cause](small)))
    assert cause in error.problem
    assert error.line == 1


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        (1, b"2", "label must be 0 or 1"),
        (1, b"", "label must be 0 or 1"),
        (2, b"1.5", "I1 must be an integer"),
        (7, b"NaN", "I6 must be an integer"),
        (7, b"inf", "I6 must be an integer"),
        (14, b"x", "I13 must be an integer"),
        (15, b"caf\xe9", "C1 must be UTF-8"),
        (20, b'"open', "C6 must be"),
        (40, b'"open', "C26 must be"),
        (22, b"a\0b", "NUL"),
        (41, b"more", "expected 40 tab-separated cells, found 41"),
    ],
)
def test_a_bad_cell_is_named(small, save, column, cell, cause):
    for line in (1, 17, 40):
        rows = [row.split(b"\t") for row in small.splitlines()]
        rows[line - 1][column - 1 : column] = [cell]
        path = save(b"\n".join(b"\t".join(row) for row in rows))
        error = refusal(by_stream, path)
        assert str(error).startswith(f"{path}, line {line}, column {column}: ")
        assert cause in error.problem


@pytest.mark.parametrize("read", [by_stream, by_three_trainers])
@pytest.mark.parametrize("pack", [bytes, lambda text: gzip.compress(text, 1)])
@pytest.mark.parametrize(("bad", "column"), [(b"1\t2\t3", 4), (b"7" * 70_000, 1)], ids=["short", "long"])
def test_the_line_number_is_true_in_any_split(log, save, read, pack, bad, column):
    lines = log.replace(b"\n1", b"\n\n1").split(b"\n")
    lines[14_000] = bad
    error = refusal(read, save(pack(b"\n".join(lines))))
    assert (error.line, error.column) == (14_001, column)
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, ValueError)
    assert (str(copy), copy.line) == (str(error), error.line)


@pytest.mark.parametrize("read", [by_stream, by_splits])
@pytest.mark.parametrize("kept", [5, 3000, -3000, -4])
def test_a_truncated_gzip_is_refused_where_it_stops(log, save, read, kept):
    packed = gzip.compress(log, 1)[:kept]
    lines = zlib.decompressobj(wbits=31).decompress(packed).split(b"\n")
    error = refusal(read, save(packed))
    assert "truncated" in error.problem
    assert (error.line, error.column) == (len(lines), lines[-1].count(b"\t") + 1)


@pytest.mark.parametrize("read", [by_stream, by_three_trainers])
def test_a_byte_order_mark_inside_a_file_is_refused(small, save, read):
    error = refusal(read, save(small + b"\xef\xbb\xbf" + small))
    assert (error.line, error.column) == (41, 1)


def test_a_wrong_gzip_checksum_is_refused(small, save):
    packed = bytearray(gzip.compress(small))
    packed[-6] ^= 1
    assert "damaged" in refusal(by_splits, save(packed)).problem


@pytest.mark.parametrize("read", [by_stream, by_splits])
def test_a_missing_file_and_a_folder_are_refused(tmp_path, read):
    assert str(refusal(read, tmp_path / "none")) == f"{tmp_path / 'none'}: No such file or directory"
    assert "folder" in refusal(read, tmp_path).problem


def test_a_file_that_changes_after_the_scan_is_refused(small, save):
    source = FileSource(save(small), READER, 8)
    assert "changed" in refusal(lambda _: list(source(0, 1, 0)), save(small[:-300])).problem


def test_a_file_without_labels_gives_the_same_features(small, save):
    labelled, bare = save(small), save(re.sub(rb"(?m)^[01]\t", b"", small), "bare.tsv")
    [clean] = by_stream(labelled)
    del clean["label"]
    np.testing.assert_equal(by_stream(bare), [clean])
    np.testing.assert_equal(by_splits(bare), [clean])
    assert "only one of" in refusal(by_splits, [labelled, bare]).problem
    error = refusal(lambda path: FileSource(path, CriteoReader(require_label=True), 8), bare)
    assert "no label column" in error.problem


def test_an_encoding_of_other_columns_is_refused():
    with pytest.raises(ValueError, match="other columns"):
        CriteoReader(Encoding(integers=("age",)))


def test_real_criteo_agrees_with_plain_python(shared):
    path = shared / "data/criteo/train.tsv.gz"
    rows = np.array([line.split("\t") for line in gzip.decompress(path.read_bytes()).decode().splitlines()])
    [feed] = by_splits(path)
    np.testing.assert_array_equal(feed["label"], rows[:, :1].astype(int))
    numbers = np.where(rows[:, 1:14] == "", "0", rows[:, 1:14]).astype(int)
    np.testing.assert_allclose(feed["dense"], np.sign(numbers) * np.log1p(abs(numbers)) / 4, rtol=1e-6)
    pairs = [set(zip(rows[:, 14 + at].tolist(), feed["ids"][:, 13 + at].tolist(), strict=True)) for at in range(26)]
    values = sum(len(set(column.tolist())) for column in rows[:, 14:].T)
    assert sum(map(len, pairs)) == values == len(np.unique(feed["ids"][:, 13:]))
