"""`fabwatch link`"""

from typing import Annotated

import typer

from fabwatch.cli.client import Client
from fabwatch.cli.options import HtmlFile, Json, TokenFile, Url
from fabwatch.cli.terminal import check_page_path, print_json, save, show
from fabwatch.model.api import LinkDetailJson
from fabwatch.report.link_page import link_page
from fabwatch.report.link_text import link_lines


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
