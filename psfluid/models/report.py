"""A run's summary as one page of HTML, which has no script and loads nothing."""

import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib.resources import files
from itertools import groupby
from typing import Any

from psfluid.models.charts import Line, bar_chart, line_chart
from psfluid.models.evaluation import TITLES, shown
from psfluid.models.settings import Settings

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{style}</style>
<h1>{title}</h1>
<p>{story}</p>
<div class="figures">{figures}</div>
<div class="cards charts">{charts}</div>
<div class="cards">{tables}</div>
</html>
"""


def render(run: Mapping[str, Any]) -> str:
    """The page, for what metrics.json holds."""
    label = next(column["name"] for column in run["columns"] if column["kind"] == "label")
    return _PAGE.format(
        title=escape(f"{run['model']}, predicting {label}"),
        style=files(__package__).joinpath("report.css").read_text("utf-8"),
        story=escape(_story(run)),
        figures="".join(f"<div>{name}<b>{value}</b></div>" for name, value in _figures(run).items()),
        charts="\n".join(_card(*chart) for chart in _charts(run) if chart[-1]),
        tables=_card("Columns", "", _table(_columns(run))) + _card("Run", "", _table(_facts(run))),
    )


def _story(run: Mapping[str, Any]) -> str:
    trained = f"Trained on {run['train_rows']:,} rows."
    if not run["metrics"]:
        return f"{trained} No rows were left to measure it on."
    kept = f"This is the model of step {run['best_step']:,} of {run['steps']:,}"
    return f"{trained} {kept}, measured on {run['eval_rows']:,} {'held-out' if run['held_out'] else 'other'} rows."


def _figures(run: Mapping[str, Any]) -> dict[str, str]:
    figures = {
        title[0].upper() + title[1:]: shown(run["metrics"][n]) for n, title in TITLES.items() if n in run["metrics"]
    }
    if run["metrics"]:
        figures |= {f"Mean {name}": shown(run["metrics"][f"mean_{name}"]) for name in ("score", "label")}
    return figures | {"Table rows": f"{sum(run['tables'].values()):,}", "Training time": f"{run['seconds']:,.1f} s"}


def _charts(run: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    curves, unseen = run["curves"], "held out" if run["held_out"] else "evaluation files"

    def followed(metric: str) -> Line:
        return Line(unseen, [(point["step"], point.get(metric, math.nan)) for point in run["evaluations"]], True)

    best, binary = run["best_step"], run["task"] == "binary"
    metric, loss = ("auc", "Log loss") if binary else ("rmse", "Squared error over the label's variance")
    alike = groupby(curves["table_rows"], curves["table_rows"].get)  # their lines would hide each other
    growth = [Line(", ".join(tables), points) for points, tables in alike]
    return [
        (
            "Learning curves",
            f"{loss}. The dashes mark the step that was kept.",
            line_chart([followed("loss"), Line("training", curves["loss"])], "step", best=best),
        ),
        (
            f"{TITLES[metric]} while training",
            f"{'Higher' if binary else 'Lower'} is better.",
            line_chart([followed(metric)], "step", best=best),
        ),
        (
            "ROC",
            "The rate of true positives. The diagonal is chance.",
            line_chart([Line(unseen, curves["roc"])], "rate of false positives", diagonal=True),
        ),
        (
            "Calibration",
            "The mean label of each tenth of the rows, by score.",
            line_chart([Line(unseen, curves["calibration"], True)], "mean score", diagonal=True),
        ),
        ("Table growth", "The ids that have a row.", line_chart(growth, "step", from_zero=True)),
        ("Where the time went", "The steps of a trainer, on average.", bar_chart(run["phases"])),
    ]


def _columns(run: Mapping[str, Any]) -> Iterable[Sequence[str]]:
    for (kind, why), columns in groupby(run["columns"], lambda column: (column["kind"], column["why"])):
        yield kind, ", ".join(column["name"] for column in columns), why


def _facts(run: Mapping[str, Any]) -> Iterable[Sequence[str]]:
    for name in ("train_files", "eval_files"):
        if paths := run[name]:
            more = f", and {len(paths) - 5:,} more" if len(paths) > 5 else ""
            yield name.replace("_", " "), ", ".join(paths[:5]) + more
    yield from (
        (name.replace("_", " "), f"{run[name]:,}") for name in ("skipped_rows", "examples", "restarts") if run[name]
    )
    yield from ((name.replace("_", " "), str(value)) for name, value in run["settings"].items() if _tells(name, value))
    yield "psfluid", run["version"]


def _tells(setting: str, value: Any) -> bool:
    return setting in ("lr", "seed", "trainers", "pservers", "mode") or value != getattr(Settings, setting)


def _card(title: str, note: str, body: str) -> str:
    return f"<section><h2>{escape(title)}</h2>{note and f'<p>{escape(note)}</p>'}{body}</section>"


def _table(rows: Iterable[Sequence[str]]) -> str:
    lines = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
