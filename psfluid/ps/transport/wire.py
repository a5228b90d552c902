"""Messages to frames and back, in the format that proto/ps.proto describes."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from google.protobuf.message import DecodeError

from psfluid.kernels.threads import in_slices, is_one_slice
from psfluid.proto import ps_pb2
from psfluid.ps.message import Message, Unwritten
from psfluid.ps.transport.shared_memory import LentArrays, OwnSegment, PeerSegment

ALIGNMENT = 64
CHUNK_BYTES = 16 << 20  # the most payload in one frame
MAX_HEADER_BYTES = 4 << 20
MAX_FRAME_BYTES = MAX_HEADER_BYTES + CHUNK_BYTES
MAX_PAYLOAD_BYTES = 1 << 40  # a server that knows its job takes far less
MAX_ENTRIES = 1 << 16  # the tensors of a message, and its numbers
MAX_AXES = 32

_MAX_SPEC_BYTES = 4096  # bounds what the caches hold
_SIZE_BYTES = 4
_ZEROS = bytes(ALIGNMENT)
_DTYPES = {np.dtype(code).name: np.dtype(code).newbyteorder("<") for code in "?bhiqBHIQefd"}


class WireError(ValueError):
    """The other end sent something that the protocol does not allow."""


class Spec(NamedTuple):
    """A tensor without its values."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    room: int  # bytes in the payload, padding included
    place: int | None  # in the sender's lent arrays, for a tensor that is not in the payload
    serialized: bytes


@lru_cache(maxsize=4096)
def describe(name: str, dtype: np.dtype, shape: tuple[int, ...], place: int | None = None) -> Spec:
    """Describe a tensor for the wire. Raises ValueError for one that cannot cross it."""
    return _parse_spec(ps_pb2.Tensor(name=name, dtype=dtype.name, shape=shape, place=place).SerializeToString())


@lru_cache(maxsize=4096)
def _parse_spec(serialized: bytes) -> Spec:
    tensor = ps_pb2.Tensor.FromString(serialized)
    if len(serialized) > _MAX_SPEC_BYTES:
        raise ValueError(f"the name and shape of tensor {tensor.name[:80]!r} take over {_MAX_SPEC_BYTES} bytes")
    dtype = _DTYPES.get(tensor.dtype)
    if dtype is None:
        raise ValueError(f"tensor {tensor.name!r} has dtype {tensor.dtype!r}, not one of {', '.join(_DTYPES)}")
    if len(shape := tuple(tensor.shape)) > MAX_AXES:
        raise ValueError(f"tensor {tensor.name!r} has {len(shape)} axes, over the limit of {MAX_AXES}")
    if not tensor.HasField("place"):
        return Spec(tensor.name, dtype, shape, _aligned(math.prod(shape) * dtype.itemsize), None, serialized)
    if tensor.place % dtype.itemsize:
        raise ValueError(f"tensor {tensor.name!r} is not aligned")
    return Spec(tensor.name, dtype, shape, 0, tensor.place, serialized)


class Carrier(Protocol):
    """A way for the payload to reach the other end."""

    lent: LentArrays | None  # this end's, if the other can read them
    borrowed: PeerSegment | None  # the other end's

    def pack(self, head: bytes, specs: list[Spec], tensors: Iterable[np.ndarray]) -> list[bytes]:
        """Copy the tensors out, and return the frames to send."""

    def unpack(self, size: int, tail: np.ndarray, frames: Iterator[bytes]) -> np.ndarray:
        """Return the payload as read-only bytes. `tail` is what follows the header in its frame."""


class InFrames:
    """Carries the payload through the socket, copying it once on the way out and, if it is chunked, once in."""

    lent: LentArrays | None = None
    borrowed: PeerSegment | None = None

    def pack(self, head: bytes, specs: list[Spec], tensors: Iterable[np.ndarray]) -> list[bytes]:
        frames = []
        pieces: list = [head]
        free = CHUNK_BYTES
        for spec, tensor in zip(specs, tensors, strict=True):
            piece = np.ascontiguousarray(tensor, spec.dtype)
            padding = _ZEROS[: spec.room - piece.nbytes]
            while piece.nbytes > free:
                piece = piece.reshape(-1).view(np.uint8)
                pieces.append(piece[:free])
                frames.append(b"".join(pieces))
                pieces, piece, free = [], piece[free:], CHUNK_BYTES
            pieces += piece, padding
            free -= piece.nbytes + len(padding)  # never negative: a chunk is a multiple of the alignment
        frames.append(b"".join(pieces))
        return frames

    def unpack(self, size: int, tail: np.ndarray, frames: Iterator[bytes]) -> np.ndarray:
        if len(tail) == size:
            return tail
        payload = np.empty(size, np.uint8)  # takes memory only as bytes arrive, whatever the header claims
        piece, filled = tail, 0
        while 0 < len(piece) <= size - filled:
            payload[filled : filled + len(piece)] = piece
            filled += len(piece)
            if filled == size:
                payload.flags.writeable = False
                return payload
            piece = np.frombuffer(next(frames, b""), np.uint8)
        raise ValueError(f"the header announces {size} bytes of tensors, but {filled + len(piece)} came")


