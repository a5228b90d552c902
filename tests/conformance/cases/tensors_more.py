"""Arithmetic, shapes and indexing: further arguments, Variables in place of numbers, and what becomes of a LoD."""

import numpy as np
from kit import F, I, V, case, layer, refuses

LOD = [[1, 2]]


def count(L, *numbers):
    return L.assign(np.array(numbers, "int32"))


def each(*names):
    return lambda L, x: [getattr(L, name)(x) for name in names]


# Activations
layer(
    "shrinks",
    each("tanh_shrink", "softshrink", "hard_shrink", "thresholded_relu"),
    x=V([[-2, -0.7, -0.2, 0.3, 0.8, 1.5]], "float32", grad=True),
)
layer("further_activations", each("selu", "mish", "hard_swish", "brelu", "erf", "log_softmax"), x=F(3, 5, lo=-5, hi=5))
layer("inverse_trigonometry", each("asin", "acos", "atan"), x=F(2, 4, lo=-0.8, hi=0.8))
layer(
    "activation_arguments",
    lambda L, x: [
        L.leaky_relu(x, 0.3),
        L.elu(x, 0.4),
        L.relu6(x, 1.0),
        L.brelu(x, -1.0, 0.5),
        L.hard_sigmoid(x, 0.6, 0.1),
        L.stanh(x, 0.3, 2.0),
        L.gelu(x, True),
        L.selu(x, 1.2, 0.7),
        L.softshrink(x, 1.0),
        L.hard_shrink(x, 1.0),
        L.thresholded_relu(x, -0.5),
        L.hard_swish(x, 2.0, 2.0, 1.0),
    ],
    x=F(3, 4, lo=-3, hi=3),
)
layer("steep_and_clipped", lambda L, x: [L.leaky_relu(x, 2.0), L.soft_relu(x, 0.5)], None, x=F(2, 4))
layer(
    "powers",
    lambda L, x: [L.pow(x, 2.5), L.pow(x, 3), L.pow(x, L.fill_constant([1], "float32", 2)), x**2, 2**x],
    x=F(2, 3, lo=0.3, hi=2),
)
layer("scale_by_variable", lambda L, x: L.scale(x, L.fill_constant([1], "float32", 3), 1.0, False), x=F(2, 3))

