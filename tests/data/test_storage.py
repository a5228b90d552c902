"""Folders, globs and S3."""

import gzip
import os
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from psfluid.data.errors import DataError
from psfluid.data.inference import infer_encoding
from psfluid.data.source import FileSource


def parquet(ratings):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.table({"site": ["a"] * len(ratings), "rating": ratings}), sink)
    return sink.getvalue().to_pybytes()


FILES = {
    "logs/a.csv": b"rating,site\n1,a\n2,b\n",
    "logs/day=2/b.csv": gzip.compress(b"Site;Rating\na;3\n"),
    "logs/day=2/c d.parquet": parquet([4, 5]),
    "logs/day=2/none.parquet": parquet([]),
    "logs/header.csv": b"rating,site\n",
    "logs/empty.csv": b"",
    "logs/_SUCCESS": b"ok",
    "logs/.hidden/d.csv": b"junk",
    "logs/README.txt": b"junk",
    "logs2/e.csv": b"rating,site\n6,a\n",
}


@pytest.fixture(params=["local", "s3"])
def address(request, tmp_path):
    top, options = str(tmp_path), ""
    if request.param == "s3":
        top, options = "s3://jobs/data", request.getfixturevalue("endpoint")
    filesystem, base = fs.FileSystem.from_uri(top + options)
    for name, content in FILES.items():
        filesystem.create_dir(os.path.dirname(f"{base}/{name}"))
        with filesystem.open_output_stream(f"{base}/{name}", compression=None) as file:
            file.write(content)
    return lambda path: f"{top}/{path}{options}"


def test_files_folders_and_globs(address):
    encoding = infer_encoding(address("logs"))

    def ratings(*paths):
        source = pickle.loads(pickle.dumps(FileSource(map(address, paths), encoding, 9, shuffle=False)))
        return [rating for rank in (0, 1) for feed in source(rank, 2, 0) for rating in feed["label"].ravel()]

    assert ratings("logs") == ratings("logs/") == [1, 2, 3, 4, 5]
    assert ratings("logs2/e.csv", "logs/*.csv") == [6, 1, 2]
    assert ratings("logs/**/?.csv") == [1, 2, 3]
    assert ratings("*/day=*") == [3, 4, 5]
    for path, cause in {"none": "no such file", "logs/*.tsv": "no such file", "logs/header.csv": "no rows"}.items():
        with pytest.raises(DataError, match=cause) as caught:
            ratings(path)
        assert caught.value.path == address(path).partition("?")[0]


def test_a_pipe_and_an_empty_folder_are_refused(tmp_path):
    with pytest.raises(DataError, match="holds no data"):
        infer_encoding(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DataError, match="a pipe"):
        infer_encoding(tmp_path / "pipe")
