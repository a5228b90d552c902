"""Making `import paddle` mean psfluid in a child process and in its own children, and nowhere else."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path


def paddle_environment(base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """`base`, with this folder's `paddle` first on Python's path, and with `python` meaning this interpreter."""

    def prepended(folder: Path, name: str, default: str = "") -> str:
        return os.pathsep.join(filter(None, [str(folder), base.get(name, default)]))

    return {
        **base,
        "PYTHONPATH": prepended(Path(__file__).parent, "PYTHONPATH"),
        "PATH": prepended(Path(sys.executable).parent, "PATH", os.defpath),
    }
