"""A period's report as one HTML file."""

from collections.abc import Iterator

from fabwatch.model.incident import IncidentJson
from fabwatch.model.period import HoursJson, PeriodJson, PlaceJson, ReportJson, WorkItemJson
from fabwatch.report import period_text
from fabwatch.report.charts import Plot, bar, key, level_text, round_levels
from fabwatch.report.markup import (
    Content,
    Html,
    cost_rows,
    document,
    incident_card,
    notes,
    section,
    severity,
    table,
    tag,
)
from fabwatch.report.period_text import WELL_SEEN, modelled
from fabwatch.report.text import amount, left_out, percent, seconds, span_text
from fabwatch.util.units import duration_text

_MAX_OFFENDERS = 100
_MAX_IN_TIMELINE = 20


def period_page(report: ReportJson, first: Content = None) -> str:
    period, incidents = report["period"], report["incidents"]
    offenders = period_text.offenders(report, _MAX_OFFENDERS)
    actions = [tag("p", sentence) for sentence in period_text.actions(report)]
    return document(
        f"Fabric report: {report['fabric']}",
        span_text(period["start"], period["end"]),
        first,
        _cards(report),
        tag("p.lead", period_text.comparison(report)),
        _chart(report),
        section("Work list, costliest first", _work(report)),
        tag(
            "div.beside",
            section("Losses", table(*period_text.losses(report)), notes(period_text.notes(report))),
            section("Time to repair", table(*period_text.repair_times(report))),
        ),
        _causes(period),
        section("Actions", actions) if actions else None,
        section(
            "Repeat offenders",
            table(*offenders) if offenders.rows else _none(report, period_text.NO_OFFENDER),
            notes(left_out(len(report["offenders"]), _MAX_OFFENDERS)),
        ),
        section(
            "Incidents, costliest first",
            _timeline(report) if incidents else _none(report, period_text.NO_INCIDENT),
            (incident_card(x, cost_rows(x, bool(report["previous"]))) for x in incidents),
            notes(_unlisted(report)),
        ),
    )


def _none(report: ReportJson, all_clear: str) -> Html:
    return tag("p", period_text.if_seen(report, all_clear))


def _unlisted(report: ReportJson) -> list[str]:
    more = sum(report["period"]["incidents"].values()) - len(report["incidents"])
    return [f"And {more:,} more, which cost no more than these."] * bool(more)


def _cards(report: ReportJson) -> Html:
    period = report["period"]
    hours = modelled(period)
    low, expected, high = (amount(hours[x] if hours else None) for x in ("low", "expected", "high"))
    cards = (
        ("Lost, modelled", expected, "GPU-hours" + f", {low} to {high}" * (low != high)),
        ("Lost, observed", amount(period["observed"]), "GPU-hours, as measured in jobs"),
        ("Planned", amount(period["planned"]), "GPU-hours of maintenance"),
        ("Seen", percent(period["seen"]), "of the links and the time"),
    )
    return tag("div.cards", (tag("div", x, tag("strong", y), tag("small", z)) for x, y, z in cards))


def _chart(report: ReportJson) -> Content:
    period, previous = report["period"], report["previous"]
    series = [x for each in (previous, period) if each for x in each["series"]]
    series = [x for x in series if x["start"] != x["end"]]
    if not (known := [each for each in series if each["modelled"]]):
        return None
    highs = [x["modelled"]["high"] for x in known if x["modelled"]]
    top = max(*highs, *(x[name] or 0 for x in known for name in ("observed", "planned")))
    plot = Plot(
        seconds(series[0]["start"]), seconds(period["end"]), round_levels(0, top or 1, 0.01)
    )
    width = max(seconds(each["end"]) - seconds(each["start"]) for each in series)
    has_planned, began = any(each["planned"] for each in known), seconds(period["start"])
    keys = [key("rect.first", "Modelled"), key("line.edge", "Its range")]
    keys += [key("circle.second", "Observed")] * any(x["observed"] is not None for x in known)
    keys += [key("rect.third", "Planned")] * has_planned
    keys += [key("rect.unseen", "Unseen")] * any(x["seen"] < WELL_SEEN for x in series)
    divide = began > plot.start and [
        plot.vertical("edge.baseline", began, 0, plot.levels[-1]),
        tag("text", "period before", x=f"{plot.x(began)}%", y=-4, dx=-6, text_anchor="end"),
    ]
    marks = (_bars(plot, each, has_planned) for each in series)
    title = f"GPU-hours in each {duration_text(width)}, UTC"
    return plot.figure(title, level_text, keys, marks, divide or None)


