"""Refusing a request before it changes anything."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from psfluid.ir.types import FLOAT64, INT64, Kind
from psfluid.kernels.index import IdSet
from psfluid.kernels.sums import is_finite
from psfluid.ops.lookup import within
from psfluid.passes.split import Merge
from psfluid.ps.cuts import Rows
from psfluid.ps.message import Message
from psfluid.ps.phases import LAPS
from psfluid.ps.protocol import DRIVER, IDS, NUMBER, SIDE_LINE, VALUE, VECTOR, WANT
from psfluid.ps.rounding import MARKED, ROUNDED
from psfluid.ps.saving import Order
from psfluid.ps.shard import Shard
from psfluid.tables.buckets import BUCKETS, buckets_of
from psfluid.tables.ledger import LEDGER
from psfluid.tables.policy import LARGEST

MAX_ROW_BYTES = 4 << 30
"""The most rows that one request may ask for, and the room that it has for the rows and ids that it brings."""
MAX_VECTOR_BYTES = 64 << 20
MAX_SCANNED_BYTES = 64 << 10
"""Larger values are left to the trainer's own search for NaN: a second pass over them would slow the update."""
_EXACT = 2**53  # numbers travel as doubles
_LEDGER_NUMBERS = LARGEST | {"clock": _EXACT}
_PADDING = 256  # for a variable's tensors on the wire


class Role(Enum):
    """What a peer's number says that it is."""

    TRAINER = "a trainer"
    SIDE = "a trainer's side line"
    MANAGER = "the driver"  # or the further line of a script's trainer, which loads and saves for itself


class Verb(NamedTuple):
    """Who may ask, and the tensors that may come: by prefix, or by whole name."""

    roles: tuple[Role, ...]
    carries: tuple[str, ...] = ()


VERBS = {
    "begin": Verb((Role.TRAINER,), (WANT,)),
    "push": Verb((Role.TRAINER,), (VALUE, IDS, WANT)),
    "totals": Verb((Role.TRAINER,), (VECTOR,)),
    "rest": Verb((Role.TRAINER,)),
    "leave": Verb((Role.TRAINER,)),
    "join": Verb((Role.SIDE,), (VECTOR,)),
    "pull": Verb(tuple(Role), (WANT,)),
    "dump": Verb(tuple(Role)),
    "load": Verb((Role.MANAGER,), (VALUE, IDS)),
    "status": Verb((Role.MANAGER,)),
    "save": Verb((Role.MANAGER,)),
}


class Turn(NamedTuple):
    """Where the sender's trainer stands."""

    clock: int | None  # its next push, or None once it has left
    waiting: bool  # whether a push, a rest or a join of its own is unanswered
    norms: np.ndarray | None  # those whose totals it owes
    joined: np.ndarray | None  # a vector of the sum that is under way


@dataclass
class _Layout:
    """All that follows from a request's verb and names."""

    # Each tensor's name, dtype and shape; with a name of ids, the shape of each of their rows.
    values: list[tuple[str, np.dtype, tuple, str]] = field(default_factory=list)
    # Each vector of ids: its name, the table's local height, and the bytes of a row if it is wanted, else 0.
    ids: list[tuple[str, int | None, int]] = field(default_factory=list)
    # Each number's name, least and greatest value, and whether it is whole.
    numbers: list[tuple[str, float, float, bool]] = field(default_factory=list)
    # The floats that must be finite, and whether that holds even for a trainer that weighs nothing.
    finite: list[tuple[str, bool]] = field(default_factory=list)


