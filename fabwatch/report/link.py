"""One link as text: lines for a terminal, and the measurements and wording that HTML shares."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fabwatch.model.api import LinkDetailJson, LinkEndJson
from fabwatch.model.catalogue import CHARTED
from fabwatch.model.run import BounceJson
from fabwatch.model.wording import action_rows
from fabwatch.report.changes import link_change_lines
from fabwatch.report.text import (
    Line,
    Table,
    action_lines,
    breaker_lines,
    heading,
    incident_lines,
    indented,
    left_out,
    link_name,
    minute,
    seconds,
    table_lines,
)
from fabwatch.util.units import HOUR, duration_text, plural

NO_MEASURES = "No source gives its BER or light."
NO_HISTORY = "No history is kept for this time."

OTHER_LIMITS = "Its other limits are the defaults."
_MAIN_LIMITS = "link_down.after", "ber_drift.rise_decades", "optics.fade_db"
_LEVELS = "▁▂▃▄▅▆▇█"
_CELLS = 20
_MAX_INCIDENTS = _MAX_BOUNCES = 5


class Measure(NamedTuple):
    value: str
    title: str
    form: str
    min_span: float  # A chart's least range, so that noise looks flat. In decades if logarithmic.
    limit: str | None = None  # The value that holds the module's own limit.
    logarithmic: bool = False
    lower_is_worse: bool = False

    def text(self, value: float | None) -> str:
        return "-" if value is None else self.form.format(value) if value else "0"

    def height(self, value: float | None) -> float | None:
        if value is None or not self.logarithmic:
            return value
        return math.log10(value) if value > 0 else None

    def bounds(self, heights: Sequence[float]) -> tuple[float, float]:
        spare = max(self.min_span - (max(heights) - min(heights)), 0)
        return min(heights) - spare / 2, max(heights) + spare / 2


MEASURES = (
    Measure("raw_ber", "Raw BER", "{:.1e}", 2, logarithmic=True),
    Measure("effective_ber", "Effective BER", "{:.1e}", 2, logarithmic=True),
    Measure("rx_power_dbm", "Rx light, dBm", "{:z.1f}", 4, "rx_power_min_dbm", lower_is_worse=True),
    Measure("tx_power_dbm", "Tx light, dBm", "{:z.1f}", 4, "tx_power_min_dbm", lower_is_worse=True),
    Measure("temperature_celsius", "Module, °C", "{:z.0f}", 20, "temperature_max_celsius"),
)


class Reading(NamedTuple):
    measure: Measure
    now: float | None
    baseline: float | None
    limit: float | None
    past: Sequence[float | None]

    @property
    def worst(self) -> float | None:
        known = (each for each in (*self.past, self.now) if each is not None)
        return (min if self.measure.lower_is_worse else max)(known, default=None)

    @property
    def is_past_limit(self) -> bool:
        if self.now is None or self.limit is None:
            return False
        return self.now < self.limit if self.measure.lower_is_worse else self.now > self.limit


def readings(end: LinkEndJson) -> Iterator[Reading]:
    for measure in MEASURES:
        name, values = measure.value, end["values"]
        limit = values.get(measure.limit) if measure.limit else end["limits"].get(name)
        past = end["history"]["values"].get(name, [])
        if past or name in values:
            yield Reading(measure, values.get(name), end["baseline"].get(name), limit, past)


class Counted(NamedTuple):
    """One counter of one end, at each point of the history."""

    name: str
    rates: Sequence[float | None]  # In the counter's unit.
    counts: Sequence[float | None]
    seconds: float  # For which it is known.

    @property
    def title(self) -> str:
        shown = CHARTED[self.name]
        return f"{shown.title}, {shown.unit}" if shown.unit else shown.title

    @property
    def is_rate(self) -> bool:
        return bool(CHARTED[self.name].unit)

    @property
    def text(self) -> str:
        total = sum(filter(None, self.counts))
        if self.is_rate:
            return f"{_amount(total / self.seconds * CHARTED[self.name].scale)} mean"
        return f"{_amount(round(total))} in all"


def _amount(value: float) -> str:
    return f"{value:.2g}" if value < 10 else f"{value:,.0f}"


def counters(end: LinkEndJson) -> Iterator[Counted]:
    times, values = end["history"]["time"], end["history"]["values"]
    lengths = [after - before for before, after in zip(times[:1] + times, times, strict=False)]
    for name, shown in CHARTED.items():
        if name in values:
            points = list(zip(values[name], lengths, strict=True))
            yield Counted(
                name,
                [rate and rate * shown.scale for rate, _ in points],
                [rate and rate * length for rate, length in points],
                sum(length for rate, length in points if rate is not None),
            )


def counter_notes(end: LinkEndJson) -> list[str]:
    """Say which counters stayed at zero, and which are unknown."""
    known = {each.name: any(each.counts) for each in counters(end)}
    totals = end["counters"]
    absent = [name for name in CHARTED if name in totals and name not in known]
    lists = {
        "These counters stayed at zero": [name for name, moved in known.items() if not moved],
        "These have no history in this time": [x for x in absent if totals[x] is not None],
        "Unknown, since no source gives them": [x for x in absent if totals[x] is None],
    }
    return [f"{text}: {', '.join(map(_in_sentence, x))}." for text, x in lists.items() if x]


def _in_sentence(counter: str) -> str:
    title = CHARTED[counter].title
    return title if title[1].isupper() else title[0].lower() + title[1:]


def state_text(answer: LinkDetailJson) -> str:
    link = answer["link"]
    state = "State unknown" if link["up"] is None else "Up" if link["up"] else "DOWN"
    if any(end["values"].get("enabled") == 0 for end in answer["ends"]):
        state = "Shut down"
    if link["up"] and link["active"] == 0:
        state = "NOT ACTIVE, so carrying no data, though trained"
    if link["up"] != 0:
        state += f" at {link['speed_gbps']:g} Gb/s" if link["speed_gbps"] else ""
        state += f" on {plural(round(link['lanes']), 'lane')}" if link["lanes"] else ""
    cable = link.get("cable") and f"cable {link['cable']}"
    lone = "its far end is unknown" if len(answer["ends"]) == 1 else None
    ignored = "ignored, so it raises nothing" if link["ignored"] else None
    traits = state, cable, link.get("medium"), link.get("tier"), lone, ignored
    return ", ".join(filter(None, traits))


def limits(answer: LinkDetailJson) -> Table:
    """List the main limits, and every other one that is not the default."""
    sources = {"default": "default", "config": "the config's rules", "override": "override {}"}
    rows = [
        (x["key"], sources[x["source"]].format(x["override"]), x["value"])
        for x in answer["rules"]
        if x["source"] != "default" or x["key"] in _MAIN_LIMITS
    ]
    return Table(("Key", "From", "Value"), rows)


def hardware(end: LinkEndJson) -> dict[str, str | None]:
    module = end.get("module", {})
    return {
        "Rack": end.get("rack"),
        "Panel": end.get("label") or end["port"],
        "GUID": end.get("guid"),
        "LID": str(end["lid"] or ""),
        "Vendor": module.get("vendor"),
        "Part": module.get("part"),
        "Serial": module.get("serial"),
        "Length": f"{module['length_m']:g} m" if "length_m" in module else None,
        "Made": module.get("made"),
        "Module firmware": module.get("firmware"),
        "Device firmware": end.get("firmware"),
        "Last down": end.get("down_reason"),
    }


def bounce_text(bounce: BounceJson) -> str:
    why = ", in a restart, shutdown or maintenance" if bounce["explained"] else ""
    return plural(bounce["times"], "down") + why


def bounces_text(answer: LinkDetailJson, hours: float) -> str:
    bounces, earlier = answer["bounces"], answer["earlier_downs"]
    downs = sum(each["times"] for each in bounces)
    explained = sum(each["times"] for each in bounces if each["explained"])
    why = f", {explained:,} of them in a restart, shutdown or maintenance" if explained else ""
    if earlier:
        why = f"; only the latest {downs:,} are listed{why}"
    often = (
        f"It went down {plural(downs + earlier, 'time')}" if downs else "It was not seen to go down"
    )
    return f"{often} in the last {hours:g} h{why}."


def window(answer: LinkDetailJson, hours: float) -> tuple[float, float]:
    """Return the time that charts cover: the part of the requested time that has history."""
    now = seconds(answer["time"])
    firsts = [end["history"]["time"][0] for end in answer["ends"] if end["history"]["time"]]
    return min(min(firsts, default=now - hours * HOUR), now - 1), now


def link_lines(answer: LinkDetailJson, hours: float) -> Iterator[Line]:
    yield Line(link_name(answer["ends"]), "bold")
    yield Line(state_text(answer), "bold red" if answer["link"]["up"] == 0 else "")
    actions, shown = answer["actions"], answer["incidents"][:_MAX_INCIDENTS]
    numbers = {incident["id"] for incident in shown}
    yield from action_lines(action_rows(None, [x for x in actions if x["incident"] not in numbers]))
    yield from breaker_lines(answer["breaker"])
    for end in answer["ends"]:
        yield from heading(link_name([end]))
        known = [f"{name} {value}" for name, value in hardware(end).items() if value]
        yield from indented([", ".join(known)])
        table = _measures(end, window(answer, hours))
        yield from table_lines(table) if table.rows else indented([NO_MEASURES])
        yield from indented(counter_notes(end))
    yield from heading("Limits")
    yield from table_lines(limits(answer))
    yield from indented([OTHER_LIMITS])
    incidents, bounces = answer["incidents"], answer["bounces"]
    for incident in shown:
        yield from incident_lines(incident, actions=actions)
    yield from map(Line, left_out(len(incidents), _MAX_INCIDENTS, "`fabwatch incidents --link`"))
    if not incidents:
        yield from heading("It has had no incident.")
    yield from link_change_lines(answer)
    yield from heading(bounces_text(answer, hours))
    for bounce in bounces[: -_MAX_BOUNCES - 1 : -1]:
        yield Line(bounce_text(bounce), lead=f"  {minute(bounce['time'])}  ")
    yield from indented(left_out(len(bounces), _MAX_BOUNCES))


def _measures(end: LinkEndJson, window: tuple[float, float]) -> Table:
    times, rows = end["history"]["time"], []
    for each in readings(end):
        measure = each.measure
        worst = min if measure.lower_is_worse else max
        cells = _cells(times, [measure.height(x) for x in each.past], window, worst)
        known = [x for x in cells if x is not None]
        spark = _spark(cells, *measure.bounds(known)) if known else ""
        now = "! " * each.is_past_limit + measure.text(each.now)
        rows.append([measure.title, now, *map(measure.text, (each.baseline, each.limit)), spark])
    for counted in counters(end):
        if any(counted.counts):
            values, combine = (counted.rates, max) if counted.is_rate else (counted.counts, sum)
            cells = _cells(times, values, window, combine)
            spark = _spark(cells, 0, max(filter(None, cells)))
            rows.append([counted.title, counted.text, "", "", spark])
    last = f"Last {duration_text(window[1] - window[0])}" if times else ""
    return Table(("", "Now", "Baseline", "Limit", last), rows, (1, 2, 3))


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
