"""An incident with its evidence, as HTML."""

from collections.abc import Iterator, Mapping
from typing import cast

from fabwatch.model.api import WorkItemJson
from fabwatch.model.estimate import RangeJson
from fabwatch.model.incident import IncidentJson
from fabwatch.model.wording import cost_text, range_text
from fabwatch.report.markup import Content, Html, tag
from fabwatch.report.words import incident_times


def severity(incident: IncidentJson | WorkItemJson) -> Html:
    return tag(f"b.{incident['severity']}", incident["severity"].upper())


def cost_rows(incident: IncidentJson, ongoing: bool) -> dict[str, Content]:
    impact = incident["impact"]
    return {
        "Cost": cost_text(impact, ongoing and not incident["resolved_at"]),
        "Assumes": [tag("small", each) for each in impact["assumptions"]],
    }


def incident_card(incident: IncidentJson, more: Mapping[str, Content]) -> Html:
    repair = incident["repair"]
    rows: dict[str, Content] = {
        "Cause": incident["cause"],
        "Action": incident["action"],
        "Repair": ": ".join(filter(None, (repair["by"], repair["comment"]))) if repair else None,
        "Evidence": [
            tag(
                "div.facts",
                tag("b", each["kind"]),
                (tag("span", x) for x in _facts(each["evidence"])),
            )
            for each in incident["findings"]
        ],
        **more,
    }
    return tag(
        "article",
        tag("h3", severity(incident), f" {incident['kind']} #{incident['id']}"),
        tag("small", incident_times(incident)),
        tag("p", incident["summary"]),
        tag("dl", ((tag("dt", name), tag("dd", text)) for name, text in rows.items() if text)),
        id=f"incident-{incident['id']}",
    )


def _facts(evidence: Mapping[str, object]) -> Iterator[str]:
    for name, value in evidence.items():
        if text := _value(value):
            # A key can be a port's name, which must stay as it is.
            yield f"{name if ':' in name else name.replace('_', ' ')}: {text}"


def _value(value: object) -> str:
    if isinstance(value, Mapping):
        if value.keys() == {"low", "expected", "high"} and None not in value.values():
            return range_text(cast(RangeJson, value))
        return f"({facts})" if (facts := ", ".join(_facts(value))) else ""
    if isinstance(value, list | tuple):
        return ", ".join(map(_value, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
