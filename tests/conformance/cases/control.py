"""Loops, branches, recurrent blocks and tensor arrays. Recorded gradients agree with finite differences."""

import numpy as np
from kit import F, V, case, floats, flow, raises, read, start, weights

ROWS = [[2, 1, 3]]


def integer(L, value):
    return L.fill_constant([1], "int64", value)


def while_counts(L, x, n):
    i, total = integer(L, 0), L.zeros_like(x)
    go = L.less_than(i, n)
    with L.While(go).block():
        L.assign(total + x * L.cast(i, "float32"), total)
        L.increment(i)
        L.less_than(i, n, cond=go)
    return total, i


def while_nested(L, n):
    i, count = integer(L, 0), integer(L, 0)
    outer = L.less_than(i, n)
    with L.While(outer).block():
        j = integer(L, 0)
        inner = L.less_equal(j, i)
        with L.While(inner).block():
            L.increment(count)
            L.increment(j)
            L.less_equal(j, i, cond=inner)
        L.increment(i)
        L.less_than(i, n, cond=outer)
    return count


def while_with_array(L, x):
    i, n = integer(L, 0), integer(L, 3)
    states = L.array_write(x, i)
    go = L.less_than(i, n)
    with L.While(go).block():
        state = L.fc(L.reshape(L.array_read(states, i), [-1, 3]), 3, act="tanh")
        L.increment(i)
        L.array_write(state, i, states)
        L.less_than(i, n, cond=go)
    return L.array_read(states, n), L.array_length(states)


