"""Options that several commands share."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from fabwatch.cli.client import TOKEN_FILE_HELP, URL_HELP
from fabwatch.model.address import Address, parse_address
from fabwatch.util.errors import InputError
from fabwatch.util.moments import parse_moment
from fabwatch.util.units import iso_time, parse_duration

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The same seed gives the same run.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A TOML config.")]
Url = Annotated[str | None, typer.Option("--url", metavar="URL", help=URL_HELP)]
TokenFile = Annotated[Path | None, typer.Option(metavar="FILE", help=TOKEN_FILE_HELP)]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Default: now.")]
JobsFile = Annotated[
    Path | None,
    typer.Option("--jobs", metavar="FILE", help="A jobs table, or a scheduler's saved output."),
]
HtmlFile = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", help="Write it as one HTML file, with charts."),
]
PAST_HELP = "Such as 2026-01-31, tuesday, 22:00, or 6h for that long ago. In UTC, or add a zone."
SinceAWeek = Annotated[
    str | None, typer.Option(metavar="TIME", help=f"{PAST_HELP} Default: 7 days before the end.")
]
CsvFile = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write the work list for a spreadsheet. - is stdout."),
]
Listen = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Where to serve. Default: 127.0.0.1:10490.")
]


@contextmanager
def parsing(flag: str) -> Iterator[None]:
    """Turn a ValueError into an InputError that names the flag."""
    try:
        yield
    except ValueError as error:
        raise InputError(f"{flag}: {error}") from None


def past_time(flag: str, text: str, now: float) -> float:
    """Parse a time such as `--since`. Say on stderr what a day's name or a bare time stood for."""
    with parsing(flag):
        moment = parse_moment(text, now)
    if text.strip()[0].isalpha() or ":" in text[:3]:
        utc, here = time.strftime("%a %Y-%m-%d %H:%M UTC", time.gmtime(moment)), local_text(moment)
        said = f"{flag} {' '.join(text.split())} is {utc}"
        print(f"{said} ({here})" if here else said, file=sys.stderr)
    return moment


def time_query(name: str, flag: str, text: str | None) -> list[tuple[str, str]]:
    """Turn a time such as `--since` into the query parameter `name`, if it was given."""
    if not text:
        return []
    with suppress(ValueError):
        parse_duration(text)
        return [(name, text)]  # As typed, since it is the daemon's clock that counts.
    with parsing(flag):
        return [(name, iso_time(past_time(flag, text, time.time())))]


def local_text(moment: float) -> str:
    """Give a time by this host's clock, unless that is UTC."""
    local = time.localtime(moment)
    return time.strftime("%a %H:%M %Z here", local) if local.tm_gmtoff else ""


def listen_address(text: str | None, default: Address) -> Address:
    with parsing("--listen"):
        return default if text is None else parse_address(text)
