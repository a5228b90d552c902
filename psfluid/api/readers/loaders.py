"""Loaders: batches that are made in a thread, and either iterated over or drawn by `Executor.run` itself."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from types import SimpleNamespace
from typing import Any

from psfluid.api.feeder import DataFeeder
from psfluid.api.program import default_main_program
from psfluid.api.readers import EOFException
from psfluid.api.readers.datasets import DatasetBase
from psfluid.api.readers.decorators import Reader, batch, map_readers
from psfluid.api.variable import Variable
from psfluid.data.background import Background
from psfluid.ops.values import copied
from psfluid.runtime.feeds import as_value
from psfluid.runtime.place import CPUPlace
from psfluid.runtime.tensor import Tensor

__all__ = ["DataLoader", "PyReader"]

Feed = dict[str, Tensor]


def _count(places: Any) -> int:
    return len(places) if isinstance(places, list | tuple) else 1


class GeneratorLoader:
    """Feeds for `feed_list`, up to `capacity` batches ahead.

    If `iterable`, a pass over it gives lists of one feed for each place. Otherwise, between `start` and `reset`, each
    run of the default Program or of a later clone draws a feed, and raises EOFException when there is none.
    """

    def __init__(
        self,
        feed_list: Sequence[Variable] | None = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
        drop_last: bool = True,
    ) -> None:
        if not feed_list or not capacity:
            raise ValueError("a loader needs feed_list, the variables to feed, and capacity, a number of batches")
        self.feed_list, self.iterable = list(feed_list), iterable
        self._capacity, self._return_list, self._drop_last = capacity, return_list, drop_last
        self._reader: Reader | None = None
        self._feeds: Background[Feed] | None = None
        self._places = 1
        if not iterable:
            default_main_program().readers.append(self)

    def set_batch_generator(self, reader: Reader, places: Any = None) -> "GeneratorLoader":
        """Read batches that are one array or LoDTensor for each variable."""
        self._reader, self._places = reader, _count(places)
        return self

    def set_sample_list_generator(self, reader: Reader, places: Any = None) -> "GeneratorLoader":
        """Read batches that are lists of samples."""
        feeder = DataFeeder(self.feed_list, CPUPlace())
        return self.set_batch_generator(map_readers(feeder.feed, reader), places)

    def set_sample_generator(
        self, reader: Reader, batch_size: int, drop_last: bool = True, places: Any = None
    ) -> "GeneratorLoader":
        """Read samples, each with one value for each variable."""
        return self.set_sample_list_generator(batch(reader, batch_size, drop_last), places)

    def __iter__(self) -> Iterator[list]:
        if not self.iterable:
            raise RuntimeError("this loader was made with iterable=False: call start(), and run without a feed")
        return self._pass()

    __call__ = __iter__

    def start(self) -> None:
        """Begin a pass, from which runs draw their feeds."""
        if self.iterable:
            raise RuntimeError("this loader is iterable: loop over it, or make it with iterable=False")
        self.reset()
        self._feeds = self._open()

    def reset(self) -> None:
        """End the pass."""
        if self._feeds:
            self._feeds.close()
        self._feeds = None

    @property
    def started(self) -> bool:
        """Whether it is between `start` and `reset`."""
        return self._feeds is not None

    @property
    def queue(self) -> SimpleNamespace:
        """Its `size()` is about how many batches are waiting, and its `capacity()` how many may."""
        return SimpleNamespace(size=lambda: self._feeds.size() if self._feeds else 0, capacity=lambda: self._capacity)

    def draw(self, count: int) -> list[Feed]:
        """The next feed for each of `count` places. Without `drop_last`, the last draw may have fewer."""
        assert self._feeds
        feeds = self._take(self._feeds, count)
        if not feeds:
            raise EOFException("the reader has no more batches: call reset(), and then start() for another pass")
        return feeds

    def _pass(self) -> Iterator[list]:
        with closing(self._open()) as source:
            while feeds := self._take(source, self._places):
                yield [list(feed.values()) for feed in feeds] if self._return_list else feeds

    def _take(self, source: Iterator[Feed], count: int) -> list[Feed]:
        feeds = list(islice(source, count))
        return [] if self._drop_last and len(feeds) < count else feeds

    def _open(self) -> Background[Feed]:
        if self._reader is None:
            raise RuntimeError("the loader has no reader: call one of its set_ or decorate_ methods first")
        variables = self.feed_list  # not `self`, which the thread would keep alive
        return Background(map_readers(lambda values: _as_feed(variables, values), self._reader), self._capacity)


def _as_feed(variables: Sequence[Variable], values: Any) -> Feed:
    """Copies of a batch's values, since a reader may fill the same arrays again while the batch waits."""
    values = [values[var.name] for var in variables] if isinstance(values, Mapping) else list(values)
    if len(values) != len(variables):
        raise ValueError(f"the reader gave {len(values)} values for {', '.join(var.name for var in variables)}")
    return {
        var.name: Tensor.holding(copied(as_value(var.desc, value)))
        for var, value in zip(variables, values, strict=True)
    }


class PyReader(GeneratorLoader):
    """A loader under its older names."""

    decorate_batch_generator = decorate_tensor_provider = GeneratorLoader.set_batch_generator
    decorate_sample_list_generator = decorate_paddle_reader = GeneratorLoader.set_sample_list_generator

    def decorate_sample_generator(
        self, sample_generator: Reader, batch_size: int, drop_last: bool = True, places: Any = None
    ) -> None:
        """Read samples, each with one value for each variable."""
        self.set_sample_generator(sample_generator, batch_size, drop_last, places)


class DatasetLoader:
    """A Dataset's batches, in lists of one for each place."""

    def __init__(self, dataset: DatasetBase, places: Any, drop_last: bool) -> None:
        self._dataset, self._places, self._drop_last = dataset, _count(places), drop_last

    def __iter__(self) -> Iterator[list[Feed]]:
        source = replace(self._dataset.source(), drop_last=self._drop_last)
        feeds = map_readers(lambda values: {name: Tensor.holding(value) for name, value in values.items()}, source)
        return iter(batch(feeds, self._places, self._drop_last)())

    __call__ = __iter__


class DataLoader:
    """Makes loaders."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("indexed datasets are not supported: use DataLoader.from_generator or from_dataset")

    @staticmethod
    def from_generator(
        feed_list: Sequence[Variable] | None = None,
        capacity: int | None = None,
        use_double_buffer: bool = True,
        iterable: bool = True,
        return_list: bool = False,
        use_multiprocess: bool = False,  # as in Fluid's static graphs, the reader runs in a thread either way
        drop_last: bool = True,
    ) -> GeneratorLoader:
        """A loader for a Python reader. `drop_last` leaves out last batches that are too few for the places."""
        return GeneratorLoader(feed_list, capacity, use_double_buffer, iterable, return_list, drop_last)

    @staticmethod
    def from_dataset(dataset: DatasetBase, places: Any, drop_last: bool = True) -> DatasetLoader:
        """A loader for a Dataset. `drop_last` leaves out a short batch, and those too few for the places."""
        return DatasetLoader(dataset, places, drop_last)
