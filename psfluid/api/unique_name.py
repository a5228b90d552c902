"""Names such as `fc_0` and `fc_1`. A model that is built again under a new guard gets the same ones."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

Generator = Callable[[str], str]


class UniqueNameGenerator:
    """Counts the uses of each key."""

    def __init__(self, prefix: str | None = None) -> None:
        self.prefix = prefix or ""
        self._uses: Counter[str] = Counter()

    def __call__(self, key: str) -> str:
        self._uses[key] += 1
        return f"{self.prefix}{key}_{self._uses[key] - 1}"


_generator: Generator = UniqueNameGenerator()


def generate(key: str) -> str:
    """`key` with the next number."""
    return _generator(key)


def switch(new_generator: Generator | None = None) -> Generator:
    """Count with another generator, by default a new one. Returns the one that was in use."""
    global _generator
    old, _generator = _generator, new_generator or UniqueNameGenerator()
    return old


@contextlib.contextmanager
def guard(new_generator: Generator | str | bytes | None = None) -> Iterator[None]:
    """Count from zero inside the `with`. A string is a prefix for every name."""
    if isinstance(new_generator, bytes):
        new_generator = new_generator.decode()
    old = switch(UniqueNameGenerator(new_generator) if isinstance(new_generator, str) else new_generator)
    try:
        yield
    finally:
        switch(old)
