"""Checking, before a job starts, that every node it may use has this psfluid and sees its files."""

import os
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import ray
from ray.exceptions import NodeDiedError, TaskUnschedulableError, WorkerCrashedError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from psfluid.cluster.placement import PLACEMENT_SECONDS, Placement, live_nodes
from psfluid.version import __version__

_SHARE_IT = "on a disk that every node has at the same path, or at an s3:// address"


def admit(placement: Placement, sources: Sequence[Any] = (), checkpoint_dir: str = "") -> None:
    """Check the nodes and take the job's room. If nodes join while it waits for that, check again."""
    known = {node["NodeID"] for node in live_nodes()}
    _check_nodes(placement, sources, checkpoint_dir)
    placement.reserve()
    if any(node["NodeID"] not in known for node in live_nodes()):
        _check_nodes(placement, sources, checkpoint_dir)


def _check_nodes(placement: Placement, sources: Sequence[Any], checkpoint_dir: str) -> None:
    """Raise an error that names a node and what it lacks. `sources` list their files on disks as `local_files`."""
    files = [path for source in sources for path in getattr(source, "local_files", ())]
    faults = {path: f"cannot read {path}. Put the data {_SHARE_IT}" for path in files}
    with ExitStack() as stack:
        marks = []
        if checkpoint_dir and "://" not in checkpoint_dir:
            # A folder of the same name on a node's own disk will not do, so each must see a file that is put in it.
            marks = [stack.enter_context(tempfile.NamedTemporaryFile(prefix=".probe-", dir=checkpoint_dir)).name]
            faults[marks[0]] = f"does not see the checkpoint folder {checkpoint_dir}. Give a checkpoint_dir {_SHARE_IT}"
        asked, look = {}, ray.remote(num_cpus=0, max_retries=0)(_looker())
        for node in live_nodes():
            serves, trains = (need.room(node["Resources"]) for need in (placement.servers, placement.trainers))
            if serves or trains:
                there = look.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False))
                name = f"the node {node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
                asked[there.remote((files if trains else []) + (marks if serves else []))] = name
        while asked:
            done, _ = ray.wait(list(asked), timeout=PLACEMENT_SECONDS)
            if not done:
                raise TimeoutError(f"no answer in {PLACEMENT_SECONDS:g} seconds from {', '.join(asked.values())}")
            name = asked.pop(done[0])
            with suppress(NodeDiedError, TaskUnschedulableError, WorkerCrashedError):  # a lost node gets no actor
                version, missing = ray.get(done[0])
                if version != __version__:
                    raise ValueError(f"this job has psfluid {__version__}, but {name} has {version}")
                if missing:
                    raise FileNotFoundError(f"{name} {faults[missing[0]]}")


def _looker() -> Callable[[list[str]], tuple[str, list[str]]]:
    """An inner function is sent whole, so it runs on a node with any psfluid or none."""

    def preflight(paths: list[str]) -> tuple[str, list[str]]:
        try:
            from psfluid.version import __version__ as version
        except ImportError as error:
            version = f"no working psfluid ({error})"
        return version, [path for path in paths if not os.access(path, os.R_OK)]

    return preflight
