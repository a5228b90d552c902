"""`psfluid predict`, `evaluate` and `export`, and the same from Python."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

import psfluid as fluid
from psfluid.data.generate import generate_click_log
from psfluid.data.layout import CRITEO_COLUMNS
from psfluid.data.metrics import auc, log_loss
from psfluid.models.settings import Settings
from psfluid.models.training import train_model
from support.commands import contents, psfluid, psfluid_process, spoil


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    generate_click_log(folder / "train.tsv", 1000)
    train_model(folder / "train.tsv", folder / "model", Settings(local=True, epochs=1))
    return folder / "model"


@pytest.fixture(autouse=True)
def in_a_folder_with_a_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generate_click_log("a.tsv", 12_000, seed=2)


def test_one_line_a_row_in_order_with_or_without_labels(model):
    rows = Path("a.tsv").read_text().splitlines(keepends=True)
    Path("reversed.tsv").write_text("".join(row[2:] for row in reversed(rows)))
    assert psfluid("predict", model, "a.tsv", "reversed.tsv", "--output", "scores.csv").exit_code == 0
    header, *lines = Path("scores.csv").read_text().splitlines()
    forward, backward = np.array(lines, np.float32).reshape(2, len(rows))
    assert header == "score" and forward.std() > 0.01
    np.testing.assert_array_equal(forward, fluid.load_model(model).predict("a.tsv"))
    np.testing.assert_allclose(backward[::-1], forward, rtol=1e-5)
    assert psfluid("predict", model, "a.tsv", "--output", "-").stdout.split() == [header, *lines[: len(rows)]]


def test_they_do_not_import_ray(model):
    script = """
import sys
from psfluid.cli.main import app
for command in (["predict"], ["evaluate"], ["export", "--output", "out.parquet"]):
    assert not app([*command, sys.argv[1], "a.tsv"], standalone_mode=False)
assert "pyarrow" in sys.modules and "ray" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, model], stdout=subprocess.DEVNULL, check=True)


def test_a_failure_leaves_the_output_as_it_was(model, tmp_path):
    Path("scores.csv").write_text("old")
    generate_click_log("bad.tsv", 12_000)
    spoil(Path("bad.tsv"), 11_999)
    before = contents(tmp_path)
    for arguments, message in [
        ((model, "bad.tsv", "--output", "scores.csv"), "bad.tsv, line 11999, column 3"),
        ((model, "a.tsv", "absent.tsv", "--output", "new.csv"), "absent.tsv: there is no such file"),
        ((model, "a.tsv", "--output", "absent/new.csv"), "absent/new.csv: No such file"),
        ((model, "a.tsv", "--output", "."), ".: Is a directory"),
        (("absent", "a.tsv", "--output", "new.csv"), "holds no saved model"),
    ]:
        done = psfluid("predict", *arguments)
        assert done.exit_code == 1 and message in done.stderr and done.stderr.count("\n") == 1
    full = psfluid_process("predict", model, "a.tsv", "--output", "scores.csv", largest_file=100_000)
    assert (full.returncode, full.stderr) == (1, "error: scores.csv: File too large\n")
    assert contents(tmp_path) == before


def test_it_never_overwrites_an_input(model, tmp_path):
    os.symlink("a.tsv", "soft.csv")
    os.link("a.tsv", "hard.csv")
    before = contents(tmp_path) | contents(model)
    for output in ("./a.tsv", "soft.csv", "hard.csv", model / "psfluid.json", *model.glob("data-*/*")):
        done = psfluid("predict", model, "a.tsv", "--output", output)
        assert done.exit_code == 1 and "which is an input" in done.stderr
    assert contents(tmp_path) | contents(model) == before


def test_a_link_is_followed_and_a_device_is_not_replaced(model):
    os.symlink("real.csv", "link.csv")
    psfluid("predict", model, "a.tsv", "--output", "link.csv")
    assert Path("link.csv").is_symlink()
    assert psfluid_process("predict", model, "a.tsv", "--output", "/dev/stdout").stdout == Path("real.csv").read_text()


