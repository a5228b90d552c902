"""What a finished run has to tell, as the plain data of metrics.json."""

from dataclasses import asdict
from typing import Any

from psfluid.api.train import Result
from psfluid.models.data import Data
from psfluid.models.evaluation import Evaluation
from psfluid.models.history import History, smoothed
from psfluid.models.model import Model
from psfluid.models.settings import Settings
from psfluid.tables.table import Table
from psfluid.version import __version__

_PRIVATE = ("address", "checkpoint_dir")
"""Settings that may hold credentials, while a report is for passing around."""


def summarize(
    settings: Settings, data: Data, result: Result, history: History, model: Model, evaluation: Evaluation
) -> dict[str, Any]:
    """docs/cli.md describes each field."""
    tables = {name: value for name, value in model.parameters.items() if isinstance(value, Table)}
    chosen = asdict(settings) | {"batch_size": data.train.batch_size}
    return {
        "model": settings.model,
        "task": data.encoding.task,
        "metrics": evaluation.metrics,
        "train_rows": data.train.rows,
        "eval_rows": evaluation.rows,
        "held_out": data.is_held_out,
        "skipped_rows": data.skipped,
        "examples": result.examples,
        "steps": len(result.losses),
        "best_step": len(result.losses) if result.best_step is None else result.best_step,
        "seconds": result.seconds,
        "phases": result.phases,
        "restarts": result.restarts,
        "tables": {name: sum(len(ids) for ids, _ in table.chunks()) for name, table in tables.items()},
        "train_files": data.train.paths,
        "eval_files": data.eval.paths if data.eval and not data.is_held_out else [],
        "settings": {name: value for name, value in chosen.items() if name not in _PRIVATE},
        "columns": [{"name": c.name, "kind": c.kind, "why": c.why} for c in data.encoding.columns],
        "evaluations": [{"step": step, **metrics} for step, metrics in sorted(result.evaluations.items())],
        "curves": {
            "loss": smoothed(result.losses),
            "roc": evaluation.roc,
            "calibration": evaluation.calibration,
            "table_rows": history.growth(),
        },
        "version": __version__,
    }
