"""Datasets over MultiSlot text."""

import gzip
import io
import pickle
import sys

import numpy as np
import psutil
import pytest

import psfluid as fluid
from psfluid.api.incubate.data_generator import MultiSlotDataGenerator, MultiSlotStringDataGenerator
from psfluid.data import piped
from psfluid.data.errors import DataError

TEXT = b"1 7 2 0.5 -1e-2 2 0 18446744073709551615\n1 8 2 3 .25 0\n"
ROWS = [(7, [0.5, np.float32(-0.01)], [0, -1]), (8, [3, 0.25], [])]


def dataset(folder, texts, kind="QueueDataset", command="cat", batch_size=4, threads=1):
    made = fluid.DatasetFactory().create_dataset(kind)
    label, dense = fluid.data("label", [None, 1], "int64"), fluid.data("dense", [None, 2])
    made.set_use_var([label, dense, fluid.data("ids", [None, 1], "int64", lod_level=1)])
    paths = [folder / f"part {number} $HOME;'*" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_bytes(text)
    made.set_filelist(paths)
    made.set_pipe_command(command)
    made.set_batch_size(batch_size)
    made.set_thread(threads)
    if kind == "InMemoryDataset":
        made.load_into_memory()
    return made


def rows(feeds):
    found = []
    for feed in feeds:
        ids = np.split(feed["ids"].data[:, 0], feed["ids"].lod[0][1:-1])
        found += zip(feed["label"][:, 0].tolist(), feed["dense"].tolist(), (i.tolist() for i in ids), strict=True)
    return found


@pytest.mark.parametrize("kind", ["QueueDataset", "InMemoryDataset"])
@pytest.mark.parametrize(
    ("text", "command"),
    [
        (TEXT, "cat"),
        (b"\xef\xbb\xbf\n " + TEXT.replace(b"\n", b" \r\n\r\n").replace(b" ", b"\t ").strip(), "cat"),
        (gzip.compress(TEXT), "cat"),
        (gzip.compress(TEXT), "zcat"),
        (gzip.compress(TEXT.replace(b" ", b",") * 99999), "tr , ' ' | head -n 2 # the first rows"),
    ],
    ids=["plain", "untidy", "gzip", "zcat", "cut short"],
)
def test_files_as_people_save_them(kind, text, command, tmp_path):
    assert rows(dataset(tmp_path, [b"", text] if command == "cat" else [text], kind, command).source()()) == ROWS


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b"1 7 2 1 1 2 5", "ends before the slot 'ids'"),
        (b"1 7 2 1 1 99999999999999 5", "ends before the slot 'ids'"),
        (b"1 7 3 1 1 1 0", "'dense' has the count '3'"),
        (b"label dense ids", "'label' must begin with its count"),
        (b"1 7 2 1 1 -1", "'ids' must begin with its count"),
        (b"1 7.5 2 1 1 0", "'label' holds int64 values, and '7.5'"),
        (b"1 18446744073709551616 2 1 1 0", "'label' holds int64"),
        (b"1 -9223372036854775809 2 1 1 0", "'label' holds int64"),
        *((b"1 7 2 1 %s 0" % bad, "'dense' holds float32") for bad in (b"0,5", b"nan", b"1e39", b"1e", b".", b"1.2.3")),
        (b"1 7 2 1 1 0\r1 7 2 1 1 0", "not CR alone"),
        (b"1 7 2 1 1 0 1 4", "goes on with '1' after 'ids'"),
    ],
)
def test_a_bad_line_is_named(line, problem, tmp_path, monkeypatch):
    monkeypatch.setattr(piped, "BLOCK_BYTES", 50)
    with pytest.raises(DataError, match=f"part 0.*line 8: .*{problem}"):
        rows(dataset(tmp_path, [TEXT * 3 + b"\n" + line]).source()())


def test_numbers_are_read_as_python_reads_them(tmp_path):
    random = np.random.default_rng(0)
    values = (random.normal(size=2000) * 10.0 ** random.integers(-44, 37, 2000)).tolist()
    texts = [form.format(value) for value in values for form in ("{!r}", "{:.3f}", "{:+.25E}")]
    found = rows(dataset(tmp_path, ["".join(f"1 0 2 {text} 0 0\n" for text in texts).encode()]).source()())
    assert [dense[0] for _, dense, _ in found] == np.array(texts, float).astype("float32").tolist()


