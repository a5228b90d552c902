"""The host's loops over images, against the whole-array code that devices run."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from psfluid.kernels import convolution, pooling, schedule
from psfluid.kernels.convolution import CompiledUnfolding, Unfolding
from psfluid.kernels.shifting import Shifting
from psfluid.kernels.windows import Axis


def random_axis(rng, longest, dilations):
    while True:
        length, window, stride, dilation = map(int, rng.integers(1, [longest, 6, 5, dilations + 1]))
        before, after = map(int, rng.integers(0, 5, 2))
        places = (before + length + after - (window - 1) * dilation - 1) // stride + 1
        if places > 0:
            return Axis(length, window, stride, dilation, before, places)


@pytest.mark.parametrize("threads", [1, 3])
def test_the_hosts_convolutions_give_the_products_of_unfolding(threads, monkeypatch):
    monkeypatch.setattr(schedule, "WORK_PER_THREAD", 1)
    monkeypatch.setattr(schedule, "thread_limit", lambda: threads)
    monkeypatch.setattr(convolution, "CHUNK_SIZE", 0)  # so that all work in several chunks
    monkeypatch.setattr(convolution, "CHUNK_PLACES", 50)
    rng = np.random.default_rng(threads)
    for trial in range(150):
        down, across = (random_axis(rng, 12 if trial % 5 else 70, 3) for _ in range(2))
        batch, groups, inputs, outputs = map(int, rng.integers([0, 1, 1, 1], [12, 4, 4, 9]))
        # Small whole numbers sum exactly, in any order.
        images, filters, responses = (
            rng.integers(-3, 4, shape).astype(np.float32)
            for shape in [
                (batch, groups * inputs, down.length, across.length),
                (groups * outputs, inputs, down.window, across.window),
                (batch, groups * outputs, down.places, across.places),
            ]
        )
        shapes = down, across, filters.shape, groups
        plain = Unfolding(*shapes)
        for ours in (Shifting(*shapes, filters.dtype), CompiledUnfolding(*shapes)):
            assert_array_equal(ours.responses(images, filters), plain.responses(images, filters), strict=True)
            assert_array_equal(ours.images(responses, filters), plain.images(responses, filters), strict=True)
            assert_array_equal(ours.filters(images, responses), plain.filters(images, responses), strict=True)


@pytest.mark.parametrize(("largest", "exclusive"), [(True, True), (False, True), (False, False)])
def test_pooling_loops_equal_whole_arrays(largest, exclusive, monkeypatch):
    rng = np.random.default_rng(0)
    for _ in range(100):
        axes, results = [random_axis(rng, 12, 1) for _ in range(2)], []
        x = rng.integers(-3, 4, (2, 3, *(axis.length for axis in axes))).astype(np.float32)  # with many ties
        d_out = rng.random((2, 3, *(axis.places for axis in axes)), np.float32)
        for compiled in (True, False):
            monkeypatch.setattr(pooling, "compilable", lambda _, answer=compiled: answer)
            out = pooling.pooled(x, *axes, largest, exclusive)
            results.append((out, pooling.unpooled(x, *axes, out if largest else None, exclusive, d_out)))
        for ours, plain in zip(*results, strict=True):
            assert_allclose(ours, plain, rtol=1e-5, strict=True)


def test_the_maximum_of_a_window_with_a_nan_is_nan():
    x, axis = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4), Axis(4, 2, 2, 1, 0, 2)
    x[0, 0, 0, 1] = np.nan
    assert_array_equal(pooling.pooled(x, axis, axis, True, True)[0, 0], [[np.nan, 7], [13, 15]])
