"""The module that `import paddle` finds under `psfluid run`. It puts another in its own place.

A script may start a Python of any version that has no psfluid. That one gets its own Paddle.
"""

import importlib
import importlib.util
import os
import sys

if __name__ == "paddle":
    if importlib.util.find_spec("psfluid"):
        importlib.import_module("psfluid.api.paths").install_paddle()
    else:
        _here = os.path.dirname(os.path.abspath(__file__))
        sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
        del sys.modules["paddle"]
        importlib.import_module("paddle")
