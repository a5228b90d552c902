import numpy as np
import pytest

import psfluid as fluid
from psfluid.kernels import threads
from support.distributed import assert_same_state, click_batches, click_model, on_cluster


@pytest.fixture
def eager_threads(monkeypatch):
    def switch_on():
        monkeypatch.setattr(threads, "BYTES_PER_THREAD", 8)
        monkeypatch.setattr(threads, "_limit", 3)

    return switch_on


@pytest.mark.parametrize("length", [1, 2, 3, 10])
def test_slices_cover_each_item_once(length, eager_threads):
    eager_threads()
    visits, parts = np.zeros(length, int), []
    threads.in_slices(lambda part: parts.append(part) or np.add.at(visits, part, 1), length, 1000)
    assert (visits.tolist(), len(parts)) == ([1] * length, min(length, 3))


def test_a_failure_in_any_thread_is_raised():
    with pytest.raises(ZeroDivisionError):
        threads.in_parallel(lambda index: 1 / (index - 1), 3)


@pytest.mark.parametrize("height", [50, None])
def test_the_number_of_threads_changes_no_bit(height, eager_threads):
    loss, batches = fluid.layers.mean(click_model(height)), click_batches([9, 4], [3, 7], [5], height=height)
    fluid.optimizer.Adam(0.1, lazy_mode=True).minimize(loss)
    fluid.default_startup_program().random_seed = 1
    _, alone = on_cluster(loss, batches, local=True)
    eager_threads()
    assert_same_state(on_cluster(loss, batches, local=True)[1], alone, rtol=0, atol=0)
