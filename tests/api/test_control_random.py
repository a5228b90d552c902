"""Random nested control flow, against the same statements run by Python."""

import copy

import numpy as np
import pytest

import psfluid as fluid
from support.contract import enforce

L = fluid.layers
REGISTERS, SLOTS, WIDTH = 4, 3, 2
FORMULAS = [
    lambda f, a, b, w: f.tanh(a * w + b),
    lambda f, a, b, w: f.sin(a) * b,
    lambda f, a, b, w: a - 0.5 * f.cos(b),
    lambda f, a, b, w: a,
    lambda f, a, b, w: f.tanh(w),
]


def statements(rng, depth):
    def pick(count=REGISTERS):
        return int(rng.integers(count))

    def one():
        kind = rng.choice(["set", "set", "store", "load"] + ["while", "while_loop", "cond", "switch"] * (depth > 0))
        if kind == "set":
            return kind, pick(), pick(len(FORMULAS)), pick(), pick()
        if kind in ("store", "load"):
            return kind, pick(), pick(SLOTS)
        if kind in ("while", "while_loop"):
            return kind, pick(4), statements(rng, depth - 1)
        return kind, pick(), pick(), statements(rng, depth - 1), statements(rng, depth - 1)

    return [one() for _ in range(1 + pick(3))]


def interpret(block, registers, array, w, turn):
    for kind, *args in block:
        if kind == "set":
            registers[args[0]] = FORMULAS[args[1]](np, registers[args[2]], registers[args[3]], w)
        elif kind == "store":
            array[(args[1] + turn) % SLOTS] = registers[args[0]]
        elif kind == "load":
            registers[args[0]] = array[(args[1] + turn) % SLOTS]
        elif kind in ("while", "while_loop"):
            for i in range(args[0]):
                interpret(args[1], registers, array, w, i)
        else:
            taken = registers[args[0]].sum() > 0.01
            interpret(args[2] if taken else args[3], registers, array, w, turn)
            if kind == "cond":
                registers[args[1]] = registers[args[0]] if taken else np.sin(registers[args[1]])


def integer(value):
    return L.fill_constant([1], "int64", value)


def build(block, registers, array, w, turn):
    def statement(kind, *args):
        def run(inner, turn=turn, then=lambda: None):
            build(inner, registers, array, w, turn)
            return then()

        if kind == "set":
            L.assign(FORMULAS[args[1]](L, registers[args[2]], registers[args[3]], w), registers[args[0]])
        elif kind == "store":
            L.array_write(registers[args[0]], (turn + args[1]) % SLOTS, array)
        elif kind == "load":
            L.assign(L.array_read(array, (turn + args[1]) % SLOTS), registers[args[0]])
        elif kind == "while":
            i, n = integer(0), integer(args[0])
            go = L.less_than(i, n)
            with L.While(go).block():
                run(args[1], i)
                L.less_than(L.increment(i), n, cond=go)
        elif kind == "while_loop":
            L.while_loop(lambda i: i < args[0], lambda i: run(args[1], i, lambda: i + 1), [integer(0)])
        elif kind == "cond":
            chosen = L.cond(
                L.reduce_sum(registers[args[0]]) > 0.01,
                lambda: run(args[2], then=lambda: registers[args[0]]),
                lambda: run(args[3], then=lambda: L.sin(registers[args[1]])),
            )
            L.assign(chosen, registers[args[1]])
        else:
            with L.Switch() as switch:
                with switch.case(L.reduce_sum(registers[args[0]]) > 0.01):
                    run(args[2])
                with switch.default():
                    run(args[3])

    for item in block:
        statement(*item)


def expected(block, feed, chosen):
    registers = [feed["x"], feed["y"], feed["x"] * feed["y"], np.full(WIDTH, 0.25)]
    array = copy.copy(registers[:SLOTS])
    interpret(block, registers, array, feed["w"], 0)
    return sum((k + 1) * value.sum() for k, value in enumerate([*registers, *array]) if k in chosen)


@pytest.mark.parametrize("seed", range(30))
def test_values_and_gradients_are_pythons(seed):
    rng = np.random.default_rng(seed)
    block = statements(rng, 3)
    x, y, w = sources = [fluid.data(name, [WIDTH], "float64") for name in "xyw"]
    for source in sources:
        source.stop_gradient = False
    registers = [L.assign(x), L.assign(y), x * y, L.fill_constant([WIDTH], "float64", 0.25)]
    array = L.create_array("float64")
    for slot in range(SLOTS):
        L.array_write(registers[slot], integer(slot), array)
    build(block, registers, array, w, integer(0))
    finals = [*registers, *(L.array_read(array, integer(slot)) for slot in range(SLOTS))]
    choices = [set(rng.choice(len(finals), size, replace=False).tolist()) for size in (1, 4)]
    losses = [L.sums([L.reduce_sum(finals[k]) * (k + 1.0) for k in chosen]) for chosen in choices]
    gradients = [fluid.gradients(loss, sources) for loss in losses]

    main, executor = fluid.default_main_program(), fluid.Executor(watch=enforce)
    parsed = fluid.Program.parse_from_string(main.desc.serialize_to_string())
    feed = {name: rng.uniform(-1, 1, WIDTH) for name in "xyw"}
    for loss, chosen, found in zip(losses, choices, gradients, strict=True):
        want = expected(block, feed, chosen)
        assert executor.run(main.clone(for_test=True), feed, [loss.name])[0] == pytest.approx(want)
        fetches = {name: var.name for name, var in zip("xyw", found, strict=True) if var is not None}
        value, *got = executor.run((main, parsed, main.clone())[seed % 3], feed, [loss.name, *fetches.values()])
        assert value == pytest.approx(want)
        for name in "xyw":
            sides = [
                [expected(block, {**feed, name: feed[name] + sign * bump}, chosen) for bump in np.eye(WIDTH) * 1e-6]
                for sign in (1, -1)
            ]
            gradient = dict(zip(fetches, got, strict=True)).get(name, np.zeros(WIDTH))
            np.testing.assert_allclose(gradient, np.subtract(*sides) / 2e-6, rtol=1e-5, atol=1e-6)
