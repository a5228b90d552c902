"""What an Executor does with readers: drawing a run's feeds from loaders, and making a pass over a Dataset."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from psfluid.api.readers.datasets import DatasetBase
from psfluid.api.variable import Variable
from psfluid.data.multislot import Files
from psfluid.runtime.scope import Scope

_PRINTED_VALUES = 20


class FetchHandler:
    """Gets the values of some persistable variables every `period_secs` of a pass over a Dataset."""

    def __init__(self, var_dict: Mapping[str, Variable] | None = None, period_secs: float = 60) -> None:
        if var_dict is None:
            raise ValueError("a FetchHandler needs var_dict, the variables to watch")
        self.var_dict, self.period_secs = var_dict, period_secs

    def handler(self, res_dict: Mapping[str, np.ndarray | None]) -> None:
        """Print the values. Override it to do something else."""
        print(" ".join(f"{key}: {_text(value)}" for key, value in res_dict.items() if value is not None))


def with_drawn(loaders: Sequence[Any], feed: Any, places: int) -> Any:
    """`feed`, and the next batches of each started loader whose variables it lacks: a list with one for each place."""
    given = feed or {}
    if not isinstance(given, Mapping):
        return feed
    wanted = [loader for loader in loaders if any(var.name not in given for var in loader.feed_list)]
    drawn = [loader.draw(max(places, 1)) for loader in wanted if loader.started]
    if wanted and not drawn and not given:
        raise RuntimeError("the Program's reader is not started: call its start() first, or give a feed")
    merged = [{name: value for part in (*parts, given) for name, value in part.items()} for parts in zip(*drawn)]  # noqa: B905
    return merged or feed


def run_dataset(
    run: Callable[[Any, Any], list[Any]],
    dataset: DatasetBase | None,
    scope: Scope,
    thread: int,
    fetch_list: Sequence[Any] | None,
    fetch_info: Sequence[str] | None,
    print_period: int,
    fetch_handler: FetchHandler | None,
) -> None:
    """Call `run(feed, fetch_list)` on each batch, and print the fetched values every `print_period` batches."""
    if not isinstance(dataset, DatasetBase):
        raise TypeError(f"dataset must come from DatasetFactory().create_dataset, not be {type(dataset).__name__}")
    fetches = list(fetch_list or ())
    labels = fetch_info or [getattr(var, "name", var) for var in fetches]
    if len(labels) != len(fetches):
        raise ValueError(f"fetch_info has {len(labels)} labels for {len(fetches)} variables in fetch_list")
    source, handled, step = dataset.source(), time.monotonic(), 0
    if thread > 0 and isinstance(source.data, Files):
        source = replace(source, data=replace(source.data, threads=thread))
    with closing(source()) as feeds:
        for step, feed in enumerate(feeds, 1):
            if values := run(feed, fetches if print_period > 0 and step % print_period == 0 else None):
                shown = (f"{label}: {_text(value)}" for label, value in zip(labels, values, strict=True))
                print(f"batch {step}", *shown, sep="  ", flush=True)
            if fetch_handler and time.monotonic() - handled >= fetch_handler.period_secs:
                found = {key: scope.find_var(var.name) for key, var in fetch_handler.var_dict.items()}
                fetch_handler.handler({key: np.array(tensor) if tensor else None for key, tensor in found.items()})
                handled = time.monotonic()
    if not step:
        warnings.warn("nothing was run, since the Dataset's files, or its pipe command, gave no rows", stacklevel=3)


def _text(value: Any) -> str:
    return np.array2string(np.asarray(value).ravel(), threshold=_PRINTED_VALUES)
