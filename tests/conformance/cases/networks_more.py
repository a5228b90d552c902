"""Networks, losses and metrics, on their less common arguments."""

import numpy as np
from kit import F, I, P, V, case, floats, ints, layer, read, start, weights

# Images
layer(
    "conv2d_padding_forms",
    lambda L, x: [
        L.conv2d(x, 2, [2, 3], 2, p) for p in ("SAME", "valid", [1, 2], [1, 0, 0, 2], [[0, 0], [0, 0], [0, 1], [2, 1]])
    ],
    x=F(2, 2, 5, 4),
)
layer("conv2d_same_drops_dilation", lambda L, x: L.conv2d(x, 2, 3, padding="SAME", dilation=2), x=F(1, 1, 5, 5))
layer(
    "conv2d_nhwc",
    lambda L, x: L.conv2d(x, 4, 2, [1, 2], [[0, 0], [1, 0], [0, 1], [0, 0]], groups=2, data_format="NHWC"),
    x=F(2, 3, 4, 2),
)
layer("conv2d_depthwise", lambda L, x: L.conv2d(x, 3, 2, groups=3, use_cudnn=False), x=F(2, 3, 3, 3))
layer("conv2d_one_by_one", lambda L, x: [L.conv2d(x, 2, 1), L.conv2d(x, 1, 1, 2)], x=F(2, 3, 3, 3))
layer(
    "conv2d_transpose_sizes",
    lambda L, x: [
        L.conv2d_transpose(x, 2, output_size=[6, 7], stride=2, padding=1),
        L.conv2d_transpose(x, 1, output_size=[6, 8], filter_size=3, stride=2),
    ],
    x=F(1, 2, 2, 3),
)
layer(
    "conv2d_transpose_padding_forms",
    lambda L, x: [L.conv2d_transpose(x, 2, None, 3, p, 2) for p in ("SAME", "VALID", [1, 0, 0, 2])],
    x=F(1, 2, 3, 2),
)
layer("conv2d_transpose_groups", lambda L, x: L.conv2d_transpose(x, 6, None, 2, dilation=2, groups=2), x=F(2, 4, 2, 2))
layer(
    "conv2d_transpose_nhwc",
    lambda L, x: L.conv2d_transpose(x, 3, None, 2, stride=2, data_format="NHWC"),
    x=F(1, 2, 3, 2),
)
layer(
    "pool2d_padding_forms",
    lambda L, x: [L.pool2d(x, [3, 2], t, 2, p) for t in ("max", "avg") for p in ("SAME", "VALID", [2, 0, 0, 1])],
    x=F(1, 2, 4, 5),
)
layer(
    "pool2d_ceil_average",
    lambda L, x: [L.pool2d(x, 3, "avg", 2, p, ceil_mode=True, exclusive=e) for p in (0, 1) for e in (True, False)],
    x=F(1, 1, 4, 6),
)
layer(
    "pool2d_nhwc",
    lambda L, x: [
        L.pool2d(x, 2, "max", 2, 1, data_format="NHWC"),
        L.pool2d(x, global_pooling=True, data_format="NHWC"),
    ],
    x=F(2, 3, 4, 2),
)
layer(
    "img_conv_group",
    lambda fluid, x: fluid.nets.img_conv_group(
        x, [2, 3], 2, conv_act="tanh", conv_with_batchnorm=[True, False], pool_type="avg"
    ),
    x=F(2, 1, 3, 3),
)