def _bars(plot: Plot, figures: HoursJson, has_planned: bool) -> Iterator[Html]:
    start, end = seconds(figures["start"]), seconds(figures["end"])
    if figures["seen"] < WELL_SEEN:
        yield plot.box("unseen", start, end, plot.levels[-1], opacity=f"{1 - figures['seen']:.2f}")
    if not (hours := figures["modelled"]):
        return
    left, right = start + 0.1 * (end - start), end - 0.1 * (end - start)
    split = left + (right - left) * (0.6 if has_planned else 1)
    middle = (left + split) / 2
    yield plot.box("first", left, split, hours["expected"])
    yield plot.vertical("edge", middle, hours["low"], hours["high"])
    if figures["planned"]:
        yield plot.box("third", split, right, figures["planned"])
    if figures["observed"] is not None:
        yield tag("circle.second", cx=f"{plot.x(middle)}%", cy=plot.y(figures["observed"]), r=4)


def _work(report: ReportJson) -> Content:
    def end(place: PlaceJson) -> list[Content]:
        module = " ".join(filter(None, (place["vendor"], place["part"])))
        *where, serial = (tag("b", place[x] or "-") for x in ("rack", "node", "panel", "serial"))
        return [*where, [serial, tag("small", module)]]

    def action(item: WorkItemJson) -> Content:
        far = item["far_end"]
        known = [f"{x} {far[x]}" for x in ("rack", "panel", "serial") if far and far[x]]
        cable = f"Cable {item['cable']}. " if item["cable"] else ""
        other = f"Far end: {', '.join([far['node'] or '', *known])}." if far else ""
        return item["action"], tag("small", cable, other)

    rows = [
        (
            [severity(x), tag("small", x["kind"]), tag("small", f"#{x['incident']}, {x['state']}")],
            amount(x["gpu_hours_lost"]),
            *end(x["at"]),
            action(x),
        )
        for x in report["work"]
    ]
    header = "Fault", "GPU-hours", "Rack", "Node", "Panel", "Serial", "Action"
    return tag("div.work", table(header, rows, [1])) if rows else _none(report, period_text.NO_WORK)


def _causes(period: PeriodJson) -> Content:
    causes = sorted(period["modelled_by_cause"].items(), key=lambda each: -each[1])
    rows = [(x.capitalize(), amount(y), bar("first", 0, y / causes[0][1])) for x, y in causes]
    listed = tag("div.bars", table(("Lost to", "GPU-hours", ""), rows, [1]))
    return section("Where the modelled loss went", listed) if rows else None


def _timeline(report: ReportJson) -> Content:
    period, listed = report["period"], report["incidents"][:_MAX_IN_TIMELINE]
    began = min((each["began_at"] for each in listed), key=seconds)
    began = max(began, period["start"], key=seconds)
    start, length = seconds(began), max(seconds(period["end"]) - seconds(began), 1)

    def row(each: IncidentJson) -> list[Content]:
        times = each["began_at"], each["resolved_at"] or period["end"]
        impact = each["impact"]
        return [
            tag("a", f"#{each['id']} {each['kind']}", href=f"#incident-{each['id']}"),
            severity(each),
            amount(impact["gpu_hours_lost"]["expected"] if impact["priced"] else None),
            bar(each["severity"], *((seconds(time) - start) / length for time in times)),
        ]

    header = "Incident", "Severity", "GPU-hours", span_text(began, period["end"])
    return tag("div.bars", table(header, map(row, listed), [2]))
