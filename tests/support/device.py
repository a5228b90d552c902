"""Three devices that exist only in tests, and are at least as strict as CuPy's.

Their arrays refuse to mix with the host's or each other's, and to convert silently. They are made and used only on the
current device, and take only the calls in cupy_api.json, which tests/devices/record_cupy.py records.
"""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from psfluid.runtime.place import CPUPlace, CUDAPlace

COUNT = 3
CUPY = json.loads(Path(__file__).with_name("cupy_api.json").read_text())
UFUNCS = {method: set(names.split()) for method, names in CUPY["ufuncs"].items()}
# These compute nothing, so any device may be the current one.
VIEWS = {"reshape", "squeeze", "swapaxes", "transpose", "view", "expand_dims", "moveaxis", "broadcast_to", "shape"}
# What CuPy's `ufunc.at` takes, as its own errors list them.
AT_DTYPES = {"add": "ilefdIL", "subtract": "iI", "maximum": "ilfdIL", "minimum": "ilfdIL"}


class DeviceError(TypeError):
    pass


@dataclass(frozen=True)
class StrictPlace(CUDAPlace):
    @property
    def like(self):
        if self.device_id >= COUNT:
            raise ValueError(f"there is no device {self.name}")
        return DeviceArray(np.empty(0), Device(self.device_id))


@dataclass(frozen=True)
class StrictHost(CPUPlace):
    """The host, as a place from which "gpu:N" is a test device."""

    def gpu(self, index):
        return StrictPlace(index or 0)


@dataclass(frozen=True)
class Device:
    id: int

    def use(self):
        state.current = self

    def synchronize(self):
        for out, values in state.queued.pop(self, ()):
            np.copyto(out, values, "no")


class State(threading.local):
    current = Device(0)
    crossings = None
    launches = None

    def __init__(self):
        self.queued = {}  # for each device, the downloads that nothing has waited for


state = State()


class Crossing(NamedTuple):
    source: str
    target: str
    shape: tuple
    bytes: int


@contextmanager
def crossings():
    """A list of the copies between devices that this thread makes inside the `with`."""
    state.crossings = found = []
    try:
        yield found
    finally:
        state.crossings = None


@contextmanager
def launches():
    """A list of what this thread has a device compute inside the `with`. For each, CuPy launches at least a kernel."""
    state.launches = found = []
    try:
        yield found
    finally:
        state.launches = None


def launched(name):
    if state.launches is not None:
        state.launches.append(name)


def crossed(array, source, target):
    if state.crossings is not None:
        names = ("cpu" if device is None else f"gpu:{device.id}" for device in (source, target))
        state.crossings.append(Crossing(*names, array.shape, array.nbytes))
    return array


def unwrap(value, device):
    if isinstance(value, DeviceArray):
        if value.device != device:
            raise DeviceError(f"an array of {value.device} was used on {device}")
        return value.hidden
    if isinstance(value, np.ndarray):
        raise DeviceError("a host array was mixed with a device's")
    if isinstance(value, list | tuple):
        return type(value)(unwrap(item, device) for item in value)
    if isinstance(value, dict):
        return {key: unwrap(item, device) for key, item in value.items()}
    return value


def wrap(value, device):
    if isinstance(value, np.ndarray | np.generic):
        return DeviceArray(np.asarray(value), device)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(wrap(item, device) for item in value)
    return value


def call(function, args, kwargs, device):
    given = unwrap(args, device)
    result, out = function(*given, **unwrap(kwargs, device)), kwargs.get("out")
    name = getattr(function, "__self__", function).__name__ if function.__name__ == "__call__" else function.__name__
    view = (name == "__getitem__" and not is_fancy(args[1])) or (name == "astype" and result is given[0])
    if not view and name not in (*VIEWS, "empty", "empty_like"):
        launched(name)
    return wrap(result, device) if out is None else out[0] if isinstance(out, tuple) else out


