"""LoD tensors and the sequence layers. Every `lod=` here holds lengths."""

import numpy as np
from kit import F, I, V, case, floats, fresh, ints, layer, lod_tensor, probe, raises, refuses, start, unpack

ROWS, NESTED, GAPS = [[2, 1, 3]], [[2, 1], [2, 1, 3]], [[2, 0, 4, 0]]
POOLS = ("sum", "average", "sqrt", "max", "first", "last")


def letters(values, lod=None):
    return V([[v] for v in values], "float32", lod)


def expand_example(name, values, x_lods, y_lod):
    """An example from the sequence_expand design discussion, with a, b, c = 1, 2, 3.

    The discussion's notation leaves X's LoD open, so each reading is tried at each level of Y.
    """

    def function(fluid):
        result = {}
        for x_lod in x_lods:
            for level in range(len(y_lod)):
                key = f"x_lod={x_lod} ref_level={level}"
                inputs = {"x": letters(values, x_lod), "y": letters([0] * sum(y_lod[-1]), y_lod)}

                def attempt(key=key, level=level, inputs=inputs):
                    with fresh(fluid):
                        got = probe(fluid, lambda L, x, y: L.sequence_expand(x, y, level), inputs, static=False)
                    result[key] = [got["out0"], got["out0.lod"]]

                if raises(attempt) == "raises":
                    result[key] = "raises"
        return result

    case(function, name)


AB, ABC = [None, [[2]], [[1, 1]]], [[[1, 2]], [[2], [1, 2]]]
expand_example("expand_example_1", [1, 2], AB, [[4]])
expand_example("expand_example_2", [1, 2], AB, [[2], [2, 2]])
expand_example("expand_example_3", [1, 2], AB, [[2], [2, 4]])
expand_example("expand_example_4", [1, 2, 3], ABC, [[2], [2, 4]])
expand_example("expand_example_5", [1, 2, 3], ABC, [[4], [2, 4, 4, 4]])
expand_example("expand_example_6", [1, 2], AB, [[3]])
layer(
    "expand_example_plain_tensor",
    lambda L, x, y: [L.sequence_expand(x, y), L.sequence_expand_as(x, y)],
    x=V([[4], [6]], "float32", grad=True),
    y=letters([0] * 5, [[3, 2]]),
)

layer("expand_rows", lambda L, x, y: L.sequence_expand(x, y), x=F(3, 2), y=F(6, 1, lod=ROWS, grad=False))
layer(
    "expand_sequences",
    lambda L, x, y: L.sequence_expand(x, y, ref_level=0),
    x=F(3, 2, lod=[[2, 1]]),
    y=F(6, 1, lod=NESTED, grad=False),
)
layer("expand_zero_times", lambda L, x, y: L.sequence_expand(x, y), x=F(4, 2), y=F(6, 1, lod=GAPS, grad=False))
layer("expand_as", lambda L, x, y: L.sequence_expand_as(x, y), x=F(3, 2), y=F(6, 1, lod=ROWS, grad=False))
refuses(
    "expand_as_bad_inputs",
    lambda L, x, y: L.sequence_expand_as(x, y),
    {"x": F(3, 2), "y": F(6, 1, lod=ROWS)},
    rows={"x": F(2, 2)},
    no_lod={"y": F(6, 1)},
    two_levels={"y": F(6, 1, lod=NESTED)},
)

