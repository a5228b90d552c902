"""Importing psfluid on a machine that lacks PyArrow, for work that reads and writes no data files."""

import importlib.machinery
import importlib.util
import sys
from unittest.mock import MagicMock


class _NoPyArrow:
    def find_spec(self, name, path, target=None):
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if name.split(".")[0] == "pyarrow" else None

    def create_module(self, spec):
        return MagicMock(name=spec.name, __path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def do_without_pyarrow():
    if importlib.util.find_spec("pyarrow") is None:
        sys.meta_path.insert(0, _NoPyArrow())
