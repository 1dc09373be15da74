"""`fabwatch status`: fetches a daemon's state, and prints it once or as it changes."""

import json
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Annotated

import typer
from rich.console import Console
from rich.control import Control
from rich.text import Text
from typing_extensions import TypedDict

from fabwatch.cli.client import Client
from fabwatch.cli.options import Json, TokenFile, Url
from fabwatch.cli.terminal import print_json, show, wrapped
from fabwatch.model.actions import ActionJson, BreakerJson
from fabwatch.model.api import ClusterImpactJson, HealthJson, IncidentPageJson, LinkPageJson
from fabwatch.model.incident import IncidentJson
from fabwatch.model.source_health import SourceJson
from fabwatch.model.subnet import SubnetJson
from fabwatch.model.wording import bad_readings_text, range_text, stranded_text, total_text
from fabwatch.report.text import MAX_SHOWN, Line, breaker_lines, incident_lines, left_out
from fabwatch.util.errors import FabwatchError
from fabwatch.util.units import list_some, plural

_POLL_INTERVAL, _POLL_TIMEOUT = 2, 10  # Seconds, for --watch.

_MAX_SOURCES, _MAX_REPAIRS = 8, 3
_ALARM = "bold red"
_SOURCE_STATES = {
    "failing": ("DOWN", _ALARM),
    "partly failing": ("PARTLY FAILING", "yellow"),
    "starting": ("starting", ""),
    "up": ("up", ""),
}


class StatusJson(TypedDict):
    """What `fabwatch status --json` prints."""

    links: int
    links_unseen: int
    links_ignored: int
    unresolved: int
    sources: list[SourceJson]
    subnets: list[SubnetJson]
    incidents: list[IncidentJson]
    testing: list[IncidentJson]  # Those whose repair is being tested.
    impact: ClusterImpactJson
    health: HealthJson
    actions: list[ActionJson]  # Those that wait or are in effect.
    breaker: BreakerJson


# The last answer, and why there is no newer one.
_Poll = tuple[StatusJson | None, str | None]


def status(
    url: Url = None,
    token_file: TokenFile = None,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Keep it up to date, until Ctrl-C.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show a running daemon's health and unresolved incidents, costliest first.

    Example: fabwatch status --watch --url http://mgmt01:10490
    """
    if watch:
        polls = _poll(Client(url, _POLL_TIMEOUT, token_file), as_json)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # To give the screen back.
        with suppress(KeyboardInterrupt):
            console = Console()
            if sys.stdout.isatty() and not (as_json or console.is_dumb_terminal):
                _redraw(console, polls)
            elif as_json:
                _append_json(polls)
            else:
                _append(polls)
        return
    answer = _fetch(Client(url, token_file=token_file), every_incident=as_json)
    if as_json:
        print_json(answer)
    else:
        show(status_lines(answer))


def _fetch(client: Client, every_incident: bool) -> StatusJson:
    page: IncidentPageJson = client.get("incidents", "total", [("limit", MAX_SHOWN)])
    incidents, total = page["incidents"], page["total"]
    if every_incident and total > len(incidents):
        total = len(incidents := client.every("incidents"))
    links: LinkPageJson = client.get("links", "unseen", [("limit", 1)])
    actions = client.whole("actions", ("state", "current"))
    return {
        "links": links["total"],
        "links_unseen": links["unseen"],
        "links_ignored": links["ignored"],
        "unresolved": total,
        "sources": client.every("sources"),
        "subnets": client.every("subnets"),
        "incidents": incidents,
        "testing": client.whole("incidents", ("state", "testing"))["incidents"],
        "impact": client.get("impact", "gpus_lost"),
        "health": client.get("health", "receivers"),
        "actions": actions["actions"],
        "breaker": actions["breaker"],
    }


def _poll(client: Client, every_incident: bool) -> Iterator[_Poll]:
    answer = None
    while True:
        try:
            answer, error = _fetch(client, every_incident), None
        except FabwatchError as failure:
            error = str(failure)
        yield answer, error
        time.sleep(_POLL_INTERVAL)


def _append(polls: Iterator[_Poll]) -> None:
    """Print each change after the last, for output that cannot be redrawn."""
    texts = (
        list(status_lines(answer)) if answer and not error else [_retrying(error)]
        for answer, error in polls
    )
    for lines, _ in groupby(texts):
        show([*lines, Line()])


def _append_json(polls: Iterator[_Poll]) -> None:
    for document, _ in groupby({"error": error} if error else answer for answer, error in polls):
        print(json.dumps(document), flush=True)


def _redraw(console: Console, polls: Iterator[_Poll]) -> None:
    with console.screen() as screen:
        screen.update("Asking the daemon...")
        for poll in polls:
            with console:  # One write, so that it does not flicker.
                console.control(Control.home())
                screen.update(Text("\n").join(_frame(poll, *console.size)))


def _frame(poll: _Poll, width: int, height: int) -> list[Text]:
    """Lay out one screen, with as many whole incidents as fit."""
    answer, error = poll

    def rows(lines: list[Line]) -> list[Text]:
        # The screen would break a long command in two, and half of one must not be pasted.
        fitting = (
            x._replace(text="too long; run without --watch")
            if x.is_command and len(x.lead + x.text) > width
            else x
            for x in lines
        )
        return [row for line in fitting for row in wrapped(line, width)]

    frame = rows([_retrying(error), Line()] if error else [])
    footer = "Ctrl-C ends it."
    if answer:
        frame, hidden = frame + rows(list(_heading_lines(answer))), answer["unresolved"]
        for incident in answer["incidents"]:
            more = rows(incident_lines(incident, actions=answer["actions"]))
            if len(frame) + len(more) > height - 2:
                break
            frame, hidden = frame + more, hidden - 1
        at = answer["impact"]["time"][11:19]
        footer = f"{f'And {hidden:,} more. ' * bool(hidden)}As of {at} UTC. {footer}"
    return frame[: height - 2] + rows([Line(), Line(footer, "dim")])


def _retrying(error: str | None) -> Line:
    return Line(f"No answer, trying again: {error}", "bold red")


def status_lines(answer: StatusJson) -> Iterator[Line]:
    yield from _heading_lines(answer)
    for incident in answer["incidents"]:
        yield from incident_lines(incident, actions=answer["actions"])
    for text in left_out(answer["unresolved"], len(answer["incidents"]), "`fabwatch incidents`"):
        yield from (Line(), Line(text))


def _heading_lines(answer: StatusJson) -> Iterator[Line]:
    health, links = answer["health"], plural(answer["links"], "link")
    incidents = plural(answer["unresolved"], "unresolved incident")
    yield Line(f"{health['fabric']}: {incidents} on {links}", "bold")
    if unseen := answer["links_unseen"]:
        yield Line(
            f"Cannot tell about {plural(unseen, 'link')}: no source reads either end", "yellow"
        )
    if ignored := answer["links_ignored"]:
        yield Line(f"Overrides ignore {plural(ignored, 'link')}, whose faults raise nothing")
    yield from map(Line, _impact(answer["impact"]))
    yield from _sources(answer["sources"])
    for subnet in answer["subnets"]:
        which = f" ({subnet['source']})" if len(answer["subnets"]) > 1 else ""
        style = _ALARM if subnet["ok"] is False else ""
        yield Line(f"Subnet manager{which}: {subnet['summary']}", style)
    if held := [each["target"] for each in answer["actions"] if each["in_effect"]]:
        yield Line(f"Out of service: {list_some(held)}; see `fabwatch actions`", "yellow")
    yield from breaker_lines(answer["breaker"])
    yield from _repairs(answer["testing"])
    for each in health["receivers"]:
        dropped = f", {each['dropped']:,} dropped" if each["dropped"] else ""
        queue = f"{plural(each['queued'], 'alert')} waiting{dropped}"
        if each["error"]:
            yield Line(f"Receiver {each['name']}: FAILING ({each['error']}); {queue}", _ALARM)
        elif dropped:
            yield Line(f"Receiver {each['name']}: {queue}", "yellow")
    if health["trouble"]:
        yield Line(f"State: NOT SAVED ({health['trouble']}); a restart would lose it", _ALARM)


def _sources(sources: Sequence[SourceJson]) -> Iterator[Line]:
    worst_first = sorted(sources, key=lambda each: list(_SOURCE_STATES).index(each["state"]))
    for source in worst_first[:_MAX_SOURCES]:
        state, style = _SOURCE_STATES[source["state"]]
        if source["failing"]:
            state += f", {source['failing']:,} of {source['targets']:,} not answering"
        detail = source["error"] or source["note"]
        text = f"Source {source['name']}: {state}" + (f" ({detail})" if detail else "")
        bad = bad_readings_text(source["bad_readings"])
        yield Line(text + f"; {bad}" * bool(bad), style)
    if others := worst_first[_MAX_SOURCES:]:
        up = sum(each["state"] == "up" for each in others)
        yield Line(
            f"And {plural(len(others), 'more source')}, {up:,} of them up; --json has them all"
        )


def _repairs(testing: Sequence[IncidentJson]) -> Iterator[Line]:
    for each in testing[:_MAX_REPAIRS]:
        assert each["repair"]
        covers = [f"#{each['id']}", *each["repair"]["covers"]]
        yield Line(f"Testing {list_some(covers, 2)}. {each['repair']['summary']}")
    yield from map(
        Line, left_out(len(testing), _MAX_REPAIRS, "`fabwatch incidents --state testing`")
    )


def _impact(impact: ClusterImpactJson) -> Iterator[str]:
    if impact["gpu_hours_lost"]["high"] or impact["gpus_at_risk"] or impact["gpus_stranded"]:
        yield (
            f"Losing the work of {range_text(impact['gpus_lost'])} GPUs now, with"
            f" {impact['gpus_at_risk']:,} at risk; {total_text(impact)} so far."
            f" {stranded_text(impact)}".strip()
        )
    if hosts := impact["unmatched_hosts"]:
        count = plural(len(hosts), "host")
        yield f"No known port belongs to {count} with a job: {list_some(hosts)}"
    if adapters := impact["nameless_adapters"]:
        yield (
            f"No host is known for {plural(len(adapters), 'adapter')}; add them to the hosts"
            f" table: {list_some(adapters, 2)}"
        )
