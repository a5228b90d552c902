"""Which ids a hash table gives a row, and for how long."""

from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

LARGEST = {"admit_after": 2**31 - 1, "expire_after": 2**53, "max_bytes": 2**53}


@dataclass(frozen=True)
class Policy:
    """A step is one update of the table, and a sighting is a step in which an id has a gradient. 0 means off."""

    admit_after: int = 0  # an id gets its row at this sighting
    expire_after: int = 0  # it is forgotten after this many steps without one
    max_bytes: int = 0  # for the whole table, over all servers

    @classmethod
    def of(cls, **settings: Any) -> "Policy":
        """The policy that a user asked for, with None for what is off."""
        given = {name: value for name, value in settings.items() if value is not None}
        for name, value in given.items():
            if isinstance(value, bool) or not isinstance(value, Real) or value % 1 or not 1 <= value <= LARGEST[name]:  # type: ignore[operator]
                raise ValueError(f"{name} must be a whole number from 1 to {LARGEST[name]:,}, or None, not {value!r}")
        return cls(**{name: int(value) for name, value in given.items()})

    def __bool__(self) -> bool:
        return any(asdict(self).values())