def test_a_table_scores_as_its_file_does(model):
    types = {name: pa.string() for name in CRITEO_COLUMNS if name[0] == "C"}
    options = (
        csv.ReadOptions(column_names=CRITEO_COLUMNS),
        csv.ParseOptions(delimiter="\t"),
        csv.ConvertOptions(column_types=types),
    )
    table, loaded = csv.read_csv("a.tsv", *options), fluid.load_model(model)
    wanted = loaded.predict("a.tsv")
    np.testing.assert_allclose(loaded.predict(table.select(CRITEO_COLUMNS[:0:-1])), wanted, rtol=1e-5)
    np.testing.assert_allclose(loaded.predict(table.slice(7, 1).to_pydict()), wanted[7:8], rtol=1e-5)
    assert loaded.predict(table.slice(0, 0)).shape == (0,)
    assert loaded.evaluate(table).metrics == pytest.approx(loaded.evaluate("a.tsv").metrics)
    bad = table.slice(0, 2).to_pydict() | {"I2": ["1", "x"]}
    assert np.isnan(loaded.predict(bad, skip_bad_rows=True)).tolist() == [False, True]
    with pytest.raises(ValueError, match="row 2: I2 must be a number"):
        loaded.predict(bad)
    pytest.importorskip("pandas")
    np.testing.assert_allclose(loaded.predict(table.to_pandas()), wanted, rtol=1e-5)


def test_a_skipped_row_keeps_its_line_and_is_counted(model):
    labels, wanted = np.loadtxt("a.tsv", usecols=0), fluid.load_model(model).predict("a.tsv")
    spoil(Path("a.tsv"), 3000)
    wanted[2999] = np.nan
    done = psfluid("predict", model, "a.tsv", "--skip-bad-rows")
    assert done.stderr == "Skipped 1 bad row\n"
    np.testing.assert_allclose(np.array(done.stdout.splitlines()[1:], float), wanted, rtol=1e-5)
    assert "line 3000, column 3" in psfluid("evaluate", model, "a.tsv").stderr
    found = json.loads(psfluid("evaluate", model, "a.tsv", "--skip-bad-rows", "--json").stdout)
    good = np.delete(wanted, 2999), np.delete(labels, 2999)
    assert (found["rows"], found["skipped_rows"]) == (11_999, 1)
    assert (found["auc"], found["log_loss"]) == pytest.approx((auc(*good), log_loss(*good)))


def test_export_names_the_ids_that_the_data_has():
    Path("b.csv").write_text("label,shop,price,tags\n" + "1,a,100,x|y\n0,b,101,y\n0,,2,\n" * 20)
    Path("c.csv").write_text("shop,price,tags\nnew,2,x\n")
    loaded = train_model("b.csv", "shops", Settings(local=True, epochs=1)).model

    def exported(*arguments):
        assert psfluid("export", "shops", *arguments, "--output", "out.parquet").exit_code == 0
        return parquet.read_table("out.parquet").to_pylist()

    rows = {(row["column"], row["value"]): row["embedding"] for row in exported("b.csv")}
    named = {"shop": ["a", "b", ""], "price": ["2", "100 to 101"], "tags": ["x", "y"]}
    assert rows.keys() == {(column, value) for column, values in named.items() for value in values}
    assert rows["tags", "y"] == loaded.parameters["vectors"].read(loaded.encoding.ids_of("tags", ["y"]))[0].tolist()
    assert sorted(row["value"] or "?" for row in exported("c.csv")) == ["2", *"?????", "x"]
    assert [(list(row), len(row["embedding"])) for row in exported("--table", "weights")] == [
        (["id", "embedding"], 1)
    ] * 7
    assert "it has vectors, weights" in psfluid("export", "shops", "--table", "x", "--output", "x").stderr


@pytest.mark.parametrize(
    "command",
    [
        "train --local --train {log}",
        "train --local --train {log} --output model",
        "train --train {log} --output model --checkpoint-dir {lasting}/saves",
        "train --local --train {log} --output {lasting}/model --checkpoint-dir saves",
        "predict {model} {log} --output scores.csv",
        "export {model} --output vectors.parquet",
    ],
)
def test_nothing_is_written_to_the_folder_that_ray_removes_with_its_job(command, model, tmp_path, monkeypatch):
    (upload := tmp_path / "session" / "runtime_resources" / "working_dir_files" / "_ray_pkg_1").mkdir(parents=True)
    monkeypatch.chdir(upload)
    result = psfluid(*command.format(model=model, log=model.parent / "train.tsv", lasting=tmp_path).split())
    assert result.exit_code == 1 and "would vanish with the job" in result.stderr
    assert not list(upload.iterdir())
