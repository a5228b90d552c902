import psfluid as fluid
from psfluid.api.layer import emit
from support.samples import floats, scenario, values

L = fluid.layers


def integer(value):
    return L.fill_constant([1], "int64", value)


def loop_with_branch(x, w):
    def step(i, state):
        return i + 1, L.cond(i % 2 == 0, lambda: L.tanh(state * w), lambda: state + x)

    return L.while_loop(lambda i, _: i < 4, step, [integer(0), x * 1.0])[1]


def arrays(x, y):
    array = L.array_write(y, integer(1), L.array_write(x, integer(0)))
    first = L.array_read(array, integer(0))
    L.array_write(x * y, integer(0), array)
    joined, stacked = L.tensor_array_to_tensor(array, -1), L.tensor_array_to_tensor(array, 1, use_stack=True)
    return first, joined, stacked, L.array_length(array)


def static_rnn(x, first):
    rnn = L.StaticRNN()
    with rnn.step():
        memory = rnn.memory(first)
        hidden = L.tanh(rnn.step_input(x) * memory)
        rnn.update_memory(memory, hidden)
        rnn.output(hidden)
    return rnn()


def dynamic_rnn(x, first, context):
    rnn = L.DynamicRNN()
    with rnn.block():
        step, own = rnn.step_input(x), rnn.static_input(context)
        memory, total = rnn.memory(first, need_reorder=True), rnn.memory(shape=[2], value=0.5, dtype=x.dtype)
        pooled = L.sequence_pool(step, "sum") if step.lod_level else step
        hidden = L.tanh(pooled * memory + L.sequence_pool(own, "sum") * total)
        rnn.update_memory(memory, hidden)
        rnn.update_memory(total, total + hidden)
        rnn.output(hidden, L.square(step))
    return rnn()


def split_and_merge(x, mask):
    true, false = emit("split_lod_tensor", x, mask)
    return emit("merge_lod_tensor", L.tanh(true), L.square(false), mask), true


scenario("while", loop_with_branch, floats(2, 3), floats(2, 3))
scenario("write_to_array", arrays, floats(2, 3), floats(2, 3))
scenario("tensor_to_array", static_rnn, floats(3, 2, 2), floats(2, 2))
for lod in ([[2, 0, 4]], [[1, 0, 3], [2, 1, 0, 3]]):
    scenario("lod_tensor_to_array", dynamic_rnn, floats(6, 2, lod=lod), floats(3, 2), floats(5, 2, lod=[[1, 2, 2]]))
for mask in ([[1], [0], [1]], [[0], [0], [0]]):
    scenario("split_lod_tensor", split_and_merge, floats(3, 2), values(mask, "bool"))
    scenario("split_lod_tensor", split_and_merge, floats(5, 2, lod=[[2, 0, 3]]), values(mask, "bool"))
