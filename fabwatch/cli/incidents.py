"""`fabwatch incidents`: lists a daemon's incidents, the stored ones too."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer

from fabwatch.cli.client import Client
from fabwatch.cli.options import PAST_HELP, Json, TokenFile, Url, time_query
from fabwatch.cli.terminal import print_json, show, warn
from fabwatch.model.api import IncidentPageJson
from fabwatch.model.incident import IncidentJson
from fabwatch.report.text import (
    MAX_SHOWN,
    Line,
    Table,
    incident_lines,
    minute,
    table_lines,
)
from fabwatch.util.units import plural

_STATES = "open, acknowledged, unresolved, testing (a repair), resolved or all."


def _filter(flag: str, help: str) -> Any:
    return typer.Option(flag, metavar=flag[2:].upper(), help=help)


def incidents(
    words: Annotated[
        list[str] | None, typer.Argument(help="Words that it must all have, or a number as '#12'.")
    ] = None,
    state: Annotated[str, _filter("--state", _STATES)] = "all",
    severity: Annotated[str | None, _filter("--severity", "critical, warning or info.")] = None,
    kind: Annotated[str | None, _filter("--kind", "Such as flap.")] = None,
    node: Annotated[str | None, _filter("--node", "A host or switch at either end.")] = None,
    rack: Annotated[str | None, _filter("--rack", "A rack at either end.")] = None,
    link: Annotated[str | None, _filter("--link", "NODE:PORT, or a cable's label.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help=f"Open then or later. {PAST_HELP}")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Begun before then.")] = None,
    limit: Annotated[int, typer.Option(metavar="N", help="How many to list.")] = MAX_SHOWN,
    offset: Annotated[int, typer.Option(metavar="N", help="How many to skip.")] = 0,
    long: Annotated[
        bool, typer.Option("--long", "-l", help="Give each one's cost, cause and action.")
    ] = False,
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
) -> None:
    """List incidents: the unresolved ones by cost, and then the resolved ones, the latest first.

    Example: fabwatch incidents --rack R21 --kind flap --since 30d
    """
    filters = {"state": state, "severity": severity, "kind": kind, "q": " ".join(words or ())}
    filters |= {"node": node, "rack": rack, "link": link}
    query: list[tuple[str, object]] = [(name, x) for name, x in filters.items() if x]
    query += time_query("since", "--since", since) + time_query("until", "--until", until)
    query += ("limit", limit), ("offset", offset)
    client = Client(url, token_file=token_file)
    page: IncidentPageJson = client.get("incidents", "total", query)
    if trouble := client.get("health", "trouble")["trouble"]:
        warn(f"the daemon {trouble}, so resolved incidents may be missing")
    if as_json:
        print_json(page)
    else:
        show(_lines(page, offset, long))


def _lines(page: IncidentPageJson, offset: int, long: bool) -> Iterator[Line]:
    listed, total = page["incidents"], plural(page["total"], "incident")
    if not listed:
        yield Line(f"{total} in all, and none here." if page["total"] else "No incident matches.")
        return
    if page["total"] > len(listed):
        total = f"{offset + 1:,} to {offset + len(listed):,} of {total}"
    yield Line(total, "bold")
    if long:
        yield from (line for each in listed for line in incident_lines(each))
    else:
        header = "#", "State", "Severity", "Kind", "Began (UTC)", "What"
        yield from table_lines(Table(header, list(map(_row, listed)), [0]))
    if rest := page["next_offset"]:
        yield from (Line(), Line(f"For the next ones, add --offset {rest}."))


def _row(incident: IncidentJson) -> list[str]:
    state: str = incident["state"]
    repair, remark = incident["repair"], incident["acknowledged"]
    if incident["merged_into"]:
        state = f"merged into #{incident['merged_into']}"
    elif state == "acknowledged" and remark and remark["by"]:
        state += f" by {remark['by']}"
    elif repair and state == "resolved":
        state = f"repair {repair['state']}"
    began = minute(incident["began_at"]).removesuffix(" UTC")
    kind = incident["severity"], incident["kind"]
    return [str(incident["id"]), state, *kind, began, incident["summary"]]
