"""Every optimizer, clip and regularizer on dense gradients, sparse ones and hash tables, and on slices."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid.ir.program import Role
from psfluid.ir.tensors import SelectedRows
from psfluid.ir.types import Kind
from psfluid.ops.conditioning import squared_norm
from psfluid.ops.definition import definition, instantiate
from support.programs import fresh, read, started

opt, clip, decay, layers = fluid.optimizer, fluid.clip, fluid.regularizer, fluid.layers

OPTIMIZERS = {
    "sgd": lambda **more: opt.SGD(0.3, **more),
    "momentum": lambda **more: opt.Momentum(0.2, 0.9, **more),
    "adagrad": lambda **more: opt.Adagrad(0.2, initial_accumulator_value=0.1, **more),
    "adam": lambda **more: opt.Adam(0.1, **more),
    "adamax": lambda **more: opt.Adamax(0.1, **more),
    "decayed_adagrad": lambda **more: opt.DecayedAdagrad(0.05, **more),
    "adadelta": lambda **more: opt.Adadelta(1.0, 0.01, **more),
    "rmsprop": lambda **more: opt.RMSProp(0.05, momentum=0.5, centered=True, **more),
    "ftrl": lambda **more: opt.Ftrl(0.3, 0.01, 0.1, **more),
    "lamb": lambda **more: opt.Lamb(0.1, **more),
}
EXTRAS = {
    "plain": {},
    "value": {"grad_clip": clip.GradientClipByValue(0.05), "regularization": decay.L1Decay(0.02)},
    "norm": {"grad_clip": clip.GradientClipByNorm(0.1)},
    "global": {"grad_clip": clip.GradientClipByGlobalNorm(0.2), "regularization": decay.L2Decay(0.1)},
}
SOME_ROWS = [[0, 2, 2, 5], [1, 1, 2, 0], [5, 3, 5, 5]]
SAME_ROWS = [[0, 2, 2, 5], [5, 0, 2, 0], [5, 2, 0, 5]]
START = np.random.default_rng(0).uniform(-0.5, 0.5, (7, 3)).astype("float32")


def model(height=7, sparse=True, dtype="float32", **table):
    ids = fluid.data("ids", [None], "int64")
    rows = fluid.embedding(ids, [height, 3], sparse, param_attr=fluid.ParamAttr("table", **table), dtype=dtype)
    weight = fluid.ParamAttr("w", fluid.initializer.NumpyArrayInitializer(START[:2].T))
    return layers.mean(layers.square(layers.fc(rows.astype("float32"), 2, param_attr=weight, bias_attr="b") - 1))


def rows_of(name):
    value = fluid.global_scope().get(name)
    return value.copy() if isinstance(value, np.ndarray) else value.read(np.arange(7))


def run(batches, program=None, fetches=()):
    """Start, with the same table whatever its kind, and train."""
    executor, table = started(), fluid.global_scope().get("table")
    if isinstance(table, np.ndarray):
        table[:] = START
    else:
        table.write(np.arange(7), START)
    return [executor.run(program, {"ids": np.array(batch, "int64")}, list(fetches)) for batch in batches]


def trained(optimizer, /, batches=SOME_ROWS, **options):
    with fresh():
        optimizer.minimize(model(**options))
        run(batches)
        return {name: rows_of(name) for name in ("table", "w", "b")}


def assert_close(got, want):
    for name in want:
        np.testing.assert_allclose(got[name], want[name], rtol=2e-4, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_sparse_gradient_gives_the_dense_result(name, extra):
    dense = trained(OPTIMIZERS[name](**EXTRAS[extra]), sparse=False)
    assert_close(trained(OPTIMIZERS[name](**EXTRAS[extra])), dense)
    assert np.abs(dense["table"] - START).max() > 1e-3


@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"lamb"}))
def test_a_hash_table_moves_its_touched_rows_as_a_matrix_does_and_no_others(name, extra):
    want = trained(OPTIMIZERS[name](**EXTRAS[extra]), SAME_ROWS, sparse=False)
    want["table"][[1, 3, 4, 6]] = START[[1, 3, 4, 6]]
    assert_close(trained(OPTIMIZERS[name](**EXTRAS[extra]), SAME_ROWS, height=None), want)


@pytest.mark.parametrize("extra", EXTRAS)
def test_lazy_adam_treats_a_sized_table_as_a_hash_table(extra):
    assert_close(
        trained(opt.Adam(0.1, lazy_mode=True, **EXTRAS[extra])), trained(opt.Adam(0.1, **EXTRAS[extra]), height=None)
    )
    updates, _ = opt.Adam(0.1, lazy_mode=True, **EXTRAS[extra]).minimize(model(), parameter_list=["table"])
    assert updates[0].block.var(updates[0].input("Grad")[0]).desc.type.kind is Kind.ROWS


@pytest.mark.parametrize("height", [7, None])
@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"lamb"}))
def test_a_batch_of_padding_alone_harms_nothing(name, height):
    rows = fluid.embedding(fluid.data("ids", [None], "int64"), [height, 3], True, padding_idx=0, param_attr="table")
    OPTIMIZERS[name](grad_clip=clip.GradientClipByGlobalNorm(1.0)).minimize(layers.mean(rows))
    run([[0, 0]])
    # A sized table's padding row learns, as in Fluid, though no lookup shows it.
    shown = slice(1 if height else 0, None)
    np.testing.assert_array_equal(rows_of("table")[shown], (0 * START if name == "ftrl" and height else START)[shown])
    assert np.isfinite(rows_of("table")).all()


@pytest.mark.parametrize(("height", "coeff"), [(7, 0.0), (None, 0.0), (7, 0.1)])
def test_rowwise_adagrad_keeps_one_number_per_row(height, coeff):
    rows = fluid.embedding(fluid.data("ids", [None], "int64"), [height, 3], True, param_attr="table")
    optimizer = opt.RowwiseAdagrad(0.2, 0.01, regularization=decay.L2Decay(coeff), initial_accumulator_value=0.1)
    optimizer.minimize(layers.reduce_sum(layers.square(rows)))
    run(SOME_ROWS)
    table, moment = START.copy(), np.full((7, 1), 0.1)
    for batch in SOME_ROWS:
        gradient = table * (2 * np.bincount(batch, minlength=7)[:, None] + coeff)
        moment += (gradient**2).mean(1, keepdims=True)
        table -= 0.2 * gradient / (np.sqrt(moment) + 0.01)
    assert_close(
        {n: rows_of(n) for n in ("table", "table_row_moment_0")}, {"table": table, "table_row_moment_0": moment}
    )


def test_rowwise_adagrad_is_adagrad_on_other_parameters():
    assert_close(trained(opt.RowwiseAdagrad(0.2), sparse=False), trained(opt.Adagrad(0.2), sparse=False))


def test_ftrl_has_separate_penalties():
    weight = layers.create_parameter([2], "float32", attr=fluid.ParamAttr("w", fluid.initializer.Constant(0.0)))
    opt.Ftrl(0.5, l1=1.0, l2=3.0).minimize(layers.reduce_sum(weight * fluid.data("x", [2])))
    started().run(feed={"x": np.array([4, 0.5], "float32")})
    np.testing.assert_allclose(read("w"), [(1 - 4) / (4 / 0.5 + 2 * 3), 0], rtol=1e-6)


def test_a_parameters_own_optimizer_shares_the_backward_pass_and_the_clip():
    limit = clip.GradientClipByGlobalNorm(0.1)
    main = opt.SGD(0.5, grad_clip=limit, regularization=decay.L2Decay(0.3))
    updates, pairs = main.minimize(model(optimizer=opt.Momentum(2.0, 0.9)))
    assert [op.type for op in updates] == ["sgd", "momentum", "sgd"]
    assert [op.type for op in fluid.default_main_program().global_block().ops].count("lookup_table_grad") == 1
    (fetched,) = run(SOME_ROWS[:1], fetches=[gradient for _, gradient in pairs])
    raw = {p.name: gradient for (p, _), gradient in zip(pairs, fetched, strict=True)}
    factor = 0.1 / np.sqrt(sum((gradient**2).sum() for gradient in raw.values()))
    want = {"table": START - 2 * factor * raw["table"], "w": START[:2].T * (1 - 0.5 * 0.3) - 0.5 * factor * raw["w"]}
    assert_close({name: rows_of(name) for name in want}, want)


def test_lamb_can_leave_a_hash_table_to_another_optimizer():
    with pytest.raises(ValueError, match="Lamb needs the norm of all of 'table'"):
        trained(opt.Lamb(0.1), height=None)
    assert np.abs(trained(opt.Lamb(0.1), height=None, optimizer=opt.Adagrad(0.1))["table"] - START).max() > 0.05


def test_one_norm_spans_parameters_of_two_dtypes():
    limit = clip.GradientClipByGlobalNorm(0.1)
    assert_close(trained(opt.SGD(0.5, grad_clip=limit), dtype="float64"), trained(opt.SGD(0.5, grad_clip=limit)))


def test_set_gradient_clip_reaches_only_its_parameters_and_equal_clips_share_a_norm():
    loss = model()
    for name in ("table", "w"):
        clip.set_gradient_clip(clip.GradientClipByGlobalNorm(0.1), [name])
    opt.SGD(0.5).minimize(loss)
    run(SOME_ROWS)
    some = clip.GradientClipByGlobalNorm(0.1, need_clip=lambda p: p.name != "b")
    assert_close({name: rows_of(name) for name in ("table", "w", "b")}, trained(opt.SGD(0.5, grad_clip=some)))
    with pytest.warns(UserWarning, match="already added"):
        clip.set_gradient_clip(some)


def test_a_long_norm_keeps_its_digits():
    np.testing.assert_allclose(squared_norm(np.full(1 << 24, 0.1, "float32")), [0.01 * (1 << 24)], rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: opt.SGD(0.1, regularization=0.1), TypeError, "regularization must be"),
        (lambda: opt.SGD(0.1, grad_clip=5.0), TypeError, "grad_clip must be"),
        (lambda: opt.Adam(beta1=1.0), ValueError, "beta1 must be"),
        (lambda: opt.Lamb(beta2=fluid.data("beta", [1])), NotImplementedError, "Variable as beta2"),
        (lambda: opt.Ftrl(0.1, l1=-1), ValueError, "cannot be negative"),
        (lambda: clip.GradientClipByValue(-1), ValueError, "must be below max"),
        (lambda: clip.GradientClipByGlobalNorm(0), ValueError, "above 0"),
        (lambda: opt.SGD(0.1).minimize(model(optimizer="adam")), TypeError, "the optimizer of 'table' must be"),
        (lambda: (model(None), opt.ExponentialMovingAverage()), ValueError, "the hash table 'table' cannot"),
        (lambda: layers.exponential_decay(0.1, 0, 0.5), ValueError, "decay_steps must be above 0"),
        (lambda: layers.piecewise_decay([1, 2], [0.1, 0.2]), ValueError, "need 3 values"),
        (
            lambda: opt.SGD(0.1, grad_clip=clip.GradientClipByGlobalNorm(1)).minimize(
                model(optimizer=opt.SGD(0.1, grad_clip=clip.GradientClipByGlobalNorm(2)))
            ),
            ValueError,
            "same group_name",
        ),
    ],
)
def test_a_mistake_is_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_an_average_is_not_changed_by_being_applied():
    opt.SGD(0.3).minimize(model(None, do_model_average=False))
    average = opt.ExponentialMovingAverage(0.5)
    average.update()
    test_program, executor = fluid.default_main_program().clone(for_test=True), started()
    with average.apply(executor):
        np.testing.assert_array_equal(read("w"), START[:2].T)
    first, second = (fetched[0] for fetched in run(SOME_ROWS[:2], fetches=["w"]))
    for _ in range(2):
        with average.apply(executor):
            executor.run(test_program, {"ids": np.array([1])})
            np.testing.assert_allclose(read("w"), (first + 2 * second) / 3, rtol=1e-5)
        np.testing.assert_array_equal(read("w"), second)


SCHEDULES = {
    "exponential": lambda: layers.exponential_decay(0.5, 2, 0.5, staircase=True),
    "natural": lambda: layers.natural_exp_decay(0.5, 2, 0.5),
    "inverse": lambda: layers.inverse_time_decay(0.5, 2, 0.5),
    "polynomial": lambda: layers.polynomial_decay(0.5, 5),
    "cycle": lambda: layers.polynomial_decay(0.5, 2, cycle=True),
    "noam": lambda: layers.noam_decay(16, 4) * 2,
    "cosine": lambda: layers.cosine_decay(0.5, 1, 5),
    "warmup": lambda: layers.linear_lr_warmup(layers.piecewise_decay([2], [0.5, 0.1]), 1, 0.0, 0.5),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_test_clone_reads_the_rate_and_does_not_advance_it(name):
    rate = SCHEDULES[name]()
    opt.SGD(rate).minimize(model())
    test_program = fluid.default_main_program().clone(for_test=True)
    last, counter = run(SOME_ROWS, fetches=[rate])[-1], read("@LR_DECAY_COUNTER@")
    for _ in range(2):
        assert fluid.Executor().run(test_program, {"ids": np.array([1])}, [rate]) == last
    assert read("@LR_DECAY_COUNTER@") == counter


def test_a_schedule_counts_past_the_integers_of_float32():
    rate, executor = layers.piecewise_decay([2**25 + 1], [1.0, 0.0]), started()
    fluid.global_scope().put("@LR_DECAY_COUNTER@", np.array([2**25 - 1]))
    parsed = fluid.Program.parse_from_string(fluid.default_main_program().desc.serialize_to_string())
    assert [executor.run(parsed, fetch_list=[rate])[0].item() for _ in range(2)] == [1.0, 0.0]


@pytest.mark.parametrize("extra", EXTRAS)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_servers_can_run_everything_after_the_gradients(name, extra):
    rates = [make() for make in SCHEDULES.values()]
    OPTIMIZERS[name](**EXTRAS[extra]).minimize(model(learning_rate=2.0))
    opt.ExponentialMovingAverage(thres_steps=rates[0]).update()
    block = fluid.default_main_program().global_block()
    for op in block.desc.ops:
        if op.role in (Role.OPTIMIZE, Role.SCHEDULE):
            one_number = all(block.var(name).shape == (1,) for name in op.writes)
            total = definition(op.type).total == "sum" and len(op.reads) == 1 and one_number
            assert definition(op.type).pointwise or total, op.type
            assert not op.blocks and (one_number or op.role is Role.OPTIMIZE)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", [*sorted(OPTIMIZERS.keys() - {"lamb"}), "rowwise_adagrad"])
def test_an_empty_slice_can_be_updated(name, sparse):
    op, empty = instantiate(name, {}), np.zeros((0, 3) if sparse or "row" in name else 0, "float32")
    gradient = SelectedRows(np.zeros(0, "int64"), empty, 0) if sparse else empty
    large = empty[..., :1] if "row" in name else empty
    state = [large.copy() if slot.name in op.consumes else np.full(1, 0.5, "float32") for slot in op.inputs[3:]]
    updated = op.kernel(empty.copy(), gradient, np.ones(1, "float32"), *state)
    assert (updated[0] if state else updated).shape == empty.shape
    assert instantiate("squared_l2_norm", {}).kernel(gradient).tolist() == [0]


@pytest.mark.parametrize(("height", "sparse"), [(7, False), (7, True), (None, True)])
def test_ftrl_stands_still_while_its_rate_is_zero(height, sparse):
    def trained(rate, batches):
        with fresh():
            opt.Ftrl(rate(), 0.01, 0.1).minimize(model(height, sparse))
            run(batches)
            return np.append(rows_of("table"), read("w"))

    def warming():
        return layers.linear_lr_warmup(0.3, 1, 0.0, 0.3)

    np.testing.assert_array_equal(trained(warming, SOME_ROWS[:1]), trained(warming, []))
    np.testing.assert_allclose(trained(warming, SOME_ROWS), trained(lambda: 0.3, SOME_ROWS[1:]), rtol=1e-5)
