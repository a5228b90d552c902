"""A trained model: scoring rows, and saving and loading it. Nothing here needs Ray."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from psfluid.api.executor import Executor
from psfluid.api.program import Program
from psfluid.data.encoding import Encoding
from psfluid.data.feeds import Feed, row_count
from psfluid.data.source import SKIPPED
from psfluid.ir import serialize
from psfluid.ir.program import ProgramDesc
from psfluid.models import embeddings
from psfluid.models.evaluation import Evaluation, measure
from psfluid.models.rows import feeds_of
from psfluid.ps import store
from psfluid.runtime.scope import Scope
from psfluid.tables.table import Table

SCORE = "score"
"""The variable that an inference Program computes."""

MAX_THREADS = 8
"""More than one reader could keep busy."""

_PROGRAM, _ENCODING = "program", "encoding"


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.executor = Executor()


class Model:
    """An inference Program, its parameters, and the encoding that turns rows into its feeds.

    `data` is an Arrow table, a DataFrame or a dict of lists; or else files, folders, globs and URIs.
    """

    def __init__(self, program: ProgramDesc, parameters: Mapping[str, Any], encoding: Encoding) -> None:
        self.program, self.parameters, self.encoding = Program.wrapping(program), parameters, encoding
        self._inputs = program.main.vars.keys() - parameters.keys()
        self._scope, self._thread = Scope(), _PerThread()
        for name, value in parameters.items():
            self._scope.put(name, value)

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> Self:
        """The model that `psfluid train` saved. Its tables are memory-mapped."""
        stored = store.Stored(directory)
        if missing := [name for name in (_PROGRAM, _ENCODING) if name not in stored.attachments]:
            raise store.StoreError(f"{directory} was not saved by `psfluid train`: it has no {' or '.join(missing)}")
        return cls(
            serialize.parse(stored.attachment(_PROGRAM)),
            {name: stored.load(name) for name in stored.variables},
            Encoding.from_json(stored.attachment(_ENCODING).decode()),
        )

    def save(self, directory: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the model in the stored format. A save that fails leaves `directory` as it was."""
        attachments = {_PROGRAM: serialize.serialize(self.program.ir), _ENCODING: self.encoding.to_json().encode()}
        try:
            store.save(directory, self.parameters, attachments, overwrite)
        except OSError as error:
            if error.errno:  # a failed write names no file
                error.filename = os.fspath(directory)
            raise

    def predict(self, data: Any, *, skip_bad_rows: bool = False) -> np.ndarray:
        """Each row's score, in order: the chance of a 1, or the target. A skipped row's is NaN."""
        return np.concatenate([np.empty(0, np.float32), *self.predict_batches(data, skip_bad_rows=skip_bad_rows)])

    def predict_batches(self, data: Any, *, skip_bad_rows: bool = False) -> Iterator[np.ndarray]:
        """The same scores a batch at a time, in bounded memory."""
        return _on_all_cores(self.score, feeds_of(data, self.encoding.features, skip_bad_rows))

    def evaluate(self, data: Any, *, skip_bad_rows: bool = False) -> Evaluation:
        """Measure the model on rows that have their label, and their weight if it was trained with one."""
        return self.evaluate_feeds(feeds_of(data, self.encoding, skip_bad_rows))

    def embeddings(self, data: Any = None, table: str | None = None) -> pa.RecordBatchReader:
        """Each id and vector of a table, by default the widest, with the column and value that `data` has for it."""
        tables = {name: value for name, value in self.parameters.items() if isinstance(value, Table)}
        name = table or max(tables, key=lambda name: tables[name].dim, default="")
        if name not in tables:
            raise ValueError(f"the model has no table {name!r}; it has {', '.join(tables) or 'none'}")
        return embeddings.read(tables[name], None if data is None else embeddings.names_in(data, self.encoding))

    def score(self, feed: Feed) -> np.ndarray:
        """The score of each row of an encoded batch."""
        inputs = {name: array for name, array in feed.items() if name in self._inputs}
        scores = self._thread.executor.run(self.program, inputs, [SCORE], scope=self._scope)[0].ravel()
        return np.where(feed[SKIPPED], np.nan, scores) if SKIPPED in feed else scores

    def evaluate_feeds(self, feeds: Iterable[Feed]) -> Evaluation:
        """Measure the model on encoded batches."""
        batches, skipped = [np.empty((3, 0), np.float32)], 0
        for feed in feeds:
            labels = feed["label"].ravel()
            batch = np.stack([self.score(feed), labels, feed.get("weight", np.ones_like(labels)).ravel()])
            batches.append(batch[:, ~feed[SKIPPED]] if SKIPPED in feed else batch)
            skipped += row_count(feed) - batches[-1].shape[1]
        scores, labels, weights = np.concatenate(batches, axis=1)
        return measure(self.encoding.task, scores, labels, weights, skipped)


def _on_all_cores(score: Callable[[Feed], np.ndarray], feeds: Iterator[Feed]) -> Iterator[np.ndarray]:
    """Give BLAS's threads a batch each, so that lookups and activations run in parallel too, and not only products."""
    first = list(islice(feeds, 2))
    if len(first) < 2:
        yield from map(score, first)
        return
    with threadpool_limits(1, "blas") as limits:
        threads = min(limits.get_original_num_threads()["blas"] or 1, MAX_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            pending: deque[Future] = deque()
            for feed in chain(first, feeds):
                pending.append(pool.submit(score, feed))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)
