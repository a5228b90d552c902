import subprocess
import sys

RESERVE_THEN_FORK = """
import os
import numpy as np
from psfluid.tables.slab import reserved

slabs = [reserved(1 << 22, (8,), np.dtype("float32")) for _ in range(4)]
for slab in slabs:
    slab[:1000] = 1
if not (child := os.fork()):
    os._exit(int(slabs[0][999, 7] != 1))
raise SystemExit(os.waitpid(child, 0)[1])
"""


def test_a_process_with_large_tables_can_still_fork():
    assert subprocess.run([sys.executable, "-c", RESERVE_THEN_FORK]).returncode == 0
