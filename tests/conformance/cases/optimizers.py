"""Losses and parameters after five steps, with dense and with sparse embedding gradients."""

import numpy as np
from kit import case, floats, fresh, raises, read, sparse_and_dense, start, weights


def trains(name, make, kinds=("dense", "sparse"), **options):
    """`make(fluid.optimizer, fluid)` gives the optimizer. `table` and `dense` give ParamAttr arguments."""
    for kind in kinds:

        def function(fluid, kind=kind):
            attrs = {k: v(fluid) if k in ("table", "dense") else v for k, v in options.items()}
            return sparse_and_dense(fluid, make(fluid.optimizer, fluid), kind == "sparse", **attrs)

        case(function, f"{name}_{kind}")


DENSE, SPARSE = ["dense"], ["sparse"]
trains("sgd", lambda O, f: O.SGD(learning_rate=0.3))
trains("momentum", lambda O, f: O.Momentum(0.2, momentum=0.9))
trains("nesterov", lambda O, f: O.MomentumOptimizer(0.2, 0.8, use_nesterov=True), SPARSE)
trains("adagrad", lambda O, f: O.Adagrad(0.2))
trains("adam", lambda O, f: O.Adam(0.1))
trains("adam_lazy", lambda O, f: O.AdamOptimizer(0.1, lazy_mode=True))
trains("adam_large_epsilon", lambda O, f: O.Adam(0.1, beta1=0.7, beta2=0.9, epsilon=0.05), DENSE)
trains("adamax", lambda O, f: O.Adamax(0.1), DENSE)
trains("rmsprop", lambda O, f: O.RMSProp(0.05))
trains("rmsprop_centered", lambda O, f: O.RMSPropOptimizer(0.05, rho=0.8, momentum=0.5, centered=True), DENSE)
trains("adadelta", lambda O, f: O.Adadelta(0.01, epsilon=1e-2), DENSE)
trains("decayed_adagrad", lambda O, f: O.DecayedAdagrad(0.05), DENSE)
trains("ftrl", lambda O, f: O.Ftrl(0.3, l1=0.05, l2=0.05), DENSE)  # Fluid 1.8.5 uses l1 for both
trains("lamb", lambda O, f: O.Lamb(0.1))

trains("l2_decay", lambda O, f: O.SGD(0.3, regularization=f.regularizer.L2Decay(0.2)))
trains("l1_decay", lambda O, f: O.SGD(0.3, regularization=f.regularizer.L1Decay(0.05)), DENSE)
trains(
    "own_regularizer_wins",
    lambda O, f: O.SGD(0.3, regularization=f.regularizer.L2DecayRegularizer(0.2)),
    DENSE,
    dense=lambda f: {"regularizer": f.regularizer.L1DecayRegularizer(0.1)},
)
trains("clip_by_value", lambda O, f: O.SGD(0.5, grad_clip=f.clip.GradientClipByValue(0.05)))
trains("clip_by_norm", lambda O, f: O.SGD(0.5, grad_clip=f.clip.GradientClipByNorm(0.1)), SPARSE)
trains("clip_by_global_norm", lambda O, f: O.SGD(0.5, grad_clip=f.clip.GradientClipByGlobalNorm(0.2)))
trains(
    "set_gradient_clip_then_decay",
    lambda O, f: O.SGD(0.5, regularization=f.regularizer.L2Decay(0.3)),
    DENSE,
    before=lambda f: f.clip.set_gradient_clip(f.clip.GradientClipByGlobalNorm(0.2)),
)
trains(
    "own_learning_rate",
    lambda O, f: O.Adam(0.05),
    SPARSE,
    table=lambda f: {"learning_rate": 4.0},
    dense=lambda f: {"trainable": False, "initializer": f.initializer.NumpyArrayInitializer(floats("frozen", 3, 2))},
)
trains("scheduled", lambda O, f: O.Momentum(f.layers.exponential_decay(0.4, 2, 0.5), 0.5), SPARSE)


