"""Several places, fetched optimizers, py_func and LayerHelper."""

import numpy as np
from kit import case, floats, ints, start, unpack, weights


def parallel(fluid, loss, places, **options):
    compiled = fluid.CompiledProgram(fluid.default_main_program())
    return compiled.with_data_parallel(loss.name, places=fluid.cpu_places(places), **options)


def regression(fluid):
    L = fluid.layers
    out = L.fc(L.batch_norm(L.fc(L.data("x", [4]), 3, bias_attr=False), act="tanh"), 1)
    return out, L.mean(L.square_error_cost(out, L.data("y", [1])))


def pairs(rows, name=""):
    return {"x": floats("x" + name, rows, 4), "y": floats("y" + name, rows, 1)}


@case
def uneven_places_with_statistics_clipping_and_a_schedule(fluid):
    out, loss = regression(fluid)
    rate = fluid.layers.exponential_decay(0.2, 1, 0.5)
    fluid.optimizer.Momentum(rate, 0.9, grad_clip=fluid.clip.GradientClipByGlobalNorm(0.1)).minimize(loss)
    exe, compiled = start(fluid), parallel(fluid, loss, 3)
    steps = [exe.run(compiled, pairs(11), [loss, out, rate]) for _ in range(3)]
    return dict(weights(fluid), steps=steps)


@case
def a_feed_for_each_place(fluid):
    out, loss = regression(fluid)
    fluid.optimizer.SGD(0.2).minimize(loss)
    strategy = fluid.BuildStrategy()
    strategy.gradient_scale_strategy = fluid.BuildStrategy.GradientScaleStrategy.One
    exe, compiled = start(fluid), parallel(fluid, loss, 2, build_strategy=strategy)
    values = exe.run(compiled, [pairs(3), pairs(5, "2")], [loss, out], return_merged=False)
    return dict(weights(fluid), values=values)


@case
def sequences_and_a_sparse_table_on_two_places(fluid):
    L = fluid.layers
    rows = L.embedding(L.data("ids", [1], dtype="int64", lod_level=1), [6, 3], is_sparse=True)
    loss = L.mean(L.square(L.sequence_pool(rows, "sum")))
    fluid.optimizer.SGD(0.5).minimize(loss)
    feed = {"ids": fluid.create_lod_tensor(ints("ids", 6, 7, 1), [[2, 1, 4]], fluid.CPUPlace())}
    losses, looked_up = start(fluid).run(parallel(fluid, loss, 2), feed, [loss, rows], return_numpy=False)
    return dict(weights(fluid), losses=np.array(losses), **unpack("rows", looked_up))


@case
def pruning_to_one_of_two_optimizers(fluid):
    x = fluid.data("x", [-1, 4])
    losses = [fluid.layers.mean(fluid.layers.square(fluid.layers.fc(x, 2))) for _ in range(2)]
    first, _ = [fluid.optimizer.Adam(0.1).minimize(loss) for loss in losses]
    exe = start(fluid)
    values = [exe.run(feed={"x": floats("x", 3, 4)}, fetch_list=[*losses, first], use_prune=True) for _ in range(2)]
    return dict(weights(fluid), values=values)


@case
def py_func_with_several_inputs_and_outputs(fluid):
    x, y = fluid.data("x", [-1, 2]), fluid.data("y", [-1, 2])
    x.stop_gradient = y.stop_gradient = False
    block = fluid.default_main_program().current_block()
    outs = [block.create_var(name=name, dtype="float32", shape=[-1, 2]) for name in ("product", "gap")]
    fluid.layers.py_func(
        lambda a, b: (np.multiply(a, b), np.subtract(a, b)),
        [x, y],
        outs,
        lambda a, b, dp, dg: (np.multiply(b, dp) + np.array(dg), np.multiply(a, dp) - np.array(dg)),
        outs,
    )
    grads = fluid.gradients(fluid.layers.mean(outs[0] * outs[1]), [x, y])
    return {"values": start(fluid).run(feed={"x": floats("x", 3, 2), "y": floats("y", 3, 2)}, fetch_list=outs + grads)}
