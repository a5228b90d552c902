"""Scripted interleavings of each mode's rule."""

import pytest

from psfluid.ps.job import Shape
from psfluid.ps.rules import Apply, Part


def transcript(script, **shape):
    """Each event, such as `push 0`, with what it led to."""
    rule = Shape(trainers=3, **shape).rule()
    rule.start({0, 1, 2})
    lines = []
    for line in script:
        event = line.partition(" ->")[0]
        verb, rank = event.split()
        words = [
            (("apply" if e.part is Part.ALL else e.part.value) if isinstance(e, Apply) else "release")
            + " "
            + "".join(map(str, e.ranks))
            for e in getattr(rule, verb)(int(rank))
        ]
        lines.append(f"{event} -> {', '.join(words)}" if words else event)
    return lines


@pytest.mark.parametrize("mode", ["sync", "geo"])
def test_sync_waits_for_everyone_who_has_data_and_merges_in_rank_order(mode):
    script = [
        "push 2",
        "push 0",
        "push 1 -> apply 012, release 012",
        "push 1",
        "leave 2",
        "push 0 -> apply 01, release 01",
        "push 0",
        "leave 1 -> apply 0, release 0",
        "leave 0",
    ]
    assert transcript(script, mode=mode) == script


def test_async_never_waits():
    script = [*["push 1 -> apply 1, release 1"] * 4, "push 0 -> apply 0, release 0", "leave 2"]
    assert transcript(script, mode="async") == script


def test_staleness_holds_the_fastest_until_the_slowest_pushes_or_leaves():
    script = [
        "push 0 -> apply 0, release 0",
        "push 0 -> apply 0",
        "push 1 -> apply 1, release 1",
        "push 2 -> apply 2, release 02",
        "push 0 -> apply 0",
        "push 1 -> apply 1, release 1",
        "leave 2 -> release 0",
    ]
    assert transcript(script, mode="async", staleness=1) == script


def test_no_staleness_keeps_trainers_in_step():
    script = ["push 1 -> apply 1", "push 0 -> apply 0", "push 2 -> apply 2, release 012"]
    assert transcript(script, mode="async", staleness=0) == script


def test_hybrid_updates_tables_at_once_and_the_rest_in_sync():
    script = [
        "push 1 -> tables 1",
        "push 0 -> tables 0",
        "push 2 -> tables 2, dense 012, release 012",
        "push 0 -> tables 0",
        "leave 1",
        "leave 2 -> dense 0, release 0",
    ]
    assert transcript(script, mode="hybrid") == script
