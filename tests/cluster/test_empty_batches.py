"""Steps in which no trainer has an example."""

import numpy as np
import pytest

import psfluid as fluid
from support.distributed import assert_same_state, click_model
from support.saving import clicks, run


def with_gaps(rank, trainers, epoch):
    for batch in clicks((3,))(rank, trainers, epoch):
        yield {name: value[:0] for name, value in batch.items()}
        yield batch


@pytest.mark.parametrize("mode", ["sync", "hybrid", "async", "geo"])
def test_empty_batches_change_nothing(mode):
    fluid.default_startup_program().random_seed = 3
    loss = fluid.layers.mean(click_model(None))
    if mode in ("async", "geo"):  # on an empty batch, this factor's gradient is NaN
        loss *= fluid.layers.create_parameter([1], "float32")
    fluid.optimizer.SGD(0.1).minimize(loss)
    with np.errstate(all="ignore"):
        got, want = (run(loss, data, mode=mode) for data in (with_gaps, clicks((3,))))
    if mode in ("sync", "hybrid"):
        assert got[0].losses[::2] == [0, 0, 0]
        del got[0].losses[::2]
    np.testing.assert_allclose(got[0].losses, want[0].losses, rtol=1e-6)  # hybrid mode adds pushes in any order
    assert_same_state(got[1], want[1])
