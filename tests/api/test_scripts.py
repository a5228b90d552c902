"""Where psfluid parts from Fluid on what scripts do. The cases in conformance/cases/scripts_more.py show the rest."""

import numpy as np
import pytest

import psfluid as fluid
from support.programs import read, started


def test_what_could_be_a_condition_has_no_truth_value():
    x = fluid.data("x", [None, 3])
    for condition in (x > 0, x == x, fluid.layers.mean(x)):
        with pytest.raises(TypeError, match=r"use layers\.cond"):
            bool(condition)


def test_weights_on_the_left_line_up_with_features():
    x, weights = fluid.data("x", [None, 2]), fluid.layers.assign(np.float32([1, 10]))
    (out,) = fluid.Executor().run(feed={"x": np.ones((3, 2), "float32")}, fetch_list=[weights * x])
    assert out.tolist() == [[1, 10]] * 3


def test_a_wrong_feed_does_not_replace_a_parameter():
    w = fluid.layers.create_parameter([2], "float32", default_initializer=fluid.initializer.Constant(3.0))
    with pytest.raises(ValueError, match=r"is declared as float32\[2\]"):
        started().run(feed={w.name: np.ones(5, "float32")}, fetch_list=[w * 2])
    assert read(w.name).tolist() == [3, 3]


def test_an_attribute_that_would_change_a_result_is_refused_by_name():
    x = fluid.data("x", [None, 2])
    with pytest.raises(ValueError, match="attribute fuse_relu=True"):
        x.block.append_op("scale", {"X": x}, {"Out": x.block.create_var()}, {"fuse_relu": True})


def test_a_cloned_variable_means_the_same_state():
    w = fluid.layers.create_parameter([2], "float32", default_initializer=fluid.initializer.Constant(3.0))
    executor, other = started(), fluid.Program()
    with fluid.program_guard(other):
        doubled = other.global_block()._clone_variable(w) * 2
    assert executor.run(other, fetch_list=[doubled])[0].tolist() == [6, 6] and doubled.op.type == "scale"
