"""Branches, loops and arrays: state, sparse gradients, what is kept, and mistakes."""

import collections
import tracemalloc

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ir.arrays import TensorArray
from psfluid.ir.types import Kind
from psfluid.passes import types
from support.programs import read, started, tensor

L = fluid.layers


def integer(value):
    return L.fill_constant([1], "int64", value)


def source(name, shape, **options):
    var = fluid.data(name, shape, **options)
    var.stop_gradient = False
    return var


def repeat(count, body, *state):
    return L.while_loop(lambda i, *_: i < count, lambda i, *rest: [i + 1, *body(i, *rest)], [integer(0), *state])[1:]


def for_each(count, body):
    def step(i):
        body(i)
        return []

    repeat(count, step)


def run(fetches, **feed):
    return started().run(feed=feed, fetch_list=fetches)


def ones(*shape):
    return np.ones(shape, "float32")


def watched(record):
    """An Executor that passes each operator, its arguments and its results to `record`."""

    def watch(op, kernel):
        def call(*arguments, **extras):
            results = kernel(*arguments, **extras)
            record(op, arguments, results)
            return results

        return call

    started()
    return fluid.Executor(watch=watch)


@pytest.mark.parametrize(("given", "want"), [(39, 40), (38, 361)])
def test_a_branch_is_an_expression(given, want):
    hidden = fluid.data("hidden", [1], "int64")

    def even():
        half = hidden // 2
        return half * half

    assert run([L.cond(hidden % 2 == 0, even, lambda: hidden + 1)], hidden=np.array([given]))[0] == want


def test_a_loop_yields_the_products_of_two_lists():
    rnn, first, second = L.StaticRNN(), fluid.data("first", [3], "int64"), fluid.data("second", [3], "int64")
    with rnn.step():
        rnn.output(rnn.step_input(first) * rnn.step_input(second))
    assert rnn().shape == (3, 1)
    assert run([rnn()], first=np.array([1, 2, 3]), second=np.array([4, 5, 6]))[0].tolist() == [[4], [10], [18]]


def test_a_block_sees_outer_variables_and_hides_its_own():
    x, inner = fluid.data("x", [1]), []
    L.cond(x > 0, lambda: inner.append(x * 2))
    with pytest.raises(ValueError, match="no variable named"):
        L.square(inner[0])


def test_only_what_a_fetch_needs_is_run():
    x, ran = fluid.data("x", [1]), collections.Counter()
    used, _ = repeat(3, lambda i, a, b: [L.sin(a), L.cos(b)], x * 1, x * 1)
    watched(lambda op, *_: ran.update([op.type])).run(feed={"x": ones(1)}, fetch_list=[used])
    assert (ran["sin"], ran["cos"]) == (3, 0)


def test_steps_are_kept_only_for_a_gradient_that_runs():
    x, kept = source("x", [1]), []
    (y,) = repeat(2, lambda i, a: repeat(3, lambda j, b: [L.sin(b)], a * 1), x * 1)
    (d_x,) = fluid.gradients(y, x)
    executor = watched(lambda op, _, results: op.type == "while" and kept.append(len(results[1])))
    executor.run(feed={"x": ones(1)}, fetch_list=[y])
    executor.run(feed={"x": ones(1)}, fetch_list=[d_x])
    assert kept == [0, 0, 0, 3, 3, 2]


def test_backward_sees_the_masks_that_dropout_drew():
    x = source("x", [200])
    (y,) = repeat(3, lambda i, a: [L.dropout(a, 0.3)], x * 1)
    value, gradient = run([y, *fluid.gradients(y, x)], x=ones(200))
    np.testing.assert_array_equal(value, gradient)
    assert 0.15 < value.mean() < 0.55  # one mask for every step would keep 0.7


@pytest.mark.parametrize("height", [10, None])
@pytest.mark.parametrize("steps", [0, 4])
def test_a_table_keeps_a_sparse_gradient_and_is_updated_in_place(height, steps):
    def step(i, total):
        def lookup():
            return L.reduce_sum(fluid.embedding(i, [height, 2], True, param_attr="table"))

        return [total + L.cond(i != 2, lookup, lambda: L.zeros([1], "float32"))]

    (loss,) = repeat(steps, step, L.zeros([1], "float32"))
    _, [(_, gradient)] = fluid.optimizer.SGD(1.0).minimize(loss)
    assert gradient.desc.type.kind is Kind.ROWS
    seen = {}
    executor = watched(lambda op, arguments, _: seen.update({op.type: arguments}))
    table = fluid.global_scope().get("table")
    executor.run(fetch_list=[loss])
    (rows,) = (argument.rows for argument in seen["sgd"] if hasattr(argument, "rows"))
    assert sorted(rows) == [0, 1, 3][:steps]
    assert fluid.global_scope().get("table") is table


