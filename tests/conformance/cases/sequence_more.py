"""The sequence layers' less usual arguments. Every `lod=` here holds lengths."""

import numpy as np
from kit import F, I, V, case, floats, ints, layer, lod_tensor, refuses, start, unpack

ROWS, GAPS = [[2, 1, 3]], [[2, 0, 4, 0]]
ACTIVATIONS = [("tanh", "relu", "sigmoid"), ("sigmoid", "identity", "relu"), ("relu", "sigmoid", "identity")]

layer(
    "lstm_activations",
    lambda L, x: [
        L.dynamic_lstm(x, 8, gate_activation=a, cell_activation=b, candidate_activation=c)[0] for a, b, c in ACTIVATIONS
    ],
    x=F(6, 8, lod=ROWS),
)
layer(
    "lstm_wide_with_state",
    lambda L, x, h, c: L.dynamic_lstm(x, 44, h, c, is_reverse=True, name="a")[0],
    x=F(6, 44, lod=ROWS),
    h=F(3, 11),
    c=F(3, 11),
)
layer(
    "gru_activations",
    lambda L, x: [L.dynamic_gru(x, 2, gate_activation=a, candidate_activation=b) for a, b, _ in ACTIVATIONS],
    x=F(6, 6, lod=ROWS),
)
layer("gru_unit_no_bias", lambda L, x, h: L.gru_unit(x, h, 6, bias_attr=False)[0], x=F(3, 6), h=F(3, 2))
layer(
    "units_lod",
    lambda L, x, h: L.gru_unit(x, h, 6) + L.lstm_unit(x, h, h),
    None,
    x=F(6, 6, lod=ROWS),
    h=F(6, 2, lod=ROWS),
)
layer(
    "conv_options", lambda L, x: L.sequence_conv(x, 2, 2, padding=False, bias_attr=False, name="c"), x=F(6, 2, lod=GAPS)
)
layer("softmax_flat", lambda L, x: L.sequence_softmax(x), x=F(6, lod=ROWS))
layer("softmax_two_levels", lambda L, x: L.sequence_softmax(x), x=F(6, 1, lod=[[2, 1], [2, 1, 3]]))
layer("pool_ties", lambda L, x: L.sequence_pool(x, "max"), None, x=V([[1], [1], [0], [2]], "float32", [[2, 2]]))
layer(
    "expand_as_with_lod",
    lambda L, x, y: L.sequence_expand_as(x, y),
    x=F(4, 2, lod=[[1, 3]]),
    y=F(6, 1, lod=GAPS, grad=False),
)
layer("expand_ids", lambda L, x, y: L.sequence_expand(x, y), x=I(9, 4, 1, lod=[[1, 2, 1]]), y=I(9, 6, 1, lod=ROWS))
layer(
    "concat_three", lambda L, x, y: L.sequence_concat([x, y, x]), x=F(6, 2, 2, lod=ROWS), y=F(3, 2, 2, lod=[[1, 1, 1]])
)
layer("pad_ids", lambda L, x, v: L.sequence_pad(x, v, 4), x=I(9, 6, 1, lod=ROWS), v=V([0], fixed=True))
layer("unpad_matrix", lambda L, x, n: L.sequence_unpad(x, n), x=F(3, 4), n=V([2, 4, 1]))
layer("mask_matrix", lambda L, n: L.sequence_mask(n, 2, "int32"), n=V([[2, 0], [3, 1]], "int32"))
layer("mask_tensor_maxlen", lambda L, n, m: L.sequence_mask(n, m), n=V([2, 0, 3]), m=V([5], "int32", fixed=True))
layer("lod_append", lambda L, x: L.lod_append(x, [0, 1, 1, 3, 4, 5, 6]), x=F(6, 2, lod=ROWS))
layer("lod_append_variable", lambda L, x, at: L.lod_append(x, at), x=F(3, 2, lod=[[2, 1]]), at=V([0, 1, 1, 3], "int32"))
refuses(
    "lod_reset_bad_offsets",
    lambda L, x, at: L.lod_reset(x, at),
    {"x": F(6, 2), "at": V([0, 2, 6], "int32")},
    short={"at": V([0, 2, 5], "int32")},
    lengths={"at": V([4, 2], "int32")},
)
refuses(
    "slice_too_long",
    lambda L, x, at, n: L.sequence_slice(x, at, n),
    {"x": F(6, 2, lod=[[2, 4]]), "at": V([[1], [0]]), "n": V([[1], [4]])},
    long={"n": V([[2], [4]])},
)
layer(
    "crf_padded",
    lambda L, x, y, n: L.linear_chain_crf(x, y, length=n),
    static=False,
    x=F(3, 4, 3),
    y=I(3, 3, 4),
    n=V([[2], [4], [1]]),
)
layer(
    "edit_distance_ignoring",
    lambda L, a, b: L.edit_distance(a, b, False, [0]),
    static=False,
    a=I(4, 9, 1, lod=[[4, 2, 3]]),
    b=I(4, 10, 1, lod=[[3, 4, 3]]),
)
layer(
    "edit_distance_padded",
    lambda L, a, b, m, n: L.edit_distance(a, b, input_length=m, label_length=n),
    static=False,
    a=I(3, 3, 4),
    b=I(3, 3, 5),
    m=V([4, 0, 2]),
    n=V([5, 2, 3]),
)
for scheme, tags in (("IOB", 7), ("IOE", 7), ("IOBES", 13), ("plain", 4)):
    truth = ints(scheme, tags, 60, 1)
    guess = np.where(ints("keep", 5, 60, 1), truth, ints("noise", tags, 60, 1))
    layer(
        "chunk_eval_" + scheme,
        lambda L, a, b, scheme=scheme: L.chunk_eval(a, b, scheme, 3, [1]),
        a=V(guess.tolist(), lod=[[25, 1, 34]]),
        b=V(truth.tolist(), lod=[[25, 1, 34]]),
    )
layer(
    "chunk_eval_padded",
    lambda L, a, b, n: L.chunk_eval(a, b, "IOB", 1, seq_length=n),
    a=I(3, 3, 8),
    b=I(3, 3, 8),
    n=V([8, 3, 6]),
)


@case
def crf_decoding_padded(fluid):
    L, attr = fluid.layers, fluid.ParamAttr(name="crfw")
    x, y, n = L.data("x", [5, 4]), L.data("y", [5], dtype="int64"), L.data("n", [1], dtype="int64")
    L.linear_chain_crf(x, y, attr, n)
    fetch = [L.crf_decoding(x, attr, length=n), L.crf_decoding(x, attr, y, n)]
    feed = {"x": floats("x", 3, 5, 4), "y": ints("y", 4, 3, 5), "n": np.array([[5], [1], [3]])}
    return dict(zip(("path", "correct"), start(fluid).run(feed=feed, fetch_list=fetch)))


@case
def feeder_takes_arrays_and_names(fluid):
    fluid.layers.data("x", [2], lod_level=1), fluid.data("y", [None, None, 2]), fluid.data("z", [None], "int32")
    samples = [(floats("a", 3, 2), floats("b", 3, 2), 1), (floats("c", 1, 2).astype("float64"), floats("d", 3, 2), 2)]
    result = unpack(
        "copy", fluid.create_lod_tensor(lod_tensor(fluid, floats("e", 3, 2), [[3]]), [[1, 2]], fluid.CPUPlace())
    )
    for name, tensor in fluid.DataFeeder(["x", "y", "z"], fluid.CPUPlace()).feed(samples).items():
        result.update(unpack(name, tensor))
    return result
