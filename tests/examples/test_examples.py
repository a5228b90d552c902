"""Each example learns: on generated data, and on the real data sets as well as a reference model does."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


def run(example, *folder):
    """The lines that an example prints."""
    command = [sys.executable, EXAMPLES / f"{example}.py", *folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    lines = done.stdout.splitlines()
    assert ("generated data" in lines[0]) == (not folder)
    return lines


def figure(line):
    return float(line.rpartition(": ")[2])


@pytest.mark.parametrize(
    ("example", "lowest", "highest"),
    [
        ("digits", 0.95, 1),
        ("sentiment", 0.95, 1),
        ("movielens", 0, 0.7),  # the mean rating gives 1.1
        ("language_model", 1, 3),  # word counts alone give 22
        ("click_model", 0.65, 1),
    ],
)
def test_an_example_learns_generated_data(example, lowest, highest):
    assert lowest <= figure(run(example)[-1]) <= highest


def test_housing_matches_least_squares_on_generated_data():
    *_, exact, trained = run("housing")
    assert figure(trained) == pytest.approx(figure(exact), abs=0.002)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "folder", "lowest", "highest"),
    [
        ("digits", "mnist", 0.96, 1),
        ("sentiment", "sentiment", 0.755, 1),
        ("movielens", "movielens", 0, 0.95),
        ("language_model", "ptb", 1, 350),
        ("click_model", "criteo", 0.75, 1),
    ],
)
def test_an_example_learns_real_data(example, folder, lowest, highest, shared):
    assert lowest <= figure(run(example, shared / "data" / folder)[-1]) <= highest


@pytest.mark.slow
def test_housing_matches_least_squares_on_real_data(shared):
    *_, exact, trained = run("housing", shared / "data" / "housing")
    assert figure(exact) == pytest.approx(32.8, abs=0.05)
    assert figure(trained) == pytest.approx(figure(exact), abs=0.002)
