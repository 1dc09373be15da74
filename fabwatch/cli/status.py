"""`fabwatch status`"""

import json
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.control import Control
from rich.text import Text

from fabwatch.cli.client import Client
from fabwatch.cli.options import Json, TokenFile, Url
from fabwatch.cli.terminal import print_json, show, wrapped
from fabwatch.report.status import heading_lines, status_lines
from fabwatch.report.text import MAX_SHOWN, Line, incident_lines
from fabwatch.util.errors import FabwatchError

_PAUSE, _PATIENCE = 2, 10  # Seconds, in a watch.

# The last answer, and why there is no newer one.
_Look = tuple[dict[str, Any] | None, str | None]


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
        looks = _looks(Client(url, _PATIENCE, token_file), as_json)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # To give the screen back.
        with suppress(KeyboardInterrupt):
            console = Console()
            if sys.stdout.isatty() and not (as_json or console.is_dumb_terminal):
                _redraw(console, looks)
            elif as_json:
                _append_json(looks)
            else:
                _append(looks)
        return
    answer = _ask(Client(url, token_file=token_file), every_incident=as_json)
    if as_json:
        print_json(answer)
    else:
        show(status_lines(answer))


def _ask(client: Client, every_incident: bool) -> dict[str, Any]:
    page = client.get("incidents", "total", [("limit", MAX_SHOWN)])
    incidents, total = page["incidents"], page["total"]
    if every_incident and total > len(incidents):
        total = len(incidents := client.every("incidents"))
    links = client.get("links", "unseen", [("limit", 1)])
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


def _looks(client: Client, every_incident: bool) -> Iterator[_Look]:
    answer = None
    while True:
        try:
            answer, error = _ask(client, every_incident), None
        except FabwatchError as failure:
            error = str(failure)
        yield answer, error
        time.sleep(_PAUSE)


def _append(looks: Iterator[_Look]) -> None:
    """Where nothing can be redrawn, each change is printed after the last."""
    texts = (
        list(status_lines(answer)) if answer and not error else [_retrying(error)]
        for answer, error in looks
    )
    for lines, _ in groupby(texts):
        show([*lines, Line()])


def _append_json(looks: Iterator[_Look]) -> None:
    for document, _ in groupby({"error": error} if error else answer for answer, error in looks):
        print(json.dumps(document), flush=True)


def _redraw(console: Console, looks: Iterator[_Look]) -> None:
    with console.screen() as screen:
        screen.update("Asking the daemon...")
        for look in looks:
            with console:  # One write, so that it does not flicker.
                console.control(Control.home())
                screen.update(Text("\n").join(_frame(look, *console.size)))


def _frame(look: _Look, width: int, height: int) -> list[Text]:
    """As many whole incidents as fit."""
    answer, error = look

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