@dataclass
class InSharedMemory:
    """Carries the payload in the sender's segment, copying it once."""

    own: OwnSegment
    peer: PeerSegment
    lent: LentArrays | None = None
    borrowed: PeerSegment | None = None

    def pack(self, head: bytes, specs: list[Spec], tensors: Iterable[np.ndarray]) -> list[bytes]:
        payload = self.own.reserve(sum([spec.room for spec in specs]))
        offset = 0
        for (_, dtype, shape, room, _, _), tensor in zip(specs, tensors, strict=True):
            if room:
                _copy(tensor, np.ndarray(shape, dtype, payload, offset))
                offset += room
        return [head]

    def unpack(self, size: int, tail: np.ndarray, frames: Iterator[bytes]) -> np.ndarray:
        if len(tail):
            raise ValueError(f"{len(tail)} bytes follow a header whose tensors are in shared memory")
        return self.peer.read(size)


def encode(message: Message, carrier: Carrier) -> list[bytes]:
    """Turn a message into frames. Unless it `lends` them, its tensors may change once this returns."""
    _require_few(len(message.tensors), len(message.numbers))
    lent = message.lends and carrier.lent
    specs = [
        describe(name, tensor.dtype, tensor.shape, lent.place_of(tensor) if lent else None)
        for name, tensor in message.tensors.items()
    ]
    header = ps_pb2.Header(
        kind=message.kind,
        step=message.step,
        error=message.error,
        number_names=message.numbers.keys(),
        numbers=message.numbers.values(),
        tensors=[spec.serialized for spec in specs],
    ).SerializeToString()
    head = len(header).to_bytes(_SIZE_BYTES, "little") + header
    return carrier.pack(head.ljust(_head_size(len(header)), b"\0"), specs, message.tensors.values())


def decode(frame: bytes, frames: Iterator[bytes], carrier: Carrier, max_bytes: int = MAX_PAYLOAD_BYTES) -> Message:
    """Read the message that starts in `frame` and goes on in `frames`. Its tensors are read-only views."""
    try:
        header_size = int.from_bytes(frame[:_SIZE_BYTES], "little")
        head_size = _head_size(header_size)
        if head_size > len(frame):
            raise ValueError(f"a frame of {len(frame)} bytes is too short for its header")
        header = ps_pb2.Header.FromString(frame[_SIZE_BYTES : _SIZE_BYTES + header_size])
        _require_few(len(header.tensors), max(len(header.number_names), len(header.numbers)))
        names, values = header.number_names[:], header.numbers[:]
        if len(names) != len(values):
            raise ValueError(f"the header has {len(names)} names for {len(values)} numbers")
        specs = list(map(_parse_spec, header.tensors[:]))
        if (size := sum([spec.room for spec in specs])) > max_bytes:
            raise ValueError(f"its tensors are over the limit of {max_bytes:,} bytes")
        payload = carrier.unpack(size, np.frombuffer(frame, np.uint8, offset=head_size), frames)
        tensors = _views(specs, payload, carrier.borrowed)
        numbers = dict(zip(names, values, strict=True))
        if len(tensors) != len(specs) or len(numbers) != len(names):
            raise ValueError("two tensors or two numbers have the same name")
        return Message(header.kind, header.step, numbers, tensors, header.error)
    except (ValueError, DecodeError, MemoryError) as problem:
        raise WireError(f"malformed message: {problem}") from problem


def offer(own: OwnSegment | None, lent: LentArrays | None, peer: int = 0, hatch: int = 0) -> bytes:
    """A frame of the handshake that offers these segments."""
    segment, lent_segment = own.offer if own else None, lent.offer if own and lent else None
    return ps_pb2.Hello(peer=peer, segment=segment, lent=lent_segment, hatch=hatch).SerializeToString()


def accept(hello: ps_pb2.Hello, own: OwnSegment, lent: LentArrays | None, cleanup: ExitStack) -> InSharedMemory:
    """Open the segments that the other end offers. Raises OSError if they are out of reach."""
    peer = cleanup.enter_context(closing(PeerSegment(hello.segment)))
    borrowed = cleanup.enter_context(closing(PeerSegment(hello.lent))) if hello.HasField("lent") else None
    return InSharedMemory(own, peer, lent, borrowed)


def decode_hello(frames: Iterator[bytes]) -> ps_pb2.Hello:
    """Read the next frame of the handshake."""
    try:
        return ps_pb2.Hello.FromString(next(frames))
    except (StopIteration, DecodeError) as problem:
        raise WireError("malformed or missing handshake") from problem


def _copy(source: np.ndarray | Unwritten, target: np.ndarray) -> None:
    if isinstance(source, Unwritten):
        source.write(target)
    elif is_one_slice(traffic := 2 * target.nbytes):
        target[...] = source
    else:
        in_slices(lambda part: np.copyto(target[part], source[part]), len(target), traffic)


def _require_few(tensors: int, numbers: int) -> None:
    if tensors > MAX_ENTRIES or numbers > MAX_ENTRIES:
        raise ValueError(f"{tensors:,} tensors and {numbers:,} numbers are over the limit of {MAX_ENTRIES:,} each")


def _views(specs: list[Spec], payload: np.ndarray, borrowed: PeerSegment | None) -> dict[str, np.ndarray]:
    views: dict[str, np.ndarray] = {}
    offset = 0
    for name, dtype, shape, room, place, _ in specs:
        if place is None:
            views[name] = np.ndarray(shape, dtype, payload, offset)
            offset += room
        elif borrowed:
            views[name] = np.ndarray(shape, dtype, borrowed.read(place + math.prod(shape) * dtype.itemsize), place)
        else:
            raise ValueError(f"tensor {name!r} is in a segment that was never offered")
    return views


def _head_size(header_size: int) -> int:
    size = _aligned(_SIZE_BYTES + header_size)
    if size > MAX_HEADER_BYTES:
        raise ValueError(f"a header of {header_size} bytes is over the limit of {MAX_HEADER_BYTES}")
    return size


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
