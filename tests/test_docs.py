"""The Python in the docs runs: each page's blocks in order, in one namespace, in an empty folder."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).resolve().parents[1] / "docs"
PAGES = ["debugging.md", "from-fluid.md", "models.md", "programming.md", "readers.md", "saving.md", "training.md"]


def script_of(page):
    """The page with all but its Python blanked, so that a traceback's line numbers are the page's."""
    parts = re.split(r"(?ms)(?<=^```python\n)(.*?)(?=^```$)", page)
    return "".join(part if number % 2 else "\n" * part.count("\n") for number, part in enumerate(parts))


def test_a_script_keeps_only_python_and_keeps_it_on_its_lines():
    page = "# Title\n```python\na = 1\n```\n```sh\nls\n```\n```python\nb = a\n```\n"
    assert script_of(page) == "\n\na = 1\n\n\n\n\n\nb = a\n\n"


@pytest.mark.parametrize("page", PAGES)
def test_the_python_of_a_page_runs(page, tmp_path):
    script = script_of((DOCS / page).read_text("utf-8"))
    assert script.strip(), f"{page} has no Python"
    (tmp_path / page).write_text(script, "utf-8")
    # A process of its own keeps the operators that a page defines out of other tests. The input answers pdb.
    command = [sys.executable, page]
    done = subprocess.run(command, cwd=tmp_path, input="continue\n", capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
