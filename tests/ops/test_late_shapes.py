"""Lengths that show only in a run are refused before they reach a compiled loop, which checks no bounds."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ir.tensors import LoDTensor
from psfluid.ops.definition import instantiate
from psfluid.ops.metrics import tally
from support.programs import fresh, started


def ones(*shape):
    return np.ones(shape, np.float32)


def sequence(rows):
    return LoDTensor(rows, (np.array([0, len(rows)]),))


IDS = np.zeros((3, 2), np.int64)
MISFITS = [
    ("conv2d", {}, [ones(1, 2, 4, 4), ones(64, 3, 3, 3)], "channels"),
    ("conv2d", {}, [ones(1, 4, 4, 4), ones(64, 3, 3, 3)], "channels"),
    ("conv2d_transpose", {}, [ones(1, 4, 4, 4), ones(1, 1, 2, 2)], "channels"),
    ("batch_norm", {}, [ones(2, 5), *[ones(3)] * 4, None], "each channel"),
    ("batch_norm", {"is_test": True}, [ones(2, 2), *[ones(3)] * 4, None], "each channel"),
    ("cos_sim", {}, [ones(2, 5), ones(2, 3)], "rows of the same shape"),
    ("crf_decoding", {}, [sequence(ones(3, 4)), ones(4, 4), None, None], "two more rows"),
    ("lstm", {}, [sequence(ones(3, 16)), None, ones(1, 2), ones(4, 16), ones(1, 28)], "H0 and C0"),
    ("sequence_enumerate", {"win_size": 2}, [sequence(IDS)], "one id in each row"),
]


@pytest.mark.parametrize(("type", "attrs", "inputs", "problem"), MISFITS)
def test_a_kernel_refuses_inputs_that_do_not_fit(type, attrs, inputs, problem):
    with pytest.raises(ValueError, match=problem):
        instantiate(type, attrs).kernel(*inputs)


def test_a_target_gradient_has_the_shape_of_its_target():
    with fresh():
        x, seed = fluid.data("x", [None, 1, 4, 4]), fluid.data("seed", [None, 1, 2, 2])
        x.stop_gradient = False
        out = fluid.layers.pool2d(x, 2, "avg", 2)
        with pytest.raises(ValueError, match="its target gradient is"):
            fluid.gradients(out, x, fluid.data("wide", [None, 1, 2, 3]))
        gradient, executor = fluid.gradients(out, x, seed), started()
        (d_x,) = executor.run(feed={"x": ones(2, 1, 4, 4), "seed": ones(2, 1, 2, 2)}, fetch_list=gradient)
        np.testing.assert_array_equal(d_x, ones(2, 1, 4, 4) / 4)
        with pytest.raises(ValueError, match="reshape"):
            executor.run(feed={"x": ones(2, 1, 4, 4), "seed": ones(3, 1, 2, 2)}, fetch_list=gradient)


def test_a_float16_certainty_falls_in_the_last_bin():
    positives, negatives = tally(np.ones(3, np.float16), np.array([1, 0, 0]), 4096)
    assert (positives[-1], positives.sum(), negatives[-1], negatives.sum()) == (1, 1, 2, 2)
