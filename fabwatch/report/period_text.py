"""A period's report as text: lines for a terminal, and the wording that HTML shares."""

from collections.abc import Callable, Iterator
from typing import Literal

from fabwatch.model.actions import ActionVerb
from fabwatch.model.estimate import RangeJson
from fabwatch.model.incident import IncidentJson
from fabwatch.model.period import DurationsJson, OffenderJson, PeriodJson, ReportJson, WorkItemJson
from fabwatch.model.wording import range_text
from fabwatch.report.text import (
    MAX_SHOWN,
    UNKNOWN,
    Line,
    Table,
    amount,
    heading,
    indented,
    left_out,
    minute,
    percent,
    seconds,
    span_text,
    table_lines,
)
from fabwatch.util.units import DAY, duration_text, plural

WELL_SEEN = 0.9  # The share of a period that must be seen to compare it with another.

NO_WORK = "Nothing needs a technician."
NO_OFFENDER = "No link or node failed more than once."
NO_INCIDENT = "There was no incident."

_MAX_COSTLY, _MAX_OFFENDERS = 5, 10
_Cell = Callable[[PeriodJson], str]


def modelled(period: PeriodJson) -> RangeJson | None:
    """Return a period's loss, or None if it is zero only because no incident could be priced."""
    hours = period["modelled"]
    return hours if hours and (hours["high"] or not period["unpriced"]) else None


def report_lines(report: ReportJson) -> Iterator[Line]:
    period = report["period"]
    yield Line(f"{report['fabric']}: {span_text(period['start'], period['end'])}", "bold")
    yield Line(comparison(report))
    yield Line()
    yield from table_lines(losses(report))
    yield Line()
    yield from indented(notes(report), "dim")
    yield from _costliest(report["incidents"])
    if sentences := list(actions(report)):
        yield from (*heading("Actions"), *indented(sentences))
    yield from heading("Work list, costliest first")
    yield from _work(report["work"]) if report["work"] else _none(report, NO_WORK)
    yield from heading("Repeat offenders")
    table = offenders(report, _MAX_OFFENDERS)
    yield from table_lines(table) if table.rows else _none(report, NO_OFFENDER)
    yield from indented(left_out(len(report["offenders"]), _MAX_OFFENDERS))
    yield from heading("Time to repair")
    yield from table_lines(repair_times(report))


def _none(report: ReportJson, all_clear: str) -> list[Line]:
    return indented([if_seen(report, all_clear)])


def _costliest(incidents: list[IncidentJson]) -> Iterator[Line]:
    costly = [x for x in incidents[:_MAX_COSTLY] if x["impact"]["gpu_hours_lost"]["expected"]]
    if costly:
        yield from heading("Costliest incidents, in GPU-hours")
    for each in costly:
        hours = amount(each["impact"]["gpu_hours_lost"]["expected"])
        yield Line(f"#{each['id']} {each['summary']}", "", f"  {hours:>7}  ", "")
    if costly and len(incidents) > len(costly):
        yield from indented(["For the others, use `fabwatch incidents --since`."], "dim")


def _work(items: list[WorkItemJson]) -> Iterator[Line]:
    listed = items[:MAX_SHOWN]
    rows = [
        [
            f"#{item['incident']}",
            amount(item["gpu_hours_lost"]),
            *(item["at"][name] or "-" for name in ("rack", "node", "panel", "serial")),
            item["kind"] + (", cleared" if item["state"] == "cleared" else ""),
        ]
        for item in listed
    ]
    header = "", "GPU-hours", "Rack", "Node", "Panel", "Serial", "Fault"
    first, *lines = table_lines(Table(header, rows, (1,)))
    yield first
    indent = " " * (4 + max(len(row[0]) for row in rows))
    for item, line in zip(listed, lines, strict=True):
        yield line._replace(style="bold")
        yield Line(item["action"], lead=indent)
    yield from indented(left_out(len(items), MAX_SHOWN, "--csv"))


def if_seen(report: ReportJson, all_clear: str) -> str:
    """Return `all_clear` if the period was watched, or else say that fabwatch cannot tell."""
    period = report["period"]
    if period["seen"] >= WELL_SEEN or not (report["previous"] or period["seen"]):
        return all_clear  # A trace of under a minute has no totals.
    if not period["seen"]:
        return "Unknown: fabwatch saw none of this period."
    share = percent(period["seen"])
    return f"Cannot tell: none was found, but fabwatch saw only {share} of this period."


def comparison(report: ReportJson) -> str:
    now, before, change = report["period"], report["previous"], report["change"]
    hours, earlier = modelled(now), modelled(before) if before else None
    if change is not None and earlier:
        was = earlier["expected"]
        if amount(abs(change)) == "0":
            return "The modelled loss is the same as in the period before."
        share = f" ({abs(change) / was:,.0%})" if was >= 1 else ""
        way = "more" if change > 0 else "less"
        return (
            f"The modelled loss is {amount(abs(change))} GPU-hours{share} {way} than in the"
            " period before."
        )
    saw = f"fabwatch saw {percent(now['seen']) if now['seen'] else 'none'} of this period"
    if not before:
        is_moment = now["start"] == now["end"]
        return "One moment shows faults, but not what they cost." if is_moment else f"{saw}."
    if min(now["seen"], before["seen"]) >= WELL_SEEN:
        return "The periods do not compare: the cost of some incidents is unknown."
    if not before["seen"]:
        return f"{saw} and none of the one before, so there is nothing to compare it with."
    text = f"{saw} and {percent(before['seen'])} of the one before, so the totals do not compare."
    if now["seen"] and hours and earlier:
        daily, daily_before = _daily(now, hours), _daily(before, earlier)
        text += f" Each observed day lost {daily} GPU-hours, against {daily_before} before."
    return text


