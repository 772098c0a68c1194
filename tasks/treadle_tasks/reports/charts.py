"""The geometry of the report's charts, which the template draws as SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Point = tuple[float, float]

WIDTH, HEIGHT = 460, 300
LEFT, RIGHT, TOP, BOTTOM = 66, 444, 12, 256


@dataclass(frozen=True)
class Axis:
    """A range with round ticks, and where it lies on the drawing."""

    label: str
    ticks: list[float]
    start: float
    end: float

    def place(self, value: float) -> float:
        """The coordinate of a value."""
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class Chart:
    """Named series of points, as lines or as dots, with an optional line for the ideal."""

    title: str
    x: Axis
    y: Axis
    series: Mapping[str, Sequence[Point]]
    dots: bool
    ideal: tuple[Point, Point] | None


def chart(
    title: str,
    labels: tuple[str, str],
    series: Mapping[str, Sequence[Point]],
    *,
    dots: bool = False,
    ideal: Literal["equal", "zero"] | None = None,
) -> Chart:
    """Lay out a chart around its points."""
    xs, ys = map(list, zip(*(point for points in series.values() for point in points), strict=True))
    if ideal == "equal":
        xs = ys = xs + ys
    x = Axis(labels[0], _ticks(xs), LEFT, RIGHT)
    y = Axis(labels[1], _ticks([*ys, 0] if ideal == "zero" else ys), BOTTOM, TOP)
    low, high = x.ticks[0], x.ticks[-1]
    lines = {"equal": ((low, low), (high, high)), "zero": ((low, 0.0), (high, 0.0))}
    return Chart(title, x, y, series, dots, lines[ideal] if ideal else None)


def _ticks(values: Sequence[float]) -> list[float]:
    low, high = min(values), max(values)
    if math.isclose(low, high, abs_tol=1e-300):
        low, high = low - (abs(low) / 2 or 1), high + (abs(high) / 2 or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= (high - low) / 6)
    if all(isinstance(value, int) for value in values):
        step = max(step, 1)
    return [at * step for at in range(math.floor(low / step), math.ceil(high / step) + 1)]
