"""Making tensors to feed from Python's lists."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from psfluid.api.program import Program, default_main_program
from psfluid.api.variable import Variable
from psfluid.ir.tensors import LoD, LoDTensor, lod_problem, offsets_of
from psfluid.ir.types import VarType, as_dims
from psfluid.runtime.tensor import Tensor

Feed = dict[str, Tensor]


def create_lod_tensor(data: Any, recursive_seq_lens: Sequence[Sequence[int]], place: object = None) -> Tensor:
    """A tensor of sequences with these lengths, outermost level first.

    `data` is an array of all their rows, or nested lists, whose items then get a last axis of length 1.
    """
    lod = tuple(offsets_of(np.asarray(lengths, np.int64)) for lengths in recursive_seq_lens)
    if isinstance(data, list):
        rows, found = _flatten(data, len(lod), None)
        for depth, (level, wanted) in enumerate(zip(found, lod, strict=True)):
            if not np.array_equal(level, wanted):
                raise ValueError(f"the lists in data do not have the lengths in recursive_seq_lens[{depth}]")
        rows = rows[..., None]
    elif isinstance(data, np.ndarray | Tensor):
        rows = np.array(data, order="C", ndmin=1)
    else:
        raise TypeError(f"data must be a NumPy array, a LoDTensor or a list, not {type(data).__name__}")
    if problem := lod_problem(lod, len(rows)):
        raise ValueError(f"recursive_seq_lens does not describe data: {problem}")
    return Tensor.holding(LoDTensor(rows, lod))


def create_random_int_lodtensor(
    recursive_seq_lens: Sequence[Sequence[int]], base_shape: Sequence[int], place: object, low: int, high: int
) -> Tensor:
    """Sequences of rows of shape `base_shape`, drawn by NumPy's global generator from `low` to `high` inclusive."""
    shape = (sum(recursive_seq_lens[-1]), *base_shape)
    return create_lod_tensor(np.random.randint(low, high + 1, shape, np.int64), recursive_seq_lens, place)


class DataFeeder:
    """Turns a list of samples, each with one field per variable of `feed_list`, into a feed for `Executor.run`."""

    def __init__(
        self, feed_list: Iterable[Variable | str], place: object = None, program: Program | None = None
    ) -> None:
        block = (program or default_main_program()).global_block()
        variables = [block.var(item) if isinstance(item, str) else item for item in feed_list]
        if not all(isinstance(variable, Variable) for variable in variables):
            raise TypeError("feed_list must hold Variables or their names")
        self.feed_names, self.place = [variable.name for variable in variables], place
        self._types = [variable.desc.type for variable in variables]

    def feed(self, iterable: Iterable[Sequence[Any]]) -> Feed:
        """The feed for one batch. A field is nested in as many lists as its variable has LoD levels."""
        samples, names = list(iterable), self.feed_names
        if wrong := set(map(len, samples)) - {len(names)}:
            raise ValueError(f"a sample has {wrong.pop()} fields, but feed_list has {len(names)}: {', '.join(names)}")
        columns = zip(*samples, strict=True) if samples else [()] * len(names)
        return dict(zip(names, map(_tensor, names, self._types, columns), strict=True))

    def feed_parallel(self, iterable: Sequence[Any], num_places: int | None = None) -> Iterator[Feed]:
        """One feed for each place, from as many batches."""
        if len(iterable) != _place_count(num_places):
            raise ValueError(f"there are {_place_count(num_places)} places, but {len(iterable)} batches")
        return map(self.feed, iterable)

    def decorate_reader(
        self,
        reader: Callable[[], Iterable[Any]],
        multi_devices: bool,
        num_places: int | None = None,
        drop_last: bool = True,
    ) -> Callable[[], Iterator[Feed | list[Feed]]]:
        """A reader of feeds from a reader of batches; with `multi_devices`, of lists with a feed for each place."""

        def feeds() -> Iterator[Feed | list[Feed]]:
            batches, count = map(self.feed, reader()), _place_count(num_places)
            if not multi_devices:
                yield from batches
                return
            while len(group := list(itertools.islice(batches, count))) == count:
                yield group
            if group and not drop_last:
                raise ValueError(f"the last {len(group)} batches are too few for {count} places")

        return feeds


def _place_count(given: int | None) -> int:
    return int(given or os.environ.get("CPU_NUM", 1))


def _flatten(items: Sequence[Any], depth: int, dtype: np.dtype | None) -> tuple[np.ndarray, LoD]:
    """The rows under `depth` levels of nesting, and their LoD."""
    lod = []
    for level in range(depth):
        lod.append(offsets_of(np.fromiter(map(len, items), np.int64, len(items))))
        if level == depth - 1 and lod[-1][-1] and set(map(type, items)) == {np.ndarray}:
            return np.concatenate(list(filter(len, items)), dtype=dtype, casting="unsafe"), tuple(lod)
        items = list(itertools.chain.from_iterable(items))
    return np.array(items, dtype), tuple(lod)


def _tensor(name: str, type: VarType, column: Sequence[Any]) -> Tensor:
    try:
        rows, lod = _flatten(column, type.lod_level, type.dtype)
        if not len(rows):
            rows = rows.reshape(0, *(dim or 0 for dim in type.shape[1:]))
        elif rows.ndim != type.rank and type.shape.count(None) <= 1:
            rows = rows.reshape(as_dims(type.shape))
        if problem := lod_problem(lod, len(rows)):
            raise ValueError(problem)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"the samples' field for {name!r} is not {type}: {error}") from None
    return Tensor.holding(LoDTensor(rows, lod))
