"""Formats work lists as CSV that a spreadsheet opens as it was written."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Final

from fabwatch.model.period import PlaceJson, ReportJson, WorkItemJson
from fabwatch.model.risk import RiskJson, RiskLinkJson
from fabwatch.util.units import printable

_PLACE: Final = ("rack", "node", "port", "panel", "vendor", "part", "serial")
_FAR_PLACE = tuple(f"far_{name}" for name in _PLACE)
_WORK_HEADER = (
    *("incident", "state", "severity", "kind", "since_utc", "gpu_hours_lost", "gpus_at_risk"),
    *(*_PLACE, "action", "cable", *_FAR_PLACE, "summary"),
)
_RISK_HEADER = (
    *("method", "chance", "gpu_hours_at_risk", "gpus"),
    *(*_PLACE, "cable", *_FAR_PLACE, "jobs", "reasons"),
)
# Of text that starts with a letter, spreadsheets convert only truth values and dates such as MAR1.
_MONTHS = "jan|feb|fev|mar|mrz|apr|avr|abr|ma[iyg]|ju[nli]|aug|ago|sep|set|o[ck]t|nov|d[ei][cz]|ene"
_CONVERTED = re.compile(rf"(true|false|nan|inf(inity)?)\s*|({_MONTHS})[a-z]*[\W\d]+", re.I)
# Where the list separator is a semicolon, a new cell starts after each.
_FORMULA_AFTER_SEMICOLON = re.compile(r""";(?=[\s"]*[=+\-@])""")


def work_csv(report: ReportJson) -> str:
    return _csv(_WORK_HEADER, map(_work_row, report["work"]))


def risk_csv(answer: RiskJson) -> str:
    return _csv(_RISK_HEADER, ([answer["method"], *_risk_row(x)] for x in answer["links"]))


def _work_row(item: WorkItemJson) -> list[object]:
    hours = item["gpu_hours_lost"]
    words = *_place(item["at"]), item["action"], item["cable"], *_place(item["far_end"])
    return [
        *(item["incident"], item["state"], item["severity"], item["kind"]),
        item["since"][:19].replace("T", " "),
        *(None if hours is None else round(hours, 2), item["gpus_at_risk"]),
        *map(as_text, (*words, item["summary"])),
    ]


def _risk_row(item: RiskLinkJson) -> list[object]:
    words = [*_place(item["at"]), item["cable"], *_place(item["far_end"])]
    words += [" ".join(item["jobs"] or ()), ", ".join(item["reasons"])]
    return [item["chance"], item["gpu_hours_at_risk"], item["gpus"], *map(as_text, words)]


def _place(place: PlaceJson | None) -> list[str | None]:
    return [place[x] if place else None for x in _PLACE]


def _csv(header: Iterable[str], rows: Iterable[list[object]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(("rank", *header))
    writer.writerows((rank, *row) for rank, row in enumerate(rows, 1))
    return text.getvalue()


def as_text(value: str | None) -> str:
    """Add an apostrophe to text that a spreadsheet would convert. Quotes do not prevent that."""
    text = _FORMULA_AFTER_SEMICOLON.sub(";'", printable(value or ""))
    return f"'{text}" if text and (not text[0].isalpha() or _CONVERTED.fullmatch(text)) else text
