"""Where trainers' time goes. Each push carries the seconds since the last, and a server's status has their sums."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

READING, COMPUTING, WAITING, EXCHANGING = LAPS = tuple(
    f"seconds/{name}" for name in ("reading", "computing", "waiting", "exchanging")
)
HELD = "seconds/held"
"""The part of the exchanges for which a server had the push: it awaited the others, or made the update."""


class Stopwatch:
    """A trainer's clock."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(LAPS, 0.0)
        self.restart()

    def restart(self) -> None:
        """Count the time since the last lap as nothing."""
        self._since = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Count the time since the last lap as `phase`."""
        before, self._since = self._since, time.perf_counter()
        self.seconds[phase] += self._since - before

    def take(self) -> dict[str, float]:
        """The seconds since this was last called."""
        seconds, self.seconds = self.seconds, dict.fromkeys(LAPS, 0.0)
        return seconds


class Tally:
    """A server's sums. One that is reached by no network needs no clock, and its exchanges are all waiting."""

    def __init__(self, clock: Callable[[], float] | None) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._clock, self._arrivals = clock, dict[int, float]()

    def pushed(self, rank: int, numbers: Mapping[str, float]) -> None:
        for lap in LAPS:
            self.seconds[lap] += numbers.get(lap, 0.0)
        if self._clock:
            self._arrivals[rank] = self._clock()

    def answered(self, rank: int) -> None:
        if self._clock:
            self.seconds[HELD] += self._clock() - self._arrivals.pop(rank)


def phases_of(statuses: Sequence[Mapping[str, float]], trainers: int) -> dict[str, float]:
    """The mean trainer's seconds in each phase, from the numbers of all servers."""
    reading, computing, waiting, exchanging = (statuses[0].get(lap, 0.0) / trainers for lap in LAPS)
    held = min(exchanging, max(status.get(HELD, float("inf")) for status in statuses) / trainers)
    return {"reading": reading, "computing": computing, "waiting": waiting + held, "network": exchanging - held}