layer("pool", lambda L, x: [L.sequence_pool(x, kind) for kind in POOLS], x=F(6, 2, lod=ROWS))
layer(
    "pool_two_levels",
    lambda L, x: [L.sequence_pool(x, "sum"), L.sequence_pool(L.sequence_pool(x, "max"), "average")],
    x=F(6, 2, lod=NESTED),
)
layer(
    "pool_empty_sequences",
    lambda L, x: [L.sequence_pool(x, kind, pad_value=0.5) for kind in POOLS],
    x=F(6, 2, lod=GAPS),
)
layer("first_and_last_step", lambda L, x: [L.sequence_first_step(x), L.sequence_last_step(x)], x=F(6, 2, 2, lod=ROWS))
refuses("pool_needs_lod", lambda L, x: L.sequence_pool(x, "sum"), {"x": F(6, 2, lod=ROWS)}, no_lod={"x": F(6, 2)})
layer(
    "embedding_then_pool",
    lambda L, i: L.sequence_pool(L.embedding(i, [5, 2], padding_idx=0), "average"),
    i=V([[1], [0], [3], [3], [0], [4]], lod=GAPS),
)
layer("conv", lambda L, x: L.sequence_conv(x, 2, act="tanh"), x=F(6, 3, lod=ROWS))
layer(
    "conv_even_and_causal",
    lambda L, x: [L.sequence_conv(x, 2, 4), L.sequence_conv(x, 2, 3, padding_start=-2)],
    x=F(6, 2, lod=ROWS),
)
layer("nets_conv_pool", lambda fluid, x: fluid.nets.sequence_conv_pool(x, 3, 2), x=F(6, 2, lod=ROWS))
layer("softmax", lambda L, x: L.sequence_softmax(x), x=F(6, 1, lod=ROWS))
refuses(
    "softmax_needs_one_column",
    lambda L, x: L.sequence_softmax(x),
    {"x": F(6, 1, lod=ROWS)},
    wide={"x": F(6, 2, lod=ROWS)},
)
layer("concat", lambda L, x, y: L.sequence_concat([x, y]), x=F(6, 2, lod=ROWS), y=F(4, 2, lod=[[1, 3, 0]]))
layer("reverse", lambda L, x: L.sequence_reverse(x), x=F(6, 2, lod=GAPS))
layer("pad", lambda L, x: L.sequence_pad(x, L.fill_constant([1], "float32", 9.0)), static=False, x=F(6, 2, lod=ROWS))
layer(
    "pad_to_maxlen",
    lambda L, x, v: L.sequence_pad(x, v, maxlen=5),
    x=F(6, 2, lod=GAPS),
    v=V([7, 8], "float32", fixed=True),
)
refuses(
    "pad_maxlen_too_short",
    lambda L, x: L.sequence_pad(x, L.zeros([1], "float32"), maxlen=3),
    {"x": F(6, 1, lod=ROWS)},
    too_long={"x": F(6, 1, lod=[[4, 2]])},
)
layer("unpad", lambda L, x, n: L.sequence_unpad(x, n), x=F(3, 4, 2), n=V([2, 4, 1]))
layer("mask", lambda L, n: [L.sequence_mask(n), L.sequence_mask(n, maxlen=4, dtype="float32")], n=V([2, 0, 3]))
layer(
    "slice",
    lambda L, x, at, n: L.sequence_slice(x, at, n),
    x=F(6, 2, lod=ROWS),
    at=V([[1], [0], [1]]),
    n=V([[1], [1], [2]]),
)
layer("reshape", lambda L, x: [L.sequence_reshape(x, 2), L.sequence_reshape(x, 8)], x=F(6, 4, lod=[[2, 4]]))
layer("enumerate", lambda L, i: L.sequence_enumerate(i, 3, pad_value=9), i=I(8, 6, 1, lod=ROWS))
layer("lod_reset_target", lambda L, x: L.lod_reset(x, target_lod=[0, 4, 6]), x=F(6, 2, lod=ROWS))
layer(
    "lod_reset_from_variable",
    lambda L, x, y, offsets: [L.lod_reset(x, y), L.lod_reset(x, offsets)],
    x=F(6, 2),
    y=F(6, 1, lod=NESTED, grad=False),
    offsets=V([0, 1, 6], "int32"),
)
layer(
    "lod_is_kept",
    lambda L, x: [
        L.fc(x, 2, act="relu"),
        L.softmax(x),
        x * 2,
        L.concat([x, x], 1),
        L.reshape(x, [-1, 4]),
        L.cast(x, "float64"),
        L.reduce_sum(x, dim=1),
        L.layer_norm(x),
        L.dropout(x, 0.5, is_test=True),
        L.split(x, 2)[1],
    ],
    None,
    x=F(6, 4, lod=NESTED),
)
layer("lod_comes_from_the_left_operand", lambda L, x, y: [x + y, y + x], x=F(6, 2, lod=ROWS), y=F(6, 2))
layer(
    "lod_is_dropped",
    lambda L, x: [L.mean(x), L.reduce_sum(x, dim=0), L.transpose(x, [1, 0]), L.reshape(x, [-1, 1])],
    None,
    x=F(6, 2, lod=ROWS),
)

