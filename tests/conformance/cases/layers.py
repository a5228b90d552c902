"""Dense layers: forward values, build-time shapes and gradients."""

import numpy as np
from kit import F, I, P, V, case, floats, ints, layer, read, refuses, start, weights, write

# Linear algebra and lookups
layer("fc", lambda L, x: L.fc(x, 3), x=F(4, 5))
layer("fc_flattens_trailing_dims", lambda L, x: L.fc(x, 3, act="relu"), x=F(2, 3, 4))
layer("fc_num_flatten_dims", lambda L, x: L.fc(x, 2, num_flatten_dims=2, bias_attr=False), x=F(2, 3, 4))
layer("fc_several_inputs", lambda L, a, b: L.fc([a, b], 3, act="tanh", name="mix"), a=F(3, 2), b=F(3, 4))
layer("fc_shared_weight", lambda L, x: L.fc(L.fc(x, 3, param_attr="w"), 3, param_attr="w"), x=F(2, 3))
layer("fc_float64", lambda L, x: L.fc(x, 2, act="sigmoid"), x=F(3, 4, dtype="float64"))
layer("embedding", lambda L, i: L.embedding(i, [6, 3]), i=V([[1], [4], [1], [0]]))
layer(
    "embedding_padding_idx",
    lambda L, i: [L.embedding(i, [5, 2], padding_idx=p) for p in (0, -1)],
    i=V([[0], [4], [2], [0]]),
)
layer("embedding_drops_last_dim", lambda L, i: L.embedding(i, [6, 2]), i=I(6, 2, 3, 1))
layer(
    "fluid_embedding_keeps_last_dim",
    lambda fluid, i, j: [fluid.embedding(i, [6, 2]), fluid.embedding(j, [6, 2])],
    i=I(6, 3, 1),
    j=I(6, 2, 3),
)
refuses(
    "embedding_bad_ids",
    lambda L, i: L.embedding(i, [4, 2], is_sparse=True),
    {"i": V([[3], [0]])},
    too_large={"i": V([[4]])},
    negative={"i": V([[-2]])},
    floats={"i": F(2, 1)},
)
layer("mul", lambda L, x, y: L.mul(x, y, x_num_col_dims=2), x=F(2, 3, 4), y=F(4, 2, fixed=True))
layer("matmul_transpose_alpha", lambda L, x, y: L.matmul(x, y, transpose_y=True, alpha=0.5), x=F(3, 4), y=F(2, 4))
layer(
    "matmul_batched",
    lambda L, x, y, w: [L.matmul(x, y), L.matmul(x, w)],
    x=F(2, 3, 4),
    y=F(2, 4, 2),
    w=F(4, 2, fixed=True),
)
layer("matmul_vectors", lambda L, m, v: [L.matmul(m, v), L.matmul(v, v)], m=F(3, 4, fixed=True), v=F(4, fixed=True))
layer("bilinear_tensor_product", lambda L, x, y: L.bilinear_tensor_product(x, y, 2), x=F(3, 2), y=F(3, 4))
layer("cos_sim", lambda L, x, y, row: [L.cos_sim(x, y), L.cos_sim(x, row)], x=F(3, 4), y=F(3, 4), row=F(1, 4))