def test_a_value_may_change_its_shape():
    x = source("x", [1, 2])
    (grown,) = repeat(3, lambda i, rows: [L.concat([rows * x, x])], x * 1)
    assert grown.shape == (-1, 2)
    value, gradient = run([grown, *fluid.gradients(grown, x)], x=2 * ones(1, 2))
    assert value[:, 0].tolist() == [16, 8, 4, 2]
    assert gradient.tolist() == [[4 * 8 + 3 * 4 + 2 * 2 + 1] * 2]


def test_a_sum_may_start_as_one_number():
    x, bias = source("x", [2, 3]), source("bias", [1])
    (total,) = repeat(2, lambda i, total: [x + total], bias * 1)
    d_x, d_bias = run(fluid.gradients(total, [x, bias]), x=ones(2, 3), bias=ones(1))
    assert (d_x.tolist(), d_bias.tolist()) == ([[2] * 3] * 2, [6])


def test_each_version_of_a_variable_has_its_own_type():
    x = source("x", [2, 3])
    value = x * x
    loss = L.reduce_sum(value * x)
    L.assign(integer(1), value)
    assert run(fluid.gradients(loss, x), x=ones(2, 3))[0].tolist() == [[3] * 3] * 2


def test_loop_variables_change_together():
    a, b, flag = repeat(3, lambda i, a, b, flag: [b, a, L.logical_not(flag)], integer(1), integer(2), integer(0) > 0)
    assert [value.item() for value in run([a, b, flag])] == [2, 1, True]


def test_a_parameter_is_not_changed_by_being_a_loop_variable():
    w = L.create_parameter([1], "float32", "w", default_initializer=fluid.initializer.Constant(3))
    (y,) = repeat(2, lambda i, a: [a * w], w)
    assert [value.item() for value in run([y, *fluid.gradients(y, w)])] == [27, 27]
    assert read(w.name) == 3


def test_a_variable_keeps_what_an_earlier_step_first_gave_it():
    x, n = source("x", [1]), fluid.data("n", [1], "int64")
    late = fluid.default_main_program().global_block().create_var("late")

    def write():
        L.assign(x * x, late)

    for_each(n, lambda i: L.cond(i == 1, write))
    doubled = late * 2
    fetches = [doubled, *fluid.gradients(doubled, x)]
    assert [value.item() for value in run(fetches, x=3 * ones(1), n=np.array([4]))] == [18, 12]
    with pytest.raises(Exception, match="written only in a branch or loop that has not run"):
        run(fetches, x=ones(1), n=np.array([1]))


def test_stop_gradient_holds_inside_and_on_results():
    x, w, v = source("x", [1]), source("w", [1]), source("v", [1])

    def step(i, a):
        frozen = w * 2
        frozen.stop_gradient = True
        return [a * frozen]

    chosen = L.cond(x > 0, lambda: v * 2, lambda: v)
    chosen.stop_gradient = True
    d_x, d_w, d_v = fluid.gradients(repeat(2, step, x * 1)[0] + chosen, [x, w, v])
    assert d_w is None and d_v is None
    assert run([d_x], x=ones(1), w=ones(1), v=ones(1))[0] == 4


def test_state_changes_inside_blocks_but_not_in_a_test_clone():
    x = fluid.data("x", [None, 2])
    (y,) = repeat(2, lambda i, a: [a + L.batch_norm(x, momentum=0.5, moving_mean_name="mean")], x * 1)
    loss = L.mean(L.square(y))
    forward = fluid.default_main_program().clone(for_test=True)
    fluid.optimizer.SGD(0.1).minimize(loss)
    test = fluid.default_main_program().clone(for_test=True)
    assert [len(block.ops) for block in test.blocks] == [len(block.ops) for block in forward.blocks]
    executor, feed = started(), {"x": np.array([[1, 2], [7, 14]], "float32")}
    executor.run(feed=feed)
    assert read("mean").tolist() == [3, 6]
    np.testing.assert_array_equal(executor.run(test, feed, [y.name]), executor.run(forward, feed, [y.name]))
    assert read("mean").tolist() == [3, 6]


def test_a_result_of_a_block_may_be_made_persistable():
    x, kept = fluid.data("x", [1]), []

    def step(i):
        kept.append(x * L.cast(i, "float32"))
        kept[0].persistable = True

    for_each(2, lambda _: for_each(4, step))
    run([], x=2 * ones(1))
    assert read(kept[0].name) == 6


def test_python_functions_run_once_for_each_step():
    x, calls = source("x", [1]), []

    def step(i, a):
        out = fluid.default_main_program().current_block().create_var(shape=[1])
        L.py_func(lambda a: calls.append("f") or np.array(a) * 2, a, out, lambda a, out, d: np.array(d) * 2)
        return [out]

    assert run(fluid.gradients(repeat(3, step, x * 1), x), x=ones(1))[0] == 8
    assert calls == ["f"] * 3