def test_failures_of_files_and_commands(tmp_path, monkeypatch):
    with pytest.raises(DataError, match=r"(?s)part 0.*status 3\nno module"):
        dataset(tmp_path, [TEXT], "InMemoryDataset", "(printf '1 7 2'; echo no module >&2; exit 3) | cat")
    with pytest.raises(DataError, match=r"(?s)part 0.*end of file"):
        dataset(tmp_path, [gzip.compress(TEXT)[:-9]], "InMemoryDataset")
    monkeypatch.setattr(piped, "MAX_LINE_BYTES", 99)
    with pytest.raises(DataError, match="line 3: the line is longer"):
        dataset(tmp_path, [TEXT + b"1" * 2**21], "InMemoryDataset")
    made = dataset(tmp_path, [TEXT])
    made.set_filelist([*made.filelist, tmp_path / "absent"])
    with pytest.raises(DataError, match="absent: there is no such file"):
        next(made.source()())


def test_a_pass_over_no_rows_says_so(tmp_path):
    with pytest.warns(UserWarning, match="no rows"):
        fluid.Executor().train_from_dataset(dataset=dataset(tmp_path, [b""]))


def test_leaving_early_ends_the_commands(tmp_path):
    before = set(psutil.Process().children())
    feeds = dataset(tmp_path, [TEXT * 30000] * 3, command="cat; sleep 60", threads=2).source()()
    next(feeds)
    running = set(psutil.Process().children()) - before
    feeds.close()
    assert len(running) == 2 and not any(process.is_running() for process in running)


@pytest.mark.parametrize("kind", ["QueueDataset", "InMemoryDataset"])
@pytest.mark.parametrize("trainers", [1, 2, 5])
def test_trainers_share_every_row_once_in_full_batches(kind, trainers, tmp_path, monkeypatch):
    monkeypatch.setattr(piped, "BLOCK_BYTES", 40)
    wanted = [(n, [n, 1], [n] * (n % 3)) for n in range(61)]
    lines = [f"1 {n} 2 {n} 1 {len(ids)} {' '.join(map(str, ids))}\n".encode() for n, _, ids in wanted]
    made = dataset(tmp_path, [b"".join(lines[a:b]) for a, b in ((0, 3), (3, 40), (40, 61))], kind, threads=2)
    source = pickle.loads(pickle.dumps(made.source()))
    shares = [list(source(rank, trainers, 0)) for rank in range(trainers)]
    assert sorted(row for share in shares for row in rows(share)) == wanted
    assert {len(feed["label"]) for share in shares for feed in share[:-1]} == {4}
    if kind == "InMemoryDataset":
        made.local_shuffle()
        first, again, second = (rows(made.source()(0, 1, epoch)) for epoch in (0, 0, 1))
        assert first == again != second and sorted(second) == wanted


def test_passes_print_call_handlers_and_train_only_when_asked(tmp_path, capsys):
    made = dataset(tmp_path, [TEXT * 5])
    loss = fluid.layers.mean(fluid.layers.fc(fluid.default_main_program().global_block().var("dense"), 1))
    fluid.optimizer.SGD(1.0).minimize(loss)
    exe, handler = fluid.Executor(), fluid.FetchHandler({"bias": loss.block.var("fc_0.b_0")}, period_secs=0)
    exe.run(fluid.default_startup_program())
    exe.infer_from_dataset(dataset=made, fetch_list=["label"], fetch_info=["y"], print_period=3)
    exe.train_from_dataset(dataset=made, thread=2, fetch_handler=handler)
    assert capsys.readouterr().out == "batch 3  y: [7 8]\nbias: [-1.]\nbias: [-2.]\nbias: [-3.]\n"
    for drop_last, steps in ((True, [[4, 4]]), (False, [[4, 4], [2]])):
        loader = fluid.io.DataLoader.from_dataset(made, fluid.cpu_places(2), drop_last)
        assert [[feed["label"].shape()[0] for feed in step] for step in loader] == steps


@pytest.mark.parametrize(("base", "cast"), [(MultiSlotDataGenerator, np.int64), (MultiSlotStringDataGenerator, str)])
def test_generators_write_multislot_text(base, cast, capsys, monkeypatch):
    class Words(base):
        def generate_sample(self, line):
            name, *words = line.split()
            return lambda: [None, zip([name, "none"], [list(map(cast, words)), []], strict=True)]

    monkeypatch.setattr(sys, "stdin", io.StringIO("a 1 2\na 3\n"))
    Words().run_from_stdin()
    assert capsys.readouterr().out == "2 1 2 0\n1 3 0\n"
    monkeypatch.setattr(sys, "stdin", io.StringIO("a 1\nb 3\n"))
    with pytest.raises(ValueError, match="the first had"):
        Words().run_from_stdin()
