"""Optimizers, clips and schedules with the arguments that the first group leaves at their defaults."""

import numpy as np
from kit import case, floats, fresh, read, sparse_and_dense, start, weights, write


def trains(name, make, sparse=False):
    case(lambda fluid: sparse_and_dense(fluid, make(fluid.optimizer, fluid), sparse), name)


def is_table(parameter):
    return parameter.name == "table"


trains("adagrad_started", lambda O, f: O.Adagrad(0.2, 0.01, initial_accumulator_value=0.3), True)
trains("adamax_tuned", lambda O, f: O.AdamaxOptimizer(0.1, 0.6, 0.7, 0.05))
trains("decayed_adagrad_tuned", lambda O, f: O.DecayedAdagradOptimizer(0.1, 0.6, 0.05))
trains("adadelta_tuned", lambda O, f: O.AdadeltaOptimizer(1.0, 0.05, 0.6))
trains("rmsprop_tuned", lambda O, f: O.RMSProp(0.05, 0.7, 0.01, 0.6, True), True)
trains("ftrl_power", lambda O, f: O.FtrlOptimizer(0.3, 0.02, 0.02, -0.3))
trains("lamb_tuned", lambda O, f: O.LambOptimizer(0.1, 0.5, 0.7, 0.8, 0.01, exclude_from_weight_decay_fn=is_table))
trains("l1_with_momentum", lambda O, f: O.Momentum(0.2, 0.5, regularization=f.regularizer.L1Decay(0.05)), True)
trains("uneven_clip", lambda O, f: O.SGD(0.5, grad_clip=f.clip.GradientClipByValue(0.02, -0.08)), True)
trains("clip_each_norm", lambda O, f: O.SGD(0.5, grad_clip=f.clip.GradientClipByNorm(0.3)))
trains(
    "clip_some",
    lambda O, f: O.SGD(0.5, grad_clip=f.clip.GradientClipByGlobalNorm(0.2, need_clip=lambda p: not is_table(p))),
    True,
)


def regression(fluid):
    L = fluid.layers
    return L.mean(L.square(L.fc(fluid.data("x", [-1, 3]), 2) - 1))


def steps(exe, count):
    for step in range(count):
        exe.run(feed={"x": floats(f"x{step}", 4, 3)})


@case
def state_of_the_other_optimizers(fluid):
    result = {}
    for name in ("Adam", "Adamax", "DecayedAdagrad", "Adadelta", "RMSProp", "Ftrl", "Lamb"):
        with fresh(fluid):
            getattr(fluid.optimizer, name)(0.1, name="own" if name == "Adam" else None).minimize(regression(fluid))
            steps(start(fluid), 2)
            for var in fluid.default_main_program().list_vars():
                if var.persistable and var.name.startswith(("fc_0.w_0", "learning_rate")):
                    result[f"{name} {var.name}"] = read(fluid, var.name)
    return result


@case
def lamb_from_zero(fluid):
    fluid.optimizer.Lamb(0.1).minimize(regression(fluid))
    exe = start(fluid)
    write(fluid, "fc_0.b_0", np.zeros(2, "float32"))
    steps(exe, 3)
    return weights(fluid)


@case
def average_with_a_rising_decay(fluid):
    fluid.optimizer.SGD(0.2).minimize(regression(fluid))
    step = fluid.layers.learning_rate_scheduler._decay_step_counter()
    average = fluid.optimizer.ExponentialMovingAverage(0.28, step, name="slow_")
    average.update()
    exe = start(fluid)
    steps(exe, 5)
    result = {
        name: read(fluid, name) for name in ("slow_fc_0.w_0_ema_0", "@EMA_STEP_COUNTER@", "scheduled_ema_decay_rate")
    }
    with average.apply(exe, need_restore=False):
        pass
    result["applied"] = read(fluid, "fc_0.b_0")
    average.restore(exe)
    return dict(result, **weights(fluid))


@case
def schedules_and_their_state(fluid):
    L, result = fluid.layers, {}
    for i, make in enumerate(
        [
            lambda: L.natural_exp_decay(0.5, 4, 0.3, staircase=True),
            lambda: L.inverse_time_decay(0.5, 4, 0.3, staircase=True),
            lambda: L.polynomial_decay(0.5, 4, 0.1, 0.5, True),
            lambda: L.noam_decay(9, 3, 2.0) * 3,
            lambda: L.linear_lr_warmup(L.noam_decay(9, 3), 2, 0.1, 0.2),
            lambda: L.linear_lr_warmup(L.cosine_decay(0.5, 2, 4), 3, 0.0, 0.5),
            lambda: L.piecewise_decay([0, 3], [9.0, 0.5, 0.0]),
            lambda: L.autoincreased_step_counter(),
            lambda: L.autoincreased_step_counter("mine", 5, 3),
        ]
    ):
        with fresh(fluid):
            rate = make()
            exe = start(fluid)
            result[f"rates{i}"] = np.concatenate([exe.run(fetch_list=[rate])[0] for _ in range(9)])
            for var in fluid.default_main_program().list_vars():
                if var.persistable and var.name not in ("feed", "fetch"):
                    result[f"{i} {var.name}"] = read(fluid, var.name)
    return result


@case
def clip_by_norm(fluid):
    x = fluid.data("x", [-1, 3])
    outs = [fluid.layers.clip_by_norm(x, limit) for limit in (0.5, 50.0)]
    return dict(zip(("over", "under"), start(fluid).run(feed={"x": floats("x", 4, 3)}, fetch_list=outs)))
