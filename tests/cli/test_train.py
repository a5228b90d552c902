"""`psfluid train`."""

import json
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from psfluid import __version__
from psfluid.cli import train
from psfluid.data.generate import generate_click_log
from support.commands import contents, psfluid, psfluid_process, spoil

TRAIN = ("train", "--train", "a.tsv", "--output", "model", "--epochs", 1)


@pytest.fixture(autouse=True)
def in_a_folder_with_logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generate_click_log("a.tsv", 600, seed=1)
    generate_click_log("b.tsv.gz", 400, seed=2)


def test_version():
    assert psfluid("--version").stdout == f"psfluid {__version__}\n"


def test_no_arguments_give_a_new_folder_and_a_command_that_works(tmp_path, monkeypatch):
    monkeypatch.setattr(train, "GENERATED_ROWS", 1000)
    for number in (1, 2):
        done = psfluid("train", "--local")
        assert "generated click log" in done.stderr and "held out" in done.stdout
        _, *command = shlex.split(done.stdout.splitlines()[-1])
        assert command[1] == f"psfluid-model-{number}" and psfluid(*command).exit_code == 0
        assert len((tmp_path / "scores.csv").read_text().splitlines()) == 1 + train.SAMPLE_ROWS


@pytest.mark.parametrize(
    "flags", ["--train a.tsv b.tsv.gz", "--train=a.tsv b.tsv.gz", "--train a.tsv --train b.tsv.gz"]
)
def test_several_files(flags):
    rest = "--eval", "b.tsv.gz", "b.tsv.gz", "--local", "--epochs", 1, "--output", "[red]my model"
    done = psfluid("train", *flags.split(), *rest)
    assert json.loads(Path("[red]my model/metrics.json").read_text())["train_rows"] == 1000
    assert "on 800 rows of the --eval files" in done.stdout
    assert "predict '[red]my model' b.tsv.gz" in done.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train [/b]absent.tsv", "[/b]absent.tsv: there is no such file"),
        ("--train a.tsv --eval absent.tsv", "absent.tsv: there is no such file"),
        ("--train a.tsv --output a.tsv/model", "a.tsv is not a directory"),
        ("--train a.tsv --lr 1e30", "lower the learning rate"),
        ("--train a.tsv --model absent.py:mine", "absent.py: No such file"),
        ("--train a.tsv --label price", "there is no column 'price'"),
        ("--train a.tsv --eval a.tsv --hold-out 0.1", "not both"),
        ("--train a.tsv --warm-start absent", "holds no saved model"),
        ("--output s3://bucket/model", "must be a folder on a disk"),
        ("--hold-out 1", "below 1"),
        ("--admit-after 0", "admit_after must be"),
        ("--staleness 2", "staleness bounds"),
        ("--lr nan", "lr must be positive"),
        ("--model forest", "one of lr, fm, dnn"),
        ("--mode fast", "mode must be one of"),
        ("--epochs 0", "epochs must be at least 1"),
        ("--batch-size 0", "batch size must be at least 1"),
        ("--trainers 0", "trainers must be"),
        ("--seed -1", "seed must be"),
        ("--address auto", "cannot have an address"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_mistake_gives_one_message_and_leaves_nothing(tmp_path, flags, message):
    done = psfluid("train", "--local", *flags.split())
    assert done.exit_code == 1 and message in done.stderr.splitlines()[-1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.tsv", "b.tsv.gz"]


def test_a_model_is_replaced_only_on_request_and_on_success(tmp_path):
    psfluid(*TRAIN, "--local")
    before = contents(tmp_path / "model")
    generate_click_log("bad.tsv", 20_000)
    spoil(tmp_path / "bad.tsv", 19_999)
    for flags, message in [
        (["--seed", 2], "already holds a saved model"),
        (["--overwrite", "--eval", "bad.tsv"], "line 19999, column 3"),
    ]:
        done = psfluid(*TRAIN, "--local", *flags)
        assert done.exit_code == 1 and message in done.stderr and "examples/s" not in done.stderr
    full = psfluid_process(*TRAIN, "--local", "--overwrite", largest_file=100_000)
    last = full.stderr.splitlines()[-1]
    assert full.returncode == 1 and last.startswith("error: ") and "model" in last and "File too large" in last
    assert contents(tmp_path / "model") == before
    assert psfluid(*TRAIN, "--local", "--overwrite").exit_code == 0
    assert contents(tmp_path / "model").keys() != before.keys()


def test_a_repeated_command_is_already_done_unless_a_byte_of_its_data_differs(tmp_path):
    psfluid(*TRAIN, "--local")
    before = contents(tmp_path / "model")
    done = psfluid(*TRAIN, "--local")
    assert done.exit_code == 0 and done.stdout.startswith("Already done")
    lines = Path("a.tsv").read_text().splitlines(keepends=True)
    ones, zeros = ([at for at, line in enumerate(lines) if line[0] == label] for label in "10")
    lines[ones[-1]], lines[zeros[-1]] = "0" + lines[ones[-1]][1:], "1" + lines[zeros[-1]][1:]
    Path("a.tsv").write_text("".join(lines))
    done = psfluid(*TRAIN, "--local")
    assert done.exit_code == 1 and "already holds a saved model" in done.stderr
    assert contents(tmp_path / "model") == before


def test_names_never_reach_the_terminal_as_codes():
    Path("a.tsv").write_text("label\t\x1b[2Jx\n" + "1\t1.5\n" * 50 + "0\tword\n")
    done = psfluid(*TRAIN, "--local")
    assert "\x1b" not in done.stderr and "\\x1b[2Jx must be a number" in done.stderr


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def mine(x:", "my.py: SyntaxError: '(' was never closed (my.py, line 1)"),
        ("import absent", "my.py, line 1: ModuleNotFoundError: No module named 'absent'"),
        ("def mine(x):\n    return x.embed('t')", "my.py, line 2: TypeError: "),
        ("raise SystemExit(0)", "my.py, line 1: SystemExit"),
    ],
)
def test_a_mistake_in_a_model_of_ones_own_names_its_line(code, message):
    Path("my.py").write_text(code)
    done = psfluid(*TRAIN, "--local", "--model", "my.py:mine")
    assert done.exit_code == 1 and message in done.stderr.splitlines()[-1] and not Path("model").exists()


def test_ray_gives_the_scores_of_a_local_run():
    done = psfluid_process(*TRAIN)
    assert done.returncode == 0, done.stderr
    psfluid("train", "--train", "a.tsv", "--output", "local", "--local", "--epochs", 1)
    on_ray, local = (np.array(psfluid("predict", m, "b.tsv.gz").stdout.split()[1:], float) for m in ("model", "local"))
    assert len(local) == 400
    np.testing.assert_allclose(on_ray, local, rtol=1e-4)
    for folder, has_network in (("model", True), ("local", False)):
        phases = json.loads(Path(folder, "metrics.json").read_text())["phases"]
        assert (phases.pop("network") > 0) == has_network and min(phases.values()) > 0


@pytest.mark.slow
def test_a_bad_line_that_a_trainer_on_ray_finds(tmp_path):
    generate_click_log("a.tsv", 20_000)
    spoil(tmp_path / "a.tsv", 19_999, "[/x]")
    done = psfluid_process(*TRAIN, "--hold-out", 0)
    assert done.returncode == 1 and "Traceback" not in done.stderr and not (tmp_path / "model").exists()
    assert done.stderr.endswith("a.tsv, line 19999, column 3: I2 must be a number or empty, not '[/x]'\n")


def test_scores_that_are_not_finite_are_never_saved():
    done = psfluid(*TRAIN, "--local", "--lr", 1e30, "--batch-size", 600)
    assert done.exit_code == 1 and "lower the learning rate" in done.stderr and not Path("model/psfluid.json").exists()


@pytest.mark.slow
def test_the_same_command_resumes_after_its_driver_is_killed():
    flags = shlex.split("train --train a.tsv --local --model lr --epochs 3 --batch-size 4 --keep-last --output")
    with subprocess.Popen([sys.executable, "-m", "psfluid", *flags, "model", "--checkpoint-steps", "5"]) as driver:
        while driver.poll() is None and not list(Path().glob("model/checkpoints/checkpoint-*.json")):
            time.sleep(0.01)
        driver.kill()
    assert "Resuming from step" in psfluid(*flags, "model").stderr
    psfluid(*flags, "whole")
    resumed, whole = (psfluid("predict", folder, "b.tsv.gz").stdout.split() for folder in ("model", "whole"))
    assert resumed == whole and len(whole) == 401


def test_flags_set_the_kinds_and_bad_rows_are_counted():
    spoil(Path("a.tsv"), 7, "x")
    done = psfluid(*TRAIN, "--local", "--skip-bad-rows", "--ignore", "C1,C2", "--ignore", "C3", "--categorical", "I1")
    assert "Skipped 1 bad row. The first: a.tsv, line 7, column 3" in done.stderr and "as asked" in done.stderr
    run = json.loads(Path("model/metrics.json").read_text())
    asked = {column["name"]: column["kind"] for column in run["columns"] if column["why"] == "as asked"}
    assert asked == {"I1": "categorical", "C1": "ignored", "C2": "ignored", "C3": "ignored"}
    assert (run["skipped_rows"], run["train_rows"] + run["eval_rows"]) == (1, 599)


def test_a_model_of_ones_own_scores_without_its_file():
    Path("my.py").write_text(
        "from psfluid import layers\n"
        "def wide(x): return layers.fc(x.dense, 2)\n"
        "def mine(x): return layers.fc(layers.dropout(x.embed('mine', 3), 0.5), 1)\n"
    )
    for function, message in (("absent", "has no function 'absent'"), ("wide", "must return a Variable of shape")):
        assert message in psfluid(*TRAIN, "--local", "--model", f"my.py:{function}").stderr
    assert psfluid(*TRAIN, "--local", "--model", "my.py:mine").exit_code == 0
    Path("my.py").unlink()
    scores = psfluid("predict", "model", "b.tsv.gz", "b.tsv.gz").stdout.split()[1:]
    assert scores[:400] == scores[400:] and len(set(scores)) > 300


def measured(train_file, test_file, flags=""):
    done = psfluid("train", "--train", train_file, "--output", "model", "--local", *flags.split())
    assert done.exit_code == 0, done.stderr
    return json.loads(psfluid("evaluate", "model", test_file, "--json").stdout)


def test_criteo_reaches_auc_076(shared):
    found = measured(shared / "data/criteo/train.tsv.gz", shared / "data/criteo/test.tsv.gz")
    assert found["auc"] >= 0.76 and found["log_loss"] < 0.48


def test_avazu_reaches_auc_070(shared):
    found = measured(shared / "data/avazu/train.csv", shared / "data/avazu/test.csv", "--label click --ignore id")
    assert found["auc"] >= 0.70


@pytest.mark.slow
def test_movielens_beats_user_and_item_biases(shared):
    flags = "--columns user,item,rating,time --label rating"
    assert measured(shared / "data/movielens/u1.base", shared / "data/movielens/u1.test", flags)["rmse"] < 0.96


def test_multislot_is_learnt_by_heart(shared):
    part = shared / "data/multislot/part-0000.gz"
    assert measured(part, part, "--hold-out 0 --epochs 3")["auc"] > 0.95
