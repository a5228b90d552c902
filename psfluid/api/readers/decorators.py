"""Readers made from readers. A reader is a function of no arguments that returns an iterable of samples."""

import itertools
import multiprocessing
import os
import random
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection, wait
from typing import Any

from psfluid.data.background import Background

__all__ = [
    "ComposeNotAligned",
    "batch",
    "buffered",
    "cache",
    "chain",
    "compose",
    "firstn",
    "map_readers",
    "multiprocess_reader",
    "shuffle",
    "xmap_readers",
]

Reader = Callable[[], Iterable[Any]]


class ComposeNotAligned(ValueError):
    """The readers given to `compose` differ in length."""


def batch(reader: Reader, batch_size: int, drop_last: bool = False) -> Reader:
    """Lists of `batch_size` samples. The last is shorter, or with `drop_last` left out."""
    size = int(batch_size)
    if size < 1:
        raise ValueError(f"batch_size must be positive, not {batch_size}")

    def read() -> Iterator[list]:
        samples = iter(reader())
        while (group := list(itertools.islice(samples, size))) and (len(group) == size or not drop_last):
            yield group

    return read


def buffered(reader: Reader, size: int) -> Reader:
    """The same samples, read up to `size` ahead in a thread."""

    def read() -> Iterator[Any]:
        with closing(Background(reader, size)) as samples:
            yield from samples

    return read


def cache(reader: Reader) -> Reader:
    """The samples that `reader` gives now, from memory."""
    samples = tuple(reader())
    return lambda: iter(samples)


def chain(*readers: Reader) -> Reader:
    """The samples of one reader after another's."""
    return lambda: (sample for reader in readers for sample in reader())


def compose(*readers: Reader, check_alignment: bool = True) -> Reader:
    """Flat tuples of one sample from each reader. Without `check_alignment`, they end with the shortest."""
    absent = object()

    def read() -> Iterator[tuple]:
        for samples in itertools.zip_longest(*(reader() for reader in readers), fillvalue=absent):
            if any(sample is absent for sample in samples):
                if check_alignment:
                    raise ComposeNotAligned("the composed readers differ in length")
                return
            yield tuple(item for sample in samples for item in (sample if isinstance(sample, tuple) else [sample]))

    return read


def firstn(reader: Reader, n: int) -> Reader:
    """At most `n` samples; all of them if `n` is negative."""
    return lambda: itertools.islice(reader(), n if n >= 0 else None)


def map_readers(func: Callable[..., Any], *readers: Reader) -> Reader:
    """`func` of one sample from each reader."""
    return lambda: map(func, *(reader() for reader in readers))


def shuffle(reader: Reader, buf_size: int) -> Reader:
    """The samples, shuffled `buf_size` at a time by Python's `random`."""

    def read() -> Iterator[Any]:
        for group in batch(reader, max(1, buf_size))():
            random.shuffle(group)
            yield from group

    return read


def xmap_readers(
    mapper: Callable[[Any], Any], reader: Reader, process_num: int, buffer_size: int, order: bool = False
) -> Reader:
    """`mapper` of each sample, computed in `process_num` threads. The results are always in order."""

    def read() -> Iterator[Any]:
        pool = ThreadPoolExecutor(process_num, "psfluid-reader")
        pending: deque[Future] = deque()
        try:
            for sample in reader():
                pending.append(pool.submit(mapper, sample))
                if len(pending) > max(buffer_size, process_num):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)

    return read


def multiprocess_reader(readers: Sequence[Reader], use_pipe: bool = True, queue_size: int = 1000) -> Reader:
    """The samples of all the readers, as they come. Each runs in a forked process, and sends through a pipe."""

    def read() -> Iterator[Any]:
        context = multiprocessing.get_context("fork")
        children: dict[Any, Any] = {}
        with ExitStack() as stack:
            for reader in readers:
                ours, theirs = context.Pipe(duplex=False)
                with theirs:
                    child = context.Process(target=_send, args=(reader, theirs, [*children, ours]), daemon=True)
                    child.start()
                children[ours] = child
                for cleanup in (ours.close, child.join, child.kill):
                    stack.callback(cleanup)
            while children:
                ready: list[Any] = wait(list(children))
                for pipe in ready:
                    try:
                        kind, content = pipe.recv()
                    except (EOFError, OSError):
                        children[pipe].join()
                        kind, content = "error", f"it died with status {children[pipe].exitcode}"
                    if kind == "error":
                        raise RuntimeError(f"a reader's process failed: {content}")
                    if kind == "end":
                        del children[pipe]
                    else:
                        yield content

    return read


def _send(reader: Reader, pipe: Connection, inherited: list[Connection]) -> None:
    for other in inherited:
        other.close()  # so that sending fails, and this process ends, if the parent dies
    try:
        for sample in reader():
            pipe.send(("sample", sample))
        pipe.send(("end", None))
    except Exception:
        pipe.send(("error", traceback.format_exc()))


def distributed_batch_reader(batch_reader: Reader) -> Reader:
    """This trainer's batches: PADDLE_TRAINER_ID's of every PADDLE_TRAINERS_NUM. All trainers get equally many."""
    trainers, rank = int(os.environ.get("PADDLE_TRAINERS_NUM", 1)), int(os.environ.get("PADDLE_TRAINER_ID", 0))
    if not 0 <= rank < trainers:
        raise ValueError(f"PADDLE_TRAINER_ID is {rank}, but PADDLE_TRAINERS_NUM is {trainers}")
    return map_readers(lambda group: group[rank], batch(batch_reader, trainers, drop_last=True))
