"""The work list as CSV that a spreadsheet opens as it was written."""

import csv
import io
import re
from typing import Final

from fabwatch.model.api import ReportJson
from fabwatch.util.units import printable

_PLACE: Final = ("rack", "node", "port", "panel", "vendor", "part", "serial")
_HEADER = (
    *("rank", "incident", "state", "severity", "kind", "since_utc"),
    *("gpu_hours_lost", "gpus_at_risk", *_PLACE, "action", "cable"),
    *(f"far_{name}" for name in _PLACE),
    "summary",
)
# Of text that starts with a letter, spreadsheets convert only truth values and dates such as MAR1.
_MONTHS = "jan|feb|fev|mar|mrz|apr|avr|abr|ma[iyg]|ju[nli]|aug|ago|sep|set|o[ck]t|nov|d[ei][cz]|ene"
_CONVERTED = re.compile(rf"(true|false|nan|inf(inity)?)\s*|({_MONTHS})[a-z]*[\W\d]+", re.I)
# Where the list separator is a semicolon, a new cell starts after each.
_FORMULA_AFTER_SEMICOLON = re.compile(r""";(?=[\s"]*[=+\-@])""")


def work_csv(report: ReportJson) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_HEADER)
    for rank, item in enumerate(report["work"], 1):
        hours, far = item["gpu_hours_lost"], item["far_end"]
        words = [*(item["at"][x] for x in _PLACE), item["action"], item["cable"]]
        words += [*(far[x] if far else None for x in _PLACE), item["summary"]]
        writer.writerow(
            [
                *(rank, item["incident"], item["state"], item["severity"], item["kind"]),
                item["since"][:19].replace("T", " "),
                *(None if hours is None else round(hours, 2), item["gpus_at_risk"]),
                *map(_as_text, words),
            ]
        )
    return text.getvalue()


def _as_text(value: str | None) -> str:
    """Add an apostrophe to text that a spreadsheet would convert. Quotes do not prevent that."""
    text = _FORMULA_AFTER_SEMICOLON.sub(";'", printable(value or ""))
    return f"'{text}" if text and (not text[0].isalpha() or _CONVERTED.fullmatch(text)) else text