# Normalization and features
layer("batch_norm_nhwc", lambda L, x: L.batch_norm(x, data_layout="NHWC", epsilon=1e-3), x=F(2, 2, 2, 3))
layer(
    "batch_norm_global_stats", lambda L, x: L.batch_norm(x, use_global_stats=True, moving_mean_name="m"), x=F(2, 3, 2)
)
layer("batch_norm_one_example", lambda L, x: L.batch_norm(x), x=F(1, 3))
layer(
    "layer_norm_options",
    lambda L, x: [L.layer_norm(x, False, False), L.layer_norm(x, False, act="tanh", name="n")],
    x=F(3, 4, lod=[[1, 2]]),
)
layer(
    "l2_normalize_axes",
    lambda L, x, v: [L.l2_normalize(x, -1), L.l2_normalize(x, 0, 0.1), L.l2_normalize(v, 1)],
    x=F(2, 3, 2),
    v=F(3),
)
layer("prelu_element", lambda L, x, rows: [L.prelu(x, "element"), L.prelu(rows, "channel")], x=F(2, 3, 2), rows=F(3, 2))
layer(
    "bilinear_without_bias",
    lambda L, x, y: L.bilinear_tensor_product(x, y, 3, "tanh", bias_attr=False),
    x=F(2, 3),
    y=F(2, 2),
)
layer("cos_sim_sequences", lambda L, x, y: L.cos_sim(x, y), x=F(3, 2, 2, lod=[[2, 1]]), y=F(3, 2, 2))
layer(
    "position_encoding",
    lambda L, x, y, s: [L.add_position_encoding(v, 0.5, 2.0) for v in (x, y, s)],
    x=F(2, 3, 6),
    y=F(1, 3, 2),
    s=F(5, 4, lod=[[3, 2]]),
)
layer(
    "attention_one_head",
    lambda fluid, q, k, v: fluid.nets.scaled_dot_product_attention(q, k, v),
    q=F(2, 2, 3),
    k=F(2, 4, 3),
    v=F(2, 4, 2),
)

# Losses
layer(
    "smooth_l1_weights",
    lambda L, x, y, a, b: L.smooth_l1(x, y, a, b, 2.0),
    x=F(2, 3, 2),
    y=F(2, 3, 2),
    a=F(2, 3, 2, grad=False),
    b=F(2, 3, 2, grad=False),
)
layer("huber_matrix", lambda L, x, y: L.huber_loss(x, y, 0.4), x=F(3, 2, lod=[[1, 2]]), y=F(3, 2))
layer(
    "label_smooth_prior", lambda L, y, prior: L.label_smooth(y, prior, 0.3), None, y=P(2, 3), prior=P(1, 3, fixed=True)
)
layer("bpr_loss_sequences", lambda L, x, y: L.bpr_loss(x, y), x=F(3, 5, lod=[[2, 1]]), y=I(5, 3, 1))
layer(
    "hsigmoid_sizes",
    lambda L, x, y: [L.hsigmoid(x, y, n, bias_attr=False) for n in (2, 4, 9)],
    x=F(3, 2, lod=[[1, 2]]),
    y=V([[0], [1], [1]]),
)
layer(
    "hsigmoid_custom_tree",
    lambda L, x, y, nodes, turns: L.hsigmoid(x, y, 4, path_table=nodes, path_code=turns, is_custom=True),
    x=F(3, 2),
    y=I(4, 3, 1),
    nodes=V([[0, 1, 3], [0, 2, -1], [0, -1, -1]]),
    turns=V([[0, 1, 1], [1, 0, -1], [1, -1, -1]]),
)
layer(
    "nce_of_one_class",
    lambda L, x, y, w: L.nce(x, y, 1, w, num_neg_samples=3),
    x=F(3, 2),
    y=I(1, 3, 2),
    w=F(3, 1, lo=0, grad=False),
)


@case
def nce_with_certain_noise(fluid):
    x, y = fluid.data("x", [-1, 2]), fluid.data("y", [-1, 1], "int64")
    cost = fluid.layers.nce(x, y, 3, num_neg_samples=2, sampler="custom_dist", custom_dist=[0.0, 1.0, 0.0])
    exe = start(fluid, keep=["w_1", "w_2", "w_3"])
    return {
        "cost": exe.run(feed={"x": floats("x", 2, 2), "y": np.array([[1], [2]])}, fetch_list=[cost]),
        "parameters": sorted(weights(fluid)),
    }


