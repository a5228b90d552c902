"""Further arguments of the control-flow layers, and the names of their parameters."""

from kit import F, V, flow


def lstm(L, x, n):
    out, (h, c) = L.rnn(L.LSTMCell(2, forget_bias=0.5), x, sequence_length=n, is_reverse=True)
    return out, h, c


def named_gru(fluid, x, h):
    attrs = fluid.ParamAttr(name="w"), fluid.ParamAttr(name="b")
    return fluid.layers.rnn(fluid.layers.GRUCell(2, *attrs, activation=fluid.layers.relu), x, h, time_major=True)


def own_cell(L, x):
    class Cell(L.RNNCell):
        state_shape = [[3], [-1, 2]]  # noqa: RUF012

        def call(self, inputs, states, gain):
            hidden = L.fc([inputs, states[0], states[1]], 3, act="tanh")
            return hidden * gain, [hidden, states[1] + inputs]

    out, states = L.rnn(Cell(), x, gain=2.0)
    return [out, *states]


def branches_with_parameters(L, x, k):
    def branch(width):
        return lambda: L.reduce_sum(L.fc(x, width), 1, keep_dim=True)

    return L.switch_case(k, [(3, branch(1)), (0, branch(2)), (7, branch(3)), (1, branch(4))])


def unlike_branches(L, k):
    return L.cond(
        k > 0,
        lambda: (L.fill_constant([1, 2], "int32", 1), L.fill_constant([2, 3], "bool", True)),
        lambda: (L.fill_constant([3, 4], "float32", 3), L.fill_constant([4], "int64", 2)),
    )


def nested_loop_variables(L, x):
    def step(i, state):
        return [i + 1, {"sum": state["sum"] + x, "pair": [state["pair"][0] * 2, state["pair"][1] - 1]}]

    i = L.fill_constant([1], "int64", 0)
    _, state = L.while_loop(lambda i, state: i < 3, step, [i, {"sum": x * 1, "pair": [x * 2, x * 3]}])
    return [i, state["sum"]] + state["pair"]


def if_else_on_sequences(L, x, key):
    rows = L.IfElse(key > 0)
    with rows.true_block():
        rows.output(L.tanh(rows.input(x)))
    with rows.false_block():
        rows.output(rows.input(x) * 2)
    return rows()


def inner_level(L, x):
    rnn = L.DynamicRNN()
    with rnn.block():
        step, total = rnn.step_input(x, level=1), rnn.memory(shape=[2])
        rnn.update_memory(total, total + step)
        rnn.output(total + step)
    return rnn()


def unordered_memory(L, x, h):
    rnn = L.DynamicRNN()
    with rnn.block():
        step, previous = rnn.step_input(x), rnn.memory(init=h)
        hidden = L.tanh(step * previous)
        rnn.update_memory(previous, hidden)
        rnn.output(hidden)
    return rnn()


def nested_dynamic_rnn(L, x):
    outer = L.DynamicRNN()
    with outer.block():
        sentence, inner = outer.step_input(x), L.DynamicRNN()
        with inner.block():
            word, previous = inner.step_input(sentence), inner.memory(shape=[2])
            hidden = L.fc([word, previous], 2, act="tanh")
            inner.update_memory(previous, hidden)
            inner.output(hidden)
        outer.output(L.sequence_last_step(inner()))
    return outer()


flow("rnn_reversed_lstm", lstm, None, x=F(2, 3, 2), n=V([3, 2]))
flow("rnn_time_major_named_gru", named_gru, None, x=F(3, 2, 2), h=F(2, 2))
flow("rnn_own_cell", own_cell, None, x=F(2, 3, 2))
flow("switch_case_parameter_names", branches_with_parameters, None, x=F(2, 3), k=V([0], fixed=True))
flow("cond_unlike_branches_true", unlike_branches, None, k=V([1], fixed=True))
flow("cond_unlike_branches_false", unlike_branches, None, k=V([0], fixed=True))
flow("while_loop_nested_variables", nested_loop_variables, None, x=F(2, 2))
flow("if_else_on_sequences", if_else_on_sequences, None, x=F(5, 2, lod=[[2, 1, 2]]), key=V([[0], [1], [0]]))
flow("dynamic_rnn_inner_level", inner_level, None, x=F(7, 2, lod=[[1, 3], [2, 1, 3, 1]]))
flow("dynamic_rnn_unordered_memory", unordered_memory, x=F(6, 2, lod=[[2, 1, 3]]), h=F(3, 2))
flow("dynamic_rnn_nested", nested_dynamic_rnn, None, x=F(7, 2, lod=[[1, 3], [2, 1, 3, 1]]))
