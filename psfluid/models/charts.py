"""Line charts and bars as inline SVG. All text that goes in is escaped here."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT = 360, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 12, 8, 36
_COLOURS = 4  # the classes c0 to c3 of the style sheet


class Line(NamedTuple):
    """A curve. One that is `dotted` shows its points."""

    name: str
    points: Sequence[tuple[float, float]]
    dotted: bool = False


class _Axis:
    """Maps values to pixels, and has round ticks."""

    def __init__(self, values: Sequence[float], start: float, stop: float) -> None:
        low, high = min(values), max(values)
        span = high - low if high - low > 1e-9 * abs(high) else abs(high) / 10 or 1.0
        power = 10.0 ** math.floor(math.log10(span / 5))
        step = next(power * size for size in (1, 2, 5, 10, 20) if span <= 6 * power * size)
        first = math.floor(low / step + 1e-9)
        self.ticks = [step * count for count in range(first, max(first + 1, math.ceil(high / step - 1e-9)) + 1)]
        self._start, self._scale = start, (stop - start) / (self.ticks[-1] - self.ticks[0])

    def __call__(self, value: float) -> str:
        return f"{self._start + (value - self.ticks[0]) * self._scale:.1f}"


def line_chart(
    lines: Sequence[Line], x_title: str, *, diagonal: bool = False, from_zero: bool = False, best: float | None = None
) -> str:
    """Some curves and their legend; nothing if they have no points. `best` marks a place on the x axis."""
    lines = [line._replace(points=[p for p in line.points if all(map(math.isfinite, p))]) for line in lines]
    lines = [line for line in lines if line.points]
    if not lines:
        return ""
    xs, ys = ([point[at] for line in lines for point in line.points] for at in (0, 1))
    x = _Axis(xs + ys if diagonal else [0, *xs], _LEFT, _WIDTH - _RIGHT)
    y = _Axis(xs + ys if diagonal else ys + [0] * from_zero, _HEIGHT - _BOTTOM, _TOP)
    left, right, bottom, top = x(x.ticks[0]), x(x.ticks[-1]), y(y.ticks[0]), y(y.ticks[-1])
    marks = [f'<text x="{x(sum(x.ticks) / len(x.ticks))}" y="{_HEIGHT - 4}">{escape(x_title)}</text>']
    for tick in y.ticks:
        marks.append(f'<path class="grid" d="M{left} {y(tick)}H{right}"/>')
        marks.append(f'<text class="y" x="{_LEFT - 6}" y="{y(tick)}">{_short(tick)}</text>')
    marks += [f'<text x="{x(tick)}" y="{_HEIGHT - _BOTTOM + 15}">{_short(tick)}</text>' for tick in x.ticks]
    if diagonal:
        marks.append(f'<path class="guide" d="M{left} {bottom}L{right} {top}"/>')
    if best is not None:
        marks.append(f'<path class="guide" d="M{x(best)} {bottom}V{top}"/>')
    for at, line in reversed(list(enumerate(lines))):  # the first is on top
        marks.append(f'<g class="c{at % _COLOURS}">')
        marks.append(f'<polyline points="{" ".join(f"{x(a)},{y(b)}" for a, b in line.points)}"/>')
        for a, b in line.points if line.dotted or len(line.points) == 1 else ():
            marks.append(f'<circle cx="{x(a)}" cy="{y(b)}" r="3"><title>{a:,.6g}: {b:,.5g}</title></circle>')
        marks.append("</g>")
    return _svg(_HEIGHT, x_title, marks) + _legend([line.name for line in lines])


def bar_chart(seconds: Mapping[str, float]) -> str:
    """A bar for each part of some time, with its share; nothing if there was none."""
    total, marks = sum(seconds.values()), []
    if not total:
        return ""
    for at, (name, part) in enumerate(seconds.items()):
        top = 20 + 52 * at
        marks += [
            f'<text class="name" x="0" y="{top}">{escape(name)}</text>',
            f'<text class="y" x="{_WIDTH}" y="{top - 4}">{part:,.1f} s, {part / total:.0%}</text>',
            f'<rect class="track" y="{top + 7}" width="{_WIDTH}" height="14" rx="3"/>',
            f'<rect class="c0" y="{top + 7}" width="{_WIDTH * part / total:.1f}" height="14" rx="3"/>',
        ]
    return _svg(_HEIGHT, "seconds by phase", marks)


def _svg(height: int, label: str, marks: Sequence[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(label)}">{"".join(marks)}</svg>'


def _legend(names: Sequence[str]) -> str:
    keys = (f'<span><i class="c{at % _COLOURS}"></i>{escape(name)}</span>' for at, name in enumerate(names))
    return f'<div class="legend">{"".join(keys)}</div>'


def _short(value: float) -> str:
    size, suffix = next((unit for unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if abs(value) >= unit[0]), (1, ""))
    return f"{round(value / size, 12) + 0:.5g}{suffix}"
