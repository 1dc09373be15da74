"""Lays out what fails most, for a terminal."""

from collections.abc import Iterator

from fabwatch.model.fleet import FleetJson, RateJson, WorseJson
from fabwatch.report.text import (
    MAX_SHOWN,
    UNKNOWN,
    Line,
    Table,
    heading,
    indented,
    left_out,
    minute,
    span_text,
    table_lines,
)
from fabwatch.util.units import HOUR, YEAR, list_some, plural

_MAX_REPAIRS = 5
_OUTCOMES = {"failed": "failed its test", "came_back": "came back within 30 days"}


def fleet_lines(answer: FleetJson) -> Iterator[Line]:
    start = max(answer["start"], min(answer["records_begin"] or "", answer["end"]))
    yield Line(answer["summary"], "bold")
    yield Line(span_text(start, answer["end"]), "dim")
    if not (whole := answer["all"]):
        return
    if shared := answer["shared_failures"]:
        yield Line(f"Not counted: {plural(shared, 'fault')} that many links shared.", "dim")
    for each in answer["worse"]:
        yield from _worse_lines(each)
    groups = answer["groups"][:MAX_SHOWN]
    yield from heading(f"By {answer['by']}, with 95% ranges")
    header = "", "Links", "Link-years", "Failures", "Per link-year", "Years between failures"
    rows = [_row(x["name"] + " (worse)" * x["worse"], x) for x in groups]
    yield from table_lines(Table(header, [*rows, _row("all", whole)], (1, 2, 3)))
    yield from indented(left_out(answer["total"], len(groups)))
    yield from _repair_lines(answer)
    yield from _spare_lines(answer)


def _worse_lines(group: WorseJson) -> Iterator[Line]:
    yield Line()
    yield Line(f"{group['by']} {group['name']}", "bold", "WORSE  ", "bold yellow")
    failed = f"{group['links_failed']:,} of its {plural(group['links'], 'link')} failed"
    expected = _number(group["links_failed_expected"])
    yield Line(f"{failed}. At the rate of other links, {expected} would have.", lead="  ")
    if others := group["explains"]:
        yield Line(f"These links also make others look worse: {list_some(others)}.", "dim", "  ")


def _row(name: str, group: RateJson) -> list[str]:
    rate, mtbf = group["failures_per_link_year"], group["mtbf_hours"]
    low, years, high = (
        x and x * HOUR / YEAR for x in (mtbf["low"], mtbf["expected"], mtbf["high"])
    )
    return [
        *(name, f"{group['links']:,}", _number(group["link_hours"] * HOUR / YEAR)),
        f"{group['failures']:,}",
        f"{_number(rate['expected'])} ({_number(rate['low'])} to {_number(rate['high'])})",
        f"{_number(years)} ({_number(low)} to {_number(high)})"
        if years
        else f"over {_number(low)}",
    ]


def _repair_lines(answer: FleetJson) -> Iterator[Line]:
    yield from heading("Repairs")
    if not answer["repairs"]:
        yield from indented(["None was recorded with `fabwatch repaired`."])
        return
    header = "", "Repairs", "Held", "Failed its test", "Came back", "Not tested"
    rows = [
        [x["name"], *(f"{x[y]:,}" for y in ("repairs", "held", "failed", "came_back", "untested"))]
        for x in answer["repairs"]
    ]
    yield from table_lines(Table(header, rows, range(1, 6)))
    failed = answer["failed_repairs"]
    yield from indented(
        f"{minute(x['time'])}  #{x['incident']} {x['link']}: {_OUTCOMES[x['outcome']]}"
        for x in failed[:_MAX_REPAIRS]
    )
    yield from indented(left_out(len(failed), _MAX_REPAIRS))


def _spare_lines(answer: FleetJson) -> Iterator[Line]:
    yield from heading("Spares that cover 19 of 20 quarters")
    if not (parts := answer["spares"]):
        yield from indented(["No module or cable list gives a part number."])
        return
    header = "Part", "In service", "Replaced", "Replaced or failed", "Spares"
    rows = [
        [
            *(x["part"], *(f"{x[y]:,}" for y in ("in_service", "replaced", "used"))),
            UNKNOWN if x["spares"] is None else f"{x['spares']:,}",
        ]
        for x in parts
    ]
    yield from table_lines(Table(header, rows, range(1, 5)))
    if parts[0]["spares"] is None:
        yield from indented(["A forecast needs at least a week of records."], "dim")


def _number(value: float | None) -> str:
    """Give two significant digits, with no exponent."""
    if value is None:
        return UNKNOWN
    return (
        f"{value:,.0f}" if value >= 10 else f"{float(f'{value:.2g}'):.9f}".rstrip("0").rstrip(".")
    )
