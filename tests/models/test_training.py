"""Training, saving, loading and scoring, from Python."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import psfluid as fluid
from psfluid.data.generate import generate_click_log
from psfluid.data.inference import infer_encoding
from psfluid.data.source import FileSource, stream
from psfluid.models.networks import NETWORKS
from psfluid.models.settings import Settings
from psfluid.models.training import train_model
from psfluid.ps import store
from psfluid.tables.mapped import MappedTable

QUICK = {"local": True, "epochs": 1}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("logs") / name for name in ("train.tsv", "eval.tsv")]
    for seed, path in enumerate(paths):
        generate_click_log(path, 3000, seed)
    return paths


@pytest.fixture(scope="module")
def default(logs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    return folder, train_model(logs[0], folder, Settings(local=True))


def written(folder, **columns):
    parquet.write_table(pa.table(columns), folder / "rows.parquet")
    return folder / "rows.parquet"


def test_deepfm_is_its_formula(logs, default):
    model = default[1].model
    feed = next(stream(logs[1], model.encoding, 20))
    vectors, weights = (
        model.parameters[n].read(feed["ids"].ravel()).reshape(20, 39, -1) for n in ("vectors", "weights")
    )
    hidden = np.hstack([vectors.reshape(20, -1), feed["dense"]])
    for layer in range(3):
        out = hidden @ model.parameters[f"fc_{layer}.w_0"] + model.parameters[f"fc_{layer}.b_0"]
        hidden = np.maximum(out, 0)
    pairs = np.triu(vectors @ vectors.transpose(0, 2, 1), 1).sum((1, 2))
    rate = np.loadtxt(logs[0], usecols=0).mean()
    odds = rate / (1 - rate) * np.exp(weights.sum((1, 2)) + pairs + out[:, 0])
    np.testing.assert_allclose(model.score(feed), odds / (1 + odds), rtol=1e-4)


def test_a_factorization_machine_pairs_the_items_of_a_list(tmp_path):
    bits = np.random.default_rng(1).integers(2, size=(2000, 2))
    rows = written(tmp_path, items=[[a, 2 + b] for a, b in bits], label=bits[:, 0] ^ bits[:, 1])
    assert train_model(rows, tmp_path / "model", Settings("fm", **QUICK)).evaluation.metrics["auc"] == 1


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("kind", ["categorical", "numeric", "list", "weighted list"])
def test_every_model_learns_from_each_kind_of_column_alone(tmp_path, name, kind):
    level = np.random.default_rng(1).integers(4, size=600)
    cells = {
        "categorical": [f"v{n}" for n in level],
        "numeric": level + 0.5,
        "list": [[n, 9] if n else [] for n in level],
        "weighted list": pa.array([[(n, 2.0)] for n in level], pa.map_(pa.int64(), pa.float32())),
    }
    is_regression = (list(NETWORKS).index(name) + list(cells).index(kind)) % 2
    rows = written(tmp_path, x=cells[kind], label=1000 + 50 * level if is_regression else level // 2)
    settings = Settings(name, lr=0.02, trainers=1, **QUICK)
    metrics = train_model(rows, tmp_path / "model", settings).evaluation.metrics
    assert metrics["rmse"] < 25 if is_regression else metrics["auc"] > 0.99  # the label's deviation is 56


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_rows_count_by_their_weight(tmp_path, scale):
    label = np.arange(4000) % 2
    rows = written(tmp_path, x=["a"] * 4000, label=label, w=scale * (1 + 3 * label))
    metrics = train_model(rows, tmp_path / "model", Settings(weight="w", **QUICK)).evaluation.metrics
    assert metrics["mean_score"] == pytest.approx(0.8, abs=0.03) == metrics["mean_label"]


def test_the_best_point_is_kept_and_training_stops_after_it(default):
    result, evaluation = default[1].result, default[1].evaluation
    losses = {step: metrics["loss"] for step, metrics in result.evaluations.items()}
    assert result.best_step == min(losses, key=losses.get) == sorted(losses)[-3]
    assert evaluation.metrics["log_loss"] == pytest.approx(losses[result.best_step], abs=2e-3)
    assert losses[max(losses)] > losses[result.best_step] + 0.02


def test_all_the_epochs_that_were_asked_for_are_run(logs, tmp_path):
    best, last = (
        train_model(
            logs[1], tmp_path / str(keep), Settings(local=True, epochs=5, batch_size=256, lr=0.01, keep_last=keep)
        )
        for keep in (False, True)
    )
    assert best.result.examples == last.result.examples == 5 * (3000 - best.evaluation.rows)
    assert best.evaluation.metrics["log_loss"] < last.evaluation.metrics["log_loss"]


def test_the_reported_figures_are_the_saved_models(logs, tmp_path):
    trained = train_model(logs[0], tmp_path, Settings(**QUICK), eval_files=logs[1])
    loaded = fluid.load_model(tmp_path)
    assert isinstance(loaded.parameters["vectors"], MappedTable)
    assert loaded.evaluate(logs[1]).metrics == pytest.approx(
        json.loads((tmp_path / "metrics.json").read_text())["metrics"]
    )
    assert trained.result.examples == trained.evaluation.rows == 3000
    assert not fluid.default_main_program().global_block().ops


def test_a_saved_model_has_no_optimizer_state_and_no_paths(default):
    stored = store.Stored(default[0])
    assert set(stored.variables) == {"vectors", "weights", *(f"fc_{i}.{p}_0" for i in range(3) for p in "wb")}
    assert b".py" not in stored.attachment("program") and b"label" not in stored.attachment("program")


def test_the_seed_decides_the_model(logs, tmp_path):
    models = [train_model(logs[0], tmp_path, Settings(seed=s, **QUICK), overwrite=True).model for s in (0, 0, 1)]
    first, again, other = (model.predict(logs[1]) for model in models)
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize(
    "options", [{"trainers": 8, "pservers": 2}, {"mode": "async", "staleness": 2}, {"mode": "hybrid"}, {"mode": "geo"}]
)
def test_defaults_learn_from_a_small_file_on_any_cluster(logs, tmp_path, options):
    trained = train_model(logs[0], tmp_path, Settings(**QUICK, **options), eval_files=logs[1])
    assert trained.evaluation.metrics["auc"] > 0.65


def test_policies_bound_the_tables(logs, default, tmp_path):
    tables = train_model(logs[0], tmp_path, Settings(admit_after=3, **QUICK)).summary["tables"]
    assert 0 < tables["vectors"] == tables["weights"] < default[1].summary["tables"]["vectors"] / 5


@pytest.mark.parametrize("name", ["lr", "deepfm"])
def test_a_warm_start_keeps_the_weights_and_the_encoding(tmp_path, name):
    x = np.random.default_rng(1).random(1000)
    old = train_model(written(tmp_path, x=x, y=x > 0.5), tmp_path / "old", Settings(name, label="y", **QUICK)).model
    rows = written(tmp_path, x=x[x > 0.3], y=x[x > 0.3] > 0.5)
    settings = Settings(name, warm_start=tmp_path / "old", lr=1e-9, **QUICK)
    new = train_model(rows, tmp_path / "new", settings).model
    np.testing.assert_allclose(new.predict({"x": x}), old.predict({"x": x}), atol=1e-5)
    with pytest.raises(ValueError, match="--categorical names 'x', but the warm start has that column as numeric"):
        train_model(rows, tmp_path / "other", Settings(name, warm_start=tmp_path / "old", categorical="x", **QUICK))


def test_stored_variables_alone_are_no_model(tmp_path):
    store.save(tmp_path, {"w": np.zeros(3)})
    with pytest.raises(store.StoreError, match="no program or encoding"):
        fluid.load_model(tmp_path)


@pytest.mark.parametrize(
    ("rows", "trainers", "batch", "held_out", "eval_steps"),
    [(1000, 1, 32, 100, None), (1000, 8, 4, 100, None), (50_000_000, 8, 512, 100_000, 1526)],
)
def test_defaults_follow_the_size_of_the_data(rows, trainers, batch, held_out, eval_steps):
    settings = Settings(trainers=trainers)
    assert settings.batch_size_for(rows) == batch
    assert settings.hold_out_for(rows) * rows == pytest.approx(held_out)
    assert settings.eval_steps_for(rows, held_out) == eval_steps


def test_a_slice_of_a_large_file_is_from_few_splits_all_over_it(tmp_path):
    (tmp_path / "sorted.csv").write_text("label,x\n" + "0,a\n" * 500_000 + "1,a\n" * 500_000)
    rest, held = FileSource(tmp_path / "sorted.csv", infer_encoding(tmp_path / "sorted.csv"), 10**6).hold_out(0.01)
    touched = np.count_nonzero(held.position(0, [held.rows]))
    assert 200 < touched < 400 and np.count_nonzero(rest.position(0, [rest.rows])) > 1000
    assert held.rows == pytest.approx(10_000, rel=0.05) and rest.rows + held.rows == 1_000_000
    assert next(held(0, 1, 0))["label"].mean() == pytest.approx(0.5, abs=0.03)
