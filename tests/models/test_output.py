"""A run's folder: resuming, refusing, and the files that tell of the run."""

import json
from html.parser import HTMLParser

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from psfluid.data.generate import generate_click_log
from psfluid.data.metrics import auc
from psfluid.models import output
from psfluid.models.evaluation import measure
from psfluid.models.settings import Settings
from psfluid.models.training import train_model
from support.commands import contents

HOSTILE = "<img src=x onerror='a&b'>{0}"


@pytest.fixture
def log(tmp_path):
    generate_click_log(tmp_path / "a.tsv", 1000)
    return tmp_path / "a.tsv"


def run(log, overwrite=False, progress=False, folder="model", **settings):
    settings = Settings(**{"local": True, "epochs": 3, "batch_size": 100, **settings})
    return train_model(log, log.parent / folder, settings, overwrite=overwrite, progress=progress)


def cut_off(log, **options):
    def fail_in_the_last_epoch(progress):
        if progress.epoch == 2:
            raise ConnectionError

    with pytest.raises(ConnectionError):
        run(log, progress=fail_in_the_last_epoch, checkpoint_steps=2, **options)


def test_the_same_call_resumes_and_ends_with_the_same_model(log):
    whole, steps = run(log, folder="whole"), []
    cut_off(log)
    resumed = run(log, pservers=2, progress=lambda progress: steps.append(len(progress.losses)))
    assert steps[0] > 5 and resumed.result.losses == whole.result.losses
    np.testing.assert_array_equal(resumed.model.predict(log), whole.model.predict(log))
    assert not (log.parent / "model/checkpoints").exists()


def test_another_run_neither_resumes_nor_overwrites(log):
    cut_off(log)
    before = contents(log.parent / "model")
    with pytest.raises(FileExistsError, match=r"differs from this one in: lr\."):
        run(log, lr=0.01)
    generate_click_log(log, 1000, seed=2)
    with pytest.raises(FileExistsError, match="the training batches"):
        run(log)
    assert contents(log.parent / "model") == before
    assert run(log, overwrite=True).result.losses == run(log, folder="fresh").result.losses
    with pytest.raises(FileExistsError, match="already holds a saved model"):
        run(log, lr=0.01)


def test_a_run_that_was_to_replace_a_model_leaves_it_until_it_succeeds(log):
    run(log, seed=2)
    before = contents(log.parent / "model")
    cut_off(log, overwrite=True)
    with pytest.raises(FileExistsError, match="already holds a saved model"):
        run(log)
    assert before.items() <= contents(log.parent / "model").items()
    assert run(log, overwrite=True).summary["settings"]["seed"] == 1


def test_a_run_that_died_as_it_wrote_its_results_is_finished_by_the_same_call(log, monkeypatch):
    def save_and_die(folder, model, texts):
        model.save(folder.directory)
        raise ConnectionError

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(output.Output, "finish", save_and_die)
        run(log)
    with pytest.raises(FileExistsError, match="unfinished run"):
        run(log, seed=2)
    assert run(log).evaluation.rows and (log.parent / "model/report.html").exists()


@pytest.mark.parametrize("name", ["checkpoints/mine.txt", "report.html", "metrics.json"])
def test_a_strangers_files_are_left_alone(log, name):
    mine = log.parent / "model" / name
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(FileExistsError, match=name.split("/")[0]):
        run(log, overwrite="/" in name)
    assert contents(log.parent / "model") == {mine: b"mine"}


@pytest.mark.parametrize("folder", [".", "my [model]"])
def test_an_output_among_the_logs_is_not_read_as_data(log, folder):
    logs = log.parent / "logs"
    (logs / folder / "data-2024").mkdir(parents=True)
    log.rename(logs / folder / "data-2024/a.tsv")
    cut_off(logs, folder=logs / folder)
    trained = run(logs, folder=logs / folder)
    assert len(trained.model.predict(logs)) == len(trained.model.predict(f"{logs}/**/*.*")) == 1000
    with pytest.raises(output.AlreadyTrainedError):
        run(logs, folder=logs / folder)


def test_a_run_is_not_done_if_its_warm_start_has_changed(log):
    start = str(log.parent / "start")
    run(log, folder=start, epochs=1)
    run(log, warm_start=start, epochs=1)
    run(log, folder=start, epochs=2, overwrite=True)
    with pytest.raises(FileExistsError, match="already holds a saved model"):
        run(log, warm_start=start, epochs=1)


def test_two_runs_cannot_share_a_folder(log):
    def intrude(progress):
        with pytest.raises(BlockingIOError, match="another run is using"):
            run(log, overwrite=True)

    assert run(log, progress=intrude, epochs=1).evaluation.rows


def test_tensorboard_reads_the_curves(log):
    result = run(log).result
    events = EventAccumulator(str(log.parent / "model/tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(result.losses)
    wanted = {step: metrics["auc"] for step, metrics in result.evaluations.items()}
    assert {event.step: event.value for event in events.Scalars("eval/auc")} == pytest.approx(wanted)
    assert {"rows/vectors", "seconds/reading"} <= set(events.Tags()["scalars"])


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_the_report_loads_nothing_and_names_stay_text(tmp_path):
    rows = tmp_path / "<script>.tsv"
    rows.write_text(f"{HOSTILE}\t<b>\n" + "1\ta\n0\tb\n0\ta\n" * 100)
    run(rows, label=HOSTILE)
    page = Page(tmp_path / "model/report.html")
    assert page.tags.count("svg") == 6 and not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href", "onerror"} & page.attributes and "url(" not in page.text
    assert all(text in page.text for text in (HOSTILE, "<b>", "<script>.tsv", "ROC", "Calibration", "network"))


@pytest.mark.parametrize("hold_out", [None, 0])
def test_an_undefined_figure_is_null(tmp_path, hold_out):
    (tmp_path / "a.csv").write_text("label,x\n" + "0,a\n" * 100)
    run(tmp_path / "a.csv", hold_out=hold_out)
    found = json.loads((tmp_path / "model/metrics.json").read_text(), parse_constant=pytest.fail)
    assert found["metrics"].get("auc") is None and ("log_loss" in found["metrics"]) == (hold_out is None)
    assert "nan" not in (tmp_path / "model/report.html").read_text().replace("dominant", "")


def test_a_weight_counts_as_that_many_rows():
    rng = np.random.default_rng(1)
    scores, labels, weights = rng.random(500).round(2), rng.integers(2, size=500), rng.integers(4, size=500)
    weighted = measure("binary", scores, labels, weights)
    repeated = measure("binary", scores.repeat(weights), labels.repeat(weights), np.ones(weights.sum()))
    assert weighted.metrics == pytest.approx(repeated.metrics)
    assert weighted.metrics["auc"] == pytest.approx(auc(scores.repeat(weights), labels.repeat(weights)))
    np.testing.assert_allclose(weighted.calibration, repeated.calibration)
    assert (weighted.roc[0], weighted.roc[-1], len(weighted.calibration)) == ((0, 0), (1, 1), 10)