# Elementwise
layer(
    "elementwise_add_axis",
    lambda L, x, y: L.elementwise_add(x, y, axis=1, act="relu"),
    x=F(2, 3, 4),
    y=F(3, fixed=True),
)
layer(
    "elementwise_mul_axis0",
    lambda L, x, y, z: [L.elementwise_mul(x, y, axis=0), L.elementwise_mul(x, z, axis=0)],
    x=F(3, 2, 2),
    y=F(3),
    z=F(3, 1),
)
layer(
    "elementwise_sub_div",
    lambda L, x, y: [L.elementwise_sub(x, y), L.elementwise_div(x, y)],
    x=F(2, 3, 2),
    y=F(3, 2, lo=0.5, hi=2, fixed=True),
)
layer("elementwise_two_sided_broadcast", lambda L, x, y: L.elementwise_add(x, y), x=F(2, 3, 1), y=F(2, 1, 4))
layer(
    "elementwise_max_min_pow",
    lambda L, x, y: [L.elementwise_max(x, y), L.elementwise_min(x, y), L.elementwise_pow(x, y)],
    x=F(2, 3, lo=0.3),
    y=F(2, 3, lo=0.3),
)
layer(
    "elementwise_integers",
    lambda L, x, y: [L.elementwise_mod(x, y), L.elementwise_floordiv(x, y), L.elementwise_div(x, y)],
    x=V([[7, 9, 12]]),
    y=V([[2, 5, 4]]),
)
refuses(
    "elementwise_bad_operands",
    lambda L, x, y: L.elementwise_add(x, y),
    {"x": F(2, 3), "y": F(2, 3)},
    columns={"y": F(2, 4)},
    rows={"y": F(5, 3)},
    dtypes={"y": I(3, 2, 3)},
)
layer(
    "scale_sums_clip",
    lambda L, x, y: [
        L.scale(x, 2.0, 1.0),
        L.scale(x, 2.0, 1.0, bias_after_scale=False),
        L.sums([x, y, x]),
        L.clip(x, -0.3, 0.4),
    ],
    x=F(2, 3),
    y=F(2, 3),
)
layer(
    "compare_and_logic",
    lambda L, x, y: [
        L.less_than(x, y),
        L.less_equal(x, y),
        L.greater_than(x, y),
        L.greater_equal(x, y),
        L.equal(x, y),
        L.logical_and(L.not_equal(x, y), L.logical_not(x < y)),
        L.logical_or(x < y, x > y),
    ],
    x=V([[1, 2, 3]]),
    y=V([[3, 2, 1]]),
)


def each(*names):
    return lambda L, x: [getattr(L, name)(x) for name in names]


layer("activations_common", each("relu", "sigmoid", "tanh", "softmax"), x=F(3, 4, lo=-3, hi=3))
layer(
    "activations_default_slopes",
    each("leaky_relu", "elu", "relu6", "hard_sigmoid", "swish", "gelu"),
    x=F(2, 5, lo=-7, hi=7),
)
layer("activations_smooth", each("softplus", "softsign", "logsigmoid", "stanh", "soft_relu"), x=F(2, 3, lo=-3, hi=3))
layer("math_positive", each("sqrt", "rsqrt", "log", "reciprocal"), x=F(2, 3, lo=0.4, hi=3))
layer("math_any", each("exp", "abs", "square", "sin", "cos"), x=F(2, 3))
layer("rounding", each("floor", "ceil", "round", "sign"), None, x=V([[-1.5, -0.4, 0, 0.5, 2.5]], "float32"))
layer("prelu", lambda L, x: [L.prelu(x, "all"), L.prelu(x, "channel")], x=F(2, 3, 2, 2))
layer("softmax_axis", lambda L, x: L.softmax(x, axis=1), x=F(2, 3, 2))
layer("l2_normalize", lambda L, x: L.l2_normalize(x, axis=1), x=F(3, 4))

