"""HTML in which text is escaped unless this module made it."""

from collections.abc import Iterable
from html import escape
from importlib.resources import files
from typing import TypeAlias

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
