"""The command that says what fails next."""

from pathlib import Path
from typing import Annotated

import typer

from fabwatch.cli.client import Client
from fabwatch.cli.options import Json, TokenFile, Url
from fabwatch.cli.terminal import STDOUT, print_json, save, show, working
from fabwatch.model.risk import RiskJson
from fabwatch.report.risk import risk_csv, risk_lines
from fabwatch.util.errors import InputError


def risk(
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
    csv: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the work list for a spreadsheet. - is stdout."),
    ] = None,
) -> None:
    """What fails next? List the links to see to in the next maintenance window.

    Example: fabwatch risk --csv window.csv
    """
    if csv == STDOUT and as_json:
        raise InputError("two outputs would go to one place; give --csv a file of its own")
    with working("Asking the daemon"):
        answer: RiskJson = Client(url, token_file=token_file).whole("links", route="risk")
    if csv:
        # Excel needs the byte order mark to read UTF-8.
        save(csv, risk_csv(answer), "utf-8" if csv == STDOUT else "utf-8-sig")
    if as_json:
        print_json(answer)
    elif not csv:
        show(risk_lines(answer))
