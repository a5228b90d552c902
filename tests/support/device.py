"""A device that exists only in tests. Like a GPU's, its arrays refuse to mix with the host's or to convert silently."""

from dataclasses import dataclass

import numpy as np

from psfluid.runtime.place import Place


class DeviceError(TypeError):
    pass


@dataclass(frozen=True)
class StrictPlace(Place):
    @property
    def like(self):
        return DeviceArray(np.empty(0))


def unwrap(value):
    if isinstance(value, DeviceArray):
        return value.hidden
    if isinstance(value, np.ndarray):
        raise DeviceError("a host array was mixed with a device's")
    if isinstance(value, list | tuple):
        return type(value)(map(unwrap, value))
    if isinstance(value, dict):
        return {key: unwrap(item) for key, item in value.items()}
    return value


def wrap(value):
    if isinstance(value, np.ndarray | np.generic):
        return DeviceArray(np.asarray(value))
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(wrap, value))
    return value


def call(function, args, kwargs):
    result = function(*unwrap(args), **unwrap(kwargs))
    out = kwargs.get("out")
    return wrap(result) if out is None else out[0] if isinstance(out, tuple) else out


METHODS = {
    *("all", "any", "argmax", "argmin", "argsort", "astype", "clip", "copy", "cumprod", "cumsum", "dot", "fill"),
    *("flatten", "max", "mean", "min", "nonzero", "prod", "ravel", "repeat", "reshape", "round", "squeeze", "std"),
    *("sum", "swapaxes", "take", "transpose", "var", "view"),
}


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, hidden):
        self.hidden = hidden

    def get(self):
        """The one way to the host, as in CuPy."""
        return self.hidden.copy()

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return call(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function, types, args, kwargs):
        if function in (np.asarray, np.array) and not isinstance(args[0], DeviceArray):  # the one way from the host
            return DeviceArray(np.array(*args, **kwargs))
        return call(function, args, kwargs)

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "itemsize", "nbytes", "strides", "flags", "T", "mT"):
            return self.hidden.shape if name == "shape" else wrap(getattr(self.hidden, name))
        if name in METHODS:
            return lambda *args, **kwargs: call(getattr(self.hidden, name), args, kwargs)
        raise AttributeError(f"a device array has no {name}")

    def __len__(self):
        return len(self.hidden)

    def __getitem__(self, index):
        return wrap(self.hidden[unwrap(index)])

    def __setitem__(self, index, value):
        self.hidden[unwrap(index)] = unwrap(value)

    def refuse(self, *args, **kwargs):
        raise DeviceError("a device array was converted silently")

    __array__ = __bool__ = __int__ = __float__ = __index__ = __iter__ = item = tolist = refuse

    def __repr__(self):
        return f"DeviceArray({self.hidden!r})"
