"""Adam's betas as Variables, a diagonal in Uniform, and the guards that give operators a role."""

import numpy as np
from kit import case, floats, read, sparse_and_dense, start, weights


@case
def adam_with_variable_betas(fluid):
    L = fluid.layers
    beta1, beta2 = L.piecewise_decay([2], [0.5, 0.8]), L.create_global_var([1], 0.95, "float32", persistable=True)
    return sparse_and_dense(fluid, fluid.optimizer.Adam(0.1, beta1, beta2))


@case
def uniform_with_a_diagonal(fluid):
    initializer = fluid.initializer.Uniform(0, 1, diag_num=3, diag_step=4, diag_val=7.0)
    weight = fluid.layers.create_parameter([4, 4], "float32", default_initializer=initializer)
    fluid.Executor(fluid.CPUPlace()).run(fluid.default_startup_program())
    return {"weight": np.floor(read(fluid, weight.name))}


@case
def guarded_operators_run_only_in_training(fluid):
    L, main = fluid.layers, fluid.default_main_program()
    loss = L.mean(L.fc(fluid.data("x", [-1, 2]), 1))
    with main._lr_schedule_guard():
        rate = L.increment(L.create_global_var([1], 0.1, "float32", persistable=True), 0.1)
    _, pairs = fluid.optimizer.SGD(rate).minimize(loss)
    with main._optimized_guard(pairs[0]):
        L.assign(L.tanh(pairs[0][0]), pairs[0][0])
    exe = start(fluid)
    for program in (main, main.clone(for_test=True), main):
        exe.run(program, {"x": floats("x", 3, 2)}, [loss.name])
    return dict(weights(fluid), rate=read(fluid, rate.name))