def collatz(L, n):
    def step(n, count):
        return L.cond(n % 2 == 0, lambda: n // 2, lambda: n * 3 + 1), count + 1

    return L.while_loop(lambda n, count: n > 1, step, [L.assign(n), integer(L, 0)])


def while_loop_sum(L, x):
    return L.while_loop(lambda i, s: i < 3, lambda i, s: [i + 1, s + L.tanh(x)], [integer(L, 0), x * 1.0])[1]


flow("while_counts", while_counts, None, x=F(2, 2), n=V([4], fixed=True))
flow("while_runs_zero_times", while_counts, None, x=F(2, 2), n=V([0], fixed=True))
flow("while_nested", while_nested, n=V([4], fixed=True))
flow("while_with_array", while_with_array, x=F(2, 3))
flow("while_loop_with_cond", collatz, n=V([6], fixed=True))
flow(
    "while_loop_until_converged",
    lambda L, x: L.while_loop(lambda r: L.reduce_max(L.abs(r * r - x)) > 1e-2, lambda r: [(r + x / r) / 2], [x + 1]),
    None,
    x=F(2, 2, lo=1, hi=9),
)
flow("while_loop_sum", while_loop_sum, None, x=F(2, 2))


def branches(L, x, flag):
    return L.cond(flag > 0, lambda: L.tanh(x) * x, lambda: L.exp(x) + 1)


def nested_branches(L, x, y):
    return L.cond(L.mean(x) > 0, lambda: L.cond(L.mean(y) > 0, lambda: x + y, lambda: x * y), lambda: x - y)


def first_true(L, x, k):
    return L.case([(k < 1, lambda: x * 2), (k < 5, lambda: L.square(x)), (k < 9, lambda: L.sin(x))], lambda: x + 1)


def by_index(L, x, k):
    table = {1: lambda: x * 2, 4: lambda: L.square(x), 2: lambda: L.sin(x)}
    return [L.switch_case(k, table), L.switch_case(k + 1, table), L.switch_case(k + 1, table, default=lambda: -x)]


flow("cond_true", branches, x=F(2, 2), flag=V([1], fixed=True))
flow("cond_false", branches, x=F(2, 2), flag=V([0], fixed=True))
flow("cond_nested", nested_branches, x=F(2, 2, lo=0.1), y=F(2, 2, hi=-0.1))
flow(
    "cond_several_outputs",
    lambda L, x: L.cond(L.mean(x) > 0, lambda: (x * 2, L.fc(x, 1)), lambda: (x, L.fc(x, 1))),
    x=F(2, 3, lo=0.1),
)
flow("case_takes_the_first_true", first_true, x=F(2, 2), k=V([3], fixed=True))
flow("case_default", first_true, x=F(2, 2), k=V([20], fixed=True))
flow("switch_case", by_index, x=F(2, 2), k=V([2], "int32", fixed=True))


def if_else(L, x, key):
    rows = L.IfElse(key > 0)
    with rows.true_block():
        rows.output(L.fc(rows.input(x), 2, act="tanh"))
    with rows.false_block():
        rows.output(L.fc(rows.input(x), 2))
    return rows()


flow("if_else_splits_rows", if_else, x=F(4, 3), key=V([[1], [0], [0], [1]]))
flow("if_else_one_side_empty", if_else, x=F(2, 3), key=V([[1], [1]]))


def static_rnn(L, x, h0):
    rnn = L.StaticRNN()
    with rnn.step():
        step, previous = rnn.step_input(x), rnn.memory(init=h0)
        hidden = L.fc([step, previous], 3, act="tanh")
        rnn.update_memory(previous, hidden)
        rnn.step_output(hidden)
    return rnn()


def static_lstm(L, x):
    rnn = L.StaticRNN()
    with rnn.step():
        step = rnn.step_input(x)
        h, c = (rnn.memory(shape=[-1, 2], batch_ref=step, init_value=v) for v in (0.0, 0.5))
        new_h, new_c = L.lstm_unit(step, h, c)
        rnn.update_memory(h, new_h)
        rnn.update_memory(c, new_c)
        rnn.output(new_h, new_c)
    return rnn()


flow("static_rnn", static_rnn, x=F(3, 2, 2, fixed=True), h0=F(2, 3))
flow("static_rnn_two_memories", static_lstm, x=F(3, 2, 3, fixed=True))


def dynamic_rnn(L, x, h0=None):
    rnn = L.DynamicRNN()
    with rnn.block():
        step = rnn.step_input(x)
        previous = rnn.memory(shape=[3], value=0.1) if h0 is None else rnn.memory(init=h0, need_reorder=True)
        hidden = L.fc([step, previous], 3, act="tanh")
        rnn.update_memory(previous, hidden)
        rnn.output(hidden)
    return rnn()


def dynamic_rnn_static_input(L, x, context):
    rnn = L.DynamicRNN()
    with rnn.block():
        step, own = rnn.step_input(x), rnn.static_input(context)
        pooled = L.sequence_pool(own, "sum")
        rnn.output(step * pooled, L.tanh(step))
    return rnn()


def dynamic_rnn_over_sentences(L, x):
    rnn = L.DynamicRNN()
    with rnn.block():
        sentence, total = rnn.step_input(x), rnn.memory(shape=[2])
        new = L.tanh(total + L.sequence_pool(sentence, "sum"))
        rnn.update_memory(total, new)
        rnn.output(new)
    return rnn()


flow("dynamic_rnn", dynamic_rnn, x=F(6, 2, lod=ROWS))
flow("dynamic_rnn_initial_state", dynamic_rnn, x=F(6, 2, lod=ROWS), h0=F(3, 3))
flow("dynamic_rnn_static_input", dynamic_rnn_static_input, x=F(6, 2, lod=ROWS), context=F(5, 2, lod=[[1, 2, 2]]))
flow("dynamic_rnn_two_levels", dynamic_rnn_over_sentences, x=F(7, 2, lod=[[1, 3], [2, 1, 3, 1]]))
flow("rnn_with_gru_cell", lambda L, x, n: L.rnn(L.GRUCell(2), x, sequence_length=n)[1], x=F(2, 3, 2), n=V([3, 2]))


def arrays(L, x, y):
    array = L.create_array("float32")
    for i, value in enumerate([x, y, x * y]):
        L.array_write(value, integer(L, i), array)
    return [L.array_read(array, integer(L, i)) for i in (2, 0, 1, 0)] + [L.array_length(array)]


def array_to_tensor(L, x, y):
    array = L.array_write(y, integer(L, 1), L.array_write(x, integer(L, 0)))
    return L.tensor_array_to_tensor(array, axis=1) + L.tensor_array_to_tensor(array, axis=0, use_stack=True)


flow("arrays", arrays, x=F(2, 2), y=F(2, 2))
flow("tensor_array_to_tensor", array_to_tensor, None, x=F(2, 3), y=F(2, 3))


@case
def switch(fluid):
    L = fluid.layers
    step, rate = fluid.data("step", [1]), L.create_global_var([1], 0.0, "float32", persistable=True, name="rate")
    with L.Switch() as choose:
        for limit, value in ((2, 0.1), (5, 0.01)):
            with choose.case(step < limit):
                L.assign(L.fill_constant([1], "float32", value), rate)
        with choose.default():
            L.assign(step * 2, rate)
    exe = start(fluid)
    return {"rates": [exe.run(feed={"step": np.array([s], "float32")}, fetch_list=[rate])[0] for s in (0, 3, 7, 1)]}


@case
def untaken_branch_does_not_run(fluid):
    L = fluid.layers
    hits = L.create_global_var([1], 0, "int64", persistable=True, name="hits")

    def count():
        L.increment(hits)

    returned = L.cond(fluid.data("go", [1], "bool"), count)
    exe = start(fluid)
    for go in (True, False, True, False, False):
        exe.run(feed={"go": np.array([go])})
    return {"returned": returned, "hits": read(fluid, "hits")}


@case
def training_through_cond(fluid):
    L = fluid.layers
    x, task = fluid.data("x", [-1, 3]), fluid.data("task", [1], "int64")
    shared = L.fc(x, 3, act="tanh")
    loss = L.cond(task == 0, lambda: L.mean(L.square(L.fc(shared, 1))), lambda: L.mean(L.fc(shared, 2)))
    fluid.optimizer.SGD(0.3).minimize(loss)
    exe = start(fluid)
    losses = [
        exe.run(feed={"x": floats("x", 4, 3), "task": np.array([t], "int64")}, fetch_list=[loss])[0]
        for t in (0, 1, 0, 0, 1)
    ]
    return dict(weights(fluid), losses=losses)


@case
def illegal_control_flow(fluid):
    L = fluid.layers
    x = fluid.data("x", [2, 2])
    go = L.mean(x) > 0
    return {
        "legal": raises(lambda: L.cond(go, lambda: x, lambda: -x)),
        "float_condition": raises(lambda: L.While(L.mean(x))),
        "wide_condition": raises(lambda: L.While(x > 0)),
        "branches_differ": raises(lambda: L.cond(go, lambda: (x, x), lambda: x)),
        "step_input_outside_block": raises(lambda: L.DynamicRNN().step_input(x)),
    }
