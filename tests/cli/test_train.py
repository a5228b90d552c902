"""`psfluid train`."""

import gzip
import shlex

import numpy as np
import pytest

from psfluid import __version__
from psfluid.cli import train
from psfluid.data.generate import generate_click_log
from psfluid.data.metrics import auc, log_loss
from psfluid.models.networks import NETWORKS
from support.commands import contents, psfluid, psfluid_process, spoil

TRAIN = ("train", "--train", "a.tsv", "--output", "model")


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
    done = psfluid("train", *flags.split(), "--eval", "b.tsv.gz", "b.tsv.gz", "--local", "--output", "[red]my model")
    assert "1,000 examples" in done.stdout and "on 800 rows of the --eval files" in done.stdout
    assert "predict '[red]my model' b.tsv.gz" in done.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--train [/b]absent.tsv", "[/b]absent.tsv: No such file"),
        ("--train a.tsv --eval absent.tsv", "absent.tsv: No such file"),
        ("--train a.tsv --output a.tsv/model", "a.tsv is not a directory"),
        ("--train a.tsv --lr 1e30", "lower the learning rate"),
        ("--train a.tsv --lr 1e30 --batch-size 600", "lower the learning rate"),
        ("--lr nan", "lr must be positive"),
        ("--model forest", "one of deepfm, dnn"),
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
        ([], "already holds a saved model"),
        (["--overwrite", "--eval", "bad.tsv"], "line 19999, column 3"),
    ]:
        done = psfluid(*TRAIN, "--local", *flags)
        assert done.exit_code == 1 and message in done.stderr and "examples/s" not in done.stderr
    full = psfluid_process(*TRAIN, "--local", "--overwrite", largest_file=100_000)
    assert full.returncode == 1 and full.stderr.endswith("error: model: File too large\n")
    assert contents(tmp_path / "model") == before
    assert psfluid(*TRAIN, "--local", "--overwrite").exit_code == 0
    assert contents(tmp_path / "model").keys() != before.keys()


def test_ray_gives_the_scores_of_a_local_run():
    done = psfluid_process(*TRAIN)
    assert done.returncode == 0, done.stderr
    psfluid("train", "--train", "a.tsv", "--output", "local", "--local")
    on_ray, local = (np.array(psfluid("predict", m, "b.tsv.gz").stdout.split()[1:], float) for m in ("model", "local"))
    assert len(local) == 400
    np.testing.assert_allclose(on_ray, local, rtol=1e-4)


def test_a_bad_line_that_a_trainer_on_ray_finds(tmp_path):
    generate_click_log("a.tsv", 20_000)
    spoil(tmp_path / "a.tsv", 19_999, "[/x]")
    done = psfluid_process(*TRAIN)
    assert done.returncode == 1 and "Traceback" not in done.stderr and not (tmp_path / "model").exists()
    assert done.stderr.endswith("a.tsv, line 19999, column 3: I2 must be an integer or empty, not '[/x]'\n")


@pytest.mark.parametrize("model", NETWORKS)
def test_criteo_reaches_auc_076(shared, model):
    train_file, test_file = (shared / f"data/criteo/{name}.tsv.gz" for name in ("train", "test"))
    psfluid("train", "--train", train_file, "--output", "model", "--model", model, "--local")
    psfluid("predict", "model", test_file, "--output", "scores.csv")
    with gzip.open(test_file, "rt") as lines:
        scores, labels = np.loadtxt("scores.csv", skiprows=1), [int(line[0]) for line in lines]
    assert auc(scores, labels) >= 0.76
    assert log_loss(scores, labels) < 0.48