class Checker:
    """Knows what may be asked of one shard. Names are looked into once, so a step pays only for its values."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._split, self._shape = shard, shard.job.split, shard.job.shape
        self._layout = lru_cache(maxsize=256)(self._layout_of)
        self._own_buckets = np.arange(BUCKETS) % self._shape.servers == shard.index
        sizes = {name: (type.size or 0) * type.dtype.itemsize + _PADDING for name, type in shard.types.items()}
        whole = max(sum(sizes[name] for name in names) for names in (self._split.state, self._split.pushed))
        self.max_bytes = whole + MAX_VECTOR_BYTES + MAX_ROW_BYTES * bool(self._split.by_row)
        """The largest payload that this job can need to send to this server."""

    def check(self, peer: int, message: Message, turn: Turn) -> None:
        """Raise ValueError unless the core can carry this request out."""
        kind, tensors, numbers = message.kind, message.tensors, message.numbers
        if kind not in VERBS:
            raise ValueError(f"there is no verb {kind[:40]!r}")
        roles = VERBS[kind].roles
        if (role := self._role(peer)) not in roles:
            raise ValueError(f"peer {peer} is {role.value}, which may not ask for {kind!r}")
        if Role.MANAGER not in roles:
            _check_turn(peer % SIDE_LINE, message, turn)
        layout = self._layout(kind, tuple(tensors), tuple(numbers))
        for name, least, most, whole in layout.numbers:
            if not least <= numbers[name] <= most or (whole and numbers[name] % 1):
                wanted = f"a {'whole ' * whole}number from {least:g} to {most:g}"
                raise ValueError(f"{name} must be {wanted}, not {numbers[name]:g}")
        if layout.ids:
            self._check_ids(layout, tensors)
        for name, dtype, shape, ids in layout.values:
            value = tensors[name]
            if ids:
                shape = (len(tensors[ids]), *shape)
            if value.dtype != dtype or value.shape != shape:
                raise _unlike(name, dtype, shape, value)
        if kind == "push":
            self._check_push(layout, message)
        elif kind in ("totals", "join"):
            _check_vector(tensors[VECTOR], turn.norms if kind == "totals" else turn.joined, kind == "totals")
        elif kind in ("load", "dump"):
            self._check_ledgers(message)

    def _role(self, peer: int) -> Role:
        line, rank = divmod(peer, SIDE_LINE)
        if peer != DRIVER and (line < 0 or rank >= self._shape.trainers):
            raise ValueError(f"a job of {self._shape.trainers} trainers has no peer {peer}")
        return Role.TRAINER if line == 0 else Role.SIDE if line == 1 else Role.MANAGER

    def _check_ids(self, layout: _Layout, tensors: Mapping[str, np.ndarray]) -> None:
        wanted_bytes = 0
        for name, height, row_bytes in layout.ids:
            ids = tensors[name]
            if ids.dtype != INT64 or ids.ndim != 1:
                raise ValueError(f"{name} must be a vector of int64, not {ids.dtype}{list(ids.shape)}")
            if (wanted_bytes := wanted_bytes + len(ids) * row_bytes) > MAX_ROW_BYTES:
                raise ValueError(f"the rows that it wants are over the limit of {MAX_ROW_BYTES:,} bytes")
            try:
                within(ids, height)
            except ValueError as problem:
                raise ValueError(f"in {name}, {problem}") from None
            # A sized table's ids come as row numbers of this server's part, so those within it are its own.
            if height is None and self._shape.servers > 1 and not (own := self._own_buckets[buckets_of(ids)]).all():
                raise ValueError(f"in {name}, the id {ids[~own][0]} belongs to another server")
            if not row_bytes and len((distinct := IdSet(ids)).ids) < len(ids):
                raise ValueError(f"{name} repeats the id {distinct.ids[np.bincount(distinct.inverse).argmax()]}")

    def _check_push(self, layout: _Layout, message: Message) -> None:
        tensors, numbers = message.tensors, message.numbers
        if self._shape.mode == "geo":
            losses = tensors["losses"]
            if losses.dtype != FLOAT64 or losses.ndim != 1 or not 0 < losses.nbytes <= MAX_VECTOR_BYTES:
                raise ValueError(f"losses must be a float64 for each step, not {losses.dtype}{list(losses.shape)}")
        elif numbers["weight"] and numbers["examples"] and math.isnan(numbers["loss"]):
            raise ValueError("the loss is NaN")
        for name, always in layout.finite:
            value = tensors[name]
            if value.nbytes <= MAX_SCANNED_BYTES and (always or numbers["weight"]) and not is_finite(value):
                raise ValueError(f"{name} is NaN or infinite in push {message.step}")

    def _check_ledgers(self, message: Message) -> None:
        """A table may gain its ledger at any time, so this is no part of a layout."""
        names = message.numbers if message.kind == "dump" else [n.partition("/")[2] for n in message.tensors]
        for name in names:
            if name not in self._shard.state and name not in self._shard.ledgers:
                raise ValueError(f"{name.removesuffix(LEDGER)} keeps no ledger")
        for name in {name.rpartition(NUMBER)[0] for name in message.numbers} if message.kind == "load" else ():
            if not any(message.numbers[name + NUMBER + key] for key in LARGEST):
                raise ValueError(f"the numbers of {name} set no policy")

    def _layout_of(self, kind: str, tensors: tuple[str, ...], numbers: tuple[str, ...]) -> _Layout:
        layout, carries, present = _Layout(), VERBS[kind].carries, set(tensors)
        plain = {VECTOR} & {*carries} | ({"losses"} if kind == "push" and self._shape.mode == "geo" else set())
        pushed = self._split.pushed.keys() - self._shard.elsewhere if kind == "push" else set()
        needed = plain | {VALUE + name for name in pushed}
        for full in tensors:
            prefix, name = full[: full.find("/") + 1], full.partition("/")[2]
            if full not in plain:
                if prefix not in carries or not self._may_carry(kind, prefix, name):
                    raise ValueError(f"a {kind} of this job has no tensor {full[:200]!r}")
                needed |= self._add_tensor(layout, kind, prefix, name, IDS + name in present)
        ranges = self._ranges(kind, numbers)
        if ROUNDED in numbers and kind in MARKED and self._shard.job.rounded:
            ranges[ROUNDED] = (1, 1, True)
        if unknown := [name for name in numbers if name not in ranges]:
            raise ValueError(f"a {kind} of this job has no number {unknown[0][:200]!r}")
        if missing := sorted((needed - present) | (ranges.keys() - set(numbers))):
            raise ValueError(f"the {kind} lacks {', '.join(missing[:10])}")
        layout.numbers = [(name, *range) for name, range in ranges.items() if name != "loss" or kind != "push"]
        return layout

    def _may_carry(self, kind: str, prefix: str, name: str) -> bool:
        split, type = self._split, self._shard.types.get(name)
        if type is None or prefix == WANT:
            return name in split.by_row and name in split.state
        if kind == "push":
            return name in split.pushed and (prefix == VALUE or type.kind is Kind.ROWS)
        return name.removesuffix(LEDGER) in split.state and (prefix == VALUE or self._is_table(name))

    def _add_tensor(self, layout: _Layout, kind: str, prefix: str, name: str, has_ids: bool) -> set[str]:
        """Returns the names that must come with this one."""
        type = self._shard.types[name]
        if prefix != VALUE:
            row_bytes = (type.shape[1] or 1) * type.dtype.itemsize if prefix == WANT else 0
            layout.ids.append((prefix + name, type.shape[0], row_bytes))
            return {VALUE + name} if prefix == IDS else set()
        layout.values.append((VALUE + name, type.dtype, type.shape[has_ids:], IDS + name if has_ids else ""))
        if kind == "push" and type.dtype.kind == "f":  # a mean of nothing may be NaN, and is left out of the merge
            layout.finite.append((VALUE + name, self._split.pushed[name] is not Merge.MEAN))
        return set() if type.kind is Kind.TENSOR else {IDS + name}

    def _ranges(self, kind: str, names: tuple[str, ...]) -> dict[str, tuple[float, float, bool]]:
        """The numbers that a request must have, if it has these."""
        types, state = self._shard.types, self._split.state
        if kind == "push":
            laps = {name: (0.0, _EXACT, False) for name in LAPS if name in names}
            loss = {} if self._shape.mode == "geo" else {"loss": (-math.inf, math.inf, False)}
            return {"weight": (0, _EXACT, False), "examples": (0, _EXACT, True), **loss, **laps}
        if kind == "status":
            return {"pause_at": (0, math.inf, False)} if names else {}
        if kind == "save":
            if not self._shard.job.checkpoint_dir:
                raise ValueError("this job has no checkpoint_dir")
            return {"order": (0, max(Order), True), "save": (0, _EXACT, True)}
        if kind == "dump":  # -1 is the whole part, which a hash table lacks; any other is a row to start at
            return {
                name: (0 if types[name].kind is Kind.TABLE else -1, _EXACT if self._is_table(name) else -1, True)
                for name in names
                if name in types and name.removesuffix(LEDGER) in state
            }
        ledgers = {name.rpartition(NUMBER)[0] for name in names if kind == "load"} & types.keys()
        return {
            ledger + NUMBER + key: (0, most, True)
            for ledger in ledgers
            if ledger.endswith(LEDGER)
            for key, most in _LEDGER_NUMBERS.items()
        }

    def _is_table(self, name: str) -> bool:
        return isinstance(self._shard.job.cuts[name], Rows)


def _check_turn(rank: int, message: Message, turn: Turn) -> None:
    if turn.clock is None:
        problem = "it has left the job"
    elif message.kind == "totals":
        problem = "it has been sent no norms" if turn.norms is None else ""
    elif turn.waiting:
        problem = "its last request is still under way"
    else:
        wrong = message.kind == "push" and message.step != turn.clock
        problem = f"it is number {message.step}, and {turn.clock} is next" if wrong else ""
    if problem:
        raise ValueError(f"the {message.kind} of trainer {rank} is out of turn: {problem}")


def _check_vector(vector: np.ndarray, like: np.ndarray | None, is_totals: bool) -> None:
    if like is not None and (vector.dtype != like.dtype or vector.shape != like.shape):
        raise _unlike(VECTOR, like.dtype, like.shape, vector)
    if vector.nbytes > MAX_VECTOR_BYTES:
        raise ValueError(f"a vector of {vector.nbytes:,} bytes is over the limit of {MAX_VECTOR_BYTES:,}")
    if is_totals and np.isnan(vector).any():
        raise ValueError("the total of a norm is NaN")


def _unlike(name: str, dtype: np.dtype, shape: tuple, value: np.ndarray) -> ValueError:
    return ValueError(f"{name} must be {dtype}{list(shape)}, not {value.dtype}{list(value.shape)}")
