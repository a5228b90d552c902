"""The gradient of a penalty on gradients, against finite differences of that penalty."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid import layers
from psfluid.api.layer import emit

VECTOR, IMAGES = [(3, 4)], [(2, 2, 4, 4), (2, 2, 3, 3)]
CASES = {
    **{name: (getattr(layers, name), VECTOR) for name in ("relu", "leaky_relu", "sigmoid", "tanh", "square", "mean")},
    "sqrt": (lambda x: layers.sqrt(x + 2), VECTOR),
    "reshape": (lambda x: layers.reshape(x, [2, -1]), VECTOR),
    "reduce_sum": (lambda x: layers.reduce_sum(x, 0), VECTOR),
    "reduce_mean": (lambda x: layers.reduce_mean(x, 1, keep_dim=True), VECTOR),
    "elementwise_div": (lambda x, y: x / (y + 2), [(3, 4), (4,)]),
    "mul": (lambda x, y: layers.mul(x, y, 2), [(2, 3, 4), (4, 2)]),
    "matmul": (lambda x, y: layers.matmul(x, y, transpose_y=True, alpha=0.5), [(2, 3, 4), (2, 4)]),
    "matmul by itself": (lambda x: layers.matmul(x, x), [(3, 3)]),
    "conv2d": (lambda x, y: emit("conv2d", x, y, strides=(2, 1), paddings=(1, 0)), IMAGES),
    "conv2d_transpose": (lambda x, y: emit("conv2d_transpose", x, y, strides=(2, 1)), IMAGES),
}


@pytest.mark.parametrize("penalized", [slice(1), slice(None)], ids=["first", "all"])
@pytest.mark.parametrize("name", CASES)
def test_second_derivatives_match_finite_differences(name, penalized):
    (layer, shapes), rng, step = CASES[name], np.random.default_rng(0), 1e-6
    feed = {f"x{i}": rng.uniform(-1, 1, shape) for i, shape in enumerate(shapes)}
    inputs = [fluid.data(key, value.shape, "float64") for key, value in feed.items()]
    for x in inputs:
        x.stop_gradient = False
    out = layer(*inputs)
    penalty = layers.sums([layers.reduce_sum(d * d) for d in fluid.gradients(out * out * out, inputs[penalized])])
    second, executor = fluid.gradients(penalty, inputs), fluid.Executor()
    for (key, value), gradient in zip(feed.items(), executor.run(feed=feed, fetch_list=second), strict=True):
        direction = rng.uniform(-1, 1, value.shape)
        up, down = (executor.run(None, {**feed, key: value + h * direction}, [penalty])[0] for h in (step, -step))
        assert (gradient * direction).sum() == pytest.approx((up - down).item() / (2 * step), rel=1e-5)


def test_another_operators_second_derivative_is_refused_by_name():
    x = fluid.data("x", [3])
    x.stop_gradient = False
    with pytest.raises(NotImplementedError, match="softsign_grad, which is itself a gradient"):
        fluid.gradients(fluid.gradients(layers.softsign(x), x), x)
