import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "benchmarks" / "scaling.py"


@pytest.mark.slow
def test_the_interfaces_count_what_a_step_must_move():
    sizes = ["--workloads", "ctr", "--servers", "2", "--trainers", "3", "--large", "2", "2", "--steps", "1"]
    done = subprocess.run([sys.executable, SCRIPT, *sizes], capture_output=True, text=True, timeout=600)
    if "refuses a network namespace" in done.stderr:
        pytest.skip(done.stderr.strip())
    assert done.returncode == 0, done.stderr
    server, trainer = ([*map(float, row)] for row in re.findall(r"\| 3 trainers \| .* (\S+) \+ (\S+) MB", done.stdout))
    dense = 4e-6 * (274 * 400 + 2 * 401 * 400 + 401 * 2)
    assert all(dense < megabytes < dense + 26_000 * (40 + 16) * 1e-6 for megabytes in trainer)
    assert [2 * megabytes for megabytes in server] == pytest.approx([3 * trainer[1], 3 * trainer[0]], rel=0.02)
