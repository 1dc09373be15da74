"""Charts as inline SVG. X positions are percentages, so text keeps its size at any width."""

import math
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from fabwatch.report.markup import Content, Html, tag
from fabwatch.util.units import DAY, HOUR, MINUTE

HEIGHT = 150

_MAX_TICKS = 7
_TICKS = (
    *(x * MINUTE for x in (1, 2, 5, 10, 15, 30)),
    *(x * HOUR for x in (1, 2, 3, 6, 12)),
    *(x * DAY for x in (1, 2, 7, 14)),
)


class Plot(NamedTuple):
    """A chart with time on the x axis, and `levels[0]` to `levels[-1]` on the y axis."""

    start: float
    end: float
    levels: Sequence[float]

    def x(self, time: float) -> float:
        return round(100 * min(max((time - self.start) / (self.end - self.start), 0), 1), 2)

    def y(self, value: float) -> float:
        low, high = self.levels[0], self.levels[-1]
        return round(HEIGHT * (high - value) / (high - low), 1)

    def box(self, style: str, start: float, end: float, value: float, **more: object) -> Html:
        left, top = self.x(start), self.y(value)
        across = {"x": f"{left}%", "width": f"{max(self.x(end) - left, 0.15):.2f}%"}
        return tag(f"rect.{style}", **across, y=top, height=round(HEIGHT - top, 1), **more)

    def level(self, style: str, value: float) -> Html:
        return tag(f"line.{style}", x1=0, x2="100%", y1=self.y(value), y2=self.y(value))

    def vertical(self, style: str, time: float, low: float, high: float) -> Html:
        across = f"{self.x(time)}%"
        return tag(f"line.{style}", x1=across, x2=across, y1=self.y(low), y2=self.y(high))

    def curve(self, style: str, times: Sequence[float], values: Sequence[float | None]) -> Html:
        """Draw a line, with gaps where a value is unknown."""
        moves = [
            ("M{} {}h0" if before is None else "L{} {}").format(self.x(time), self.y(value))
            for time, before, value in zip(times, [None, *values], values, strict=False)
            if value is not None
        ]
        path = tag(f"path.{style}", d="".join(moves))
        return tag("svg", path, viewBox=f"0 0 100 {HEIGHT}", preserveAspectRatio="none")

    def figure(
        self, title: str, label: Callable[[float], str], keys: Content, *marks: Content
    ) -> Html:
        grid = [
            (self.level("grid", x), tag("text", label(x), x=-6, y=self.y(x) + 4, text_anchor="end"))
            for x in self.levels
        ]
        svg = tag("svg", grid, self._times(), marks, height=HEIGHT, role="img", aria_label=title)
        return tag(
            "figure", tag("figcaption", title), tag("div.plot", svg), tag("div.legend", keys)
        )

    def _times(self) -> Iterator[Html]:
        min_step = (self.end - self.start) / _MAX_TICKS
        step = next((x for x in _TICKS if x >= min_step), math.ceil(min_step / DAY) * DAY)
        for place, tick in enumerate(range(math.ceil(self.start / step), int(self.end / step) + 1)):
            time, across = datetime.fromtimestamp(tick * step, UTC), self.x(tick * step)
            text = f"{time:%H:%M}" if tick * step % DAY else f"{time.day} {time:%b}"
            yield tag("line", x1=f"{across}%", x2=f"{across}%", y1=HEIGHT, y2=HEIGHT + 4)
            where = {"x": f"{across}%", "y": HEIGHT + 18}
            anchor = "end" if across > 96 else "middle"
            yield tag("text" + ".minor" * (place % 2), text, **where, text_anchor=anchor)


def round_levels(low: float, high: float, finest: float) -> list[float]:
    """Choose a few round grid values that span `low` to `high`."""
    min_step = max((high - low) / 4, finest)
    power = 10.0 ** math.floor(math.log10(min_step))
    step = next(x * power for x in (1, 2, 5, 10) if x * power >= min_step)
    first = math.floor(low / step)
    return [x * step for x in range(first, max(math.ceil(high / step), first + 1) + 1)]


def level_text(value: float) -> str:
    scale, suffix = next(
        (x for x in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= x[0]), (1, "")
    )
    return f"{value / scale:g}{suffix}"


def key(shape: str, text: str) -> Html:
    """Draw a legend's entry. `shape` is a rect, a circle or a line, with its classes."""
    sizes: dict[str, dict[str, object]] = {
        "rect": {"x": 8, "width": 14, "height": 10},
        "circle": {"cx": 16, "cy": 5, "r": 4.5},
        "line": {"x2": 22, "y1": 5, "y2": 5, "stroke_width": 1.3},
    }
    return tag("span", tag("svg", tag(shape, **sizes[shape.partition(".")[0]]), height=10), text)


def bar(style: str, left: float, right: float) -> Html:
    """Draw a bar in a table's cell, between two fractions of its width."""
    left, right = (100 * min(max(each, 0), 1) for each in (left, right))
    across = {"x": f"{min(left, 99):.2f}%", "width": f"{max(right - left, 1):.2f}%"}
    track = tag("rect.unseen.faded", width="100%", height=12)
    return tag("svg.bar", track, tag(f"rect.{style}", **across, height=12), height=12)
