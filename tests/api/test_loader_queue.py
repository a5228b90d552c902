"""Scripts log how full a loader's queue is."""

import threading

import numpy as np

import psfluid as fluid


def test_a_loaders_queue_counts_the_batches_that_wait():
    loader = fluid.io.DataLoader.from_generator([fluid.data("x", [None, 1])], capacity=8, iterable=False)
    made, counted = threading.Event(), threading.Event()

    def reader():
        yield from [[np.zeros((1, 1), "float32")]] * 3
        made.set()
        counted.wait(30)

    loader.set_batch_generator(reader)
    assert (loader.queue.size(), loader.queue.capacity()) == (0, 8)
    loader.start()
    assert made.wait(30)
    loader.draw(1)
    assert loader.queue.size() == 2
    counted.set()
    loader.reset()
