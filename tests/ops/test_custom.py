"""Users' own code in a Program: `@fluid.operator`, `py_func` and `Print`."""

import subprocess
import sys

import numpy as np
import pytest
from ray import cloudpickle

import psfluid as fluid
from psfluid import layers
from support.device import StrictPlace
from support.programs import started, tensor

X = np.float32([[1, -2], [3, 4]])


@pytest.fixture
def x():
    return layers.data("x", [2], stop_gradient=False)


def define(kernel, **members):
    return fluid.operator("mine")(type("Mine", (), {"kernel": kernel, **members}))


def run(*fetches, place=None):
    return [value.tolist() for value in started(place).run(feed={"x": X}, fetch_list=fetches)]


def power_operator():
    @fluid.operator("power")
    class power:
        exponent: int = 2

        def kernel(self, x):
            return x**self.exponent

        def backward(self, x, d_out):
            return self.exponent * x ** (self.exponent - 1) * d_out

    return power


@pytest.mark.parametrize("place", [None, StrictPlace()])
def test_an_operator_and_its_gradient(x, place):
    out = power_operator()(x, exponent=3)
    assert run(out, *fluid.gradients(out, x), place=place) == [(X**3).tolist(), (3 * X**2).tolist()]


def test_several_slots_and_a_shape_rule(x):
    @fluid.operator("spread", inputs=["X", "Y"], outputs=["Total", "Gap"])
    class spread:
        def infer(self, x, y):
            return fluid.VarType((1,), x.dtype), x

        def kernel(self, x, y):
            return float((x + y).sum()), x - y

        def backward(self, d_total, d_gap):
            return d_total + d_gap, d_total - d_gap

    total, gap = spread(x, x * 2)
    assert run(total, gap, *fluid.gradients([total, gap], x)) == [[18], (-X).tolist(), [[2, 2], [2, 2]]]


def test_what_a_kernel_returns_is_never_overwritten(x):
    kept = X.copy()
    assert run(layers.relu(define(lambda self, x: kept)(x))) == [[[1, 0], [3, 4]]] and (kept == X).all()


@pytest.mark.parametrize(
    ("kernel", "backward", "message"),
    [
        (lambda self, x: np.negative(x, out=x), None, "mine: .*read-only"),
        (
            lambda self, x: x[0],
            None,
            r"mine: its kernel returned float32\[2\] for Out, but `infer` says float32\[2, 2\]",
        ),
        (lambda self, x: None, None, "returned no value for Out"),
        (lambda self, x: x, lambda self, d_out: d_out.sum(0), r"mine_grad: `backward` returned float32\[2\] for X"),
    ],
)
def test_a_faulty_operator_is_named(x, kernel, backward, message):
    out = define(kernel, backward=backward or (lambda self, d_out: d_out))(x)
    with pytest.raises(ValueError, match=message):
        run(out, *fluid.gradients(out, x))


def test_a_missing_gradient_is_refused_and_never_dropped(x):
    with pytest.raises(NotImplementedError, match="mine has no gradient"):
        fluid.gradients(define(lambda self, x: x)(x), x)
    assert fluid.gradients(define(lambda self, x: x, differentiable=False)(x), x) == [None]


def test_defining_again_replaces_but_not_a_built_in(x):
    out, executor = define(lambda self, x: x + 1)(x), started()
    assert executor.run(feed={"x": X}, fetch_list=out)[0][0, 0] == 2
    define(lambda self, x: x + 2)
    with pytest.raises(TypeError, match="only its slots"):
        define(lambda self, x: x, raw=("Absent",))
    assert executor.run(feed={"x": X}, fetch_list=out)[0][0, 0] == 3
    with pytest.raises(ValueError, match="relu is a built-in"):
        fluid.operator("relu")(type("Relu", (), {"kernel": abs}))


def test_a_pickled_program_brings_its_python_to_another_process(x):
    power_operator()
    squared = layers.fc(x, 2, 1, fluid.initializer.Constant(1.0), False, act="power")
    out = layers.py_func(
        lambda v: -np.array(v), squared, x.block.create_var(shape=x.shape), lambda v, y, d: -np.array(d)
    )
    fetches = [out.name, fluid.gradients(out, x)[0].name]
    job = cloudpickle.dumps((fluid.default_startup_program(), fluid.default_main_program(), {"x": X}, fetches))
    child = (
        "import pickle, sys, psfluid; startup, *step = pickle.load(sys.stdin.buffer); executor = psfluid.Executor();"
        "executor.run(startup); print([value.tolist() for value in executor.run(*step)])"
    )
    assert subprocess.check_output([sys.executable, "-c", child], input=job).decode().strip() == str(run(*fetches))
    with pytest.raises(TypeError, match="holds py_func cannot be serialized"):
        fluid.default_main_program().desc.serialize_to_string()


def test_py_func_runs_without_outputs_and_may_keep_what_it_gets(x):
    seen, doubled = [], x * 2
    layers.py_func(seen.append, doubled, None)
    started().run(feed={"x": tensor(X, [[2]])}, fetch_list=[layers.relu(doubled)], return_numpy=False)
    assert [(np.array(t).tolist(), t.lod()) for t in seen] == [((2 * X).tolist(), [[0, 2]])]


def test_an_error_in_py_func_names_the_line(x):
    layers.py_func(lambda v: 1 / 0, x, None)
    with pytest.raises(ValueError, match=r"(?s)py_func: ZeroDivisionError.*lambda v: 1 / 0"):
        run()


def test_print_shows_values_and_gradients(x, capsys):
    gradient = fluid.gradients(layers.Print(x, first_n=1, message="here", summarize=3) * 2, x)
    executor = started()
    for _ in range(2):
        executor.run(feed={"x": tensor(X, [[2]])}, fetch_list=gradient, return_numpy=False)
    assert capsys.readouterr().out.splitlines() == [
        "here x dtype=float32 shape=[2, 2] lod=[[0, 2]] data=[1.0, -2.0, 3.0, ...]",
        "here x@GRAD dtype=float32 shape=[2, 2] lod=[[0, 2]] data=[2.0, 2.0, 2.0, ...]",
    ]


def test_python_has_a_gradient_inside_a_loop(x):
    power = power_operator()

    def body(i, h):
        negated = fluid.default_main_program().current_block().create_var(shape=h.shape)
        return [i + 1, layers.py_func(np.negative, power(h), negated, lambda v, y, d: np.negative(d))]

    _, out = layers.while_loop(lambda i, h: i < 2, body, [layers.zeros([1], "int64"), x])
    assert run(out, *fluid.gradients(out, x)) == [(-(X**4)).tolist(), (-4 * X**3).tolist()]