def schedule(name, *makers):
    def function(fluid):
        result = {}
        for i, make in enumerate(makers):
            with fresh(fluid):
                rate = make(fluid.layers)
                exe = start(fluid)
                result[f"rates{i}"] = np.concatenate([exe.run(fetch_list=[rate])[0] for _ in range(9)])
        return result

    case(function, "schedule_" + name)


schedule(
    "exponential",
    lambda L: L.exponential_decay(1.0, 3, 0.5, staircase=True),
    lambda L: L.natural_exp_decay(1.0, 3, 0.5),
    lambda L: L.inverse_time_decay(1.0, 3, 0.5),
)
schedule(
    "polynomial", lambda L: L.polynomial_decay(1.0, 5, 0.1, power=2.0), lambda L: L.polynomial_decay(1.0, 3, cycle=True)
)
schedule("piecewise", lambda L: L.piecewise_decay([2, 5], [1.0, 0.5, 0.1]))
schedule("noam_and_cosine", lambda L: L.noam_decay(16, 4), lambda L: L.cosine_decay(1.0, 2, 5))
schedule(
    "warmup",
    lambda L: L.linear_lr_warmup(1.0, 4, 0.1, 0.9),
    lambda L: L.linear_lr_warmup(L.piecewise_decay([6], [1.0, 0.2]), 3, 0.0, 1.0),
)


def regression(fluid):
    L = fluid.layers
    return L.mean(L.square(L.fc(fluid.data("x", [-1, 3]), 2) - 1))


def steps(exe, count=5, **extra):
    for step in range(count):
        exe.run(feed=dict(extra, x=floats(f"x{step}", 4, 3)))


@case
def state_variable_names(fluid):
    """Checkpoints are keyed by these names."""
    O, result = fluid.optimizer, {}
    for name, make in {
        "sgd": O.SGD,
        "momentum": lambda r: O.Momentum(r, 0.9),
        "adagrad": O.Adagrad,
        "adam": O.Adam,
    }.items():
        with fresh(fluid):
            make(0.1).minimize(regression(fluid))
            steps(start(fluid), 2)
            for var in fluid.default_main_program().list_vars():
                if var.persistable and not var.name.startswith(("fc_0.b_0", "feed", "fetch")):
                    result[f"{name} {var.name}"] = read(fluid, var.name)
    return result


@case
def backward_then_apply_gradients(fluid):
    optimizer = fluid.optimizer.SGD(0.1)
    found = optimizer.backward(regression(fluid))
    optimizer.apply_gradients([(p, g * 3) for p, g in found if "w_0" in p.name])
    steps(start(fluid))
    return weights(fluid)


@case
def two_optimizers(fluid):
    loss, main = regression(fluid), fluid.default_main_program()
    other = main.clone()
    fluid.optimizer.Adam(0.1).minimize(loss, parameter_list=["fc_0.w_0"])
    with fluid.program_guard(other):
        fluid.optimizer.SGD(0.2).minimize(other.global_block().var(loss.name), parameter_list=["fc_0.b_0"])
    exe = start(fluid)
    for program in (main, other, main, other, main):
        exe.run(program, feed={"x": floats("x", 4, 3)})
    return weights(fluid)


@case
def learning_rate_is_fed(fluid):
    fluid.optimizer.SGD(fluid.data("rate", [1])).minimize(regression(fluid))
    exe = start(fluid)
    for rate in (0.3, 0.05):
        steps(exe, 2, rate=np.array([rate], "float32"))
    return dict(weights(fluid), text_rate=raises(lambda: fluid.optimizer.SGD("0.1")))


@case
def exponential_moving_average(fluid):
    fluid.optimizer.SGD(0.2).minimize(regression(fluid))
    average = fluid.optimizer.ExponentialMovingAverage(0.6)
    average.update()
    exe = start(fluid)
    steps(exe)
    with average.apply(exe):
        applied = read(fluid, "fc_0.w_0")
    return dict(weights(fluid), applied=applied)