def _daily(period: PeriodJson, hours: RangeJson) -> str:
    days = period["seen"] * (seconds(period["end"]) - seconds(period["start"])) / DAY
    return amount(hours["expected"] / days)


def notes(report: ReportJson) -> Iterator[str]:
    if report["period"]["observed"] is None:
        yield "Observed is unknown: no job's speed was measured while a fault slowed it."
    else:
        yield "Observed covers jobs whose speed is measured. It overlaps modelled: never add them."
    if unpriced := report["period"]["unpriced"]:
        yield (
            f"Modelled leaves out {plural(unpriced, 'incident')} of unknown cost: that needs the"
            " cabling, and a jobs table or traffic counters."
        )
    begin = report["records_begin"]
    if begin and report["previous"] and seconds(begin) > seconds(report["previous"]["start"]):
        yield f"fabwatch's records begin at {minute(begin)}."
    yield from (f"Warning: {each}" for each in report["warnings"])


def actions(report: ReportJson) -> Iterator[str]:
    figures = report["actions"]
    done = [
        f"{plural(count, 'link' if ActionVerb(verb).on_link else 'host')} {ActionVerb(verb).past}"
        for verb, count in figures["done"].items()
        if count
    ]
    if done:
        yield f"Done: {', '.join(done)}; {figures['automatic'] or 'none'} of these automatically."
    if hours := figures["would_have_saved"]:
        money = figures["money"]
        worth = f", or {range_text(money['lost'])} {money['currency']}" if money else ""
        yield (
            f"{plural(figures['not_carried_out'], 'proposal')} that no one carried out would have"
            f" saved {range_text(hours)} GPU-hours{worth}, as modelled."
        )


def _comparison_table(report: ReportJson, title: str, *rows: tuple[str, _Cell]) -> Table:
    periods = [each for each in (report["period"], report["previous"]) if each]

    def cell(period: PeriodJson, text: _Cell) -> str:
        return text(period) if period["modelled"] or any(period["incidents"].values()) else "unseen"

    header = (title, "This period", "Period before")[: 1 + len(periods)]
    cells = [[name, *(cell(each, text) for each in periods)] for name, text in rows]
    return Table(header, cells, (1, 2))


def losses(report: ReportJson) -> Table:
    def money(period: PeriodJson) -> str:
        worth = period["money"] if modelled(period) else None
        return f"{amount(worth['lost']['expected'])} {worth['currency']}" if worth else UNKNOWN

    def incidents(period: PeriodJson) -> str:
        counts = period["incidents"]
        return f"{counts['critical']:,} / {counts['warning']:,} / {counts['info']:,}"

    priced = any(each and each["money"] for each in (report["period"], report["previous"]))
    return _comparison_table(
        report,
        "GPU-hours",
        ("Lost, modelled", lambda x: range_text(hours) if (hours := modelled(x)) else UNKNOWN),
        *[("Worth, as modelled", money)] * priced,
        ("Lost, observed", lambda x: amount(x["observed"])),
        ("Planned maintenance", lambda x: amount(x["planned"])),
        ("Could not be scheduled", lambda x: amount(x["stranded"])),
        ("Seen by fabwatch", lambda x: percent(x["seen"])),
        ("Critical / warning / info", incidents),
    )


def repair_times(report: ReportJson) -> Table:
    def times(name: Literal["acknowledged", "repaired", "cleared", "open"]) -> _Cell:
        return lambda period: _durations_text(period["repairs"][name])

    return _comparison_table(
        report,
        "Median / longest (count)",
        ("Acknowledged", times("acknowledged")),
        ("Marked repaired", times("repaired")),
        ("Cleared otherwise", times("cleared")),
        ("Still open at the end", times("open")),
        ("Repairs that failed", lambda x: f"{x['repairs']['failed'] or 'none'}"),
    )


def _durations_text(durations: DurationsJson) -> str:
    count, median = durations["count"], duration_text(durations["median_seconds"] or 0)
    if count < 2:
        return f"{median} (1)" if count else "none"
    return f"{median} / {duration_text(durations['longest_seconds'] or 0)} ({count:,})"


def offenders(report: ReportJson, limit: int) -> Table:
    def incidents(each: OffenderJson) -> str:
        before = f" +{each['incidents_before']:,} before" if each["incidents_before"] else ""
        repairs = each["failed_repairs"]
        failed = f", {plural(repairs, 'failed repair')}" if repairs else ""
        return f"{each['incidents']:,}{before}{failed}"

    rows = [
        (x["name"], incidents(x), f"{x['downs']:,}", amount(x["gpu_hours_lost"]))
        for x in report["offenders"][:limit]
    ]
    return Table(("Link or node", "Incidents", "Downs", "GPU-hours"), rows, (1, 2, 3))