# Reductions and shapes
layer("reduce_everything", each("mean", "reduce_sum", "reduce_mean", "reduce_max", "reduce_min"), x=F(2, 3))
layer(
    "reduce_dims",
    lambda L, x: [
        L.reduce_sum(x, dim=1),
        L.reduce_mean(x, dim=[0, 2]),
        L.reduce_prod(x, dim=-1),
        L.reduce_max(x, dim=-1, keep_dim=True),
    ],
    x=F(2, 3, 2),
)
layer("cumsum", lambda L, x: [L.cumsum(x), L.cumsum(x, axis=0, exclusive=True, reverse=True)], x=F(3, 3))
layer("reshape", lambda L, x: [L.reshape(x, [0, 12]), L.reshape(x, [-1, 0, 2, 2]), L.reshape(x, [-1, 6])], x=F(2, 3, 4))
layer("reshape_to_runtime_shape", lambda L, x: L.reshape(x, [L.shape(x)[0] * 2, 2]), x=F(3, 4))
layer("transpose_flatten", lambda L, x: [L.transpose(x, [1, 0, 2]), L.flatten(x, axis=1)], x=F(2, 3, 2))
layer("squeeze_unsqueeze", lambda L, x: [L.squeeze(x, [1]), L.squeeze(x, []), L.unsqueeze(x, [0, 2])], x=F(2, 1, 3, 1))
layer("concat", lambda L, x, y: [L.concat([x, y], axis=1), L.concat([x, x])], x=F(2, 3), y=F(2, 1))
layer("split", lambda L, x: L.split(x, 2) + L.split(x, [1, -1, 2], dim=1), x=F(2, 6))
layer("stack_unstack", lambda L, x, y: [L.stack([x, y], axis=1), *L.unstack(x, axis=1)], x=F(3, 2), y=F(3, 2))
layer("slice", lambda L, x: L.slice(x, axes=[1, 2], starts=[1, -3], ends=[100, -1]), x=F(2, 3, 4))
layer("expand_pad_reverse", lambda L, x: [L.expand(x, [1, 2]), L.pad(x, [0, 0, 1, 2], 0.5), L.reverse(x, 1)], x=F(2, 3))
layer("gather", lambda L, x, i: L.gather(x, i, overwrite=False), x=F(4, 2), i=V([3, 0, 3]))
layer("gather_nd", lambda L, x, i: L.gather_nd(x, i), x=F(3, 2, 2), i=V([[2, 1], [0, 0], [2, 1]]))
layer(
    "scatter",
    lambda L, x, i, u: [L.scatter(x, i, u), L.scatter(x, i, u, overwrite=False)],
    None,
    x=F(4, 2),
    i=V([2, 0, 2]),
    u=F(3, 2),
)
layer("one_hot", lambda fluid, i: [fluid.layers.one_hot(i, 4), fluid.one_hot(i, 4)], i=V([[1], [3], [0]]))
layer("topk", lambda L, x: L.topk(x, 2), None, x=F(3, 5))
layer(
    "argmax_argsort",
    lambda L, x: [L.argmax(x), L.argmin(x, axis=1), *list(L.argsort(x, descending=True))],
    None,
    x=F(3, 4),
)
layer(
    "cast",
    lambda L, x: [L.cast(x, t) for t in ("int32", "int64", "bool", "float64")],
    None,
    x=V([[-1.7, 0, 2.9]], "float32"),
)
layer(
    "constants",
    lambda L, x: [
        L.fill_constant([2], "int64", 3),
        L.zeros([1, 2], "float32"),
        L.ones([2], "int32"),
        L.fill_constant_batch_size_like(x, [-1, 2], "float32", 1.5),
        L.zeros_like(x),
        L.ones_like(x),
        L.assign(np.arange(3, dtype="float32")),
        L.shape(x),
    ],
    None,
    x=F(3, 4),
)
layer("range_where", lambda L, x: [L.range(1, 8, 3, "int32"), L.where(x > 0)], None, False, x=F(2, 3))
layer("shard_index", lambda L, i: [L.shard_index(i, 20, 2, s) for s in (0, 1)], i=V([[1], [9], [10], [19]]))

