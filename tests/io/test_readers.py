"""Reader decorators and loaders: order, errors, and threads that end."""

import gc
import itertools
import multiprocessing
import os
import threading
import traceback

import numpy as np
import pytest

import psfluid as fluid

L, io = fluid.layers, fluid.io
WRAPPERS = {
    "buffered": lambda reader: io.buffered(reader, 2),
    "xmap": lambda reader: io.xmap_readers(lambda sample: sample, reader, 3, 2),
    "multiprocess": lambda reader: io.multiprocess_reader([reader]),
}


@pytest.fixture(autouse=True)
def nothing_is_left_running():
    yield
    gc.collect()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("psfluid-reader")]
    assert not multiprocessing.active_children()


def failing_reader():
    yield [np.ones((1, 1), "float32")]
    raise KeyError("no such word")


def numbers(count):
    return lambda: ([np.full((1, 1), n, "float32")] for n in range(count))


@pytest.mark.parametrize("kind", WRAPPERS)
def test_workers_keep_order_pass_errors_on_and_end_with_their_reader(kind):
    wrap = WRAPPERS[kind]
    assert list(wrap(lambda: [None, *range(50)])()) == [None, *range(50)]
    assert list(io.firstn(wrap(itertools.count), 3)()) == [0, 1, 2]
    with pytest.raises(Exception, match="no such word") as caught:
        list(wrap(failing_reader)())
    assert "in failing_reader" in "".join(traceback.format_exception(caught.value))


def test_several_processes_give_every_sample_and_a_dead_one_is_an_error():
    assert sorted(io.multiprocess_reader([lambda: range(5), lambda: range(5, 9)])()) == list(range(9))
    with pytest.raises(RuntimeError, match="status 3"):
        list(io.multiprocess_reader([itertools.count, lambda: os._exit(3)])())


def test_compose_checks_lengths():
    readers = lambda: [(1, None), (2, 3)], lambda: [None]
    assert list(io.compose(*readers, check_alignment=False)()) == [(1, None, None)]
    with pytest.raises(io.ComposeNotAligned):
        list(io.compose(*readers)())


def test_each_trainer_gets_as_many_batches(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "3")
    monkeypatch.setenv("PADDLE_TRAINER_ID", "1")
    assert list(fluid.contrib.reader.distributed_batch_reader(lambda: range(8))()) == [1, 4]


def test_a_loader_copies_batches_groups_them_by_place_and_can_be_left():
    def refilling():
        array = np.zeros((1, 1), "float32")
        for array[0, 0] in range(5):
            yield [array]

    x = fluid.data("x", [None, 1])
    for drop_last, wanted in ((True, [[0, 1], [2, 3]]), (False, [[0, 1], [2, 3], [4]])):
        loader = io.DataLoader.from_generator([x], 8, return_list=True, drop_last=drop_last)
        loader.set_batch_generator(refilling, fluid.cpu_places(2))
        assert [[np.array(values[0]).item() for values in step] for step in loader] == wanted
    loader.set_batch_generator(numbers(10**9))
    assert np.array(next(iter(loader))[0][0]) == 0


def test_a_started_reader_feeds_clones_and_places_until_it_ends():
    reader = L.double_buffer(L.py_reader(2, [[-1, 1]], ["float32"]))
    out, exe = L.read_file(reader) * 2, fluid.Executor()
    clone = fluid.default_main_program().clone(for_test=True)
    parallel = fluid.CompiledProgram(clone).with_data_parallel(places=fluid.cpu_places(2))
    with pytest.raises(RuntimeError, match="not started"):
        exe.run(fetch_list=[out])
    reader.decorate_tensor_provider(numbers(4))
    for _ in range(2):
        reader.start()
        got = [exe.run(program, fetch_list=[out])[0].ravel().tolist() for program in (None, clone, parallel)]
        assert got == [[0], [2], [4, 6]]
        for _ in range(2):
            with pytest.raises(fluid.core.EOFException):
                exe.run(fetch_list=[out])
        reader.reset()


def test_a_started_readers_error_reaches_the_run():
    x = fluid.data("x", [None, 1])
    reader, exe = L.create_py_reader_by_data(4, [x]), fluid.Executor()
    reader.decorate_batch_generator(numbers(10**9))
    reader.start()
    reader.decorate_batch_generator(failing_reader)
    reader.start()
    assert exe.run(fetch_list=[x]) == [1]
    with pytest.raises(KeyError) as caught:
        exe.run(fetch_list=[x])
    assert caught.traceback[-1].name == "failing_reader"
