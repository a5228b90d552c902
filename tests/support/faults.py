"""Killing and freezing the processes of a job that this process has started."""

import time
from contextlib import suppress

import psutil


def descendants(process=None):
    return set(filter(is_alive, (process or psutil.Process()).children(recursive=True)))


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def titled(title, root=None):
    """The running actors of one class, the oldest first."""
    found = []
    for process in descendants(root):
        with suppress(psutil.NoSuchProcess, IndexError):
            if process.cmdline()[0].startswith(f"ray::{title}") and process.status() != psutil.STATUS_STOPPED:
                found.append(process)
    return sorted(found, key=psutil.Process.create_time)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"waited {seconds} s in vain"
        time.sleep(0.05)


def assert_all_end(processes):
    """Any that does not is killed, so that a failure leaves nothing either."""
    with suppress(AssertionError):
        until(lambda: not any(map(is_alive, processes)), 30)
    left = {process: (process.cmdline()[:3], process.status()) for process in filter(is_alive, processes)}
    for process in left:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    assert not left, left
