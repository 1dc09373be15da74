"""One link as lines for a terminal."""

from collections.abc import Callable, Iterator, Sequence

from fabwatch.model.api import LinkDetailJson, LinkEndJson
from fabwatch.report import link, words
from fabwatch.report.text import Line, heading, incident_lines, indented, table_lines
from fabwatch.report.words import link_name
from fabwatch.util.units import duration_text

_LEVELS = "▁▂▃▄▅▆▇█"
_CELLS = 20
_MAX_INCIDENTS = _MAX_BOUNCES = 5


def link_lines(answer: LinkDetailJson, hours: float) -> Iterator[Line]:
    yield Line(link_name(answer["ends"]), "bold")
    yield Line(link.state_text(answer), "bold red" if answer["link"]["up"] == 0 else "")
    for end in answer["ends"]:
        yield from heading(link_name([end]))
        known = [f"{name} {value}" for name, value in link.hardware(end).items() if value]
        yield from indented([", ".join(known)])
        table = _measures(end, link.window(answer, hours))
        yield from table_lines(table) if table.rows else indented([link.NO_MEASURES])
        yield from indented(link.none_text(end))
    incidents, bounces = answer["incidents"], answer["bounces"]
    for incident in incidents[:_MAX_INCIDENTS]:
        yield from incident_lines(incident)
    yield from map(Line, words.left_out(len(incidents), _MAX_INCIDENTS))
    if not incidents:
        yield from heading("It has had no incident.")
    yield from heading(link.bounces_text(bounces, hours))
    for bounce in bounces[: -_MAX_BOUNCES - 1 : -1]:
        yield Line(link.bounce_text(bounce), lead=f"  {words.minute(bounce['time'])}  ")
    yield from indented(words.left_out(len(bounces), _MAX_BOUNCES))


def _measures(end: LinkEndJson, window: tuple[float, float]) -> words.Table:
    times, rows = end["history"]["time"], []
    for each in link.readings(end):
        measure = each.measure
        worst = min if measure.lower_is_worse else max
        cells = _cells(times, [measure.height(x) for x in each.past], window, worst)
        known = [x for x in cells if x is not None]
        spark = _spark(cells, *measure.bounds(known)) if known else ""
        now = "! " * each.is_past_limit + measure.text(each.now)
        rows.append([measure.title, now, *map(measure.text, (each.baseline, each.limit)), spark])
    for title, counted in link.counts(end).items():
        if any(counted):
            cells = _cells(times, counted, window, sum)
            spark = _spark(cells, 0, max(filter(None, cells)))
            rows.append([title, link.total_text(counted), "", "", spark])
    last = f"Last {duration_text(window[1] - window[0])}" if times else ""
    return words.Table(("", "Now", "Baseline", "Limit", last), rows, (1, 2, 3))


def _cells(
    times: Sequence[float],
    values: Sequence[float | None],
    window: tuple[float, float],
    combine: Callable[[list[float]], float],
) -> list[float | None]:
    """Bin values into cells. A point covers the time since the last, so it may fill several."""
    start, end = window
    places = [min(int((time - start) / (end - start) * _CELLS), _CELLS - 1) for time in times]
    cells: list[list[float]] = [[] for _ in range(_CELLS)]
    for first, last, value in zip([*places[:1], *places], places, values, strict=False):
        if value is not None:
            for cell in cells[min(first + 1, last) : last + 1]:
                cell.append(value)
    return [combine(cell) if cell else None for cell in cells]


def _spark(cells: Sequence[float | None], low: float, high: float) -> str:
    top = len(_LEVELS) - 1
    levels = (None if x is None else round((x - low) / (high - low) * top) for x in cells)
    return "".join(" " if level is None else _LEVELS[level] for level in levels)
