"""The command that says what fails most."""

from typing import Annotated, get_args

import typer

from fabwatch.cli.client import Client
from fabwatch.cli.options import Json, TokenFile, Until, Url, time_query
from fabwatch.cli.terminal import print_json, show, working
from fabwatch.model.fleet import FleetField, FleetJson
from fabwatch.report.fleet import fleet_lines


def fleet(
    since: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Such as 2026-01-01 or 90d. Default: a year ago."),
    ] = None,
    until: Until = None,
    by: Annotated[
        str, typer.Option(metavar="FIELD", help=f"One of {', '.join(get_args(FleetField))}.")
    ] = "part",
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
) -> None:
    """What fails most? Give failure rates by group, the repairs that held, and the spares to keep.

    Example: fabwatch fleet --since 90d --by vendor
    """
    period = *time_query("since", "--since", since), *time_query("until", "--until", until)
    client = Client(url, token_file=token_file)
    with working("Asking the daemon"):
        answer: FleetJson = client.whole("groups", *period, ("by", by), route="fleet")
    if as_json:
        print_json(answer)
    else:
        show(fleet_lines(answer))