@case
def data_norm_with_absent_slots(fluid):
    starts = {"batch_size": 4.0, "batch_sum": 1.0, "batch_square": 9.0, "scale_w": 2.0, "bias": 0.5}
    x = fluid.data("x", [-1, 4])
    outs = [
        fluid.layers.data_norm(x, param_attr=starts, slot_dim=2, name=n, enable_scale_and_shift=n == "b") for n in "ab"
    ]
    exe = start(fluid, keep=["a.", "b."])
    return dict(weights(fluid), out=exe.run(feed={"x": np.float32([[0, 1, 2, 3], [4, 0, 0, 5]])}, fetch_list=outs))


@case
def cvm_hands_back_the_counts(fluid):
    x, counts = fluid.data("x", [-1, 3], lod_level=1), fluid.data("counts", [-1, 2])
    x.stop_gradient = False
    (grad,) = fluid.gradients(fluid.layers.reduce_sum(fluid.layers.continuous_value_model(x, counts)), x)
    rows = fluid.create_lod_tensor(floats("x", 3, 3, lo=0), [[2, 1]], fluid.CPUPlace())
    feed = {"x": rows, "counts": floats("c", 2, 2)}
    return {"grad": np.array(start(fluid).run(feed=feed, fetch_list=[grad], return_numpy=False)[0])}


# Metrics
@case
def auc_slides(fluid):
    p, y = fluid.data("p", [-1, 1]), fluid.data("y", [-1, 1], "int64")
    measures = [fluid.layers.auc(p, y, num_thresholds=7, slide_steps=steps) for steps in (3, 1, 0)]
    exe, test_program = start(fluid), fluid.default_main_program().clone(for_test=True)
    areas = [
        exe.run(
            test_program,
            {"p": floats(f"p{i}", 9, 1, lo=0), "y": ints(f"y{i}", 2, 9, 1)},
            [area for measure in measures for area in measure[:2]],
        )
        for i in range(5)
    ]
    return dict({s.name: read(fluid, s.name) for measure in measures for s in measure[2]}, areas=areas)


@case
def accuracy_counts(fluid):
    counts = [fluid.layers.create_tensor("int32") for _ in range(2)]
    share = fluid.layers.accuracy(fluid.data("p", [-1, 4]), fluid.data("y", [-1, 1], "int64"), 2, *counts)
    return {
        "values": start(fluid).run(feed={"p": floats("p", 7, 4), "y": ints("y", 4, 7, 1)}, fetch_list=[share, *counts])
    }


@case
def ctr_metric_bundle(fluid):
    totals = fluid.contrib.layers.ctr_metric_bundle(fluid.data("p", [-1, 1]), fluid.data("y", [-1, 1]))
    exe = start(fluid)
    feeds = [{"p": floats(f"p{i}", 5, 1, lo=0), "y": ints(f"y{i}", 2, 5, 1).astype("float32")} for i in range(2)]
    return {
        "totals": [exe.run(feed=feed, fetch_list=list(totals)) for feed in feeds],
        "names": [t.name for t in totals],
    }


@case
def python_counting_metrics(fluid):
    both, chunks, edits = (
        fluid.metrics.CompositeMetric(),
        fluid.metrics.ChunkEvaluator(),
        fluid.metrics.EditDistance("e"),
    )
    both.add_metric(fluid.metrics.Precision())
    both.add_metric(fluid.metrics.Recall())
    for step in range(2):
        both.update(floats(f"p{step}", 9, 1, lo=0), ints(f"y{step}", 2, 9, 1))
        chunks.update(5, 4 + step, 3)
        edits.update(np.float32([[0], [2], [step]]), 3)
    results = [float(value) for metric in (both, chunks, edits) for value in metric.eval()]
    chunks.reset()
    return {"results": results, "cleared": chunks.num_label_chunks}
