"""Options that several commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fabwatch.cli.client import TOKEN_FILE_HELP, URL_HELP
from fabwatch.model.address import Address, parse_address
from fabwatch.util.errors import InputError

Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The same seed gives the same run.")]
ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A TOML config.")]
Url = Annotated[str | None, typer.Option("--url", metavar="URL", help=URL_HELP)]
TokenFile = Annotated[Path | None, typer.Option(metavar="FILE", help=TOKEN_FILE_HELP)]
JobsFile = Annotated[
    Path | None,
    typer.Option("--jobs", metavar="FILE", help="A jobs table, or a scheduler's saved output."),
]
HtmlFile = Annotated[
    Path | None,
    typer.Option("--html", metavar="FILE", help="Write it as one HTML file, with charts."),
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


def listen_address(text: str | None, default: Address) -> Address:
    with parsing("--listen"):
        return default if text is None else parse_address(text)
