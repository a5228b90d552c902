"""Uploads on a second stream, against a model of CuPy's streams and pool in which work runs in any legal order."""

import random
import weakref
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from psfluid.kernels import cuda_upload


@pytest.fixture(autouse=True)
def one_number_is_large(monkeypatch):
    monkeypatch.setattr(cuda_upload, "LEAST_BYTES", Array.nbytes)


class Stream:
    def __init__(self, gpu):
        self.gpu, self.queue, self.free = gpu, deque(), []  # a task is (whether it can run, what it does)
        gpu.streams.append(self)

    @property
    def done(self):
        return not self.queue

    def submit(self, action, ready=lambda: True):
        self.queue.append((ready, action))

    def record(self):
        event = SimpleNamespace(done=False)
        self.submit(lambda: setattr(event, "done", True))
        return event

    def wait_event(self, event):
        self.submit(lambda: None, lambda: event.done)

    def __enter__(self):
        self.gpu.current = self

    def __exit__(self, *_):
        self.gpu.current = self.gpu.streams[0]


class Array:
    """Its memory goes back to the stream that it came from as soon as Python drops it."""

    nbytes = 8

    def __init__(self, gpu):
        self.gpu, self.memory = gpu, gpu.current.free.pop() if gpu.current.free else np.full(1, -1)
        weakref.finalize(self, gpu.current.free.append, self.memory)

    def copy(self):
        made = Array(self.gpu)
        self.gpu.current.submit(lambda target=made.memory, source=self.memory: np.copyto(target, source))
        return made


class Gpu:
    """Stands in for the module `cupy`."""

    def __init__(self):
        self.streams, self.cuda, self.overlapped = [], self, 0
        self.current, self.pinned_memory, self.pinned = Stream(self), self, np.zeros(1, int)

    def is_memory_pinned(self, address):
        return address == self.pinned.ctypes.data

    def Stream(self, non_blocking):
        assert non_blocking
        return Stream(self)

    def get_current_stream(self):
        return self.current

    def asarray(self, array, order=None):
        made, stream = Array(self), self.current
        staged = array if self.is_memory_pinned(array.ctypes.data) else array.copy()

        def transfer(target=made.memory):
            np.copyto(target, staged)
            self.overlapped += stream is not self.streams[0] and not self.streams[0].done

        stream.submit(transfer)
        return made

    def advance(self, tasks, rng):
        for _ in range(tasks):
            if ready := [stream for stream in self.streams if stream.queue and stream.queue[0][0]()]:
                rng.choice(ready).queue.popleft()[1]()


def read_back(upload_on, seed, pinned=False):
    """What kernels find in 50 uploads from one buffer, each dropped as soon as its reader is queued."""
    gpu, rng, found = Gpu(), random.Random(seed), []
    upload, buffer = upload_on(gpu), gpu.pinned if pinned else np.zeros(1, int)
    for k in range(50):
        buffer[0] = k
        array = upload(buffer)
        gpu.current.submit(lambda memory=array.memory: found.append(memory[0]))
        del array
        gpu.advance(rng.randrange(seed % 12 + 1), rng)
    gpu.advance(1000, rng)
    return found, gpu


@pytest.mark.parametrize("seed", range(24))
def test_every_kernel_reads_its_own_upload(seed, monkeypatch):
    monkeypatch.setattr(cuda_upload, "_MOST_BYTES", 8 * Array.nbytes)
    found, gpu = read_back(lambda gpu: cuda_upload._Lane(gpu).upload, seed)
    assert found == list(range(50)) and gpu.overlapped
    assert len(gpu.streams[1].free) <= 8  # all the memory that the second stream ever took


@pytest.mark.parametrize("large", [False, True])
def test_a_pinned_array_may_be_refilled_at_once(large, monkeypatch):
    monkeypatch.setattr(cuda_upload, "LEAST_BYTES", Array.nbytes + (not large))
    found, gpu = read_back(lambda gpu: cuda_upload._Lane(gpu).upload, 1, pinned=True)
    assert found == list(range(50)) and bool(gpu.overlapped) == large
    assert read_back(lambda gpu: gpu.asarray, 1, pinned=True)[0] != found


def test_the_model_catches_memory_that_crosses_streams():
    def handing_it_over(gpu):
        stream = gpu.Stream(non_blocking=True)

        def upload(array):
            with stream:
                result = gpu.asarray(array)
            gpu.current.wait_event(stream.record())
            return result

        return upload

    assert read_back(handing_it_over, 0)[0] != list(range(50))


def test_an_idle_gpu_has_nothing_to_overlap():
    gpu = Gpu()
    cuda_upload._Lane(gpu).upload(np.array([1]))
    assert [len(stream.queue) for stream in gpu.streams] == [1, 0]


def test_cupy_has_what_the_model_has():
    cupy = pytest.importorskip("cupy")
    assert all(hasattr(cupy.cuda.Stream, name) for name in ("done", "record", "wait_event", "__enter__"))
    assert "non_blocking" in cupy.cuda.Stream.__doc__ and hasattr(cupy.cuda.Event, "done")
    assert callable(cupy.cuda.pinned_memory.is_memory_pinned)
