"""Training, saving, loading and scoring, from Python."""

import numpy as np
import pytest

import psfluid as fluid
from psfluid.data.encoding import Encoding
from psfluid.data.generate import generate_click_log
from psfluid.data.source import stream
from psfluid.models.model import Model
from psfluid.models.networks import NETWORKS
from psfluid.models.settings import Settings, held_out_share
from psfluid.models.training import train_model
from psfluid.ps import store
from psfluid.tables.mapped import MappedTable


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("logs") / name for name in ("train.tsv", "eval.tsv")]
    for seed, path in enumerate(paths):
        generate_click_log(path, 3000, seed)
    return paths


def scores(model, path):
    return np.concatenate(list(model.predict(path)))


def test_deepfm_is_its_formula(logs, tmp_path):
    train_model(logs[0], tmp_path, Settings(local=True))
    model, feed = Model.load(tmp_path), next(stream(logs[1], Encoding(), 20))
    vectors, weights = (
        model.parameters[n].read(feed["ids"].ravel()).reshape(20, 39, -1) for n in ("vectors", "weights")
    )
    hidden = np.hstack([vectors.reshape(20, -1), feed["dense"]])
    for layer in range(3):
        out = hidden @ model.parameters[f"fc_{layer}.w_0"] + model.parameters[f"fc_{layer}.b_0"]
        hidden = np.maximum(out, 0)
    pairs = np.triu(vectors @ vectors.transpose(0, 2, 1), 1).sum((1, 2))
    log_odds = weights.sum((1, 2)) + pairs + out[:, 0]
    np.testing.assert_allclose(model.score(feed), 1 / (1 + np.exp(-log_odds)), rtol=1e-4)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_reported_figures_are_the_saved_models(logs, tmp_path, name):
    trained = train_model(logs[0], tmp_path, Settings(name, local=True), eval_files=logs[1])
    loaded = Model.load(tmp_path)
    assert isinstance(loaded.parameters["vectors"], MappedTable)
    np.testing.assert_array_equal(scores(loaded, logs[1]), scores(trained.model, logs[1]))
    assert loaded.evaluate(stream(logs[1], Encoding(), 2048)) == trained.evaluation
    assert trained.result.examples == trained.evaluation.rows == 3000
    assert not fluid.default_main_program().global_block().ops


def test_a_saved_model_has_no_optimizer_state_and_no_paths(logs, tmp_path):
    train_model(logs[0], tmp_path, Settings(local=True))
    stored = store.Stored(tmp_path)
    assert set(stored.variables) == {"vectors", "weights", *(f"fc_{i}.{p}_0" for i in range(3) for p in "wb")}
    assert b".py" not in stored.attachment("program") and b"label" not in stored.attachment("program")


def test_held_out_rows_are_not_trained_on(logs, tmp_path):
    trained = train_model(logs[0], tmp_path, Settings(local=True))
    assert 200 < trained.evaluation.rows < 400
    assert trained.result.examples + trained.evaluation.rows == 3000


def test_the_seed_decides_the_model(logs, tmp_path):
    models = [train_model(logs[0], tmp_path, Settings(local=True, seed=s), overwrite=True).model for s in (0, 0, 1)]
    first, again, other = (scores(model, logs[1]) for model in models)
    assert (first == again).all() and (first != other).any()


@pytest.mark.parametrize(
    "options", [{"trainers": 1}, {"trainers": 8, "pservers": 2}, {"mode": "async"}, {"mode": "hybrid"}, {"mode": "geo"}]
)
def test_defaults_learn_from_a_small_file_on_any_cluster(logs, tmp_path, options):
    trained = train_model(logs[0], tmp_path, Settings(local=True, **options), eval_files=logs[1])
    assert trained.evaluation.auc > 0.65


def test_an_interrupted_run_leaves_the_old_model(logs, tmp_path):
    def interrupt(progress):
        raise KeyboardInterrupt

    old = train_model(logs[0], tmp_path, Settings(local=True)).model
    with pytest.raises(KeyboardInterrupt):
        train_model(logs[1], tmp_path, Settings(local=True), overwrite=True, progress=interrupt)
    np.testing.assert_array_equal(scores(Model.load(tmp_path), logs[1]), scores(old, logs[1]))


def test_stored_variables_alone_are_no_model(tmp_path):
    store.save(tmp_path, {"w": np.zeros(3)})
    with pytest.raises(store.StoreError, match="no program or encoding"):
        Model.load(tmp_path)


@pytest.mark.parametrize(
    ("rows", "trainers", "batch", "held_out"), [(1000, 1, 32, 100), (1000, 8, 4, 100), (50_000_000, 8, 512, 200_000)]
)
def test_defaults_follow_the_size_of_the_data(rows, trainers, batch, held_out):
    assert Settings(trainers=trainers).batch_size_for(rows) == batch
    assert held_out_share(rows) * rows == pytest.approx(held_out)
