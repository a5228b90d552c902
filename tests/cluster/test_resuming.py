"""A job that is run again ends where the undisturbed one does, and no other job's checkpoint is taken for its own."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid.cluster import saving
from psfluid.cluster.driver import Driver
from psfluid.data.inference import infer_encoding
from psfluid.data.source import FileSource
from psfluid.ps import store
from psfluid.ps.store import checkpoint
from psfluid.tables.mapped import MappedTable
from support.distributed import assert_same_state, state_of
from support.saving import Crash, assert_identical, click_loss, clicks, run, steps_in

OPTIMIZERS = {
    "adam": lambda: fluid.optimizer.Adam(0.05),
    "lazy adam": lambda: fluid.optimizer.Adam(0.05, lazy_mode=True),
    "adagrad": lambda: fluid.optimizer.Adagrad(fluid.layers.exponential_decay(0.1, 3, 0.9)),
    "decayed sgd": lambda: fluid.optimizer.SGD(0.1, regularization=fluid.regularizer.L2Decay(0.1)),
    "clipped": lambda: fluid.optimizer.SGD(0.1, grad_clip=fluid.clip.GradientClipByGlobalNorm(0.1)),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("height", [None, 200])
def test_two_crashes_change_no_bit(tmp_path, height, optimizer):
    loss = click_loss(height, OPTIMIZERS[optimizer], dropout=0.3)
    options = {"epochs": 3, "pservers": 3, "eval_data": clicks(seed=1), "eval_steps": 5}
    saves = {"checkpoint_dir": tmp_path, "checkpoint_steps": 2, **options}
    for crash_at in (0, 8), (2, 4):
        with pytest.raises(Crash):
            run(loss, clicks(crash_at=crash_at), **saves)
    assert steps_in(tmp_path)[0] >= 18
    assert_identical(run(loss, clicks(), **saves), run(loss, clicks(), **options))


@pytest.mark.parametrize("height", [None, 200])
@pytest.mark.parametrize("every", [1, 6])
def test_saved_on_three_servers_and_resumed_on_two(tmp_path, height, every):
    loss, saves = click_loss(height, OPTIMIZERS["lazy adam"]), {"checkpoint_dir": tmp_path, "checkpoint_steps": every}
    with pytest.raises(Crash):
        run(loss, clicks(crash_at=(1, 6)), epochs=2, pservers=3, **saves)
    assert steps_in(tmp_path)
    got, want = run(loss, clicks(), epochs=2, pservers=2, **saves), run(loss, clicks(), epochs=2, pservers=3)
    np.testing.assert_allclose(got[0].losses, want[0].losses, rtol=1e-5)
    assert_same_state(got[1], want[1])


@pytest.mark.parametrize("mode", ["async", "hybrid", "geo"])
@pytest.mark.parametrize("height", [None, 200])
def test_every_mode_trains_each_batch_once(tmp_path, mode, height):
    loss = click_loss(height, OPTIMIZERS["adagrad"])
    options = {"epochs": 2, "pservers": 2, "mode": mode, "geo_steps": 2}
    saves = {"checkpoint_dir": tmp_path, "checkpoint_steps": 3, **options}
    with pytest.raises(Crash):
        run(loss, clicks(crash_at=(1, 6)), **saves)
    assert steps_in(tmp_path)
    got, want = run(loss, clicks(), **saves), run(loss, clicks(), **options)
    assert (got[0].examples, len(got[0].losses)) == (2 * 16 * 4, len(want[0].losses))
    if mode == "geo":
        assert_identical(got, want)
    fluid.io.load_checkpoint(tmp_path, scope := fluid.Scope())
    np.testing.assert_equal(state_of(loss.block.program, scope), got[1])


@pytest.mark.parametrize("trainers", [(2, 2, 2), (3, 1, 4)])
@pytest.mark.parametrize("mode", ["sync", "async"])
def test_no_row_of_a_file_is_lost_or_repeated_with_other_trainers(tmp_path, monkeypatch, mode, trainers):
    monkeypatch.setattr("psfluid.cluster.local.POLL_SECONDS", 0)
    (path := tmp_path / "rows.csv").write_text("click,row\n" + "".join(f"{n % 2},r{n}\n" for n in range(1003)))
    source = FileSource(path, infer_encoding(path, label="click", categorical="row"), 16)
    for name in "dense", "label":
        fluid.data(name, [None, None])
    zeros = fluid.ParamAttr("table", fluid.initializer.Constant(0.0))
    rows = fluid.embedding(fluid.data("ids", [None, 1], "int64"), [None, 1], param_attr=zeros)
    loss = fluid.layers.reduce_sum(rows)  # so a row counts how often it was trained on
    fluid.optimizer.SGD(1.0).minimize(loss)
    options = {"epochs": 2, "mode": mode}
    saves = {"checkpoint_dir": tmp_path / "run", "checkpoint_steps": 2, **options}
    for count, examples in zip(trainers, (400, 800), strict=False):

        def crash(now, examples=examples):
            if now.examples > examples:
                raise Crash

        with pytest.raises(Crash):
            run(loss, source, trainers=count, progress=crash, **saves)
        assert next(iter(checkpoint.survey(tmp_path / "run").values())).record.position
    result, state = run(loss, source, trainers=trainers[-1], **saves)
    assert result.examples == 2006 and state["table"].ravel().tolist() == [-2] * 1003
    if mode == "sync" and len(set(trainers)) == 1:
        assert_identical((result, state), run(loss, source, **options))
    with pytest.raises(ValueError, match="other data"):
        run(loss, source.hold_out(0.1)[0], **saves)


def test_metrics_of_other_eval_data_are_not_taken_for_this_jobs(tmp_path):
    (path := tmp_path / "rows.csv").write_text("click,row\n" + "".join(f"{n % 2},r{n}\n" for n in range(100)))
    source = FileSource(path, infer_encoding(path, label="click", categorical="row"), 16)
    for name in "dense", "label":
        fluid.data(name, [None, None])
    loss = fluid.layers.mean(fluid.embedding(fluid.data("ids", [None, 1], "int64"), [None, 1]))
    fluid.optimizer.SGD(1.0).minimize(loss)
    first = run(loss, source, eval_data=source, checkpoint_dir=tmp_path / "run")
    assert_identical(run(loss, source, eval_data=source, checkpoint_dir=tmp_path / "run"), first)
    run(loss, source, epochs=2, checkpoint_dir=tmp_path / "run")
    with pytest.raises(ValueError, match="other eval_data"):
        run(loss, source, epochs=2, eval_data=source.hold_out(0.5)[1], checkpoint_dir=tmp_path / "run")


def test_a_function_of_other_eval_data_is_refused_but_not_one_of_the_same_rows_in_other_batches(tmp_path):
    loss, saves = click_loss(), {"checkpoint_dir": tmp_path, "early_stopping": fluid.EarlyStopping()}
    run(loss, clicks(), eval_data=clicks(seed=1), **saves)
    with pytest.raises(ValueError, match="other eval_data"):
        run(loss, clicks(), epochs=2, eval_data=clicks(seed=2), **saves)
    batches = [feed for rank in range(2) for feed in clicks(seed=1)(rank, 2, 0)]
    rows = {name: np.concatenate([feed[name] for feed in batches])[::-1] for name in batches[0]}
    result, _ = run(loss, clicks(), epochs=2, eval_data=lambda rank, *_: [rows][rank:], **saves)
    assert list(result.evaluations) == [9, 18]
    other = {"epochs": 2, "eval_data": clicks(seed=2)}
    result, _ = run(loss, clicks(), checkpoint_dir=tmp_path, **other)
    assert result.evaluations == {18: run(loss, clicks(), **other)[0].metrics}


def test_a_metric_may_be_added_but_may_not_change_under_its_name(tmp_path):
    loss, saves = click_loss(), {"checkpoint_dir": tmp_path, "eval_data": clicks(seed=1)}
    block = loss.block.program.global_block()
    x, y = block.var("x"), block.var("y")
    with fluid.program_guard(loss.block.program):
        score, other = fluid.layers.sigmoid(x[:, :1]), fluid.layers.sigmoid(x[:, 1:])
        same = fluid.layers.sigmoid(x[:, :1])
    auc, log_loss = fluid.evaluation.auc, fluid.evaluation.log_loss
    run(loss, clicks(), metrics={"m": auc(score, y), "v": y}, **saves)
    for changed in {"m": log_loss(score, y)}, {"m": auc(other, y)}, {"m": score}, {"v": x}:
        with pytest.raises(ValueError, match="another metric called"):
            run(loss, clicks(), epochs=2, metrics=changed, **saves)
    result, _ = run(loss, clicks(), metrics={"m": auc(same, y), "new": auc(score, y)}, **saves)
    assert result.metrics["new"] == result.metrics["m"] == 1


@pytest.mark.slow
def test_on_ray(tmp_path):
    loss, options = click_loss(dropout=0.3), {"epochs": 2, "pservers": 2, "local": False}
    with pytest.raises(Crash):
        run(loss, clicks(crash_at=(1, 6)), checkpoint_dir=tmp_path, checkpoint_steps=2, **options)
    assert steps_in(tmp_path)[0] > 9
    assert_identical(run(loss, clicks(), checkpoint_dir=tmp_path, **options), run(loss, clicks(), epochs=2, pservers=2))


def test_a_job_without_a_seed_keeps_the_one_that_it_drew(tmp_path):
    loss, unseen = click_loss(seed=0), np.arange(1000, 1010)
    scopes = fluid.Scope(), fluid.Scope()
    for epochs, scope in enumerate(scopes, 1):
        fluid.train(loss, clicks(), scope=scope, local=True, epochs=epochs, checkpoint_dir=tmp_path)
    np.testing.assert_array_equal(*(scope.get("table").read(unseen) for scope in scopes))


def test_a_finished_job_trains_nothing_and_more_epochs_go_on(tmp_path, caplog):
    loss, options = click_loss(), {"eval_data": clicks((9, 7, 0), seed=1)}  # the same rows for three trainers
    first = run(loss, clicks(), checkpoint_dir=tmp_path, **options)
    files = sorted(tmp_path.rglob("*"))
    assert_identical(run(loss, clicks(crash_at=(0, 0)), checkpoint_dir=tmp_path, trainers=3, **options), first)
    assert sorted(tmp_path.rglob("*")) == files and "nothing is trained" in caplog.text
    longer = run(loss, clicks(crash_at=(0, 0)), checkpoint_dir=tmp_path, epochs=2, **options)
    assert_identical(longer, run(loss, clicks(), epochs=2, **options))
    with pytest.raises(ValueError, match="beyond epochs=1"):
        run(loss, clicks(), checkpoint_dir=tmp_path)


def test_the_checkpoint_comes_before_the_scope(tmp_path):
    loss, scope = click_loss(200), fluid.Scope()
    want = run(loss, clicks(), checkpoint_dir=tmp_path)
    fluid.Executor().run(loss.block.program.startup, scope=scope)
    fluid.train(loss, clicks(), scope=scope, local=True, checkpoint_dir=tmp_path)
    np.testing.assert_equal(state_of(loss.block.program, scope), want[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": lambda: click_loss(300)}, r"another model: it has 'table' as float32\[200, 4\], .* as float32\[300"),
        ({"loss": lambda: click_loss(200, OPTIMIZERS["adagrad"])}, "another model: it has '.*', which this Program"),
        ({"loss": lambda: click_loss(200, lambda: fluid.optimizer.Adam(0.01))}, "another Program"),
        ({"data": clicks(seed=1)}, "other batches in epoch 0"),
        ({"data": clicks(batches=(9, 2))}, "gives trainer 1 other batches"),
        ({"trainers": 3}, "resume with trainers=2"),
    ],
)
def test_another_job_is_refused_and_nothing_is_lost(tmp_path, change, message):
    with pytest.raises(Crash):
        run(click_loss(200), clicks(crash_at=(0, 8)), checkpoint_dir=tmp_path, checkpoint_steps=2)
    steps, options = steps_in(tmp_path), {"loss": lambda: click_loss(200), "data": clicks(), **change}
    with pytest.raises(ValueError, match=message):
        run(options.pop("loss")(), checkpoint_dir=tmp_path, **options)
    assert steps_in(tmp_path) == steps
    assert_identical(run(click_loss(200), clicks(), checkpoint_dir=tmp_path), run(click_loss(200), clicks()))


def test_stop_saves_and_raises(tmp_path, monkeypatch):
    drivers, start = [], Driver.run
    monkeypatch.setattr(Driver, "run", lambda self, given: (drivers.append(self), start(self, given))[1])
    monkeypatch.setattr("psfluid.cluster.local.POLL_SECONDS", 0)
    loss = click_loss()
    with pytest.raises(KeyboardInterrupt):
        run(loss, clicks(), checkpoint_dir=tmp_path, progress=lambda now: len(now.losses) >= 3 and drivers[0].stop())
    assert 3 <= steps_in(tmp_path)[0] < 9
    assert_identical(run(loss, clicks(), checkpoint_dir=tmp_path), run(loss, clicks()))


def test_saves_go_by_time_unless_steps_are_given(tmp_path, monkeypatch):
    loss = click_loss()
    want = run(loss, clicks(), checkpoint_dir=tmp_path / "seldom")
    assert steps_in(tmp_path / "seldom") == [9]
    monkeypatch.setattr(saving, "LEAST_SECONDS", 0)
    monkeypatch.setattr(saving, "COST_SHARE", 1e12)
    monkeypatch.setattr("psfluid.cluster.local.POLL_SECONDS", 0)
    monkeypatch.setattr(saving.Saving, "poll", saving.Saving.wait)
    assert_identical(run(loss, clicks(), checkpoint_dir=tmp_path / "often"), want)
    assert len(steps_in(tmp_path / "often")) > 1


@pytest.mark.parametrize("height", [None, 200])
def test_tables_too_large_for_the_caller_stay_in_the_checkpoint(tmp_path, monkeypatch, height):
    loss, scope = click_loss(height), fluid.Scope()
    want = run(loss, clicks(), pservers=2)[1]
    monkeypatch.setattr(checkpoint, "MEMORY_SHARE", 0)
    fluid.train(loss, clicks(), scope=scope, local=True, pservers=2, checkpoint_dir=tmp_path, checkpoint_steps=2)
    assert isinstance(scope.get("table"), MappedTable)
    np.testing.assert_array_equal(scope.get("table").read(want.get("table ids", np.arange(200))), want["table"])
    monkeypatch.undo()
    assert_identical(run(loss, clicks(), epochs=2, checkpoint_dir=tmp_path), run(loss, clicks(), epochs=2))


@pytest.mark.parametrize("kind", ["model", "checkpoints"])
def test_a_warm_start_takes_weights_and_reads_data_from_its_start(tmp_path, caplog, kind):
    earlier, scope = click_loss(), fluid.Scope()
    fluid.train(earlier, clicks(), scope=scope, local=True, checkpoint_dir=tmp_path / "checkpoints")
    names = [parameter.name for parameter in earlier.block.program.all_parameters()]
    names = names if kind == "checkpoints" else names[:-1]
    store.save(tmp_path / "model", {name: scope.get(name) for name in names})
    loss, start = click_loss(optimizer=OPTIMIZERS["adagrad"]), fluid.Scope()
    for name in names:
        start.put(name, scope.get(name))
    want = fluid.train(loss, clicks(seed=5), scope=start, local=True), state_of(loss.block.program, start)
    saves = {"warm_start": tmp_path / kind, "checkpoint_dir": tmp_path / "new", "checkpoint_steps": 2}
    with pytest.raises(Crash):
        run(loss, clicks(seed=5, crash_at=(0, 7)), **saves)
    assert_identical(run(loss, clicks(seed=5), **saves), want)
    assert ("did not find these parameters" in caplog.text and "fc_1.b_0" in caplog.text) == (kind == "model")
    with pytest.raises(ValueError, match="cannot be a warm_start: it has 'table' as"):
        run(click_loss(50), clicks(), warm_start=tmp_path / kind)
    with pytest.raises(ValueError, match="holds neither"):
        run(loss, clicks(), warm_start=tmp_path)


@pytest.mark.parametrize("durable", [False, True])
def test_early_stopping_leaves_the_best_state(tmp_path, durable):
    def overfitting(rank, trainers, epoch):  # good labels at first, and then wrong ones
        return ({**batch, "y": abs(batch["y"] - (epoch >= 2))} for batch in clicks()(rank, trainers, epoch))

    loss, options = click_loss(), {"eval_data": clicks(seed=1), "pservers": 2}
    saves = {"checkpoint_dir": tmp_path, "checkpoint_steps": 2} if durable else {}
    stopping = {"epochs": 20, "early_stopping": fluid.EarlyStopping(patience=3), **options, **saves}
    result, state = run(loss, overfitting, **stopping)
    assert (result.best_step, len(result.losses)) == (18, 45)
    best = run(loss, overfitting, epochs=2, **options)
    assert result.metrics == best[0].metrics
    np.testing.assert_equal(state, best[1])
    if durable:
        assert_identical(run(loss, overfitting, **stopping), (result, state))
        assert fluid.io.load_checkpoint(tmp_path, fluid.Scope()) == 18
        assert fluid.io.load_checkpoint(tmp_path, fluid.Scope(), step=45) == 45
        with pytest.raises(ValueError, match=r"no checkpoint of step 1; .* 18, .*45"):
            fluid.io.load_checkpoint(tmp_path, step=1)


def test_the_direction_of_a_metric():
    stopping = fluid.EarlyStopping("auc", patience=2, higher_is_better=True)
    evaluations = {step: {"auc": value} for step, value in enumerate([np.nan, 0.5, 0.7, 0.7])}
    assert stopping.ranked(evaluations) == [2, 3, 1, 0] and not stopping.is_due(evaluations)
    assert stopping.is_due(evaluations | {4: {"auc": np.nan}})
    with pytest.raises(ValueError, match="needs higher_is_better"):
        fluid.EarlyStopping("accuracy").among({"accuracy": "accuracy_0.tmp_0"})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checkpoint_steps": 5}, "needs checkpoint_dir"),
        ({"checkpoint_dir": "unused", "checkpoint_steps": 0}, "1 or more"),
        ({"checkpoint_dir": ""}, "is empty"),
        ({"checkpoint_dir": "hdfs://somewhere"}, "not supported"),
        ({"checkpoint_dir": __file__}, "cannot keep checkpoints in"),
        ({"early_stopping": fluid.EarlyStopping()}, "need eval_data"),
        ({"early_stopping": fluid.EarlyStopping("auc"), "eval_data": clicks()}, "the metrics are loss"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises((ValueError, OSError), match=message):
        run(click_loss(), clicks(), **options)
