"""Putting off the import of Numba, which takes longer than all of psfluid's, until a compiled loop first runs."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

_lock = threading.RLock()
_waiting: list["_StandIn"] = []
_loaded = threading.Event()


def with_numba(make: Callable[[Any], Any]) -> Any:
    """`make(numba)`, or a stand-in for it if Numba is not loaded yet.

    The first use of any stand-in makes them all, in order, and puts the results in their places in psfluid's modules.
    So the compiler meets no stand-in, and a later call through a module's name passes through none.
    """
    with _lock:
        if _loaded.is_set():
            return make(sys.modules["numba"])
        _waiting.append(_StandIn(make))
        return _waiting[-1]


class _StandIn:
    def __init__(self, make: Callable[[Any], Any]) -> None:
        self._make = make

    @functools.cached_property
    def _real(self) -> Any:
        with _lock:
            return _load()[self]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._real(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


@functools.cache
def _load() -> dict[_StandIn, Any]:
    import numba.extending

    made = {stand_in: stand_in._make(numba) for stand_in in _waiting}
    for path, module in sys.modules.copy().items():
        if path.startswith("psfluid."):
            names = vars(module)
            names.update({name: made[value] for name, value in names.copy().items() if type(value) is _StandIn})
    _loaded.set()
    return made
