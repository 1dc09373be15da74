"""A period's report as lines for a terminal."""

from collections.abc import Iterator

from fabwatch.model.api import ReportJson, WorkItemJson
from fabwatch.model.incident import IncidentJson
from fabwatch.report import period_words, words
from fabwatch.report.text import MAX_SHOWN, Line, heading, indented, table_lines

_MAX_COSTLY, _MAX_OFFENDERS = 5, 10


def report_lines(report: ReportJson) -> Iterator[Line]:
    period = report["period"]
    yield Line(f"{report['fabric']}: {words.span_text(period['start'], period['end'])}", "bold")
    yield Line(period_words.comparison(report))
    yield Line()
    yield from table_lines(period_words.losses(report))
    yield Line()
    yield from indented(period_words.notes(report), "dim")
    yield from _costliest(report["incidents"])
    yield from heading("Work list, costliest first")
    yield from _work(report["work"]) if report["work"] else _none(report, period_words.NO_WORK)
    yield from heading("Repeat offenders")
    table = period_words.offenders(report, _MAX_OFFENDERS)
    yield from table_lines(table) if table.rows else _none(report, period_words.NO_OFFENDER)
    yield from indented(words.left_out(len(report["offenders"]), _MAX_OFFENDERS))
    yield from heading("Time to repair")
    yield from table_lines(period_words.repair_times(report))


def _none(report: ReportJson, all_clear: str) -> list[Line]:
    return indented([period_words.if_seen(report, all_clear)])


def _costliest(incidents: list[IncidentJson]) -> Iterator[Line]:
    costly = [x for x in incidents[:_MAX_COSTLY] if x["impact"]["gpu_hours_lost"]["expected"]]
    if costly:
        yield from heading("Costliest incidents, in GPU-hours")
    for each in costly:
        hours = words.amount(each["impact"]["gpu_hours_lost"]["expected"])
        yield Line(f"#{each['id']} {each['summary']}", "", f"  {hours:>7}  ", "")


def _work(items: list[WorkItemJson]) -> Iterator[Line]:
    listed = items[:MAX_SHOWN]
    rows = [
        [
            f"#{item['incident']}",
            words.amount(item["gpu_hours_lost"]),
            *(item["at"][name] or "-" for name in ("rack", "node", "panel", "serial")),
            item["kind"] + (", cleared" if item["state"] == "cleared" else ""),
        ]
        for item in listed
    ]
    header = "", "GPU-hours", "Rack", "Node", "Panel", "Serial", "Fault"
    first, *lines = table_lines(words.Table(header, rows, (1,)))
    yield first
    indent = " " * (4 + max(len(row[0]) for row in rows))
    for item, line in zip(listed, lines, strict=True):
        yield line._replace(style="bold")
        yield Line(item["action"], lead=indent)
    yield from indented(words.left_out(len(items), MAX_SHOWN, "--csv"))
