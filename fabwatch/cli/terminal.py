"""What the commands print. Names from a fabric or a file stay text: no markup, no escapes."""

import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from rich.console import Console
from rich.text import Text

from fabwatch.model.wording import cost_text

_Item = TypeVar("_Item")

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_STYLES = {"critical": "bold red", "warning": "bold yellow", "info": "bold"}


def printable(text: str) -> str:
    return _CONTROL.sub("?", text)


def say(text: str = "", style: str = "") -> None:
    _print(Text(printable(text), style))


def print_json(document: Mapping[str, Any]) -> None:
    print(json.dumps(document, indent=2, allow_nan=False))


def warn(text: str) -> None:
    print(f"fabwatch: warning: {printable(text)}", file=sys.stderr)


def show_incidents(incidents: Sequence[Mapping[str, Any]], ongoing: bool = True) -> None:
    """Take incidents as JSON."""
    for incident in incidents:
        resolved, severity = incident["resolved_at"], incident["severity"]
        when = f"since {_minute(incident['began_at'])}"
        if resolved:
            when = f"{_minute(incident['began_at'])} to {_minute(resolved)}, resolved"
        say()
        heading = f"{severity.upper()} {incident['kind']}", _STYLES.get(severity, "")
        _print(Text.assemble(heading, (f"  #{incident['id']}, {when}", "dim")))
        say(f"  {incident['summary']}")
        cost = cost_text(incident["impact"], ongoing and not resolved)
        for label, text in (
            ("Cost", cost),
            ("Cause", incident["cause"]),
            ("Action", incident["action"]),
        ):
            _print(Text.assemble((f"  {label + ':':8}", "dim"), printable(text)))


def with_progress(items: Iterable[_Item], label: str, total: float) -> Iterator[_Item]:
    """A bar on a terminal, and nothing anywhere else."""
    if not sys.stderr.isatty():
        return iter(items)
    from rich.progress import track

    return iter(track(items, label, total=total, console=Console(stderr=True), transient=True))


def start_logging() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
    # aiohttp logs a traceback for each malformed request, as from a port scan.
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)


def _is_our_fault(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    return type(error).__module__ != "aiohttp.http_exceptions"


class _OneLine(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def _print(text: Text) -> None:
    console = Console(soft_wrap=True)
    with console.capture() as styled:
        console.print(text)
    print(styled.get(), end="", flush=True)


def _minute(iso_time: str) -> str:
    return f"{iso_time[:10]} {iso_time[11:16]} UTC"
