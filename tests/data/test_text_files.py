"""Delimited text, as people save it and as it goes wrong."""

import gzip
import pickle
import re

import numpy as np
import pyarrow as pa
import pytest

from psfluid.data.encoding import Encoding
from psfluid.data.errors import DataError
from psfluid.data.feeds import join
from psfluid.data.generate import generate_click_log
from psfluid.data.inference import infer_encoding
from psfluid.data.layout import CRITEO_COLUMNS
from psfluid.data.source import FileSource, stream

HEADER = "\t".join(CRITEO_COLUMNS).encode() + b"\n"


@pytest.fixture(scope="module")
def log_path(tmp_path_factory):
    """Enough text for more than one block."""
    path = tmp_path_factory.mktemp("criteo") / "log.tsv"
    generate_click_log(path, 12_000)
    return path


@pytest.fixture(scope="module")
def log(log_path):
    return log_path.read_bytes()


@pytest.fixture(scope="module")
def encoding(log_path):
    return infer_encoding(log_path)


@pytest.fixture(params=["stream", "splits"])
def read(request, encoding):
    def read(path, encoding=encoding):
        if request.param == "stream":
            return join(list(stream(path, encoding, 5000)))
        source = FileSource(path, encoding, 5000, shuffle=False)
        return join([batch for rank in range(3) for batch in source(rank, 3, 0)])

    return read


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


def labels(no, yes):
    return lambda text: re.sub(rb"(?m)^[01]", lambda label: yes if label[0] == b"1" else no, text)


def refusal(read, *arguments):
    with pytest.raises(DataError) as caught:
        read(*arguments)
    return caught.value


SAME = {
    "bom": lambda text: b"\xef\xbb\xbf" + text,
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "cr": lambda text: text.replace(b"\n", b"\r"),
    "trailing tabs": lambda text: text.replace(b"\n", b"\t\t\r\n"),
    "no final newline": lambda text: text[:-1],
    "blank lines": lambda text: b"\n" + text.replace(b"\n1", b"\n\n  \r\n1") + b"\n ",
    "pandas floats": lambda text: each_cell(text, lambda at, cell: cell + b".0" if cell and at < 14 else cell),
    "NA": lambda text: each_cell(text, lambda at, cell: cell or b"NA" * (at < 14)),
    "quoted": lambda text: each_cell(text, lambda at, cell: b'"' + cell + b'"'),
    "padded": lambda text: each_cell(text, lambda at, cell: b" " + cell + b" " if cell else cell),
    "header": lambda text: HEADER + text,
    "comment": lambda text: b"# day 1\n" + text,
    "commas, bom and lower case": lambda text: b"\xef\xbb\xbf" + (HEADER.lower() + text).replace(b"\t", b","),
    "spreadsheet": lambda text: (b"Clicks, May" + b"\t" * 39 + b"\n\n" + HEADER + text + b"\t" * 39).replace(
        b"\t", b";"
    ),
    "signs": labels(b"-1", b"+1"),
    "words": labels(b"False", b"TRUE"),
    "gzip by any name": lambda text: gzip.compress(text, 1),
    "gzip members": lambda text: gzip.compress(text[:999], 1) + gzip.compress(text[999:], 1),
    "gzip, bom and no final newline": lambda text: gzip.compress(b"\xef\xbb\xbf" + text[:-1], 1),
    "zstd": lambda text: pa.compress(text, "zstd", asbytes=True),
}


@pytest.mark.parametrize("form", SAME)
def test_files_as_people_save_them_give_the_clean_result(log, log_path, save, read, form):
    path = save(SAME[form](log))
    np.testing.assert_equal(read(path), read(log_path))
    np.testing.assert_equal(read(path, infer_encoding(path)), read(log_path))