# Arithmetic
layer(
    "integer_operators",
    lambda L, x, y: [x % y, x // y, x % 3, x // 2, x / 2, x * 2, 10 - x, x**2, -x],
    x=V([[7, 9, 12]]),
    y=V([[2, 5, 4]]),
)
layer("operator_comparisons", lambda L, x: [x < 2, x <= 2, x > 2, x >= 2, x == 2, x != 2, x > 2], x=V([[1, 2, 3]]))
layer(
    "extremes_broadcast",
    lambda L, x, y: [L.elementwise_max(x, y, axis=1), L.elementwise_min(x, y, axis=1)],
    x=F(2, 3, 2),
    y=F(3, fixed=True),
)
layer(
    "quantifiers",
    lambda L, x: [
        L.reduce_all(x > 0, dim=1),
        L.reduce_any(x > 0, dim=0, keep_dim=True),
        L.reduce_any(x > 5),
        L.logical_xor(x > 0, x > 0.5),
    ],
    None,
    x=F(4, 2),
)
layer("finiteness", each("isfinite", "has_inf", "has_nan", "is_empty"), None, False, x=V([[1, np.inf]], "float32"))
layer(
    "matmul_transposes",
    lambda L, x, y, w: [
        L.matmul(x, y, True, True, 2.0),
        L.matmul(x, w, True),
        L.matmul(w, x, True),
        L.matmul(w, y, False, True),
    ],
    x=F(2, 3, 4),
    y=F(2, 5, 3),
    w=F(3, 3, fixed=True),
)
layer(
    "matmul_vector_and_batch",
    lambda L, x, u, v: [L.matmul(x, v), L.matmul(u, x)],
    None,
    x=F(2, 3, 4),
    u=F(3, fixed=True),
    v=F(4, fixed=True),
)
layer("matmul_outer", lambda L, v: L.matmul(v, v, True, True), None, v=F(3, fixed=True))
layer("increment_copy", lambda L, x: [L.increment(x, 2, in_place=False), x * 1], x=V([5], fixed=True))

# Variables in place of numbers
layer(
    "constants_of_runtime_shape",
    lambda L, x: [
        L.fill_constant([L.shape(x)[0], 2], "int64", 7),
        L.fill_constant(L.shape(x), "float32", 0.5),
        L.fill_constant([2], "float32", L.reduce_max(x)),
    ],
    None,
    x=F(3, 4),
)
layer("random_of_runtime_shape", lambda L, x: L.shape(L.uniform_random([L.shape(x)[0], 2])), None, x=F(3, 4))
layer(
    "reshape_by_variables", lambda L, x: [L.reshape(x, count(L, 4, 3)), L.reshape(x, [0, count(L, 2), -1])], x=F(3, 4)
)
layer("reshape_actual_shape", lambda L, x: L.reshape(x, [-1, 2], count(L, 6, 2)), None, x=F(3, 4))
layer(
    "slice_by_variables",
    lambda L, x: [L.slice(x, [1, 2], [count(L, 1), 0], [3, 2]), L.slice(x, [1], count(L, -2), count(L, 9))],
    x=F(2, 3, 4),
)
layer("expand_by_variables", lambda L, x: [L.expand(x, [1, count(L, 2)]), L.expand(x, count(L, 2, 1))], x=F(2, 3))
layer("split_by_variables", lambda L, x: L.split(x, [count(L, 1), 2, -1], 1) + L.split(x, 2, count(L, 1)), x=F(2, 6))
layer("concat_by_variable", lambda L, x: L.concat([x, x * 2], count(L, 1)), x=F(2, 3))
layer("unsqueeze_by_variables", lambda L, x: L.unsqueeze(x, [count(L, 1), 0]), None, False, x=F(2, 3))
layer("topk_by_variable", lambda L, x: L.topk(x, count(L, 2)), None, False, x=F(3, 5))
layer("one_hot_by_variable", lambda L, i: L.one_hot(i, count(L, 4)), i=I(4, 3, 1))
layer(
    "range_of_floats",
    lambda L, x: [L.range(0, 0.3, 0.1, "float32"), L.range(5, 0, -2, "int64"), L.range(0, L.shape(x)[0], 1, "int32")],
    None,
    x=F(3, 2),
)

# Shapes and indexing
layer("subscripts", lambda L, x: [x[1], x[-1], x[:, 1], x[:, 1:, -1], x[0:1], x[1, 2, 3], x[:, :, ::-1]], x=F(2, 3, 4))
layer("subscripts_by_variables", lambda L, x: [x[count(L, 1)], x[:, count(L, 1) : 3]], x=F(2, 3, 4))
layer("strided_slice", lambda L, x: [L.strided_slice(x, [1, 2], [0, 3], [3, 0], [2, -1])], x=F(2, 3, 4))
layer(
    "expand_as",
    lambda L, x, y: L.expand_as(x, y),
    static=False,
    x=F(2, 3, fixed=True),
    y=F(4, 6, grad=False, fixed=True),
)
layer(
    "negative_axes",
    lambda L, x: [
        L.unsqueeze(x, [-1, -3]),
        L.squeeze(x, [-2]),
        L.stack([x, x], -1),
        L.flatten(x, 2),
        L.reverse(x, [0, 2]),
    ],
    x=F(2, 1, 3),
)
layer("vectors", lambda L, x: [L.topk(x, 2)[1], L.stack([x, x], 1), L.cumsum(x, reverse=True)], None, False, x=F(4))
layer("gather_by_column", lambda L, x, i: L.gather(x, i), x=F(4, 2), i=V([[3], [0]], "int32"))
layer("gather_nd_elements", lambda L, x, i: L.gather_nd(x, i), x=F(3, 2), i=V([[[2, 1], [0, 0]], [[2, 1], [1, 1]]]))
layer("argsort_columns", lambda L, x: L.argsort(x, axis=0), None, x=F(4, 3))
layer("one_hot_out_of_range", lambda L, i: L.one_hot(i, 3, True), i=V([[1], [3], [-1]]))
refuses(
    "one_hot_bad_ids",
    lambda L, i: L.one_hot(i, 3),
    {"i": V([[2]])},
    too_large={"i": V([[3]])},
    negative={"i": V([[-1]])},
)

# What keeps a LoD
for name, build in {
    "transpose": lambda L, x: L.transpose(x, [0, 2, 1]),
    "squeeze": lambda L, x: [L.squeeze(x, [1]), L.unsqueeze(x, [1]), L.unsqueeze(x, [0]), L.flatten(x)],
    "slice": lambda L, x: [x[:, :, 1:], x[0:3]],
    "strided_slice": lambda L, x: L.strided_slice(x, [2], [0], [4], [2]),
    "split": lambda L, x: L.split(x, 2) + L.split(x, 3, 0),
    "concat": lambda L, x: [L.concat([x, x], 2), L.concat([x, x], 0)],
    "stack": lambda L, x: [L.stack([x, x], 1), *L.unstack(x, 1)],
    "expand": lambda L, x: [L.expand(x, [1, 2, 1]), L.expand(x, [2, 1, 1])],
    "pad": lambda L, x: [L.pad(x, [0, 0, 1, 1, 0, 0]), L.pad(x, [1, 0, 0, 0, 0, 0])],
    "reverse": lambda L, x: L.reverse(x, 2),
    "ordering": lambda L, x: list(L.topk(x, 2)) + list(L.argsort(x)) + [L.argmax(x, 2)],
    "arithmetic": lambda L, x: [
        L.cumsum(x),
        L.matmul(x, x, False, True),
        L.reduce_max(x, 2),
        L.clip(x, 0, 1),
        x > 0,
        L.logical_not(x > 0),
        L.sign(x),
        L.pow(x, 2),
    ],
    "constants": lambda L, x: [L.zeros_like(x), L.ones_like(x)],
    "batch_size": lambda L, x: L.fill_constant_batch_size_like(x, [-1, 2], "float32", 1),
    "gather": lambda L, x: L.gather(x, count(L, 2, 1, 0)),
    "scatter": lambda L, x: L.scatter(x, L.range(2, -1, -1, "int32"), x),
}.items():
    layer("lod_through_" + name, build, None, x=F(3, 1, 4, lod=LOD))
layer(
    "lod_through_ids",
    lambda fluid, i: [fluid.layers.one_hot(i, 4), fluid.one_hot(i, 4), fluid.layers.shard_index(i, 4, 2, 0)],
    i=I(4, 3, 1, lod=LOD),
)


@case
def names_of_variables(fluid):
    L = fluid.layers
    made = [
        L.create_parameter([2], "float32"),
        L.create_parameter([2], "float32", is_bias=True),
        L.create_parameter([2], "float32", "a"),
        L.create_parameter([2], "float32", "b", fluid.ParamAttr()),
        L.create_global_var([1], 1.0, "float32", True),
        L.create_global_var([1], 1.0, "float32", True, name="c"),
        L.create_tensor("float32"),
    ]
    return {"names": [var.name for var in made], "stop_gradient": [var.stop_gradient for var in made]}