def test_an_optimizer_may_run_inside_a_branch():
    go = fluid.data("go", [1], "bool")
    w = L.create_parameter([1], "float32", "w", default_initializer=fluid.initializer.Constant(4))

    def train():
        fluid.optimizer.SGD(0.25).minimize(L.mean(L.square(w)))

    L.cond(go, train)
    executor = started()
    for flag in (True, False, True):
        executor.run(feed={"go": np.array([flag])})
    executor.run(fluid.default_main_program().clone(for_test=True), {"go": np.array([True])})
    assert read(w.name) == 1


def test_a_second_derivative_is_refused():
    x = source("x", [1])
    (d_x,) = fluid.gradients(L.cond(x > 0, lambda: x * x, lambda: x), x)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        fluid.gradients(d_x, x)


def test_an_array_never_changes_what_an_older_version_holds():
    rng, versions = np.random.default_rng(0), [(TensorArray(), {})]
    for number in range(300):
        (array, model), index = versions[rng.integers(len(versions))], int(rng.integers(2 ** rng.integers(1, 10)))
        versions.append((array.written(index, number), {**model, index: number}))
    for (array, model), (other, more) in zip(versions, reversed(versions), strict=True):
        assert list(array) == list(TensorArray.of(array)) == list(map(model.get, range(max(model, default=-1) + 1)))
        total = {index: value for index, value in enumerate(array.merged(other, np.add)) if value is not None}
        assert total == {index: model.get(index, 0) + more.get(index, 0) for index in {*model, *more}}


def test_memory_grows_with_the_steps_and_no_faster():
    x, n = source("x", [1]), fluid.data("n", [1], "int64")
    array = L.array_write(x, integer(0))
    for_each(n, lambda i: L.array_write(L.array_read(array, i) + x, i + 1, array))
    fetches, executor, peaks = fluid.gradients(L.tensor_array_to_tensor(array, 0)[0], x), started(), []
    for steps in (1, 300, 1200):
        tracemalloc.start()
        (gradient,) = executor.run(feed={"x": ones(1), "n": np.array([steps])}, fetch_list=fetches)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert gradient == (steps + 1) * (steps + 2) / 2
    assert peaks[2] < 6 * peaks[1]


@pytest.mark.parametrize("lengths", [[], [0, 0], [0, 2, 0]])
def test_dynamic_rnn_takes_empty_sequences(lengths):
    x, rnn = source("x", [None, 2], lod_level=1), L.DynamicRNN()
    with rnn.block():
        step, memory = rnn.step_input(x), rnn.memory(shape=[2], value=1.0)
        rnn.update_memory(memory, memory + step)
        rnn.output(memory + step)
    feed = {"x": tensor(ones(sum(lengths), 2), [lengths])}
    out, gradient = started().run(feed=feed, fetch_list=[rnn(), *fluid.gradients(rnn(), x)], return_numpy=False)
    assert out.recursive_sequence_lengths() == [lengths]
    assert np.array(out)[:, 1].tolist() == [2, 3][: sum(lengths)]
    assert np.array(gradient)[:, 1].tolist() == [2, 1][: sum(lengths)]


def test_step_inputs_must_be_equally_long():
    a, b, rnn = fluid.data("a", [None, 1], lod_level=1), fluid.data("b", [None, 1], lod_level=1), L.DynamicRNN()
    with rnn.block():
        rnn.output(rnn.step_input(a) + rnn.step_input(b))
    with pytest.raises(Exception, match="same lengths"):
        run([rnn()], a=tensor(ones(3, 1), [[1, 2]]), b=tensor(ones(3, 1), [[2, 1]]))


@pytest.mark.parametrize(("index", "problem"), [(0, "not been written"), (5, "its length is 2"), (-1, "negative")])
def test_reading_what_was_never_written_names_the_line(index, problem):
    array = L.array_write(L.ones([1], "float32"), integer(1))
    value = L.cond(integer(1) > 0, lambda: L.array_read(array, integer(index)), lambda: L.ones([1], "float32"))
    with pytest.raises(Exception, match=rf"(?s){problem}.*test_control\.py"):
        run([value])


def test_a_mistake_inside_a_block_leaves_the_program_outside_it():
    with pytest.raises(ValueError, match="same structure"):
        L.while_loop(lambda i: i < 1, lambda i: [i, i], [integer(0)])
    assert fluid.default_main_program().current_block().idx == 0


def test_nested_loops_that_change_shapes_are_not_typed_twice_for_each_level(monkeypatch):
    def grown(depth):
        def step(i, rows):
            return i + 1, L.concat([rows, grown(depth - 1)])

        first = L.ones([1], "float32")
        return L.while_loop(lambda i, _: i < 1, step, [integer(0), first])[1] if depth else first

    rounds, typed, depth = [], types.typed, 12
    monkeypatch.setattr(types, "typed", lambda *args: rounds.append(None) or typed(*args))
    out = grown(depth)
    assert started().run(fetch_list=[out])[0].shape == (depth + 1,)
    assert len(rounds) < depth**3 / 2
