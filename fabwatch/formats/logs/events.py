"""Joins the several lines of one event, such as a trap or a firmware dump, and keeps the order."""

from collections import deque
from dataclasses import dataclass, replace

from fabwatch.formats.logs.shapes import Shape
from fabwatch.model.log_line import Endpoint, LineType, LogLine

_MAX_APART = 5.0  # Seconds. An event's lines are written together, though syslog may delay some.
_MAX_HELD = 4096  # Every rank of a job may print its first line before any prints its second.
_STATES = (LineType.LINK_UP, LineType.LINK_DOWN)


@dataclass(slots=True)
class _Event:
    line: LogLine
    is_wanted: bool
    is_open: bool
    shapes: list[Shape]


class Joiner:
    def __init__(self) -> None:
        self._held: deque[_Event] = deque()
        # An event stays here after a flush, so that its late lines make no second one.
        self._latest: dict[object, _Event] = {}

    def add(self, line: LogLine, shape: Shape, key: object) -> None:
        """Take a line. Those of one event have the same `key`."""
        earlier = self._latest.get(key) if shape.part else None
        if earlier and shape.part != "first" and _continues(earlier, line, shape):
            earlier.shapes.append(shape)
            earlier.line = _joined(earlier.line, line)
            if shape.part == "last":
                self._latest.pop(key).is_open = False
            return
        if shape.type is None and shape.part != "first":
            return
        if earlier:
            self._latest.pop(key).is_open = False
        event = _Event(line, shape.type is not None, shape.part in ("first", "next"), [shape])
        self._held.append(event)
        if event.is_open:
            self._latest[key] = event
            if len(self._latest) > _MAX_HELD:
                self._latest.pop(next(iter(self._latest))).is_open = False

    def take(self, everything: bool = False) -> list[LogLine]:
        """Return the events up to the first that may still get a line."""
        held, lines = self._held, []
        while held and (everything or not held[0].is_open or len(held) > _MAX_HELD):
            if (event := held.popleft()).is_wanted:
                lines.append(event.line)
        return lines


def _continues(event: _Event, then: LogLine, shape: Shape) -> bool:
    first = event.line
    times = ((first.time, then.time), (first.uptime, then.uptime))
    same = ((first.code, then.code), (first.at.lid, then.at.lid))
    return (
        shape not in event.shapes
        and all(a is None or b is None or abs(a - b) <= _MAX_APART for a, b in times)
        and all(a is None or b is None or a == b for a, b in same)
        and (shape.type not in _STATES or first.type is shape.type or not event.is_wanted)
    )


def _joined(first: LogLine, then: LogLine) -> LogLine:
    return replace(
        first,
        at=Endpoint._make(a or b for a, b in zip(first.at, then.at, strict=True)),
        peer=first.peer or then.peer,
        reason=then.reason or first.reason,
        code=then.code if first.code is None else first.code,
    )
