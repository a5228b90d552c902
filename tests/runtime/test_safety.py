"""The compiler reuses memory and drops operators, and no user can tell."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid import layers
from support.programs import read, started

X = np.float32([[1, -2], [-3, 4]])


def state(name, value=0.0, shape=(2, 2)):
    return layers.create_global_var(list(shape), value, "float32", persistable=True, name=name)


def trained():
    x = fluid.data("x", [None, 2])
    loss = layers.mean(layers.fc(x, 2, param_attr=fluid.ParamAttr("w", fluid.initializer.Constant(1.0))))
    return loss, fluid.default_main_program().global_block().var("w")


def test_a_feed_is_neither_changed_nor_kept_nor_returned():
    x, kept, fed = fluid.data("x", [2, 2]), state("kept"), X.copy()
    layers.assign(x, kept)
    fetches = [x, layers.reshape(x, [4]), layers.relu(x), layers.scale(layers.reshape(x, [4]), 2.0)]
    results = started().run(feed={"x": fed}, fetch_list=fetches)
    assert (fed == X).all() and not any(np.shares_memory(fed, result) for result in results)
    fed[:] = 0
    assert (read("kept") == X).all()


def test_fetches_share_memory_with_nothing():
    loss, w = trained()
    doubled = w * 2
    fluid.optimizer.SGD(1.0).minimize(loss)
    executor, fetches = started(), [w, w, doubled, doubled, layers.reshape(doubled, [4]), layers.reshape(w, [4])]
    results = executor.run(feed={"x": X}, fetch_list=fetches)
    before = [result.copy() for result in results]
    executor.run(feed={"x": X}, fetch_list=fetches)
    weights = read("w")
    for result, old in zip(results, before, strict=True):
        assert (result == old).all()
        result += 100
    assert (read("w") == weights).all()


@pytest.mark.parametrize("alias", ["assign", "reshape", "transpose"])
def test_an_alias_of_a_parameter_keeps_the_value_from_before_the_update(alias):
    loss, w = trained()
    old = getattr(layers, alias)(w, *{"reshape": [[2, 2]], "transpose": [[1, 0]]}.get(alias, []))
    layers.assign(old, state("saved"))
    fluid.optimizer.SGD(1.0).minimize(loss)
    before, after = started().run(feed={"x": X}, fetch_list=[old, w])
    assert (before == 1).all() and (read("saved") == 1).all() and after.tolist() == [[1.5, 1.5], [0.5, 0.5]]


def test_two_persistables_that_are_assigned_one_value_stay_apart():
    value = layers.fill_constant([2, 2], "float32", 3.0) * 2
    layers.assign(value, state("a"))
    layers.assign(value, state("b"))
    executor = started()
    executor.run()
    with fluid.program_guard(fluid.Program(), fluid.Program()):
        a = state("a")
        layers.assign(layers.scale(a, 2.0), a)
        executor.run()
    assert (read("a") == 12).all() and (read("b") == 6).all()
    assert not np.shares_memory(fluid.global_scope().get("a"), fluid.global_scope().get("b"))


def test_an_array_that_is_set_in_the_scope_is_not_trained():
    loss, _ = trained()
    fluid.optimizer.SGD(1.0).minimize(loss)
    executor, mine = started(), X.copy()
    fluid.global_scope().find_var("w").get_tensor().set(mine, fluid.CPUPlace())
    executor.run(feed={"x": X})
    assert (mine == X).all() and (read("w") != X).all()


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_that_overwrite_and_alias_match_numpy(seed):
    rng = np.random.default_rng(seed)
    steps = [
        (lambda a, b: layers.relu(a), lambda a, b: np.maximum(a, 0)),
        (lambda a, b: layers.scale(a, 0.5), lambda a, b: a / 2),
        (lambda a, b: layers.reshape(a, [2, 2]), lambda a, b: a),
        (lambda a, b: layers.transpose(a, [1, 0]), lambda a, b: a.T),
        (lambda a, b: a - b, lambda a, b: a - b),
    ]
    variables, plan = [fluid.data("x", [2, 2]), state("s", 1.0), state("t", -2.0)], []
    for _ in range(12):
        (build, compute), (a, b, target) = steps[rng.integers(len(steps))], rng.integers(len(variables), size=3)
        result = build(variables[a], variables[b])
        if target and rng.random() < 0.5:
            layers.assign(result, variables[target])
        else:
            target, variables = len(variables), [*variables, result]
        plan.append((compute, a, b, target))
    executor, values, fetched = started(), {1: np.ones((2, 2)), 2: np.full((2, 2), -2)}, rng.choice(len(variables), 3)
    for _ in range(3):
        values[0], fed = X, X.copy()
        for compute, a, b, target in plan:
            values[target] = compute(values[a], values[b])
        results = executor.run(feed={"x": fed}, fetch_list=[variables[i] for i in fetched])
        np.testing.assert_allclose([*results, fed, read("s"), read("t")], [values[i] for i in (*fetched, 0, 1, 2)])


def test_dead_operators_do_not_run():
    x, ran = fluid.data("x", [2, 2]), []
    layers.tanh(x)
    layers.assign(layers.square(x), state("kept"))
    started()
    executor = fluid.Executor(watch=lambda op, kernel: lambda *a, **k: ran.append(op.type) or kernel(*a, **k))
    executor.run(feed={"x": X}, fetch_list=[layers.relu(x)])
    assert ran == ["square", "assign", "relu"]


def test_pruning_keeps_the_optimizer_that_is_fetched():
    x, ones = fluid.data("x", [None, 2]), fluid.initializer.Constant(1.0)
    losses = [layers.mean(layers.fc(x, 1, param_attr=fluid.ParamAttr(name, ones))) for name in "ab"]
    first, _ = (fluid.optimizer.SGD(1.0).minimize(loss) for loss in losses)
    executor = started()
    assert len(executor.run(feed={"x": X}, fetch_list=[losses[1], first], use_prune=True)) == 1
    assert (read("a") != 1).all() and (read("b") == 1).all()
    executor.run(feed={"x": X}, fetch_list=first[0])
    assert (read("b") != 1).all()


def test_a_tensor_array_is_fetched_as_a_list():
    x = fluid.data("x", [2, 2])
    array = layers.array_write(x, layers.fill_constant([1], "int64", 0))
    layers.array_write(-x, layers.fill_constant([1], "int64", 1), array)
    for return_numpy in (True, False):
        (items,) = started().run(feed={"x": X}, fetch_list=[array], return_numpy=return_numpy)
        assert [np.array(item).tolist() for item in items] == [X.tolist(), (-X).tolist()]
        assert not np.shares_memory(items[0], X)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "'x', which was not fed"),
        ({"feed": {"x": X.astype("float64")}}, ValueError, r"declared as float32\[\?, 2\], but was fed float64"),
        ({"feed": {"x": X}, "fetch_list": ["absent"]}, ValueError, "no variable named 'absent'"),
        ({"feed": {"x": X}, "fetch_list": [3]}, TypeError, "fetch_list holds"),
        ({"feed": X}, TypeError, "feed is a dict"),
        ({"feed": {"x": X}, "scope": fluid.Scope()}, ValueError, "run the startup Program"),
        ({"program": "main"}, TypeError, "runs a Program"),
    ],
)
def test_a_bad_call_is_named_and_changes_nothing(arguments, error, message):
    fluid.optimizer.SGD(1.0).minimize(trained()[0])
    with pytest.raises(error, match=message):
        started().run(**arguments)
    assert (read("w") == 1).all()
