"""Single-assignment form. Fluid lets a block overwrite a variable; every pass works on versions that it cannot."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from psfluid.ir.program import OpDesc

SEPARATOR = "#"


def base_name(value: str) -> str:
    """The variable of which `value` is a version."""
    name, separator, version = value.rpartition(SEPARATOR)
    return name if separator and version.isdigit() else value


@dataclass
class Lowered:
    """Operators that write each value once. A variable's first value has its name, and the later ones `name#1`, ..."""

    ops: list[OpDesc] = field(default_factory=list)
    inputs: dict[str, None] = field(default_factory=dict)  # variables that are read before they are written, in order
    latest: dict[str, str] = field(default_factory=dict)  # each variable's last value

    def read(self, name: str) -> str:
        """The value that `name` has by now."""
        if name not in self.latest:
            self.latest[name], self.inputs[name] = name, None
        return self.latest[name]

    def write(self, name: str) -> str:
        """A new value of `name`."""
        last = self.latest.get(name)
        version = 0 if last is None else 1 if last == name else int(last.rpartition(SEPARATOR)[2]) + 1
        self.latest[name] = f"{name}{SEPARATOR}{version}" if version else name
        return self.latest[name]

    def is_written(self, name: str) -> bool:
        return name in self.latest and (name not in self.inputs or self.latest[name] != name)


def lower(ops: Iterable[OpDesc], given: Iterable[str] = ()) -> Lowered:
    """`ops` in single-assignment form. The variables in `given` have a value at the start, read or not."""
    lowered = Lowered()
    for name in given:
        lowered.read(name)
    lowered.ops = [op.renamed(lowered.read, lowered.write) for op in ops]
    return lowered
