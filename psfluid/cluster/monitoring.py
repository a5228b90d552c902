"""A running job's figures, for Prometheus through Ray's exporter and for `psfluid status` through Ray's logs."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray.util.metrics import Gauge

from psfluid.cluster.progress import Progress

PERIOD_SECONDS = 1.0
STATUS_FILE = "psfluid-status-{}.json"
"""In the log folder of the driver's node, while the Ray job of that id trains."""

METRICS = {
    "steps": ("Steps taken", None),
    "examples": ("Examples trained on", None),
    "examples_per_second": ("Examples a second, since the last start", None),
    "loss": ("The mean of the last 50 steps' losses", None),
    "phase_seconds": ("The mean trainer's seconds so far in each phase of a step", "phase"),
    "staleness": ("Steps between a trainer's getting parameters and its update, on average", None),
    "traffic_bytes": ("Bytes of tensors that the servers have received and sent, since the last start", "direction"),
    "table_rows": ("Rows of each hash table", "table"),
    "table_bytes": ("Memory of each table, over all servers", "table"),
    "checkpoint_age_seconds": ("Seconds since the job last saved a checkpoint", None),
    "restarts": ("How often a lost process has sent the job back to a checkpoint", None),
}
"""Each is exported as ray_psfluid_NAME. It has a description, and maybe a label that divides it."""


def readings(progress: Progress) -> dict[str, Any]:
    """Each metric that has a value yet: a number, or one for each value of its label."""
    recent, saved_at = progress.losses[-50:], progress.saved_at
    values = {
        "steps": len(progress.losses),
        "examples": progress.examples,
        "examples_per_second": progress.examples_per_second,
        "loss": sum(recent) / len(recent) if recent else None,
        "phase_seconds": progress.phases,
        "staleness": progress.staleness,
        "traffic_bytes": progress.traffic,
        "table_rows": progress.rows,
        "table_bytes": progress.memory,
        "checkpoint_age_seconds": None if saved_at is None else time.time() - saved_at,
        "restarts": progress.restarts,
    }
    return {name: value for name, value in values.items() if value is not None}


@contextmanager
def monitored(progress: Progress) -> Iterator[None]:
    """Publish `progress` from a thread, so that it shows while the driver waits or recovers too."""
    node = ray._private.worker._global_node
    if node is None:  # a ray:// client is on no node
        yield
        return
    run, done = ray.get_runtime_context().get_job_id(), threading.Event()
    status = Path(node.get_logs_dir_path(), STATUS_FILE.format(run))
    draft = status.with_suffix(".draft")
    gauges = {
        name: Gauge(f"psfluid_{name}", description, ("run", label) if label else ("run",))
        for name, (description, label) in METRICS.items()
    }

    def publish() -> None:
        values = readings(progress)
        for name, value in values.items():
            label = METRICS[name][1]
            for tags, number in [({label: key}, part) for key, part in value.items()] if label else [({}, value)]:
                gauges[name].set(float(number), {"run": run, **tags})
        with suppress(OSError):  # a full log disk must not stop the metrics
            draft.write_text(json.dumps(values | {"epoch": progress.epoch + 1, "epochs": progress.epochs}))
            draft.replace(status)

    def keep_publishing() -> None:
        while not done.wait(PERIOD_SECONDS):
            publish()

    thread = threading.Thread(target=keep_publishing, name="psfluid-monitoring", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        status.unlink(missing_ok=True)
