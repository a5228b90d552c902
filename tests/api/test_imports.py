"""What importing psfluid leaves for later."""

import os
import subprocess
import sys

import pytest

HEAVY = {"cupy", "grpc", "llvmlite", "numba", "pandas", "psutil", "pyarrow", "ray", "scipy"}
LOOPS = """
import numpy as np
import psfluid as fluid
from psfluid.kernels import index, special
index.IdSet(np.int64([3, 1, 3]))
special.tanh(np.ones(3, np.float32))
print("mix is", type(index.mix).__name__)
"""


def python(code, **environment):
    command, env = [sys.executable, "-c", code], {**os.environ, **environment}
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("module", ["psfluid", "psfluid.cli.main"])
def test_importing_loads_no_heavy_package(module):
    loaded = set(python(f"import sys, {module}; print(*sys.modules)").split())
    assert module in loaded
    assert not loaded & HEAVY


def test_a_second_process_compiles_nothing_and_calls_loops_directly():
    python(LOOPS)
    log = python(LOOPS, NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in log
    assert "data saved" not in log
    assert "mix is CPUDispatcher" in log


def test_threads_may_be_the_first_to_run_a_loop():
    code = """
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from psfluid.kernels.index import IdSet
print(*ThreadPoolExecutor(4).map(lambda n: len(IdSet(np.arange(9) % n).ids), [1, 2, 3, 4]))
"""
    assert python(code).split() == ["1", "2", "3", "4"]
