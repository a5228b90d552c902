"""`.pdparams` and `.pdopt`: pickled dicts of arrays, read without running anything that the file names."""

import mmap
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

import numpy as np

from psfluid.api.io.files import opened
from psfluid.ps.store import StoreError

_NAME_TABLE = "StructuredToParameterName@@"  # what Fluid's dynamic graphs add beside the arrays


class _Dtype:
    """Stands in for `np.dtype`, and is only ever a number type."""

    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch(r"[<>|]?[biuf][1248]", code):
            raise ValueError(f"it holds an array of {code!r}, which is not a number type")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for `np.ndarray`, so that NumPy's own unpickling never sees the file's arguments."""

    def __init__(self, shape: tuple = (), dtype: str = "b1", data: bytes = b"") -> None:
        self.__setstate__((1, shape, _Dtype(dtype), False, data))

    def __setstate__(self, state: tuple) -> None:
        self._state = state

    def built(self) -> np.ndarray:
        _, shape, code, fortran, data = self._state
        flat = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, code.dtype)
        return flat.reshape(shape, order="F" if fortran else "C").astype(flat.dtype.newbyteorder("="), order="C")


_ADMITTED = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): lambda *_: _Array(),
    ("numpy._core.multiarray", "_reconstruct"): lambda *_: _Array(),
    ("_codecs", "encode"): lambda text, _: text,  # protocol 2 spells bytes as Latin-1 text
    ("__builtin__", "bytes"): lambda: b"",
    ("collections", "OrderedDict"): lambda items=(): dict(items),
}


class _Unpickler(pickle._Unpickler):
    # The C unpickler and BYTEARRAY8 allocate as much as a length or an index in the file asks for.
    dispatch: ClassVar = {
        code: step for code, step in pickle._Unpickler.dispatch.items() if code != pickle.BYTEARRAY8[0]
    }

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ADMITTED:
            raise ValueError(f"it refers to {module}.{name}, and only arrays are admitted")
        return _ADMITTED[module, name]

    def load_build(self: Any) -> None:
        if not isinstance(self.stack[-2], _Array | _Dtype):
            raise ValueError("it sets the state of something that is not an array")
        self.stack[-2].__setstate__(self.stack.pop())

    dispatch[pickle.BUILD[0]] = load_build


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # NumPy 2's own form names a module that the NumPy beside Fluid lacks.
        is_array = isinstance(value, np.ndarray)
        return (np.ndarray, (value.shape, value.dtype.str, value.tobytes())) if is_array else NotImplemented


def write_arrays(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    """Write a pickle that Fluid can read too."""
    _Pickler(file, protocol=4).dump(dict(arrays))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays in a pickle, by name."""
    with opened(path) as file:
        try:
            # Unlike a file, a mapping allocates only for the bytes that it has.
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                found = _Unpickler(data, encoding="latin1").load()
            if not isinstance(found, dict):
                raise ValueError("it is not a dict")
            found.pop(_NAME_TABLE, None)
            if not all(isinstance(name, str) and isinstance(value, _Array) for name, value in found.items()):
                raise ValueError("it holds something other than arrays by name")
            return {name: value.built() for name, value in found.items()}
        except Exception as problem:  # pickle documents no list of what damage can raise
            reason = problem if isinstance(problem, ValueError) else "it is truncated, or not a pickle"
            raise StoreError(f"{path} is not a file of saved arrays: {reason}") from None