REFUSED = {
    "is UTF-16": lambda text: text.decode().encode("utf-16"),
    "or UTF-16": lambda text: text.decode().encode("utf-16-le"),
    "no header": lambda text: text.replace(b"\n", b"\tx\n"),
    "empty": lambda text: b"",
    "is empty": lambda text: gzip.compress(b"\n \n"),
    "zip archive": lambda text: b"PK\x03\x04" + text,
    "longer than": lambda text: b"0" * 5_000_000,
    "found 39": lambda text: re.sub(rb"\t\w*\n", b"\n", text, count=1),
    "truncated": lambda text: gzip.compress(text)[:-300],
    "damaged": lambda text: gzip.compress(text)[:-8] + bytes(8),
    "Parquet data is truncated": lambda text: b"PAR1" + text,
    "more than one column is called 'C2'": lambda text: HEADER[:-1] + b"\tc2\n" + text.replace(b"\n", b"\t\n"),
    "no column 'C2'": lambda text: HEADER.replace(b"C2\t", b"X\t") + text,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_other_forms_are_refused_by_cause(small, save, read, cause):
    assert cause in refusal(read, save(REFUSED[cause](small))).problem


@pytest.mark.parametrize(
    ("column", "cell", "cause"),
    [
        (1, b"2", "label must be 0/1"),
        (1, b"", "not an empty cell"),
        (2, b"1,935", "I1 must be a number or empty, not '1,935'"),
        (3, b"6.022", "'6.022' is ambiguous: write an integer as digits alone, or the fraction as 6.0220"),
        (7, b"inf", "I6 must be a number"),
        (7, b"1e99", "I6 must be a number"),
        (15, b"caf\xe9", "not UTF-8"),
        (20, b'"open', "quote is not closed"),
        (40, b'"open', "quote is not closed"),
        (22, b"a\0b", "NUL"),
        (41, b"more", "expected 40 cells separated by tabs, found 41"),
    ],
)
def test_a_bad_cell_is_named_or_skipped(small, save, read, encoding, column, cell, cause):
    clean = read(save(small))
    for line in (1, 17, 40):
        rows = [row.split(b"\t") for row in small.splitlines()]
        rows[line - 1][column - 1 : column] = [cell]
        path = save(b"\n".join(b"\t".join(row) for row in rows))
        error = refusal(read, path)
        assert str(error).startswith(f"{path}, line {line}, column {column}: ")
        assert cause in error.problem
        [feed] = stream(path, encoding, 99, skip_bad_rows=True)
        good = ~feed.pop("skipped")
        assert np.flatnonzero(~good).tolist() == [line - 1]
        np.testing.assert_equal(*({name: one[name][good] for name in one} for one in (feed, clean)))


@pytest.mark.parametrize("pack", [bytes, lambda text: gzip.compress(text, 1)])
@pytest.mark.parametrize(("bad", "column"), [(b"1\t2\t3", 4), (b"7" * 1_100_000, None)], ids=["short", "long"])
def test_the_line_number_is_true_in_any_split(log, save, read, pack, bad, column):
    lines = log.replace(b"\n1", b"\n\n1").split(b"\n")
    lines[14_000] = bad
    error = refusal(read, save(pack(b"\n".join(lines))))
    assert (error.line, error.column) == (14_001, column)
    copy = pickle.loads(pickle.dumps(error))
    assert isinstance(copy, ValueError)
    assert (str(copy), copy.line) == (str(error), error.line)


def test_quoted_cells_hold_line_ends_delimiters_and_quotes(save, read):
    cells = np.random.default_rng(0).choice(["a\nb", 'say "hi",\r\n\nthen go', '5" nail', "x" * 200], 30_000).tolist()
    quoted = [cell if cell[0] in "5x" else '"' + cell.replace('"', '""') + '"' for cell in cells]
    text = "label,note\n" + "".join(f"1,{cell}\n" for cell in quoted)
    encoding = infer_encoding(save(text.encode()))
    np.testing.assert_equal(read(save(text.encode()), encoding)["ids"].ravel(), encoding.ids_of("note", cells))
    assert refusal(read, save(f"{text}2,a\n".encode()), encoding).line == text.count("\n") + 1


def test_a_byte_order_mark_inside_a_file_is_refused(small, save, read):
    error = refusal(read, save(small + b"\xef\xbb\xbf" + small))
    assert (error.line, error.column) == (41, 1)


def test_a_file_that_changes_after_the_scan_is_refused(small, save, encoding):
    source = FileSource(save(small), encoding, 8)
    save(small[:-300])
    assert "changed" in refusal(lambda: list(source(0, 1, 0))).problem


def test_a_file_without_labels_gives_the_same_features(small, save, read, encoding):
    small += b"1" + b"\t" * 39 + b"\n"  # with its label gone, this row is nothing but tabs
    labelled, bare = save(small), save(re.sub(rb"(?m)^[01]\t", b"", small), "bare.tsv")
    clean = read(labelled)
    del clean["label"]
    np.testing.assert_equal(read(bare, encoding.features), clean)
    np.testing.assert_equal(read(labelled, encoding.features), clean)
    assert "no column 'label'" in refusal(read, bare).problem


def test_named_columns_are_remembered_and_a_header_overrides_them(save, read):
    encoding = infer_encoding(save(b"7,1,click\n8,0,view\n"), columns="user,y,event")
    clean = read(save(b"7,1,click\n8,0,view\n"), encoding)
    assert clean["label"].tolist() == [[1], [0]]
    np.testing.assert_equal(read(save(b"7,click\n8,view\n"), encoding.features)["ids"], clean["ids"])
    np.testing.assert_equal(read(save(b"Event;User;Y\nclick;7;1\nview;8;0\n"), encoding), clean)


def test_real_criteo_agrees_with_plain_python(shared, read):
    path = shared / "data/criteo/train.tsv.gz"
    rows = np.array([line.split("\t") for line in gzip.decompress(path.read_bytes()).decode().splitlines()])
    feed = read(path)
    np.testing.assert_array_equal(feed["label"], rows[:, :1].astype(int))
    numbers = np.where(rows[:, 1:14] == "", "0", rows[:, 1:14]).astype(int)
    np.testing.assert_allclose(feed["dense"], np.sign(numbers) * np.log1p(abs(numbers)) / 4, rtol=1e-6)
    pairs = [set(zip(rows[:, 14 + at].tolist(), feed["ids"][:, 13 + at].tolist(), strict=True)) for at in range(26)]
    values = sum(len(set(column.tolist())) for column in rows[:, 14:].T)
    assert sum(map(len, pairs)) == values == len(np.unique(feed["ids"][:, 13:]))


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("padded", [True, False])
def test_a_title_above_a_file_with_no_header_is_no_row(tmp_path, labelled, padded):
    generate_click_log(clean := tmp_path / "clean.tsv", 20)
    encoding = infer_encoding(clean).features
    rows = [line if labelled else line[2:] for line in clean.read_text().splitlines(keepends=True)]
    end = "\t" * rows[0].count("\t") * padded + "\n"
    (titled := tmp_path / "titled.tsv").write_text("".join(["Clicks of May", end, end, *rows]))
    np.testing.assert_equal(list(stream(titled, encoding, 100)), list(stream(clean, encoding, 100)))


def saved(encoding):
    return Encoding.from_json(encoding.to_json())


COUNTS = "y,hour_id,count,share\n" + "".join(f"{1000 + n},{14102100 + n % 3},{n},{n / 8}\n" for n in range(40))


@pytest.mark.parametrize(
    ("column", "cell"),
    [(2, cell) for cell in ("14,102,100", "14.102.100", "14\u00a0102\u00a0100", "1,41,02,100", "1.41E+07", "14.000")]
    + [(2, "14102100,00"), (2, "+14102100"), (2, "$14102100"), (3, "6.022"), (3, " -6.000 "), (1, "1.010")],
)
def test_a_formatted_number_in_a_column_of_whole_ones_is_ambiguous(save, read, column, cell):
    encoding, row = saved(infer_encoding(save(COUNTS.encode()))), ["1001", "14102100", "5", "1.125"]
    row[column - 1] = f'"{cell}"'
    error = refusal(read, save(f"{COUNTS}{','.join(row)}\n".encode()), encoding)
    assert (error.line, error.column) == (42, column)
    assert f"{cell!r} is ambiguous" in error.problem


def test_fractions_and_new_ids_in_a_column_of_whole_numbers_are_read(save, read):
    encoding = saved(infer_encoding(save(COUNTS.encode()))).features
    counts, hours = ["2.5", "0.125", "6.0220", "1234.567", "7.0"], ["2.5", "unknown", "-1", "1e5", "14102100.0"]
    text = "hour_id,count,share\n" + "".join(
        f"{hour},{count},6.022\n" for hour, count in zip(hours, counts, strict=True)
    )
    typed = {"hour_id": [*hours[:-1], "14102100"], "count": [2.5, 0.125, 6.022, 1234.567, 7], "share": [6.022] * 5}
    np.testing.assert_equal(read(save(text.encode()), encoding), encoding.encode(typed))


def test_what_training_had_is_never_in_doubt(save, read):
    path = save(b'y,count,code\n1,5.000,"1,5"\n0,12.000,2\n1,7.000,3\n')
    encoding = infer_encoding(path, categorical="code")
    np.testing.assert_equal(
        read(path, encoding), encoding.encode({"y": [1, 0, 1], "count": [5, 12, 7], "code": ["1,5", 2, 3]})
    )


def test_a_label_with_thousands_is_refused_in_training(save):
    assert "thousands or fractions" in refusal(infer_encoding, save(b"y;b\n950;1\n2.610;2\n12;3\n")).problem


@pytest.mark.parametrize("pack", [bytes, lambda text: gzip.compress(text, 1)])
def test_a_last_row_of_totals_is_a_bad_row(log, save, read, encoding, pack):
    path = save(pack(log + b"Total" + b"\t9" * 13 + b"\t" * 26 + b"\n\n"))
    error = refusal(read, path, encoding.features)
    assert error.line == 12_001 and "a row of totals" in error.problem
    skipped = join(list(stream(path, encoding.features, 5000, skip_bad_rows=True)))["skipped"]
    assert np.flatnonzero(skipped).tolist() == [12_000]


def test_total_is_a_value_in_any_other_row(save, read):
    text = b"brand,litres,rating\nShell,2.5,3\nTotal,1.5,4\nEsso,1,5\n"
    encoding = infer_encoding(save(text))
    assert read(save(text), encoding)["label"].ravel().tolist() == [3, 4, 5]
    assert FileSource(save(text + b"Grand Total,5,12\n"), encoding, 8, skip_bad_rows=True).rows == 3


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("header", [["Genre"], []])
def test_a_blank_line_in_a_file_of_one_column_is_a_row(save, read, end, header):
    encoding = infer_encoding(save(b"1,Drama\n0,Noir\n"), columns="y,genre").features
    cells = ["", "Drama", "", "", "Noir", " ", *["Film Noir"] * 9 * len(header), ""]
    path = save(end.join([*header, *cells, ""]).encode())
    np.testing.assert_equal(read(path, encoding)["ids"].ravel(), encoding.ids_of("genre", cells))


def test_criteo_rows_with_a_trailing_tab_and_no_label_are_not_shifted(small, save, read, encoding):
    bare = re.sub(rb"(?m)^[01]\t", b"", small)
    clean = read(save(bare), encoding.features)
    np.testing.assert_equal(read(save(bare.replace(b"\n", b"\t\n")), encoding.features), clean)
    np.testing.assert_equal(read(save(small.replace(b"\n", b"\t\n")), encoding.features), clean)
    no_last = re.sub(rb"(?m)\w*$", b"", small)
    np.testing.assert_equal(read(save(no_last), encoding.features)["ids"][:, :-1], clean["ids"][:, :-1])


def test_named_columns_may_be_followed_by_a_delimiter(save, read):
    encoding = infer_encoding(save(b"1,a,7,\n0,b,8,\n"), columns="y,site,user").features
    clean = encoding.encode({"site": ["a", "b"], "user": [7, 8]})
    for text in (b"1,a,7\n0,b,8\n", b"1,a,7,\n0,b,8,\n", b"a,7,\nb,8,\n"):
        np.testing.assert_equal(read(save(text), encoding), clean)
    no_users = encoding.encode({"site": ["a", "b"], "user": [None, None]})
    np.testing.assert_equal(read(save(b"1,a,\n0,b,\n"), encoding), no_users)
    assert "add a header" in refusal(read, save(b"5,7,\n6,8,\n"), encoding).problem
