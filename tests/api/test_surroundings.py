"""Fluid's module paths, and the names that scripts use around an Executor."""

import importlib
import sys
from collections import Counter

import numpy as np
import pytest

import psfluid as fluid
from psfluid.api.paths import PATHS
from support.programs import started


def test_every_path_imports_and_no_file_runs_twice():
    for path in PATHS:
        dir(importlib.import_module(f"psfluid.{path}"))
    files = Counter(vars(module).get("__file__") for name, module in sys.modules.items() if name.startswith("psfluid"))
    assert [file for file, count in files.items() if file and count > 1] == []


def test_paths_give_the_same_objects():
    import psfluid.layers.control_flow
    from psfluid.compiler import CompiledProgram
    from psfluid.framework import Parameter, Program
    from psfluid.layers import nn
    from psfluid.layers.nn import fc

    import psfluid.data.source

    assert fc is nn.fc is psfluid.layers.fc is fluid.layers.nn.fc
    assert (Program, CompiledProgram) == (fluid.Program, fluid.CompiledProgram)
    assert fluid.executor.Executor is fluid.Executor and fluid.param_attr.ParamAttr is fluid.ParamAttr
    assert issubclass(Parameter, fluid.layers.Variable) and callable(fluid.data)


def test_a_star_import_of_one_file_hides_no_builtin():
    names = {}
    exec("from psfluid.layers.nn import *", names)
    assert "fc" in names and "range" not in names


@pytest.mark.parametrize(
    "line",
    [
        "fluid.dygraph",
        "fluid.layers.yolo_box",
        "fluid.layers.nn.yolo_box",
        "fluid.core.GraphExecutor",
        "import psfluid.dygraph",
        "from psfluid import dygraph",
        "from psfluid.layers import yolo_box",
    ],
)
def test_a_missing_name_says_so(line):
    with pytest.raises(ImportError if "import" in line else AttributeError, match="is not supported by psfluid"):
        exec(line)


def test_devices(monkeypatch):
    monkeypatch.setenv("CPU_NUM", "3")
    assert fluid.cpu_places() == [fluid.core.CPUPlace()] * 3 and len(fluid.cpu_places(2)) == 2
    monkeypatch.setenv("CPU_NUM", "many")
    with pytest.raises(ValueError, match="CPU_NUM"):
        fluid.cpu_places()


def test_versions():
    fluid.require_version("1.6", "1.8.5")
    for bounds in (["1.10"], ["1.5", "1.8"]):
        with pytest.raises(RuntimeError, match=r"stands in for 1\.8\.5"):
            fluid.require_version(*bounds)


def test_var_types():
    types = fluid.core.VarDesc.VarType
    x = fluid.data("x", [None, 2], types.INT64)
    assert x.dtype == types.INT64 != types.FP32 and x.type == types.LOD_TENSOR


def test_memory_usage_is_fluids_estimate():
    fluid.layers.fc(fluid.data("x", [None, 2]), 128)
    assert fluid.contrib.memory_usage(fluid.default_main_program(), 10) == (10.5, 11.0, "KB")


def test_a_layer_written_with_layer_helper():
    def dense(input, size, param_attr=None, bias_attr=None, act=None, name=None):
        helper = fluid.layer_helper.LayerHelper("dense", **locals())
        w = helper.create_parameter(helper.param_attr, [input.shape[1], size], helper.input_dtype())
        out = helper.create_variable_for_type_inference(input.dtype)
        helper.append_op(type="mul", inputs={"X": helper.input(), "Y": w}, outputs={"Out": out})
        return helper.append_activation(helper.append_bias_op(out))

    out = dense(fluid.data("x", [None, 2]), 1, fluid.initializer.Constant(2), fluid.initializer.Constant(1), "relu")
    assert [p.name for p in fluid.default_main_program().all_parameters()] == ["dense_0.w_0", "dense_0.b_0"]
    assert started().run(feed={"x": np.float32([[1, 2], [-1, -2]])}, fetch_list=[out])[0].tolist() == [[7], [0]]
