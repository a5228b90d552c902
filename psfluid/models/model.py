"""A trained model: scoring rows, and saving and loading it. Nothing here needs Ray."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from psfluid.api.executor import Executor
from psfluid.api.program import Program
from psfluid.data.encoding import Encoding
from psfluid.data.feeds import Feed
from psfluid.data.metrics import auc, log_loss
from psfluid.data.source import Paths, stream
from psfluid.ir import serialize
from psfluid.ir.program import ProgramDesc
from psfluid.ps import store
from psfluid.runtime.scope import Scope

SCORE = "score"
"""The variable that an inference Program computes."""
SCORING_ROWS = 2048

_PROGRAM, _ENCODING = "program", "encoding"


@dataclass(frozen=True)
class Evaluation:
    """How well a model scored some labelled rows. `auc` is NaN unless they have both labels."""

    rows: int
    auc: float
    log_loss: float


class Model:
    """An inference Program, its parameters, and the encoding that turns rows into its feeds."""

    def __init__(self, program: ProgramDesc, parameters: Mapping[str, Any], encoding: Encoding) -> None:
        self.program, self.parameters, self.encoding = Program.wrapping(program), parameters, encoding
        self._inputs = program.main.vars.keys() - parameters.keys()
        self._executor, self._scope = Executor(), Scope()
        for name, value in parameters.items():
            self._scope.put(name, value)

    @classmethod
    def load(cls, directory: str | os.PathLike[str]) -> Self:
        """The model that `save` wrote. Its tables are memory-mapped."""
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

    def score(self, feed: Feed) -> np.ndarray:
        """The chance of a click, for each row of an encoded batch."""
        inputs = {name: array for name, array in feed.items() if name in self._inputs}
        return self._executor.run(self.program, inputs, [SCORE], scope=self._scope)[0].ravel()

    def predict(self, files: Paths) -> Iterator[np.ndarray]:
        """The scores of the rows of some files, with or without labels, in order and a batch at a time."""
        return map(self.score, stream(files, self.encoding.features, SCORING_ROWS))

    def evaluate(self, feeds: Iterable[Feed]) -> Evaluation:
        """Measure the model on labelled batches."""
        batches = [np.stack([self.score(feed), feed["label"].ravel()]) for feed in feeds]
        scores, labels = np.concatenate([np.empty((2, 0), np.float32), *batches], axis=1)
        return Evaluation(len(scores), auc(scores, labels), log_loss(scores, labels))
