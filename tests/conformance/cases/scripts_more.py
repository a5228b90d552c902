"""What real scripts lean on: operators that line up batches, truth tests, and blocks edited by hand."""

import numpy as np
from kit import case, floats, read, start, weights


def fed(fluid, **shapes):
    """Data whose batch is unknown, and a feed for it."""
    variables = [fluid.data(name, [-1, *shape[1:]]) for name, shape in shapes.items()]
    return variables, {name: floats(name, *shape) for name, shape in shapes.items()}


def append(block, type, inputs, outputs, attrs):
    block.append_op(type=type, inputs=inputs, outputs=outputs, attrs=attrs)


def fetched(fluid, feed, **variables):
    return dict(zip(variables, start(fluid).run(feed=feed, fetch_list=list(variables.values()))))


@case
def operators_line_up_the_batch(fluid):
    (steps, mask, column, flat), feed = fed(fluid, steps=(3, 3, 3), mask=(3, 3), column=(3, 1), flat=(3,))
    results = {"masked": steps * mask, "error": column - flat, "flipped": flat - column, "scaled": mask / flat}
    return fetched(fluid, feed, above=fluid.layers.cast(mask > flat, "float32"), **results)


@case
def operators_line_up_the_batch_in_training(fluid):
    L = fluid.layers
    (steps, mask), feed = fed(fluid, steps=(3, 3, 2), mask=(3, 3))
    fluid.optimizer.SGD(0.5).minimize(L.mean(L.square(L.fc(steps, 3, num_flatten_dims=2) * mask)))
    start(fluid).run(feed=feed)
    return weights(fluid)


@case
def cross_entropy_has_the_shape_of_flat_labels(fluid):
    L = fluid.layers
    (x, mask), feed = fed(fluid, x=(2, 3, 2), mask=(2, 3))
    feed["label"] = np.int64([[0, 3, 1], [2, 2, 0]])
    each = L.cross_entropy(L.softmax(L.fc(x, 4, num_flatten_dims=2)), fluid.data("label", [-1, 3], "int64"))
    fluid.optimizer.SGD(0.5).minimize(L.reduce_sum(L.elementwise_mul(each, mask)))
    return dict(fetched(fluid, feed, each=each), **weights(fluid))


@case
def a_given_tensor_is_true(fluid):
    (x, bias), feed = fed(fluid, x=(2, 3), bias=(2, 3))
    return fetched(fluid, feed, out=x + bias if bias else x)


@case
def reshape_in_place_changes_its_input(fluid):
    L = fluid.layers
    (x,), feed = fed(fluid, x=(3, 2))
    hidden = L.fc(x, 4, act="tanh")
    L.reshape(hidden, [0, 2, 2], inplace=True)
    pairs = L.reduce_sum(hidden, -1)
    fluid.optimizer.SGD(0.5).minimize(L.mean(L.square(pairs)))
    return dict(fetched(fluid, feed, pairs=pairs), **weights(fluid))


@case
def fed_state_stays_in_the_scope(fluid):
    rate = fluid.layers.create_global_var([1], 1.0, "float32", persistable=True, name="rate")
    doubled, exe, given = rate * 2, start(fluid), np.float32([0.25])
    exe.run(feed={"rate": given}, fetch_list=[doubled])
    given[0] = 9
    return {"doubled": exe.run(fetch_list=[doubled])[0], "rate": read(fluid, "rate")}


@case
def operators_by_hand_in_fluids_names(fluid):
    (x,), feed = fed(fluid, x=(2, 3))
    block = x.block
    turned, scratch, gram = (block.create_var(name=name, dtype="float32") for name in ("turned", "scratch", "gram"))
    wide = block.create_var(name="wide", dtype="float64")
    append(block, "transpose2", {"X": x}, {"Out": turned, "XShape": scratch}, {"axis": [1, 0], "use_mkldnn": False})
    append(block, "matmul", {"X": turned, "Y": turned}, {"Out": gram}, {"transpose_Y": True, "op_role": 0})
    append(block, "cast", {"X": gram}, {"Out": wide}, {"in_dtype": gram.dtype, "out_dtype": wide.dtype})
    return fetched(fluid, feed, wide=wide)


@case
def a_parameter_and_its_update_by_hand(fluid):
    L, main = fluid.layers, fluid.default_main_program()
    block, two = main.global_block(), fluid.initializer.Constant(2.0)
    fluid.default_startup_program().global_block().create_parameter(
        name="w", shape=[3], dtype="float32", initializer=two
    )
    w = block.create_parameter(name="w", shape=[3], dtype="float32")
    loss, rate = L.mean(w * w), L.fill_constant([1], "float32", 0.25)
    ((_, gradient),) = fluid.backward.append_backward(loss)
    append(block, "sgd", {"Param": w, "Grad": gradient, "LearningRate": rate}, {"ParamOut": w}, {"op_role": 2})
    block._prepend_op(type="scale", inputs={"X": w}, outputs={"Out": w}, attrs={"bias": 1.0})
    exe = fluid.Executor(fluid.CPUPlace())
    exe.run(fluid.default_startup_program())
    exe.run(main)
    exe.run(main.clone(for_test=True))
    tensor = fluid.global_scope().find_var("w").get_tensor()
    updates = sum(op.attr("op_role") == 2 for op in block.ops)
    return {"w": read(fluid, "w"), "dims": np.int64(tensor._get_dims()), "updates": np.int64([updates])}


@case
def the_last_layer_to_share_a_parameter_says_how_it_trains(fluid):
    L, decay = fluid.layers, fluid.regularizer.L2Decay(0.5)
    (x,), feed = fed(fluid, x=(2, 3))
    towers = []
    for number, setting in enumerate([{"trainable": False}, {"learning_rate": 3.0}, {"regularizer": decay}]):
        for order, settings in (("first", [setting, {}]), ("last", [{}, setting])):
            attrs = [
                fluid.ParamAttr(f"{order}{number}", fluid.initializer.Constant(0.1), **given) for given in settings
            ]
            towers += [L.fc(x, 2, param_attr=attr, bias_attr=False) for attr in attrs]
    fluid.optimizer.SGD(0.5).minimize(L.mean(L.square(L.sums(towers))))
    start(fluid).run(feed=feed)
    return weights(fluid)
