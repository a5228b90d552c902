"""Timing each operator as a Program runs."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from psfluid.ir.program import OpDesc, Origin


@dataclass(slots=True)
class Timing:
    """The calls of one type of operator from one line, in seconds, without the operators of its sub-blocks."""

    calls: int = 0
    total: float = 0.0
    min: float = math.inf
    max: float = 0.0

    @property
    def ave(self) -> float:
        return self.total / self.calls


class _Nested(threading.local):
    seconds = 0.0  # what this thread has spent in operators that have ended


class Profile:
    """A `watch` for an Executor that times every kernel. Print it for a table."""

    KEYS = ("total", "calls", "min", "max", "ave")

    def __init__(self) -> None:
        self.timings: dict[tuple[str, Origin | None], Timing] = defaultdict(Timing)
        self._nested = _Nested()

    def __call__(self, op: OpDesc, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **extras: Any) -> Any:
            before, start = self._nested.seconds, time.perf_counter()
            results = kernel(*arguments, **extras)
            elapsed = time.perf_counter() - start
            own, self._nested.seconds = elapsed - (self._nested.seconds - before), before + elapsed
            timing = self.timings[op.type, op.origin]
            timing.calls += 1
            timing.total += own
            timing.min, timing.max = min(timing.min, own), max(timing.max, own)
            return results

        return timed

    def reset(self) -> None:
        """Forget the calls so far, such as a first step that loaded compiled kernels."""
        self.timings.clear()

    def table(self, sorted_key: str | None = "total") -> str:
        """A row for each operator type and line, largest first by one of `KEYS`, or with None in order of first use."""
        if sorted_key not in (*self.KEYS, None):
            raise ValueError(f"sorted_key must be None or one of {', '.join(self.KEYS)}, not {sorted_key!r}")
        rows = list(self.timings.items())
        if sorted_key:
            rows.sort(key=lambda row: getattr(row[1], sorted_key), reverse=True)
        whole = sum(timing.total for _, timing in rows) or 1.0
        width = max((len(type) for (type, _), _ in rows), default=0) + 8
        headings = "".join(f"{heading:>11}" for heading in ("calls", "total ms", "ave ms", "min ms", "max ms", "share"))
        lines = [f"{'operator':{width}}{headings}  line"]
        for (type, origin), t in rows:
            times = "".join(f"{1e3 * seconds:11.3f}" for seconds in (t.total, t.ave, t.min, t.max))
            line = f"  {origin.file}:{origin.line}" if origin else ""
            lines.append(f"{type:{width}}{t.calls:11}{times}{t.total / whole:11.1%}{line}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.table()