# Losses
layer("cross_entropy_hard", lambda L, p, y: L.cross_entropy(p, y), p=P(4, 3), y=I(3, 4, 1))
layer(
    "cross_entropy_ignore_index", lambda L, p, y: L.cross_entropy(p, y, ignore_index=1), p=P(3, 3), y=V([[0], [1], [2]])
)
layer("cross_entropy_soft", lambda L, p, y: L.cross_entropy(p, y, soft_label=True), p=P(3, 4), y=P(3, 4, grad=False))
refuses(
    "cross_entropy_bad_labels",
    lambda L, p, y: L.cross_entropy(p, y),
    {"p": P(2, 3), "y": V([[0], [2]])},
    too_large={"y": V([[0], [3]])},
    rows={"y": V([[0], [1], [1]])},
)
layer("softmax_with_cross_entropy", lambda L, x, y: L.softmax_with_cross_entropy(x, y), x=F(2, 3, 4), y=I(4, 2, 3, 1))
layer(
    "softmax_with_cross_entropy_smoothed",
    lambda L, x, y: L.softmax_with_cross_entropy(x, L.label_smooth(L.one_hot(y, 4), epsilon=0.2), soft_label=True),
    x=F(3, 4),
    y=I(4, 3, 1),
)
layer(
    "softmax_with_cross_entropy_large_logits",
    lambda L, x, y: L.softmax_with_cross_entropy(x, y, return_softmax=True),
    None,
    x=V([[1000, 998, 990], [-500, -501, -499]], "float32"),
    y=V([[1], [0]]),
)
layer(
    "sigmoid_cross_entropy_with_logits",
    lambda L, x, y: [L.sigmoid_cross_entropy_with_logits(x, y, ignore_index=-1, normalize=n) for n in (False, True)],
    x=F(2, 3, lo=-4, hi=4),
    y=V([[1, 0, -1], [0.3, -1, 1]], "float32"),
)
layer("log_loss", lambda L, p, y: L.log_loss(p, y), p=F(4, 1, lo=0.05, hi=0.95), y=V([[1], [0], [0], [1]], "float32"))
layer("square_error_cost", lambda L, x, y: [L.square_error_cost(x, y), L.mse_loss(x, y)], x=F(3, 2), y=F(3, 2))
layer("huber_smooth_l1", lambda L, x, y: [L.huber_loss(x, y, 0.6), L.smooth_l1(x, y, sigma=1.5)], x=F(6, 1), y=F(6, 1))
layer(
    "pairwise_rank_losses",
    lambda L, y, a, b: [L.margin_rank_loss(2 * y - 1, a, b), L.rank_loss(y, a, b)],
    y=V([[1], [0], [1], [0]], "float32"),
    a=F(4, 1),
    b=F(4, 1),
)
layer("bpr_loss", lambda L, x, y: L.bpr_loss(x, y), x=F(3, 4), y=I(4, 3, 1))
layer("hsigmoid", lambda L, x, y: L.hsigmoid(x, y, 6), x=F(4, 3), y=V([[0], [5], [2], [3]]))

# Images and normalisation
layer("conv2d", lambda L, x: L.conv2d(x, 2, 3, act="tanh"), x=F(2, 2, 4, 4))
layer(
    "conv2d_stride_groups_dilation",
    lambda L, x: L.conv2d(x, 4, [3, 2], stride=2, padding=1, dilation=[1, 2], groups=2, bias_attr=False),
    x=F(1, 4, 5, 4),
)
layer("conv2d_transpose", lambda L, x: L.conv2d_transpose(x, 2, filter_size=3, stride=2, padding=1), x=F(1, 2, 3, 3))
layer("pool2d_max", lambda L, x: [L.pool2d(x, 2), L.pool2d(x, 2, pool_stride=2, ceil_mode=True)], x=F(1, 2, 3, 5))
layer(
    "pool2d_avg",
    lambda L, x: [
        L.pool2d(x, 3, "avg", 2, 1),
        L.pool2d(x, 3, "avg", 2, 1, exclusive=False),
        L.pool2d(x, pool_type="avg", global_pooling=True),
    ],
    x=F(1, 2, 4, 4),
)
layer("batch_norm", lambda L, x, rows: [L.batch_norm(x), L.batch_norm(rows, act="tanh")], x=F(3, 2, 2, 2), rows=F(5, 3))
layer("layer_norm", lambda L, x: [L.layer_norm(x), L.layer_norm(x, begin_norm_axis=2, shift=False)], x=F(2, 2, 4))
layer(
    "dropout_is_test",
    lambda L, x: [
        L.dropout(x, 0.3, is_test=True),
        L.dropout(x, 0.3, is_test=True, dropout_implementation="upscale_in_train"),
    ],
    None,
    x=F(2, 3),
)
layer(
    "nets_simple_img_conv_pool",
    lambda fluid, x: fluid.nets.simple_img_conv_pool(x, 2, 3, 2, 2, act="relu"),
    x=F(1, 1, 6, 6),
)
layer("nets_glu", lambda fluid, x: fluid.nets.glu(x), x=F(2, 6))
layer(
    "nets_attention",
    lambda fluid, q, k, v: fluid.nets.scaled_dot_product_attention(q, k, v, num_heads=2),
    q=F(2, 2, 4, fixed=True),
    k=F(2, 3, 4, fixed=True),
    v=F(2, 3, 4, fixed=True),
)
layer(
    "continuous_value_model",
    lambda L, x, c: [L.continuous_value_model(x, c, u) for u in (True, False)],
    None,
    x=F(3, 4, lo=0, hi=5),
    c=F(3, 2, lo=0),
)
layer("accuracy", lambda L, p, y: [L.accuracy(p, y), L.accuracy(p, y, k=2)], None, p=P(7, 4), y=I(4, 7, 1))


