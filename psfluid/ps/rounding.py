"""bfloat16 on the wire: the trained parameters and their gradients travel rounded, and all else stays exact.

A trainer marks the requests that it trains with. In those, and in their replies, a rounded tensor is the uint16 bits
of a bfloat16. Each end widens it on arrival, so the servers' state and all arithmetic stay float32.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from psfluid.passes.split import Split
from psfluid.passes.split.geo import CHANGE
from psfluid.ps.message import Connection, Message
from psfluid.ps.protocol import ROWS, VALUE

WIRE_DTYPES = ("float32", "bfloat16")
ROUNDED = "rounded"
"""The number that marks a request."""
MARKED = ("begin", "push", "pull")
"""The verbs that may have it."""


def rounded_names(split: Split) -> frozenset[str]:
    """The tensors that may be rounded.

    In geo mode a parameter's change takes the place of its gradient. The optimizer's state, which also travels there,
    is left exact: a rounded change could take a sum of squares below zero.
    """
    variables = split.trainer.main.vars
    sources = {name: variables[name].gradient_of for name in variables if variables[name].gradient_of in split.changing}
    trained = {name for name in sources.values() if name and split.state[name].parameter}
    pushed = {name for name in split.pushed if sources.get(name, name.removesuffix(CHANGE)) in trained}
    names = [name for name in trained | pushed if variables[name].type.dtype == np.float32]
    return frozenset(prefix + name for prefix in (VALUE, ROWS) for name in names)


def narrowed(message: Message, names: frozenset[str]) -> Message:
    """The message with those of its tensors rounded to the nearest bfloat16, ties to even."""
    from ml_dtypes import bfloat16

    bits = {
        name: np.asarray(t).astype(bfloat16).view(np.uint16) for name, t in message.tensors.items() if name in names
    }
    return replace(message, tensors={**message.tensors, **bits})


def widened(message: Message, names: frozenset[str]) -> Message:
    """The message with those of its tensors that came rounded as float32."""
    from ml_dtypes import bfloat16

    tensors = dict(message.tensors)
    for name, tensor in message.tensors.items():
        if name in names and tensor.dtype == np.uint16:
            tensors[name] = tensor.view(bfloat16).astype(np.float32)
            tensors[name].flags.writeable = False  # as is all that comes off the wire
    return replace(message, tensors=tensors)


class Rounding:
    """A trainer's end. Its `dial` opens connections that round the tensors `names`, or with none, plain ones."""

    def __init__(self, names: frozenset[str], dial: Callable[[int, int], Connection]) -> None:
        self.names = names
        self.dial = (lambda server, peer: _RoundingLine(dial(server, peer), self)) if names else dial

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Fetch the servers' own values meanwhile, so that an evaluation measures the model that the job gives."""
        names, self.names = self.names, frozenset()
        try:
            yield
        finally:
            self.names = names


class _RoundingLine:
    def __init__(self, line: Connection, rounding: Rounding) -> None:
        self._line, self._rounding = line, rounding

    def send(self, message: Message) -> None:
        if (names := self._rounding.names) and message.kind in MARKED:
            message = narrowed(replace(message, numbers={**message.numbers, ROUNDED: 1}), names)
        self._line.send(message)

    def receive(self) -> Message:
        return widened(self._line.receive(), self._rounding.names)

    def close(self) -> None:
        self._line.close()
