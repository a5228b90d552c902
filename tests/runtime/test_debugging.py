"""Errors, graphs, generated source, the check for NaNs, and profiles."""

import io
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

import psfluid as fluid
from psfluid import layers
from support.device import StrictPlace
from support.programs import read, started

X = np.float32([[1, 2], [3, 4]])


def test_an_error_while_building_shows_the_operator_its_shapes_and_the_line():
    x, y = fluid.data("x", [None, 784]), fluid.data("y", [128, 10])
    with pytest.raises(ValueError) as caught:
        layers.mul(x, y)
    problem, *rest, line = str(caught.value).splitlines()
    assert problem.startswith("mul: ") and rest == ["  X = x: float32[?, 784]", "  Y = y: float32[128, 10]"]
    assert re.fullmatch(rf"  at {re.escape(__file__)}:\d+: layers.mul\(x, y\)", line)


def test_an_error_while_running_shows_the_true_shapes_and_the_line_that_built_it():
    out = fluid.data("x", [None, 2]) + fluid.data("y", [None, 2])
    with pytest.raises(ValueError, match=r"(?s)elementwise_add: .*x: float32\[2, 2\].*y: float32\[3, 2\].*: out = "):
        started().run(feed={"x": X, "y": np.ones((3, 2), "float32")}, fetch_list=[out])


def test_a_graph_has_a_node_for_each_value_of_a_variable():
    fluid.optimizer.SGD(0.1).minimize(layers.mean(layers.fc(fluid.data("x", [None, 2]), 1)))
    dot = fluid.default_main_program().to_dot()
    assert dot.count('label="fc_0.w_0\\nfloat32[2, 1]"') == dot.count('label="sgd"') == 2
    assert dot.count("shape=box") == len(fluid.default_main_program().global_block().ops)


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_shows_any_name_as_it_is():
    name = 'a"]; b -> c [label="<i>&lt;\\N 名\\'
    x = fluid.data(name, [1])
    layers.cond(x > 0, lambda: layers.relu(x), lambda: -x)
    svg = subprocess.check_output(["dot", "-Tsvg"], input=fluid.default_main_program().to_dot().encode())
    assert {name, "relu", "block 1"} <= {text.text for text in ElementTree.fromstring(svg).findall(".//{*}text")}


def test_the_source_shows_sub_blocks_and_runs_nothing():
    x = fluid.data("x", [1])
    out = layers.Print(layers.cond(x > 0, lambda: layers.tanh(x), lambda: -x))
    source = started().source(feed={"x": [1]}, fetch_list=[out])
    assert source.startswith("def block_0(keys, x):") and re.search(r"tanh_\d\(.*# test_debugging.py:\d+", source)
    compile(source, "source", "exec")


def test_pdb_steps_through_the_source(monkeypatch, capsys):
    out, executor, tracing = layers.square(layers.scale(fluid.data("x", [1]), 3.0)), started(), sys.gettrace()
    monkeypatch.setattr(sys, "stdin", io.StringIO("list\nnext\np scale_0_tmp_0.tolist()\ncontinue\n"))
    with fluid.debug.stepping():
        results = executor.run(feed={"x": [2]}, fetch_list=[out])
    shown = capsys.readouterr().out
    assert results == [36] and "def block_0(keys, x):" in shown and "[6.0]" in shown and sys.gettrace() is tracing


@pytest.mark.parametrize("place", [None, StrictPlace()])
@pytest.mark.parametrize(
    ("value", "message"),
    [
        (-1, r"(?s)^sqrt: its output sqrt_0.tmp_0 has 1 NaN and 0 infinite of 1 values; its inputs are finite.*root ="),
        (0, r"(?s)^sqrt_grad: .* 0 NaN and 1 infinite.*root ="),
        (np.nan, r"its input x has 1 NaN .* already"),
    ],
)
def test_the_first_nan_or_infinity_stops_the_step(place, value, message):
    w = layers.create_parameter([1], "float32", "w", default_initializer=fluid.initializer.Constant(1.0))
    root = layers.sqrt(fluid.data("x", [1]) * w)
    fluid.optimizer.SGD(0.1).minimize(root)
    started()
    executor = fluid.Executor(place, check_nan_inf=True)
    with pytest.raises(ValueError, match=message):
        executor.run(feed={"x": [value]})
    assert read("w") == 1 and executor.run(feed={"x": [4]}, fetch_list=[root]) == [2]


def test_a_profile_counts_each_second_once(monkeypatch):
    clock, profile = [0.0], fluid.debug.Profile()
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    def slow(x):
        clock[0] += 2
        return x

    x = fluid.data("x", [1])
    out = layers.cond(
        x > 0, lambda: layers.py_func(slow, x, x.block.program.current_block().create_var(shape=[1])), lambda: -x
    )
    executor = fluid.Executor(watch=profile)
    for _ in range(3):
        executor.run(feed={"x": [1]}, fetch_list=[out])
    assert str(profile).splitlines()[1].split()[:7] == ["py_func", "3", "6000.000", *["2000.000"] * 3, "100.0%"]


def test_fluids_profiler_times_only_what_runs_inside_it(tmp_path, capsys):
    out, executor = layers.relu(fluid.data("x", [2, 2])), started()
    executor.run(feed={"x": X}, fetch_list=[out])
    for calls in (2, 1):
        with fluid.profiler.profiler("CPU", "total", tmp_path / "profile"):
            executor.run(feed={"x": X}, fetch_list=[out])
            fluid.profiler.reset_profiler()
            for _ in range(calls):
                executor.run(feed={"x": X}, fetch_list=[out])
        executor.run(feed={"x": X}, fetch_list=[out])
        table = capsys.readouterr().out
        assert table == (tmp_path / "profile").read_text() and table.splitlines()[1].split()[:2] == ["relu", str(calls)]
