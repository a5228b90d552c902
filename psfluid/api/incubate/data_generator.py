"""Writing a Dataset's pipe command: a subclass turns a line of input into samples, which leave as MultiSlot text."""

import numbers
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

from psfluid.api.readers.decorators import batch

__all__ = ["DataGenerator", "MultiSlotDataGenerator", "MultiSlotStringDataGenerator"]

Sample = Iterable[tuple[str, Sequence[Any]]]
"""The name and the values of each slot, in the order of `set_use_var`."""


class DataGenerator:
    """Override `generate_sample`, and call `run_from_stdin`."""

    value_types: ClassVar[tuple[type, ...]] = (int, float, str, numbers.Real)
    batch_size_ = 32
    _names: list[str] | None = None

    def generate_sample(self, line: str | None) -> Callable[[], Iterable[Sample | None]]:
        """A function that yields the samples of one line of input. None is skipped."""
        raise NotImplementedError("override generate_sample, to return a function that yields [(name, values), ...]")

    def generate_batch(self, samples: list[Sample]) -> Callable[[], Iterable[Sample]]:
        """A function that yields what is written for a batch of samples. Override it to pad them, for instance."""
        return lambda: iter(samples)

    def set_batch(self, batch_size: int) -> None:
        """How many samples `generate_batch` gets."""
        self.batch_size_ = batch_size

    def run_from_stdin(self) -> None:
        """Write the samples of each line of standard input to standard output."""
        self._run(sys.stdin)

    def run_from_memory(self) -> None:
        """Write the samples of `generate_sample(None)` to standard output."""
        self._run([None])

    def _run(self, lines: Iterable[str | None]) -> None:
        samples = (sample for line in lines for sample in self.generate_sample(line)() if sample is not None)
        for group in batch(lambda: samples, self.batch_size_)():
            sys.stdout.write("".join(map(self._gen_str, self.generate_batch(group)())))

    def _gen_str(self, line: Sample) -> str:
        """One sample's line. Fluid's scripts call it by this name."""
        names, words = [], []
        for name, values in line:
            if isinstance(values, str) or not all(isinstance(value, self.value_types) for value in values):
                raise ValueError(f"the slot {name!r} must be a list of values, not {values!r}")
            names.append(name)
            words += [len(values), *values]
        self._names = self._names or names
        if names != self._names:
            raise ValueError(f"a sample has the slots {names}, but the first had {self._names}")
        return " ".join(map(str, words)) + "\n"


class MultiSlotDataGenerator(DataGenerator):
    """Values are numbers."""

    value_types = (int, float, numbers.Real)  # the first two spare most values the slow check


class MultiSlotStringDataGenerator(DataGenerator):
    """Values are numbers that are already text."""