layer("dynamic_lstm", lambda L, x: L.dynamic_lstm(x, 8)[0], x=F(6, 8, lod=ROWS))
layer("dynamic_lstm_cell_output", lambda L, x: L.dynamic_lstm(x, 8, use_peepholes=False), None, x=F(6, 8, lod=ROWS))
layer(
    "dynamic_lstm_reverse_with_state",
    lambda L, x, h, c: L.dynamic_lstm(x, 8, h_0=h, c_0=c, use_peepholes=False, is_reverse=True)[0],
    x=F(6, 8, lod=ROWS),
    h=F(3, 2),
    c=F(3, 2),
)
layer("dynamic_gru", lambda L, x: L.dynamic_gru(x, 3), x=F(6, 9, lod=ROWS))
layer(
    "dynamic_gru_reverse_origin_mode",
    lambda L, x, h: L.dynamic_gru(x, 2, is_reverse=True, h_0=h, origin_mode=True),
    x=F(6, 6, lod=ROWS),
    h=F(3, 2),
)
layer("gru_unit", lambda L, x, h: L.gru_unit(x, h, 9)[0], x=F(2, 9), h=F(2, 3))
layer("gru_unit_all_outputs", lambda L, x, h: L.gru_unit(x, h, 6, origin_mode=True), None, x=F(3, 6), h=F(3, 2))
layer("lstm_unit", lambda L, x, h, c: L.lstm_unit(x, h, c, forget_bias=1.0), x=F(2, 3), h=F(2, 2), c=F(2, 2))
layer(
    "linear_chain_crf",
    lambda fluid, x, y: fluid.layers.linear_chain_crf(x, y, fluid.ParamAttr(name="crfw")),
    static=False,
    x=F(6, 3, lod=ROWS),
    y=I(3, 6, 1, lod=ROWS),
)
layer(
    "edit_distance",
    lambda L, a, b: L.edit_distance(a, b),
    static=False,
    a=I(3, 6, 1, lod=ROWS),
    b=I(3, 7, 1, lod=[[3, 2, 2]]),
)
layer(
    "chunk_eval",
    lambda L, a, b: L.chunk_eval(a, b, "IOB", 2),
    static=False,
    a=V([[0], [1], [4], [2], [3], [0]], lod=[[3, 3]]),
    b=V([[0], [1], [4], [2], [4], [0]], lod=[[3, 3]]),
)


@case
def crf_decoding(fluid):
    L, attr = fluid.layers, fluid.ParamAttr(name="crfw")
    x, y = L.data("x", [4], lod_level=1), L.data("y", [1], dtype="int64", lod_level=1)
    L.linear_chain_crf(x, y, attr)
    fetch = [L.crf_decoding(x, attr), L.crf_decoding(x, attr, label=y)]
    feed = {
        "x": lod_tensor(fluid, floats("x", 9, 4), [[4, 1, 4]]),
        "y": lod_tensor(fluid, ints("y", 4, 9, 1), [[4, 1, 4]]),
    }
    path, correct = start(fluid).run(feed=feed, fetch_list=fetch, return_numpy=False)
    return dict(unpack("path", path), correct=np.array(correct))
