"""MultiSlot text as batches of feeds. A line is, for each slot, a count and then that many values."""

import math
import os
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from psfluid.data.background import Background
from psfluid.data.errors import DataError
from psfluid.data.piped import Piped
from psfluid.ir.tensors import LoDTensor
from psfluid.ir.types import VarType
from psfluid.kernels import multislot as kernel

Batch = dict[str, np.ndarray | LoDTensor]

_BLOCKS_AHEAD = 4


@dataclass(frozen=True)
class Slot:
    """The variable that one part of every line feeds."""

    name: str
    type: VarType

    def __post_init__(self) -> None:
        if self.type.dtype.kind not in "if" or self.type.lod_level > 1 or self.type.shape[1:].count(None) > 1:
            allowed = "integers or floats, with at most one LoD level and one unknown length after the first"
            raise ValueError(f"the slot {self.name!r} is {self.type}, but a slot holds {allowed}")

    @cached_property
    def size(self) -> int:
        """How many values one row of the variable has, or a factor of that if a length is unknown."""
        return math.prod(dim for dim in self.type.shape[1:] if dim)

    @cached_property
    def is_single(self) -> bool:
        """Whether every line has exactly `size` values."""
        return not self.type.lod_level and None not in self.type.shape[1:]

    @property
    def limits(self) -> tuple[float, float]:
        """The least and the greatest value."""
        info = np.finfo(self.type.dtype) if self.type.is_float else np.iinfo(self.type.dtype)
        return float(info.min), float(info.max)

    def value(self, words: np.ndarray, offsets: np.ndarray) -> np.ndarray | LoDTensor:
        """The feed for lines whose values are `words`, and begin at `offsets`."""
        values = (words.view(np.float64) if self.type.is_float else words).astype(self.type.dtype, copy=False)
        size, width, lines = self.size, 1, len(offsets) - 1
        if not self.type.lod_level and not self.is_single:
            if np.ptp(np.diff(offsets)):
                raise ValueError(
                    f"the lines of one batch differ in their counts for {self.name!r}: give it lod_level=1"
                )
            width = offsets[1] // size
        rows = len(values) // size if self.type.lod_level else lines
        values = values.reshape(rows, *[dim or width for dim in self.type.shape[1:]])
        return LoDTensor(values, (offsets // size if size > 1 else offsets,)) if self.type.lod_level else values


@dataclass(frozen=True, eq=False)
class Rows:
    """Parsed lines. `starts` says where each begins in `words`, so choosing among them moves no values."""

    words: np.ndarray
    starts: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: slice | np.ndarray) -> "Rows":
        return Rows(self.words, np.ascontiguousarray(self.starts[index]))

    @classmethod
    def parse(cls, text: bytes, slots: Sequence[Slot], source: str, first_line: int) -> "Rows":
        """The rows of `text`, which ends in a line feed and begins at that line of `source`."""
        rules = np.array([(slot.type.is_float, slot.size, slot.is_single) for slot in slots], np.int64)
        limits = np.array([slot.limits for slot in slots])
        words, starts = np.empty((2, len(text) // 2 + 1), np.int64)  # a word takes two bytes or more
        rows, fault, slot, at = kernel.parse(np.frombuffer(text, np.uint8), rules, limits, words, starts)
        if fault:
            line = first_line + text.count(b"\n", 0, at)
            hint = (
                "; lines must end in LF or CRLF, not CR alone"
                if fault == kernel.GOES_ON and text[at - 1] == ord("\r")
                else ""
            )
            raise DataError(source, _problem(fault, slots[slot], text[at : at + 40]) + hint, line)
        return cls(words[: starts[rows]].copy(), starts[:rows].copy())

    @classmethod
    def joined(cls, parts: Iterable["Rows"]) -> "Rows":
        """All the rows, in order. Each part is let go once it is copied."""
        waiting = deque(parts)
        words = np.empty(sum(len(part.words) for part in waiting), np.int64)
        starts, used = [np.empty(0, np.int64)], 0
        while waiting:
            part = waiting.popleft()
            words[used : used + len(part.words)] = part.words
            starts.append(part.starts + used)
            used += len(part.words)
        return cls(words, np.concatenate(starts))

    def batch(self, slots: Sequence[Slot]) -> Batch:
        """These rows as one feed."""
        values, bounds, offsets = kernel.by_slot(self.words, self.starts, len(slots))
        at = bounds.tolist()
        return {slot.name: slot.value(values[at[i] : at[i + 1]], offsets[i]) for i, slot in enumerate(slots)}


def _problem(fault: int, slot: Slot, text: bytes) -> str:
    token = repr((text.split() or [b""])[0])[1:]
    needs = f"{'' if slot.is_single else 'a multiple of '}{slot.size}"
    return {
        kernel.ENDS_EARLY: f"the line ends before the slot {slot.name!r} is complete",
        kernel.BAD_COUNT: f"the slot {slot.name!r} must begin with its count of values, not with {token}",
        kernel.WRONG_COUNT: f"the slot {slot.name!r} has the count {token}, but {slot.type} needs {needs}",
        kernel.BAD_VALUE: f"the slot {slot.name!r} holds {slot.type.dtype} values, and {token} is not one",
        kernel.GOES_ON: f"the line goes on with {token} after {slot.name!r}, the last slot",
    }[fault]


class _OpenFile:
    """A file that is being parsed ahead of its reader."""

    def __init__(self, text: Piped, slots: Sequence[Slot]) -> None:
        self._text = text
        self.blocks = Background(
            lambda: (Rows.parse(block, slots, text.name, line) for block, line in text.blocks()), _BLOCKS_AHEAD
        )

    def close(self) -> None:
        self._text.interrupt()
        self.blocks.close()
        self._text.close()


@dataclass(frozen=True)
class Files:
    """MultiSlot files, each passed through `command`, `threads` at a time. Relative paths start from `cwd`."""

    paths: tuple[str, ...]
    command: str
    threads: int
    cwd: str

    def read(self, slots: Sequence[Slot]) -> Generator[Rows, None, None]:
        """Every row, in blocks. The open files take turns, so the order does not depend on timing."""
        for path in self.paths:
            if not os.path.isfile(os.path.join(self.cwd, path)):
                raise DataError(path, "there is no such file")
        waiting = (_OpenFile(Piped(path, self.command, self.cwd), slots) for path in self.paths)
        turns: deque[_OpenFile] = deque()
        try:
            turns.extend(islice(waiting, self.threads))
            while turns:
                rows = next(turns[0].blocks, None)
                if rows is None:
                    turns.popleft().close()
                    turns.extend(islice(waiting, 1))
                else:
                    turns.rotate(-1)
                    yield rows
        finally:
            for file in turns:
                file.close()


@dataclass(frozen=True)
class MultiSlotSource:
    """Batches of `data`: `source(rank, trainers, epoch)` is one trainer's share, and all shares hold each row once.

    With a `seed`, rows in memory come in an order that depends on it and on the epoch.
    """

    slots: tuple[Slot, ...]
    batch_size: int
    data: Files | Rows
    seed: int | None = None
    drop_last: bool = False

    @property
    def local_files(self) -> list[str]:
        """The paths that every trainer's node must have."""
        return [] if isinstance(self.data, Rows) else [os.path.join(self.data.cwd, path) for path in self.data.paths]

    def __call__(self, rank: int = 0, trainers: int = 1, epoch: int = 0) -> Generator[Batch, None, None]:
        with closing(self._share(rank, trainers, epoch)) as blocks:
            for rows in _regrouped(blocks, self.batch_size):
                if len(rows) == self.batch_size or not self.drop_last:
                    yield rows.batch(self.slots)

    def _share(self, rank: int, trainers: int, epoch: int) -> Generator[Rows, None, None]:
        data = self.data
        if isinstance(data, Rows):
            if self.seed is not None:
                data = data[np.random.default_rng([self.seed, epoch]).permutation(len(data))]
            yield data[rank::trainers]
        elif len(data.paths) >= trainers:
            yield from replace(data, paths=data.paths[rank::trainers]).read(self.slots)
        else:  # too few files to go round: each trainer reads them all, and keeps its rows
            with closing(data.read(self.slots)) as blocks:
                for rows in blocks:
                    yield rows[rank::trainers]
                    rank = (rank - len(rows)) % trainers


def _regrouped(blocks: Iterable[Rows], size: int) -> Iterator[Rows]:
    """The same rows, `size` at a time; the last group may be short."""
    parts: list[Rows] = []
    wanted = size
    for block in blocks:
        at = 0
        while len(block) - at >= wanted:
            group = block[at : at + wanted]
            yield Rows.joined(map(_trimmed, [*parts, group])) if parts else group
            parts, at, wanted = [], at + wanted, size
        if at < len(block):
            parts.append(block[at:])
            wanted -= len(block) - at
    if parts:
        yield Rows.joined(map(_trimmed, parts)) if parts[1:] else parts[0]


def _trimmed(rows: Rows) -> Rows:
    """`rows`, which ascend, without the words before the first."""
    return Rows(rows.words[rows.starts[0] :], rows.starts - rows.starts[0])
