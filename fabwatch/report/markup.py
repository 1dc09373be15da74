"""HTML that the reports share. Text is escaped unless this module made it."""

from collections.abc import Iterable, Iterator, Mapping
from html import escape
from importlib.resources import files
from typing import TypeAlias, cast

from fabwatch.model.estimate import RangeJson
from fabwatch.model.incident import IncidentJson
from fabwatch.model.period import WorkItemJson
from fabwatch.model.wording import cost_text, range_text
from fabwatch.report.text import incident_times
from fabwatch.util.units import printable

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class Html(str):
    __slots__ = ()


Content: TypeAlias = "str | Iterable[Content] | None"


def tag(name: str, /, *content: Content, **attributes: object) -> Html:
    """Make an element. `name` may have classes, as in "p.note". In attributes, "_" becomes "-"."""
    name, *classes = name.split(".")
    attributes |= {"class": " ".join(classes)} if classes else {}
    given = "".join(f' {x.replace("_", "-")}="{_joined(str(y))}"' for x, y in attributes.items())
    return Html(f"<{name}{given}>{_joined(content)}</{name}>")


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Html) else escape(printable(content))
    return "".join(map(_joined, content or ()))


def table(
    header: Iterable[str], rows: Iterable[Iterable[Content]], numbers: Iterable[int] = ()
) -> Html:
    right = set(numbers)

    def row(name: str, cells: Iterable[Content]) -> Html:
        return tag("tr", (tag(name + ".number" * (at in right), x) for at, x in enumerate(cells)))

    body = tag("tbody", (row("td", each) for each in rows))
    return tag("div.scroll", tag("table", tag("thead", row("th", header)), body))


def section(title: str, *content: Content) -> Html:
    return tag("section", tag("h2", title), content)


def notes(texts: Iterable[str]) -> list[Html]:
    return [tag("p.note", text) for text in texts]


def document(title: str, subtitle: str, *content: Content) -> str:
    style = files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"{tag('title', title)}<style>\n{style}</style></head>"
        f"{tag('body', tag('header', tag('h1', title), tag('p', subtitle)), tag('main', content))}"
        "</html>\n"
    )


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
