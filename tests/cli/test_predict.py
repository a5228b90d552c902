"""`psfluid predict`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from psfluid.data.generate import generate_click_log
from psfluid.models.model import Model
from psfluid.models.settings import Settings
from psfluid.models.training import train_model
from support.commands import contents, psfluid, psfluid_process, spoil


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    generate_click_log(folder / "train.tsv", 1000)
    train_model(folder / "train.tsv", folder / "model", Settings(local=True))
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
    np.testing.assert_array_equal(forward, np.concatenate(list(Model.load(model).predict("a.tsv"))))
    np.testing.assert_allclose(backward[::-1], forward, rtol=1e-5)
    assert psfluid("predict", model, "a.tsv", "--output", "-").stdout.split() == [header, *lines[: len(rows)]]


def test_it_does_not_import_ray(model):
    command = [sys.executable, "-X", "importtime", "-m", "psfluid", "predict", model, "a.tsv"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "pyarrow" in imports and "ray" not in imports


def test_a_failure_leaves_the_output_as_it_was(model, tmp_path):
    Path("scores.csv").write_text("old")
    generate_click_log("bad.tsv", 12_000)
    spoil(Path("bad.tsv"), 11_999)
    before = contents(tmp_path)
    for arguments, message in [
        ((model, "bad.tsv", "--output", "scores.csv"), "bad.tsv, line 11999, column 3"),
        ((model, "a.tsv", "absent.tsv", "--output", "new.csv"), "absent.tsv: No such file"),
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
    for output in ("./a.tsv", "soft.csv", "hard.csv", *contents(model)):
        done = psfluid("predict", model, "a.tsv", "--output", output)
        assert done.exit_code == 1 and "which is an input" in done.stderr
    assert contents(tmp_path) | contents(model) == before


def test_a_link_is_followed_and_a_device_is_not_replaced(model):
    os.symlink("real.csv", "link.csv")
    psfluid("predict", model, "a.tsv", "--output", "link.csv")
    assert Path("link.csv").is_symlink()
    assert psfluid_process("predict", model, "a.tsv", "--output", "/dev/stdout").stdout == Path("real.csv").read_text()
