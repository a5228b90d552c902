"""Random Programs on random clusters: sync training equals one process."""

import random

import numpy as np
import pytest

import psfluid as fluid
from support.distributed import assert_equals_one_process
from support.programs import tensor

L, optimizer = fluid.layers, fluid.optimizer
WIDTH, HEIGHT = 3, 23


def table(choose, ids, name):
    height, is_sparse = choose.tables.setdefault(name, choose([(HEIGHT, True), (HEIGHT, False), *choose.hashed]))
    attr = fluid.ParamAttr(name, trainable=name != "frozen", learning_rate=2.0 if name == "b" else 1.0)
    return L.embedding(ids, [height, WIDTH], is_sparse, padding_idx=choose([None, 3]), param_attr=attr)


def dynamic_rnn(choose, inputs):
    rnn = L.DynamicRNN()
    with rnn.block():
        word = table(choose, rnn.step_input(inputs["words"]), "a")  # a lookup inside the loop
        previous = rnn.memory(shape=[WIDTH])
        hidden = L.fc([word, previous], WIDTH, act="tanh")
        rnn.update_memory(previous, hidden)
        rnn.output(hidden)
    return L.sequence_last_step(rnn())


def ids_from_a_lookup(choose, inputs):
    return table(
        choose, L.reshape(L.argmax(table(choose, inputs["id"], "frozen"), 1), [-1, 1]) + inputs["id"] // 2, "b"
    )


FEATURES = [
    lambda choose, inputs: table(choose, inputs["id"], choose(["a", "b", "frozen"])),
    lambda choose, inputs: table(choose, (inputs["id"] * 7 + 1) % HEIGHT, "a"),
    lambda choose, inputs: L.sequence_pool(table(choose, inputs["words"], "a"), choose(["sum", "average", "max"])),
    lambda choose, inputs: L.sequence_last_step(L.dynamic_gru(L.fc(table(choose, inputs["words"], "b"), 9), WIDTH)),
    dynamic_rnn,
    ids_from_a_lookup,
]


def doubled_in_python(choose, h):
    out = fluid.default_main_program().current_block().create_var(shape=h.shape, dtype=h.dtype)
    return L.py_func(lambda x: 2 * np.array(x), h, out, backward_func=lambda x, y, dy: 2 * np.array(dy))


def loop(choose, h):
    def body(i, h):
        return [i + 1, L.fc(h, WIDTH, act="tanh")]

    return L.while_loop(lambda i, h: i < 2, body, [L.zeros([1], "int64"), h])[1]


@fluid.operator("soft_cube")
class SoftCube:
    def kernel(self, x):
        return x + 0.1 * x**3

    def backward(self, x, d_out):
        return d_out * (1 + 0.3 * x**2)


LAYERS = [
    lambda choose, h: L.fc(h, WIDTH, act=choose(["tanh", "sigmoid"])),
    lambda choose, h: L.fc(L.fc(h, WIDTH, param_attr="shared", act="tanh"), WIDTH, param_attr="shared"),
    lambda choose, h: L.layer_norm(h, epsilon=0.1),
    lambda choose, h: h - L.reduce_mean(h, 0) * 0.5,
    lambda choose, h: L.cond(L.mean(h) > 0, lambda: L.fc(h, WIDTH), lambda: L.tanh(h)),
    lambda choose, h: SoftCube(L.tanh(h)),
    doubled_in_python,
    loop,
]
LOSSES = [
    lambda cost, inputs, choose: L.mean(cost),
    lambda cost, inputs, choose: 0.1 * L.reduce_sum(cost),
    lambda cost, inputs, choose: L.reduce_sum(cost * inputs["weight"]) / L.reduce_sum(inputs["weight"]),
    lambda cost, inputs, choose: L.mean(cost) + L.mean(L.square(table(choose, inputs["words"], "b"))),
]
RATES = [
    lambda: 0.05,
    lambda: L.exponential_decay(0.05, 2, 0.5),
    lambda: L.linear_lr_warmup(L.piecewise_decay([3], [0.05, 0.02]), 2, 0.01, 0.05),
]
# Large epsilons, since near zero a gradient's rounding would decide the direction of a whole step.
OPTIMIZERS = {
    "SGD": {},
    "Momentum": {"momentum": 0.8},
    "Adagrad": {"epsilon": 1e-2},
    "RowwiseAdagrad": {"epsilon": 1e-2},
    "Adam": {"epsilon": 1e-3},
    "Adamax": {"epsilon": 1e-2},
    "RMSProp": {"epsilon": 1e-3, "momentum": 0.5},
    "Adadelta": {"epsilon": 1e-3},
    "DecayedAdagrad": {"epsilon": 1e-2},
    "Ftrl": {"l2": 1.0},
    "Lamb": {"epsilon": 1e-2},
}
CLIPS = [
    lambda: None,
    lambda: fluid.clip.GradientClipByValue(0.1),
    lambda: fluid.clip.GradientClipByNorm(0.2),
    lambda: fluid.clip.GradientClipByGlobalNorm(0.3),
]


class Chooser:
    def __init__(self, seed):
        self.random, self.tables = random.Random(seed), {}
        self.optimizer = list(OPTIMIZERS)[seed % len(OPTIMIZERS)]
        self.averaged = self([False, False, True])
        self.hashed = [] if self.optimizer == "Lamb" or self.averaged else [(None, True)]

    def __call__(self, options):
        return self.random.choice(options)


def random_program(choose):
    inputs = {
        "id": fluid.data("id", [None, 1], "int64"),
        "words": fluid.data("words", [None, 1], "int64", lod_level=1),
        "weight": fluid.data("weight", [None, 1]),
    }
    features = [choose(FEATURES)(choose, inputs) for _ in range(choose([1, 2, 3]))]
    h = L.fc([*features, fluid.data("x", [None, 2])], WIDTH)
    for _ in range(choose([0, 1, 2, 3])):
        h = choose(LAYERS)(choose, h)
    loss = choose(LOSSES)(L.square_error_cost(L.fc(h, 1), fluid.data("y", [None, 1])), inputs, choose)
    settings = {"grad_clip": choose(CLIPS)(), "regularization": choose([None, fluid.regularizer.L2Decay(0.05)])}
    if choose.optimizer == "Adam":
        settings["lazy_mode"] = choose([False, True])
    getattr(optimizer, choose.optimizer)(choose(RATES)(), **OPTIMIZERS[choose.optimizer], **settings).minimize(loss)
    if choose.averaged:
        optimizer.ExponentialMovingAverage(0.7).update()
    return loss


def random_batches(seed):
    rng = np.random.default_rng(seed)

    def batch(rows):
        lengths = rng.integers(1, 4, rows)
        floats = {
            name: rng.uniform(0.1, 1, (rows, n)).astype("float32") for name, n in {"x": 2, "y": 1, "weight": 1}.items()
        }
        words = tensor(rng.integers(HEIGHT, size=(lengths.sum(), 1)), [lengths.tolist()])
        return {**floats, "id": rng.integers(HEIGHT, size=(rows, 1)), "words": words}

    counts = rng.permutation([4, *rng.integers(0, 5, rng.integers(4))])
    return [[batch(rng.integers(1, 6)) for _ in range(count)] for count in counts]


def check(seed, **options):
    choose = Chooser(seed)
    assert_equals_one_process(random_program(choose), random_batches(seed), pservers=choose([1, 2, 3]), **options)


@pytest.mark.parametrize("seed", range(110))
def test_in_one_thread(seed):
    check(seed)


@pytest.mark.parametrize("seed", [1001, 1002, 1003])
def test_on_ray(seed):
    check(seed, local=False)
