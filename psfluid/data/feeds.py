"""Feeds: choosing their rows, joining them, and cutting a stream of them to size."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from psfluid.data.background import Background
from psfluid.ir.tensors import LoDTensor
from psfluid.kernels.text import take_runs

Feed = dict[str, Any]
"""Values by variable name. An array has one row for each example. A LoDTensor has one level, with the same number
of sequences for each example; in the first value, that number is one."""


def row_count(feed: Feed) -> int:
    """How many examples a feed holds."""
    first = next(iter(feed.values()))
    return len(first.lod[0]) - 1 if isinstance(first, LoDTensor) else len(first)


def take(feed: Feed, rows: np.ndarray) -> Feed:
    """The examples at the given indexes."""

    def taken(value: Any) -> Any:
        if not isinstance(value, LoDTensor):
            return value.take(rows, axis=0)
        each = (len(value.lod[0]) - 1) // max(1, row_count(feed))
        order, shape = (rows[:, None] * each + np.arange(each)).ravel(), value.data.shape[1:]
        data, offsets = take_runs(value.data.ravel(), value.lod[0] * math.prod(shape), order)
        return LoDTensor(data.reshape(-1, *shape), (offsets // math.prod(shape),))

    return {name: taken(value) for name, value in feed.items()}


def join(feeds: Sequence[Feed]) -> Feed:
    """The examples of one or more feeds, in order."""

    def joined(values: list[Any]) -> Any:
        if not isinstance(values[0], LoDTensor):
            return np.concatenate(values)
        offsets = np.concatenate([[0], *(np.diff(value.lod[0]) for value in values)]).cumsum()
        return LoDTensor(np.concatenate([value.data for value in values]), (offsets,))

    return feeds[0] if len(feeds) == 1 else {name: joined([feed[name] for feed in feeds]) for name in feeds[0]}


def regroup(feeds: Iterable[Feed], sizes: Iterable[int]) -> Iterator[Feed]:
    """Give the same rows in feeds of the given positive sizes; the last is short if the rows run out."""
    feeds = iter(feeds)
    current: Feed = {}
    start = stop = 0
    for wanted in sizes:
        parts = []
        while wanted:
            if start == stop:
                current = next(feeds, {})
                if not current:
                    break
                start, stop = 0, row_count(current)
                continue
            taken = min(wanted, stop - start)
            parts.append({name: _cut(value, start, start + taken, stop) for name, value in current.items()})
            start, wanted = start + taken, wanted - taken
        if not parts:
            return
        parts = [join(parts)]  # lets go of the pieces before the consumer runs
        yield parts.pop()


def in_batches(windows: Iterable[tuple[Feed, np.ndarray]], size: int) -> Iterator[Feed]:
    """The chosen rows of each feed in turn. A batch is gathered only when it is wanted, and so is in the cache."""
    parts, wanted = [], size
    for feed, order in windows:
        while len(order):
            chosen, order = order[:wanted], order[wanted:]
            parts.append(take(feed, chosen))
            wanted -= len(chosen)
            if not wanted:
                yield join(parts)
                parts, wanted = [], size
        del feed
    if parts:
        yield join(parts)


def ahead(make: Callable[[], Iterable], capacity: int) -> Iterator:
    """The items of `make()`, from a thread that runs from the first request until this iterator is dropped."""
    with closing(Background(make, capacity)) as items:
        yield from items


def _cut(value: Any, start: int, stop: int, rows: int) -> Any:
    if not isinstance(value, LoDTensor):
        return value[start:stop]
    each = (len(value.lod[0]) - 1) // rows
    offsets = value.lod[0][start * each : stop * each + 1]
    return LoDTensor(value.data[offsets[0] : offsets[-1]], (offsets - offsets[0],))
