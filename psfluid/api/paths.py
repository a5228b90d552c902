"""Fluid's module paths, as views of psfluid's own modules: importing one never runs a module a second time."""

import builtins
import functools
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

_TOP, _LAYERS = "psfluid", "psfluid.api.layers"

PATHS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        ("compiler", "data_feeder", "dataset", "executor", "input", "lod_tensor", "parallel_executor", "param_attr"),
        (_TOP,),
    ),
    "framework": (_TOP, "psfluid.api.framework"),
    "reader": ("psfluid.api.readers.loaders",),
    **{
        f"layers.{name}": (_LAYERS,)
        for name in ("control_flow", "io", "loss", "metric_op", "nn", "ops", "rnn", "sequence_lod", "tensor")
    },
    **dict.fromkeys(("transpiler.distribute_transpiler", "transpiler.ps_dispatcher"), ("psfluid.api.transpiler",)),
    "layers.utils": (f"{_LAYERS}.utils",),
    "contrib.layers.rnn_impl": (f"{_LAYERS}.stacks",),
    "layers.learning_rate_scheduler": (_LAYERS, "psfluid.api.layers.schedules"),
}
"""Each path below `fluid`, and where its names are found. Every module that `psfluid` exports is a path as well."""

_MIRRORED = ("contrib", "incubate")
"""Packages of `psfluid.api` whose files are laid out as Fluid's are. Each file is a path, and loads on first use."""

PADDLE_PATHS: dict[str, tuple[str, ...]] = {
    "paddle": ("psfluid.api.paddle",),
    "paddle.compat": ("psfluid.api.compat",),
    "paddle.dataset": (),
    "paddle.fluid": (_TOP,),
    "paddle.fluid.data": (_TOP,),
    "paddle.reader": ("psfluid.api.readers.decorators",),
    "paddle.reader.decorator": ("psfluid.api.readers.decorators",),
}

_views: dict[str, ModuleType] = {}


def install() -> None:
    """Make Fluid's paths import below `psfluid`, and its modules say so when they lack a name."""
    top = sys.modules[_TOP]
    exported = {
        name: value
        for name, value in vars(top).items()
        if isinstance(value, ModuleType) and value.__name__.startswith("psfluid.api.") and not name.startswith("_")
    }
    PATHS.update({name: (module.__name__,) for name, module in exported.items()})
    api = Path(__file__).parent
    for file in (file for package in _MIRRORED for file in (api / package).rglob("*.py")):
        path = ".".join(file.relative_to(api).with_suffix("").parts).removesuffix(".__init__")
        PATHS.setdefault(path, (f"psfluid.api.{path}",))
    for path, module in {_TOP: top, **{f"{_TOP}.{name}": module for name, module in exported.items()}}.items():
        vars(module).setdefault("__getattr__", functools.partial(_find, path, ()))
    _add_views({f"{_TOP}.{path}": sources for path, sources in PATHS.items()})
    sys.meta_path.append(_Refusal())


def install_paddle() -> None:
    """Make `paddle` and `paddle.fluid` mean psfluid in this process."""
    _add_views({**PADDLE_PATHS, **{f"paddle.fluid.{path}": sources for path, sources in PATHS.items()}})


def _add_views(table: dict[str, tuple[str, ...]]) -> None:
    for path, sources in table.items():
        view = importlib.util.module_from_spec(ModuleSpec(path, None, is_package=True))
        vars(view).update(
            __getattr__=functools.partial(_find, path, sources), __dir__=functools.partial(_names, sources)
        )
        sys.modules[path] = _views[path] = view


def _names(sources: Sequence[str]) -> list[str]:
    listed = (vars(module).get("__all__", vars(module)) for module in map(importlib.import_module, sources))
    return [name for names in listed for name in names if not name.startswith("_")]


def _find(path: str, sources: Sequence[str], name: str) -> Any:
    """The attribute `name` of the module at `path`, which does not hold it itself."""
    if name == "__all__" and sources:
        # One of Fluid's files has only a part of what its view shows, so `import *` must not hide `range` or `sum`.
        return [name for name in _names(sources) if path.endswith(".layers") or not hasattr(builtins, name)]
    if name == "__version__" or not name.startswith("__"):
        for module in map(importlib.import_module, sources):
            if name in vars(module):
                return vars(module)[name]
    if f"{path}.{name}" in _views:
        return _views[f"{path}.{name}"]
    raise AttributeError(_unsupported(f"{path}.{name}"))


def _unsupported(path: str) -> str:
    if path.startswith("paddle.dataset."):
        return f"{path} is not supported: psfluid downloads no data sets, so read the files with a reader of your own"
    return f"{path} is not supported by psfluid"


class _Refusal:
    """The last finder to be asked for a module, so that one below a Fluid path is known to be missing."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> None:
        parent = fullname.rpartition(".")[0]
        if parent == _TOP or parent in _views:
            # Given the module's name, `from ... import` would replace this message with its own.
            raise ModuleNotFoundError(_unsupported(fullname))
