"""Frames that no honest sender makes, and the care of shared segments."""

import os
from contextlib import closing

import numpy as np
import pytest

from psfluid.proto import ps_pb2
from psfluid.ps.message import Message
from psfluid.ps.transport import shared_memory, wire


def head(*tensors, **fields):
    specs = [ps_pb2.Tensor(name="x", dtype=dtype, shape=shape).SerializeToString() for dtype, shape in tensors]
    header = ps_pb2.Header(tensors=specs, **fields).SerializeToString()
    return len(header).to_bytes(4, "little") + header + bytes(-(4 + len(header)) % 64)


def decode(frames, carrier):
    return wire.decode(frames[0], iter(frames[1:]), carrier)


@pytest.fixture
def segments():
    if not hasattr(os, "memfd_create"):
        pytest.skip("needs memfd")
    with closing(shared_memory.OwnSegment()) as own, closing(shared_memory.PeerSegment(own.offer)) as peer:
        yield wire.InSharedMemory(own, peer)


MALFORMED = {
    "too short for its header": [b""],
    "over the limit": [b"\xff" * 64],
    "Error parsing": [b"\x01\0\0\0" + b"\xff" * 60],
    "dtype 'object'": [head(("object", [8])) + bytes(64)],
    "take over 4096 bytes": [head(("int8", [1] * 5000))],
    "dimension": [head(("int8", [0, 2**63]))],
    "announces 128 bytes of tensors, but 64 came": [head(("int8", [128])) + bytes(64)],
    "announces 128 bytes of tensors, but 192 came": [head(("int8", [128])) + bytes(64), bytes(128)],
    "announces 0 bytes of tensors, but 1 came": [head() + b"x"],
    "over the limit of 1,099,511,627,776 bytes": [head(("int8", [2**60, 2**60])) + bytes(64)],
    "33 axes": [head(("int8", [1] * 33)) + bytes(64)],
    "65,537 tensors": [head(*[("int8", [0])] * 65537)],
    "65,537 numbers": [head(number_names=[""] * 65537)],
    "two numbers": [head(number_names=["loss", "loss"], numbers=[1, 2])],
    "same name": [head(("int8", [0]), ("int8", [0]))],
    "1 names for 0 numbers": [head(number_names=["loss"])],
}


@pytest.mark.parametrize("cause", MALFORMED)
def test_malformed_frames_are_refused(cause):
    with pytest.raises(wire.WireError, match=cause):
        decode(MALFORMED[cause], wire.InFrames())


def test_tensors_must_lie_within_the_segment(segments):
    with pytest.raises(wire.WireError, match="do not fit in a shared segment"):
        decode([head(("int8", [shared_memory.FIRST_BYTES + 1]))], segments)
    with pytest.raises(wire.WireError, match="64 bytes follow a header"):
        decode([head(("int8", [64])) + bytes(64)], segments)


def test_a_damaged_header_gives_a_message_or_a_wire_error():
    rng = np.random.default_rng(0)
    message = Message("push", 7, {"loss": 1.0}, {"w": np.ones((3, 5), np.float32), "ids": np.arange(9)})
    (frame,) = wire.encode(message, wire.InFrames())
    refused = 0
    for _ in range(3000):
        damaged = np.frombuffer(frame, np.uint8).copy()
        damaged[rng.integers(0, 80, 2)] = rng.integers(0, 256, 2)
        try:
            tensors = decode([damaged.tobytes()], wire.InFrames()).tensors
        except wire.WireError:
            refused += 1
        else:
            assert sum(tensor.nbytes for tensor in tensors.values()) < len(frame)
    assert refused > 1000


def test_an_ordinary_message_is_one_frame_and_a_long_one_is_chunked():
    def frames(size):
        return wire.encode(Message("push", tensors={"w": np.zeros(size, np.uint8)}), wire.InFrames())

    assert len(frames(8 << 20)) == 1
    assert [len(frame) for frame in frames(wire.CHUNK_BYTES + 1)] == [64 + wire.CHUNK_BYTES, 64]


def test_a_segment_returns_the_pages_of_a_rare_long_message(segments, monkeypatch):
    monkeypatch.setattr(shared_memory, "KEPT_BYTES", 2 << 20)
    for size in (16 << 20, 100, 8 << 20, 100):
        frames = wire.encode(Message("push", tensors={"w": np.ones(size, np.uint8)}), segments)
        assert decode(frames, segments).tensors["w"].sum() == size
        assert os.fstat(segments.own.offer.fd).st_blocks * 512 == max(size, 2 << 20)
