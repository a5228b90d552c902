"""Flags, strings, tensors and hand-written operators, as scripts use them."""

import subprocess
import sys

import numpy as np
import pytest

import psfluid as fluid
from psfluid.api import compat, flags


def test_flags_are_remembered_unless_one_is_refused(monkeypatch):
    monkeypatch.setattr(flags, "_values", dict(flags._values))
    name = "FLAGS_eager_delete_tensor_gb"
    fluid.set_flags({name: 1.0, "FLAGS_check_nan_inf": False})
    with pytest.raises(NotImplementedError, match=r"Executor\(check_nan_inf=True\)"):
        fluid.set_flags({name: 2.0, "FLAGS_check_nan_inf": True})
    with pytest.raises(ValueError, match="FLAGS_reader_queue_speed_test_mode"):
        fluid.set_flags({name: 3.0, "FLAGS_reader_queue_speed_test_mode": True})
    assert fluid.get_flags(name) == fluid.get_flags([name]) == {name: 1.0}


def test_text_and_bytes():
    assert compat.to_text({b"a": b"\xe9"}, "latin-1") == {"a": "é"}
    assert compat.to_bytes({"é"}) == {b"\xc3\xa9"}
    words = [b"a", None, "b"]
    assert compat.to_text(words) == ["a", None, "b"] != words
    assert compat.to_text(words, inplace=True) is words == ["a", None, "b"]


def test_a_script_imports_the_helpers_by_their_paths(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import paddle.compat as cpt\n"
        "from paddle.fluid.average import WeightedAverage\n"
        "from paddle.fluid.contrib.layers import basic_gru, basic_lstm\n"
        "from paddle.fluid.layers.utils import flatten\n"
        "print(flatten([[cpt.to_text(b'a')], 1]))\n"
    )
    assert subprocess.check_output([sys.executable, "-m", "psfluid", "run", script], text=True) == "['a', 1]\n"


@pytest.mark.parametrize("data", [[1, 2], [[0.5, 1.5]]])
def test_a_tensor_is_not_made_from_data(data):
    with pytest.raises(TypeError, match="each level's lengths"):
        fluid.LoDTensor(data)


@pytest.mark.parametrize("attrs", [{}, {"data_layout": "NCHW"}])
def test_data_norm_by_hand_gathers_statistics_only_in_training(attrs):
    x, main = fluid.data("x", [-1, 2]), fluid.default_main_program()
    block, ones = main.global_block(), fluid.initializer.Constant(1)
    totals = {
        slot: fluid.layers.create_parameter([2], "float32", default_initializer=ones)
        for slot in ("BatchSize", "BatchSum", "BatchSquareSum")
    }
    outputs = {slot: block.create_var() for slot in ("Y", "Means", "Scales")}
    block.append_op("data_norm", {"X": x, **totals}, outputs, {"epsilon": 0.0, **attrs})
    loss = fluid.layers.mean(fluid.layers.fc(outputs["Y"], 1))
    fluid.optimizer.SGD(0.1).minimize(loss)
    executor = fluid.Executor()
    executor.run(fluid.default_startup_program())
    for program in (main, main.clone(for_test=True)):
        executor.run(program, {"x": np.float32([[1, 2], [3, 4]])}, [loss.name])
        found = [np.array(fluid.global_scope().find_var(total.name)) for total in totals.values()]
        np.testing.assert_allclose(found, [[3, 3], [5, 7], [5, 11]], rtol=1e-5)
