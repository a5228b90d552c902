"""Running an iterator ahead of its consumer, in a thread."""

import queue
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

Item = TypeVar("Item")

_END = object()
_PATIENCE = 5.0  # seconds that closing waits for an iterator that is stuck in the making of an item


class Background(Iterator[Item]):
    """The items of `make()`, of which up to `capacity` wait. Its exception is raised here, with its traceback.

    The thread starts at once. It ends with the items, on `close`, or when this object is dropped.
    """

    def __init__(self, make: Callable[[], Iterable[Item]], capacity: int) -> None:
        self._queue: queue.Queue = queue.Queue(max(1, capacity))
        self._closed = threading.Event()
        # The thread must not refer to this object, or dropping it could not end the thread.
        arguments = make, self._queue, self._closed
        self._thread = threading.Thread(target=_produce, args=arguments, name="psfluid-reader", daemon=True)
        self._thread.start()

    def __next__(self) -> Item:
        if self._closed.is_set():
            raise StopIteration
        item, error = self._queue.get()
        if item is _END:
            self.close()
            raise error or StopIteration
        return item

    def size(self) -> int:
        """About how many items are waiting."""
        return self._queue.qsize()

    def close(self) -> None:
        """Drop the items that are left, and wait for the thread to end."""
        if self._closed.is_set():
            return
        self._closed.set()
        with suppress(queue.Empty):
            while True:
                self._queue.get_nowait()
        if not sys.is_finalizing() and self._thread is not threading.current_thread():
            self._thread.join(_PATIENCE)

    __del__ = close


def _produce(make: Callable[[], Iterable[Any]], items: queue.Queue, closed: threading.Event) -> None:
    # Once closed, the queue is emptied and at most one more item is put, so no `put` blocks for ever.
    failure = None
    try:
        for item in make():
            if closed.is_set():
                return
            items.put((item, None))
            if closed.is_set():
                return
    except BaseException as error:
        failure = error
    if not closed.is_set():
        items.put((_END, failure))
