"""Keys for random operators, so that what one draws depends only on (seed, operator, step, trainer, call)."""

import hashlib
import secrets
from collections import Counter


class Keys:
    """The keys of one run of a Program. A seed of 0 stands for one that no other run has."""

    def __init__(self, seed: int = 0, step: int = 0, rank: int = 0) -> None:
        self._seed, self._step, self._rank = seed, step, rank
        self._calls: Counter[str] | None = None

    def initial(self, name: str, seed: int = 0) -> int:
        """The key for the starting value of a variable, which is the same at any step and in any process."""
        self._seed = self._seed or secrets.randbits(63)
        return _digest(seed or self._seed, name)

    def next(self, name: str, seed: int = 0) -> int:
        """The key for the operator that writes `name`. One in a loop gets another on every turn."""
        self._calls = self._calls or Counter()
        self._calls[name] += 1
        return _digest(self.initial(name, seed), self._step, self._rank, self._calls[name])


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")
