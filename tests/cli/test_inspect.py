import re
import shutil
from pathlib import Path

from support.commands import psfluid

STORED = Path(__file__).parents[1] / "ps" / "stored"


def test_a_model():
    result = psfluid("inspect", STORED / "model-1", "--verify")
    assert result.exit_code == 0
    assert result.stdout.splitlines() == [
        "psfluid.json: a model, 0.0 MiB in 4 files, verified",
        "  bias   float32[2]",
        "  sized  float32[3, 2]",
        "  table  float32[None, 2]  3 rows",
    ]


def test_checkpoints_and_their_damage(tmp_path):
    folder = shutil.copytree(STORED / "checkpoints-1", tmp_path / "run")
    shown = psfluid("inspect", folder).stdout
    assert "checkpoint-000004.json: step 4, after epoch 1, 4 examples" in shown
    assert "checkpoint-000003.json: step 3, in epoch 1, 3 examples" in shown
    assert re.search(r"table +float32\[None, 2\]  3 rows", shown)
    damaged = next(folder.glob("*/*.arrow"))
    damaged.write_bytes(damaged.read_bytes()[::-1])
    assert psfluid("inspect", folder).exit_code == 0
    result = psfluid("inspect", folder, "--verify")
    assert result.exit_code == 1 and f"{damaged} is damaged" in result.stdout and "cannot be loaded" in result.stderr


def test_a_folder_with_neither(tmp_path):
    result = psfluid("inspect", tmp_path / "absent")
    assert result.exit_code == 1 and "holds neither a saved model nor a checkpoint" in result.stderr
