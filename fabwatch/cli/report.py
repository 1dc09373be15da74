"""`fabwatch report`"""

import time
from pathlib import Path
from typing import Annotated

import typer

from fabwatch.cli.client import Client
from fabwatch.cli.options import HtmlFile, Json, TokenFile, Url, parsing
from fabwatch.cli.terminal import STDOUT, check_page_path, print_json, save, show, working
from fabwatch.model.api import ReportJson
from fabwatch.report.period_page import period_page
from fabwatch.report.period_text import report_lines
from fabwatch.report.sheet import work_csv
from fabwatch.util.errors import InputError
from fabwatch.util.units import parse_moment


def report(
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Such as 2026-01-01, or 30d for that long ago. Default: 7 days before the end.",
        ),
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Default: now.")] = None,
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
    csv: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the work list for a spreadsheet. - is stdout."),
    ] = None,
    html: HtmlFile = None,
) -> None:
    """Compare a period's cost with the one before, and list repeat offenders and repairs to do.

    Example: fabwatch report --since 30d --html month.html --csv work.csv
    """
    if csv and (csv == html or (csv == STDOUT and as_json)):
        raise InputError("two outputs would go to one place; give --csv a file of its own")
    if html:
        check_page_path(html, as_json)
    for flag, text in (("--since", since), ("--until", until)):
        with parsing(flag):
            parse_moment(text or "0s", time.time())
    # "7d" is sent as typed, since it is the daemon's clock that counts.
    query = [(name, text) for name, text in (("start", since), ("end", until)) if text]
    with working("Asking the daemon"):
        answer: ReportJson = Client(url, token_file=token_file).get("report", "period", query)
    if html:
        save(html, period_page(answer))
    if csv:
        # Excel needs the byte order mark to read UTF-8.
        save(csv, work_csv(answer), "utf-8" if csv == STDOUT else "utf-8-sig")
    if as_json:
        print_json(answer)
    elif not (html or csv):
        show(report_lines(answer))
