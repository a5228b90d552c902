"""What a server counts for monitoring: bytes moved, staleness and its tables' memory."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from psfluid.ps.message import Message
from psfluid.ps.protocol import under
from psfluid.ps.shard import Shard
from psfluid.tables.hashed import HashTable

# In a status, these prefixes name numbers that add up over the servers.
TRAFFIC, MEMORY = "traffic/", "memory/"
STALENESS = "staleness"


class Meter:
    """A push's staleness is the steps that were taken between its trainer's getting parameters and its own."""

    def __init__(self, shard: Shard) -> None:
        self._shard, self._bytes = shard, Counter(received=0, sent=0)
        self._seen: dict[int, int] = {}  # the step of each trainer's parameters
        self._steps_behind = self._pushes = 0

    def moved(self, direction: str, message: Message) -> Message:
        """Count a message's tensors as "received" or "sent"."""
        self._bytes[direction] += sum([tensor.nbytes for tensor in message.tensors.values()])
        return message

    def served(self, rank: int, step: int) -> None:
        self._seen[rank] = step

    def applied(self, ranks: Iterable[int], step: int) -> None:
        for rank in ranks:
            self._steps_behind += step - self._seen.get(rank, step)
            self._pushes += 1

    def take(self) -> dict[str, float]:
        """The totals so far, and the mean staleness of the pushes since the last call, if there were any."""
        numbers: dict[str, float] = {TRAFFIC + direction: count for direction, count in self._bytes.items()}
        if self._pushes:
            numbers[STALENESS] = self._steps_behind / self._pushes
        self._steps_behind = self._pushes = 0
        split = self._shard.job.split
        for name in split.by_row & self._shard.state.keys():
            if not isinstance(table := self._shard.state[name], HashTable):
                numbers[MEMORY + name] = table.nbytes
            elif name in split.state and split.state[name].parameter:  # its rows hold their optimizer state too
                numbers[MEMORY + name] = table.store.size * table.store.slot_bytes
        return numbers


def summed(prefix: str, statuses: Sequence[Mapping[str, float]]) -> dict[str, int]:
    """The numbers under `prefix`, added up over the servers."""
    parts = [under(prefix, status) for status in statuses]
    return {name: sum(int(part[name]) for part in parts) for name in parts[0]}
