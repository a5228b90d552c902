"""Feeds, and cutting a stream of them to size."""

from collections.abc import Iterable, Iterator

import numpy as np

Feed = dict[str, np.ndarray]
"""Arrays by variable name, with one row for each example."""


def row_count(feed: Feed) -> int:
    """How many examples a feed holds."""
    return len(next(iter(feed.values())))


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
            parts.append({name: array[start : start + taken] for name, array in current.items()})
            start, wanted = start + taken, wanted - taken
        if not parts:
            return
        yield parts[0] if len(parts) == 1 else {name: np.concatenate([p[name] for p in parts]) for name in parts[0]}