@case
def batch_norm_moving_statistics(fluid):
    out = fluid.layers.batch_norm(fluid.data("x", [-1, 2, 2, 2]), momentum=0.7)
    test_program = fluid.default_main_program().clone(for_test=True)
    exe = start(fluid)
    for step in range(3):
        exe.run(feed={"x": 2 + floats(f"x{step}", 3, 2, 2, 2)}, fetch_list=[out])
    (tested,) = exe.run(test_program, feed={"x": floats("t", 1, 2, 2, 2)}, fetch_list=[out])
    return dict(weights(fluid), tested=tested)


@case
def data_norm(fluid):
    x = fluid.data("x", [-1, 3])
    x.stop_gradient = False
    out = fluid.layers.data_norm(x, name="dn")
    fluid.backward.append_backward(fluid.layers.reduce_sum(fluid.layers.square(out)))
    exe = start(fluid, keep=["dn."])
    initial = weights(fluid)
    for name in initial:
        write(fluid, name, floats(name, 3, lo=2, hi=9))
    return dict(initial, values=exe.run(feed={"x": floats("x", 4, 3)}, fetch_list=[out, "x@GRAD"]))


@case
def dropout_in_training(fluid):
    x = fluid.data("x", [-1, 100])
    x.stop_gradient = False
    default = fluid.layers.dropout(x, 0.25)
    out = fluid.layers.dropout(x, 0.25, dropout_implementation="upscale_in_train")
    (grad,) = fluid.gradients(fluid.layers.reduce_sum(out), x)
    exe, feed = start(fluid), {"x": np.ones((200, 100), "float32")}
    plain, scaled, g = exe.run(feed=feed, fetch_list=[default, out, grad])
    (again,) = exe.run(feed=feed, fetch_list=[out])
    return {
        "levels": [np.unique(plain), np.unique(scaled)],
        "dropped_a_quarter": abs((plain == 0).mean() - 0.25) < 0.02,
        "gradient_uses_the_mask": np.allclose(g, scaled),
        "new_mask_each_run": (again != scaled).any(),
    }


@case
def auc_accumulates_over_batches(fluid):
    total, batch, states = fluid.layers.auc(fluid.data("p", [-1, 2]), fluid.data("y", [-1, 1], "int64"))
    exe, values = start(fluid), []
    for step in range(4):
        if step == 3:
            for state in states:
                tensor = fluid.global_scope().find_var(state.name).get_tensor()
                tensor.set(np.zeros_like(read(fluid, state.name)), fluid.CPUPlace())
        p = floats(f"p{step}", 12, 1, lo=0)
        values.append(
            exe.run(feed={"p": np.hstack([1 - p, p]), "y": ints(f"y{step}", 2, 12, 1)}, fetch_list=[total, batch])
        )
    return {"total_and_batch": values, "states": len(states)}


@case
def nce_learns(fluid):
    L = fluid.layers
    word, label = L.data("word", [1], dtype="int64"), L.data("label", [1], dtype="int64")
    cost = L.nce(L.embedding(word, [20, 8]), label, 20, num_neg_samples=4, is_sparse=True)
    loss = L.mean(cost)
    fluid.optimizer.Adagrad(0.3).minimize(loss)
    exe, ids = start(fluid), np.arange(20, dtype="int64").reshape(-1, 1)
    costs = [exe.run(feed={"word": ids, "label": (ids + 1) % 20}, fetch_list=[cost])[0] for _ in range(60)]
    return {
        "cost_shape": costs[0].shape,
        "learns": np.mean(costs[-10:]) < 0.6 * costs[0].mean(),
        "parameters": [[name, value.shape] for name, value in weights(fluid).items()],
    }


@case
def python_metrics(fluid):
    p, y = floats("p", 20, 1, lo=0), ints("y", 2, 20, 1)
    auc, accuracy = fluid.metrics.Auc("auc"), fluid.metrics.Accuracy()
    auc.update(np.hstack([1 - p, p]), y)
    accuracy.update(0.5, 10)
    accuracy.update(0.9, 30)
    return {"auc": float(auc.eval()), "accuracy": float(accuracy.eval())}
