"""One link's evidence, for a warranty claim, as one HTML file."""

import re
from collections.abc import Iterator, Sequence

from fabwatch.model.api import LinkDetailJson, LinkEndJson
from fabwatch.model.catalogue import CHARTED
from fabwatch.model.incident import IncidentJson
from fabwatch.model.kinds import Kind
from fabwatch.report import link
from fabwatch.report.charts import Plot, key, level_text, round_levels
from fabwatch.report.markup import (
    Content,
    Html,
    document,
    incident_card,
    notes,
    section,
    table,
    tag,
)
from fabwatch.report.text import UNKNOWN, left_out, link_name, minute, span_text
from fabwatch.util.units import iso_time

_STYLES = ("first", "second")  # Of the two ends.
_MAX_BOUNCES = 100
_METHOD = (
    "Each point is the worst value, or the mean rate, since the point before. A gap is time with"
    " no reading, or a BER of zero. A baseline is the port's own normal. Limits on light and heat"
    " are the module's own, and those on BER are fabwatch's rules for the link's technology."
)
_MODULES_NOTE = "These are the modules in place now."
_HARDWARE_CHANGES = "module_replaced", "adapter_replaced", "firmware_changed"
_HARDWARE_KINDS = [kind for kind in Kind if kind.traits.physical or kind.traits.fails_host]
_KILLED_JOBS = re.compile(r", and (?!is down now).* ended with it", re.DOTALL)

_Window = tuple[float, float]


def link_page(answer: LinkDetailJson, hours: float) -> str:
    ends, window, bounces = answer["ends"], link.window(answer, hours), answer["bounces"]
    counted = dict(_counter_charts(ends, window))
    causes = (x["evidence"].get("counter") for y in answer["incidents"] for x in y["findings"])
    first = [counted.pop(name) for name in causes if name in counted]
    charts = [*first, *_gauge_charts(ends, window), *counted.values()]
    downs = [(minute(x["time"]), link.bounce_text(x)) for x in reversed(bounces)]
    return document(
        f"Link evidence: {link_name(ends)}",
        f"{span_text(*map(iso_time, window))}, as recorded by fabwatch",
        tag("p.lead", f"{link.state_text(answer)}. {link.bounces_text(answer, hours)}"),
        section("Hardware", _hardware(ends), notes([_MODULES_NOTE, *_replacements(answer)])),
        tag("div.beside.measures", (section(link_name([end]), _measures(end)) for end in ends)),
        section(
            "History, in UTC",
            [tag("div.beside", charts), notes([_METHOD])] if charts else tag("p", link.NO_HISTORY),
        ),
        section("Limits", table(*link.limits(answer)), notes([link.OTHER_LIMITS])),
        section(
            "Incidents, latest first",
            [_without_jobs(x) for x in answer["incidents"] if x["kind"] in _HARDWARE_KINDS]
            or tag("p", "This link has had no hardware fault."),
        ),
        section(
            "Link downs, latest first",
            table(("Seen at", "What"), downs[:_MAX_BOUNCES]),
            notes(left_out(len(downs), _MAX_BOUNCES)),
        )
        if downs
        else None,
    )


def _without_jobs(incident: IncidentJson) -> Html:
    """Show an incident to a vendor. Its cost, its action and its symptoms can name jobs."""
    shown = incident.copy()
    shown["summary"] = _KILLED_JOBS.sub(", and a job ended with it", incident["summary"])
    shown["findings"] = [x for x in incident["findings"] if x["kind"] in _HARDWARE_KINDS]
    return incident_card(shown, {"Action": ""})


def _replacements(answer: LinkDetailJson) -> Iterator[str]:
    """Name the earlier hardware, since a claim is often written after the swap."""
    for change in answer.get("changes") or ():
        if change["type"] in _HARDWARE_CHANGES:
            yield f"{minute(change['time'])}: {change['text']}"


def _hardware(ends: Sequence[LinkEndJson]) -> Html:
    known = [link.hardware(end) for end in ends]
    rows = [
        [name, *(each[name] or UNKNOWN for each in known)]
        for name in known[0]
        if name == "Serial" or any(each[name] for each in known)
    ]
    return table(["", *(link_name([end]) for end in ends)], rows)


def _measures(end: LinkEndJson) -> Content:
    rows: list[list[Content]] = []
    for each in link.readings(end):
        now, *others = map(each.measure.text, (each.now, each.worst, each.baseline, each.limit))
        marked = tag("b.critical", f"! {now}") if each.is_past_limit else now
        rows.append([each.measure.title, marked, *others])
    rows += ([x.title, x.text, "", "", ""] for x in link.counters(end) if any(x.counts))
    listed = table(("", "Now", "Worst", "Baseline", "Limit"), rows, (1, 2, 3, 4))
    return listed if rows else tag("p", link.NO_MEASURES), notes(link.counter_notes(end))


def _gauge_charts(ends: Sequence[LinkEndJson], window: _Window) -> Iterator[Html]:
    for measure in link.MEASURES:
        drawn = [
            (style, end, each)
            for style, end in zip(_STYLES, ends, strict=False)
            for each in link.readings(end)
            if each.measure is measure and any(measure.height(x) is not None for x in each.past)
        ]
        if drawn:
            yield _gauge_chart(measure, drawn, window)


def _gauge_chart(
    measure: link.Measure,
    drawn: Sequence[tuple[str, LinkEndJson, link.Reading]],
    window: _Window,
) -> Html:
    values = (x for _, _, each in drawn for x in (*each.past, each.baseline, each.limit))
    heights = [x for x in map(measure.height, values) if x is not None]
    plot = Plot(*window, round_levels(*measure.bounds(heights), finest=1))
    marks, keys, lines = [], [], {}
    for style, end, each in drawn:
        marks.append(plot.curve(style, end["history"]["time"], [*map(measure.height, each.past)]))
        keys.append(key(f"line.{style}", link_name([end])))
        if (height := measure.height(each.baseline)) is not None:
            marks.append(plot.level(f"{style}.baseline", height))
            lines["Baseline"] = key("line.info.baseline", "Baseline")
        if (height := measure.height(each.limit)) is not None:
            marks.append(plot.level("limit", height))
            lines["Limit"] = key("line.limit", "Limit")
    label = "1e{:.0f}".format if measure.logarithmic else level_text
    return plot.figure(measure.title, label, [keys, lines.values()], marks)


def _counter_charts(ends: Sequence[LinkEndJson], window: _Window) -> Iterator[tuple[str, Html]]:
    """Chart rates as they are, and counts as running totals, since points are unevenly spaced."""
    counted = [{each.name: each for each in link.counters(end)} for end in ends]
    for name in CHARTED:
        drawn = [
            (style, end, each.rates if each.is_rate else _running(each.counts))
            for style, end, own in zip(_STYLES, ends, counted, strict=False)
            if (each := own.get(name))
        ]
        first = next((own[name] for own in counted if name in own), None)
        if first and (top := max((x for *_, values in drawn for x in values if x), default=0)):
            top, finest = (top, top / 10) if first.is_rate else (round(top), 1)
            plot = Plot(*window, round_levels(0, top, finest))
            marks = [plot.curve(style, end["history"]["time"], x) for style, end, x in drawn]
            keys = [key(f"line.{style}", link_name([end])) for style, end, _ in drawn]
            title = first.title if first.is_rate else f"{first.title}, running total"
            yield name, plot.figure(title, level_text, keys, marks)


def _running(counted: Sequence[float | None]) -> list[float | None]:
    total = 0.0
    return [None if each is None else (total := total + each) for each in counted]
