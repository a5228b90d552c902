"""Rebuild the models in this folder, and what they give. Needs Paddle Fluid 1.8.5: `python make.py`."""

import json
from pathlib import Path

import numpy as np
from paddle import fluid
from paddle.fluid.proto import framework_pb2

L = fluid.layers
FEEDS = {
    "x": (np.linspace(-1, 2, 12).reshape(6, 2), []),
    "words": (np.linspace(1, -2, 12).reshape(6, 2), [[2, 1, 3]]),
    "first": (np.linspace(-1, 1, 6).reshape(3, 2), []),
    "frames": (np.linspace(-1, 1, 12).reshape(2, 3, 2), []),
}


def integer(value):
    return L.fill_constant([1], "int64", value)


def branches(x):
    def nested():
        return L.cond(L.mean(x) > 1, lambda: L.exp(x), lambda: L.tanh(x))

    return [L.cond(L.mean(x) > 0, nested, lambda: x * 2), L.switch_case(integer(1), [lambda: x + 1, lambda: x * x])]


def switch(x):
    factor = L.fill_constant([1], "float32", 0)
    with L.Switch() as choose:
        with choose.case(L.mean(x) < 0):
            L.assign(L.fill_constant([1], "float32", 2), factor)
        with choose.default():
            L.assign(L.mean(x), factor)
    return [x * factor]


def loop_with_array(x):
    def step(i, state):
        new = L.cond(i < 1, lambda: L.tanh(state), lambda: state * x)
        L.array_write(new, i, array)
        return i + 1, new

    array = L.create_array("float32")
    _, last = L.while_loop(lambda i, _: i < 3, step, [integer(0), x * 2])
    return [last, L.tensor_array_to_tensor(array, 0)[0], L.cast(L.array_length(array), "float32")]


def if_else(x):
    rows = L.IfElse(L.reduce_sum(x, 1, keep_dim=True) > 0)
    with rows.true_block():
        rows.output(L.tanh(rows.input(x)))
    with rows.false_block():
        rows.output(rows.input(x) * 3)
    return rows()


def static_rnn(frames):
    rnn = L.StaticRNN()
    with rnn.step():
        step = rnn.step_input(frames)
        memory = rnn.memory(shape=[-1, 2], batch_ref=step, init_value=0.5)
        hidden = L.tanh(step + memory)
        rnn.update_memory(memory, hidden)
        rnn.output(hidden, step * 2)
    return [rnn()[0]]


def dynamic_rnn(words, first):
    rnn = L.DynamicRNN()
    with rnn.block():
        step, own = rnn.step_input(words), rnn.static_input(first)
        memory, total = rnn.memory(first, need_reorder=True), rnn.memory(shape=[2], value=0.5)
        hidden = L.tanh(step * memory + own * total)
        rnn.update_memory(memory, hidden)
        rnn.update_memory(total, total + hidden)
        rnn.output(hidden)
    return [rnn()]


def export(build, folder):
    place, feed, variables = fluid.CPUPlace(), {}, []
    for name in build.__code__.co_varnames[: build.__code__.co_argcount]:
        array, lengths = FEEDS[name]
        variables.append(fluid.data(name, (-1, *array.shape[1:]), lod_level=len(lengths)))
        feed[name] = fluid.LoDTensor()
        feed[name].set(array.astype("float32"), place)
        feed[name].set_recursive_sequence_lengths(lengths)
    executor = fluid.Executor(place)
    fluid.io.save_inference_model(str(folder), list(feed), build(*variables), executor, None, build.__name__ + ".pb")
    loaded, _, targets = fluid.io.load_inference_model(str(folder), executor, build.__name__ + ".pb")
    results = executor.run(loaded, feed, targets, return_numpy=False)
    path = folder / (build.__name__ + ".pb")
    message = framework_pb2.ProgramDesc.FromString(path.read_bytes())
    for op in (op for block in message.blocks for op in block.ops):
        for trace in [attr for attr in op.attrs if attr.name == "op_callstack"]:
            op.attrs.remove(trace)
    path.write_bytes(message.SerializeToString())

    def listed(value):
        return np.array(value).astype(float).round(6).tolist(), value.recursive_sequence_lengths()

    return {"feeds": {name: listed(value) for name, value in feed.items()}, "results": list(map(listed, results))}


if __name__ == "__main__":
    here, recorded = Path(__file__).resolve().parent, {}
    for model in (branches, switch, loop_with_array, if_else, static_rnn, dynamic_rnn):
        with fluid.program_guard(fluid.Program(), fluid.Program()), fluid.unique_name.guard():
            recorded[model.__name__] = export(model, here)
    (here / "recorded.json").write_text(json.dumps(recorded) + "\n")
