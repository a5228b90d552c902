"""Small helpers that scripts lean on, layers that drop a LoD, and stacks of recurrent layers."""

import numpy as np
from kit import F, V, case, floats, layer, raises, unpack

layer("l2_normalize_drops_the_lod", lambda L, x: L.l2_normalize(x, 1), x=F(5, 3, lod=[[2, 3]]))
layer("smooth_l1_drops_the_lod", lambda L, x, y: L.smooth_l1(x, y), x=F(5, 3, lod=[[2, 3]]), y=F(5, 3, lod=[[2, 3]]))


@case
def lod_tensor_from_lengths(fluid):
    tensor = fluid.LoDTensor([[1, 1], [2, 3]])
    tensor.set(floats("x", 5, 2), fluid.CPUPlace())
    return unpack("tensor", tensor)


@case
def lod_tensor_array(fluid):
    array, tensor = fluid.LoDTensorArray(), fluid.LoDTensor()
    tensor.set(floats("x", 2, 2), fluid.CPUPlace())
    array.append(tensor)
    return {"length": np.array(len(array)), "first": np.array(array[0])}


@case
def operator_positions(fluid):
    x, block = fluid.data("x", [2]), fluid.default_main_program().global_block()
    for _ in range(3):
        block.append_op(type="scale", inputs={"X": x}, outputs={"Out": x})
    return {"idx": np.array([op.idx for op in block.ops])}


@case
def weighted_average(fluid):
    average = fluid.average.WeightedAverage()
    empty = raises(average.eval)
    average.add(floats("a", 2), 1)
    average.add(floats("b", 2), 3)
    return {"empty": empty, "mean": average.eval(), "text": raises(lambda: average.add("1", 1))}


@case
def nested_structures(fluid):
    utils, nest = fluid.layers.utils, [1, {"b": 2, "a": (3, 4)}]
    summed = utils.map_structure(lambda a, b: a + 10 * b, nest, utils.pack_sequence_as(nest, [5, 6, 7, 8]))
    pairs = [
        ([1], (1,), True),
        ([1], (1,), False),
        ([1], [1, 2], True),
        ({"a": 1}, {"b": 1}, True),
        ([None], [1], True),
    ]
    return {
        "leaves": np.array(utils.flatten(summed)),
        "inner": np.array(summed[1]["a"]),
        "too_few": raises(lambda: utils.pack_sequence_as(nest, [1])),
        **{f"pair {i}": raises(lambda pair=pair: utils.assert_same_structure(*pair)) for i, pair in enumerate(pairs)},
    }


def named(fluid):
    return {"param_attr": fluid.ParamAttr("w"), "bias_attr": fluid.ParamAttr("b")}


LENGTHS = V([4, 1, 2])
layer("basic_gru", lambda fluid, x: fluid.contrib.layers.basic_gru(x, None, 2, 2), static=False, x=F(3, 4, 5))
layer(
    "basic_gru_both_ways",
    lambda fluid, x, h, n: fluid.contrib.layers.basic_gru(x, h, 2, 2, n, bidirectional=True, **named(fluid)),
    static=False,
    x=F(3, 4, 5),
    h=F(4, 3, 2, fixed=True),
    n=LENGTHS,
)
layer(
    "basic_lstm_time_major",
    lambda fluid, x, n: fluid.contrib.layers.basic_lstm(x, None, None, 2, 2, n, 0.0, True, False, forget_bias=0.5),
    static=False,
    x=F(4, 3, 5, fixed=True),
    n=LENGTHS,
)
layer(
    "basic_lstm_from_states",
    lambda fluid, x, h, c: fluid.contrib.layers.basic_lstm(
        x, h, c, 2, bidirectional=True, param_attr=named(fluid)["param_attr"]
    ),
    static=False,
    x=F(3, 4, 5),
    h=F(2, 3, 2, fixed=True),
    c=F(2, 3, 2, fixed=True),
)
