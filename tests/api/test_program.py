"""The methods of Program, on the examples of Fluid's reference page for it, and the naming of slots."""

import re

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ops.definition import REGISTRY, definition
from support.programs import read, started

FEED = {"image": np.linspace(0, 1, 2 * 784, dtype="float32").reshape(2, 784), "label": np.array([[1], [7]])}


def network():
    image = fluid.layers.data(name="image", shape=[784])
    hidden = fluid.layers.dropout(fluid.layers.fc(input=image, size=200, act="relu"), dropout_prob=0.5)
    label = fluid.layers.data(name="label", shape=[1], dtype="int64")
    return fluid.layers.mean(fluid.layers.cross_entropy(fluid.layers.fc(hidden, size=10, act="softmax"), label))


def listing(program):
    block = program.block(0)
    ops = [(op.type, op.input_arg_names, op.output_arg_names, sorted(op.all_attrs().items())) for op in block.ops]
    return [str(var) for _, var in sorted(block.vars.items())], ops


def test_a_guard_fills_the_programs_that_it_is_given():
    main, startup = fluid.Program(), fluid.Program()
    with fluid.program_guard(main_program=main, startup_program=startup):
        x = fluid.layers.data(name="x", shape=[-1, 784], dtype="float32")
        fluid.layers.data(name="y", shape=[-1, 1], dtype="int32")
        fluid.layers.fc(name="fc", input=x, size=10, act="relu")
    assert "param fc.w_0: float32[784, 10]" in f"{main}" and "relu(X=fc.tmp_1)" in f"{main}"
    assert "fc.w_0 = uniform_random(" in f"{startup}" and "relu" not in f"{startup}"
    assert not fluid.default_main_program().global_block().vars


def test_details_show_what_trains():
    network()
    program = fluid.default_main_program()
    assert "trainable" not in program.to_string(throw_on_error=True, with_details=False)
    assert "trainable=True optimize_attr={'learning_rate': 1.0}" in program.to_string(True, with_details=True)


def test_a_clone_lists_as_the_network_built_again_and_is_independent():
    loss = network()
    clone = fluid.default_main_program().clone(for_test=False)
    fluid.optimizer.SGD(learning_rate=1e-3).minimize(loss)
    again = fluid.Program()
    with fluid.program_guard(again, fluid.Program()), fluid.unique_name.guard():
        network()
    assert listing(clone) == listing(again) != listing(fluid.default_main_program())


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_clone_for_test_never_trains(when):
    loss, main = network(), fluid.default_main_program()
    before = main.clone(for_test=True)
    fluid.optimizer.Momentum(learning_rate=0.01, momentum=0.9).minimize(loss)
    test, executor = before if when == "before" else main.clone(for_test=True), started()
    assert [op.attr("is_test") for op in test.global_block().ops if op.type == "dropout"] == [True]
    weights, first = read("fc_0.w_0"), executor.run(test, FEED, [loss])
    assert executor.run(test, FEED, [loss]) == first and (read("fc_0.w_0") == weights).all()
    executor.run(main, FEED)
    assert executor.run(test, FEED, [loss]) != first  # the two share their parameters


def test_parameters_stay_parameters_when_parsed():
    network()
    main = fluid.default_main_program()
    main.global_block().var("fc_0.b_0").trainable = False
    parsed = fluid.Program.parse_from_string(main.desc.serialize_to_string())
    assert listing(parsed) == listing(main)
    assert [p.trainable for p in parsed.all_parameters()] == [True, False, True, True]
    with pytest.raises(ValueError, match="not a serialized Program"):
        fluid.Program.parse_from_string(b"\xff\xff")


def test_blocks():
    program = fluid.default_main_program()
    assert program.num_blocks == 1
    assert program.global_block() is program.block(0) is program.current_block()
    assert str(program.current_block()) == "block 0:"


@pytest.mark.parametrize("seed", [0, 1])
def test_a_seed_repeats_and_zero_does_not(seed):
    startup = fluid.default_startup_program()
    assert startup.random_seed == 0
    startup.random_seed = seed
    network()
    first, second = (started() and read("fc_0.w_0") for _ in range(2))
    assert startup.random_seed == seed and (first == second).all() == bool(seed)


def test_list_vars():
    fluid.layers.data(name="img", shape=[1, 28, 28], dtype="float32")
    fluid.layers.data(name="label", shape=[128, 1], dtype="int64")
    listed = [str(var) for var in fluid.default_main_program().list_vars()]
    assert listed == ["data img: float32[?, 1, 28, 28]", "data label: int64[?, 128, 1]"]


def test_every_operator_follows_the_naming_rules():
    for op in REGISTRY.values():
        assert all(re.fullmatch(r"[A-Z][A-Za-z0-9]*", slot.name) for slot in op.inputs + op.outputs), op.type
        assert all(re.fullmatch(r"[a-z][a-z0-9_]*", name) for name in op.attributes), op.type
        assert len(op.outputs) != 1 or op.outputs[0].name == "Out", op.type


@pytest.mark.parametrize("act", ["sigmoid", "softmax", "relu", "tanh", "scale", "assign"])
def test_fc_takes_any_operator_from_x_to_out(act):
    assert (definition(act).inputs[0].name, definition(act).outputs[0].name) == ("X", "Out")
    out = fluid.layers.fc(fluid.data("x", [None, 3]), 2, act=act)
    last = fluid.default_main_program().global_block().ops[-1]
    assert (last.type, last.input_names, last.output("Out")) == (act, ["X"], [out.name])


@pytest.mark.parametrize(
    ("slots", "attribute", "rule"),
    [
        ({"outputs": ["Y"]}, "axis", "an only output is named Out"),
        ({"inputs": ["logits"]}, "axis", "slots are CamelCase"),
        ({}, "Axis", "attributes are snake_case"),
    ],
)
def test_names_are_checked_at_registration(slots, attribute, rule):
    cls = type("Misnamed", (), {"__annotations__": {attribute: int}, "kernel": lambda self, x: x})
    with pytest.raises(TypeError, match=rule):
        fluid.operator("misnamed", **slots)(cls)
    assert "misnamed" not in REGISTRY
