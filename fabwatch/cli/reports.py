"""`fabwatch link` and `report`, which can also write a page of HTML."""

from typing import Annotated

import typer

from fabwatch.cli.client import Client
from fabwatch.cli.options import (
    CsvFile,
    HtmlFile,
    Json,
    SinceAWeek,
    TokenFile,
    Until,
    Url,
    time_query,
)
from fabwatch.cli.terminal import (
    check_csv_path,
    check_page_path,
    print_json,
    save,
    save_csv,
    show,
    working,
)
from fabwatch.model.api import LinkDetailJson
from fabwatch.model.period import ReportJson
from fabwatch.report.link import link_lines
from fabwatch.report.link_page import link_page
from fabwatch.report.period_page import period_page
from fabwatch.report.period_text import report_lines
from fabwatch.report.spreadsheet import work_csv


def link(
    name: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="Either end as NODE:PORT, a cable's label or an incident's number."
        ),
    ],
    hours: Annotated[
        float, typer.Option(metavar="H", show_default=False, help="How far back. Default: 24.")
    ] = 24,
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
    html: HtmlFile = None,
) -> None:
    """Show one link: its ends, modules, BER and light, incidents and bounces.

    Example: fabwatch link leaf07:17

    For a warranty claim: fabwatch link leaf07:17 --hours 168 --html claim.html
    """
    if html:
        check_page_path(html, as_json)
    client = Client(url, token_file=token_file)
    answer: LinkDetailJson = client.get("link", "ends", [("name", name), ("hours", hours)])
    if html:
        save(html, link_page(answer, hours))
    if as_json:
        print_json(answer)
    elif not html:
        show(link_lines(answer, hours))


def report(
    since: SinceAWeek = None,
    until: Until = None,
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
    csv: CsvFile = None,
    html: HtmlFile = None,
) -> None:
    """Compare a period's cost with the one before, and list repeat offenders and repairs to do.

    Example: fabwatch report --since 30d --html month.html --csv work.csv
    """
    check_csv_path(csv, html, as_json)
    if html:
        check_page_path(html, as_json)
    query = time_query("start", "--since", since) + time_query("end", "--until", until)
    with working("Asking the daemon"):
        answer: ReportJson = Client(url, token_file=token_file).get("report", "period", query)
    if html:
        save(html, period_page(answer))
    if csv:
        save_csv(csv, work_csv(answer))
    if as_json:
        print_json(answer)
    elif not (html or csv):
        show(report_lines(answer))