def admit(kind, name, args, kwargs):
    """Refuse a call that CuPy's function or method of that name would."""
    if name not in CUPY[kind]:
        raise DeviceError(f"CuPy has no {name} among its {kind}")
    names = CUPY[kind][name].split()
    if "*" in names and len(args) > names.index("*"):
        raise DeviceError(f"CuPy's {name} does not take {len(args)} arguments")
    if "**kwargs" not in names and (unknown := kwargs.keys() - names):
        raise DeviceError(f"CuPy's {name} does not take {', '.join(unknown)}")
    if name == "repeat" and any(isinstance(arg, DeviceArray) for arg in args[kind == "functions" :]):
        raise DeviceError("CuPy's repeat would wait for its counts")


def is_fancy(index):
    return any(isinstance(item, DeviceArray) for item in (index if isinstance(index, tuple) else [index]))


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, hidden, device):
        self.hidden, self.device = hidden, device

    def get(self, out=None, blocking=True):
        """The one way to the host, as in CuPy. Unless it blocks, `out` is written at the next wait."""
        out = np.empty(self.shape, self.dtype) if out is None else out
        state.queued.setdefault(self.device, []).append((out, self.hidden.copy()))
        if blocking:
            self.device.synchronize()
        return crossed(out, self.device, None)

    def copy(self):
        """The one way to another device: as in CuPy, the copy is made on the current one."""
        if self.device != state.current:
            crossed(self.hidden, self.device, state.current)
        launched("copy")
        return DeviceArray(self.hidden.copy(), state.current)

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        if ufunc.__name__ not in UFUNCS.get(method, ()) or kwargs.keys() - {"out", "dtype", "casting", "axis"}:
            raise DeviceError(f"CuPy has no {ufunc.__name__}.{method} that takes {list(kwargs)}")
        if method == "at" and args[0].dtype.char not in AT_DTYPES.get(ufunc.__name__, "ilIL"):
            raise DeviceError(f"CuPy's {ufunc.__name__}.at does not take {args[0].dtype}")
        if ufunc in (np.floor_divide, np.remainder) and any(getattr(a, "dtype", None) in ("e", "f", "d") for a in args):
            raise DeviceError(f"CuPy's {ufunc.__name__} of floats is inexact")
        return call(getattr(ufunc, method), args, kwargs, state.current)

    def __array_function__(self, function, types, args, kwargs):
        admit("functions", function.__name__, args, kwargs)
        if function in (np.asarray, np.array) and not isinstance(args[0], DeviceArray):  # the one way from the host
            return DeviceArray(crossed(np.array(*args, **kwargs), None, state.current), state.current)
        return call(function, args, kwargs, self._where(function.__name__))

    def _where(self, name):
        return self.device if name in VIEWS else state.current

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "itemsize", "nbytes", "strides", "flags", "T", "mT"):
            return self.hidden.shape if name == "shape" else wrap(getattr(self.hidden, name), self.device)
        if name not in CUPY["methods"]:
            raise AttributeError(f"a device array has no {name}")

        def method(*args, **kwargs):
            admit("methods", name, args, kwargs)
            return call(getattr(np.ndarray, name), (self, *args), kwargs, self._where(name))

        return method

    def __len__(self):
        return len(self.hidden)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        if not any(item is ... for item in index):
            index = (*index, ...)  # as in CuPy, a single element is a view too
        return call(np.ndarray.__getitem__, (self, index), {}, state.current if is_fancy(index) else self.device)

    def __setitem__(self, index, value):
        call(np.ndarray.__setitem__, (self, index, value), {}, state.current)
        if is_fancy(index) and isinstance(value, DeviceArray):
            written = self[index].hidden
            if value.ndim > written.ndim:
                raise DeviceError("CuPy does not drop axes from what it scatters")
            given = np.broadcast_to(value.hidden.astype(self.dtype), written.shape)
            if not np.array_equal(written, given, equal_nan=True):
                raise DeviceError("of several values for one element, a GPU keeps any")

    def refuse(self, *args, **kwargs):
        raise DeviceError("a device array was converted silently")

    __array__ = __bool__ = __int__ = __float__ = __index__ = __iter__ = item = tolist = refuse

    def __repr__(self):
        return f"DeviceArray({self.hidden!r}, {self.device})"
