"""Memory that one process writes and another on the same host reads.

A segment is a memfd, so it has no size limit but RAM, and vanishes with the last process that holds it. Mappings are
dropped, never closed: one lasts exactly as long as the arrays that look into it, so none of those can dangle.
"""

import io
import itertools
import mmap
import os
import secrets
import weakref
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from psfluid.ir.types import VarType, as_dims
from psfluid.kernels.aligned import address_of
from psfluid.proto import ps_pb2

FIRST_BYTES = 1 << 20
KEPT_BYTES = 256 << 20  # pages past this go back to the system as soon as a message does not need them

_NOTHING = np.frombuffer(b"", np.uint8)


class OwnSegment:
    """The segment that this process writes. Raises OSError where there is no memfd."""

    def __init__(self) -> None:
        if not hasattr(os, "memfd_create"):
            raise OSError("this system has no memfd")
        nonce = secrets.token_hex(16)
        self._file = io.FileIO(os.memfd_create(_name(nonce)), "r+")
        self._used = 0
        self._grow(FIRST_BYTES)
        self.offer = ps_pb2.Segment(pid=os.getpid(), fd=self._file.fileno(), nonce=nonce)

    def reserve(self, size: int) -> np.ndarray:
        """Give up the last message, and return writable bytes, at least `size` of them."""
        kept = max(KEPT_BYTES, _whole_pages(size))
        if self._used > kept:
            self._file.truncate(kept)  # frees the pages; the file at once regains its size, so mappings stay whole
            self._file.truncate(len(self._bytes))
        self._used = size
        if size > len(self._bytes):
            self._grow(_whole_pages(2 * size))  # untouched pages cost nothing
        return self._bytes

    def close(self) -> None:
        """Let go of the segment."""
        self._file.close()
        self._bytes = _NOTHING

    def _grow(self, size: int) -> None:
        self._file.truncate(size)
        self._bytes = np.frombuffer(mmap.mmap(self._file.fileno(), size), np.uint8)


class LentArrays:
    """Arrays of these types in one segment, which peers on this host read where they lie."""

    def __init__(self, types: Mapping[str, VarType]) -> None:
        sizes = [_whole_pages((type.size or 0) * type.dtype.itemsize) for type in types.values()]
        self._segment = OwnSegment()
        self._bytes, self.offer = self._segment.reserve(sum(sizes)), self._segment.offer
        self._start = address_of(self._bytes)
        self.arrays: dict[str, np.ndarray] = {
            name: np.ndarray(as_dims(type.shape), type.dtype, self._bytes, start)
            for (name, type), start in zip(types.items(), itertools.accumulate(sizes, initial=0), strict=False)
        }
        weakref.finalize(self, self._segment.close)

    def place_of(self, tensor: Any) -> int | None:
        """Where `tensor` starts in the segment, if it is one stretch of it."""
        is_here = getattr(tensor, "base", None) is self._bytes and tensor.flags.c_contiguous
        return address_of(tensor) - self._start if is_here else None


def lent_arrays(types: Mapping[str, VarType]) -> LentArrays | None:
    """None if there is nothing to lend, or no way to."""
    with suppress(OSError):
        return LentArrays(types) if types else None
    return None


class PeerSegment:
    """The segment that the other end writes. Raises OSError unless `offer` leads to that very segment."""

    def __init__(self, offer: ps_pb2.Segment) -> None:
        path = f"/proc/{offer.pid}/fd/{offer.fd}"
        if os.readlink(path) != f"/memfd:{_name(offer.nonce)} (deleted)":
            raise FileNotFoundError(f"{path} is not the offered segment")
        self._file = io.FileIO(path)
        self._bytes = _NOTHING

    def read(self, size: int) -> np.ndarray:
        """Return read-only bytes, at least `size` of them. Raises ValueError if the segment is smaller."""
        if size > len(self._bytes):
            self._bytes = np.frombuffer(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
            if size > len(self._bytes):
                raise ValueError(f"{size} bytes of tensors do not fit in a shared segment of {len(self._bytes)}")
        return self._bytes

    def close(self) -> None:
        """Let go of the segment."""
        self._file.close()
        self._bytes = _NOTHING


def _name(nonce: str) -> str:
    return f"psfluid-{nonce}"


def _whole_pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE
