"""`fabwatch status`"""

import json
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Annotated

import typer
from rich.console import Console
from rich.control import Control
from rich.text import Text

from fabwatch.cli.client import Client
from fabwatch.cli.options import Json, TokenFile, Url
from fabwatch.cli.terminal import print_json, show, wrapped
from fabwatch.model.api import IncidentPageJson, LinkPageJson
from fabwatch.report.status import StatusJson, heading_lines, status_lines
from fabwatch.report.text import MAX_SHOWN, Line, incident_lines
from fabwatch.util.errors import FabwatchError

_POLL_INTERVAL, _POLL_TIMEOUT = 2, 10  # Seconds, for --watch.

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
    return {
        "links": links["total"],
        "links_unseen": links["unseen"],
        "unresolved": total,
        "sources": client.every("sources"),
        "subnets": client.every("subnets"),
        "incidents": incidents,
        "impact": client.get("impact", "gpus_lost"),
        "health": client.get("health", "receivers"),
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
        return [row for line in lines for row in wrapped(line, width)]

    frame = rows([_retrying(error), Line()] if error else [])
    footer = "Ctrl-C ends it."
    if answer:
        frame, hidden = frame + rows(list(heading_lines(answer))), answer["unresolved"]
        for incident in answer["incidents"]:
            if len(frame) + len(more := rows(incident_lines(incident))) > height - 2:
                break
            frame, hidden = frame + more, hidden - 1
        at = answer["impact"]["time"][11:19]
        footer = f"{f'And {hidden:,} more. ' * bool(hidden)}As of {at} UTC. {footer}"
    return frame[: height - 2] + rows([Line(), Line(footer, "dim")])


def _retrying(error: str | None) -> Line:
    return Line(f"No answer, trying again: {error}", "bold red")
