"""The command that says what changed."""

from typing import Annotated, get_args

import typer

from fabwatch.cli.client import Client
from fabwatch.cli.options import Json, SinceAWeek, TokenFile, Until, Url, time_query
from fabwatch.cli.terminal import print_json, show, working
from fabwatch.model.api import ChangePageJson
from fabwatch.model.changes import ChangeType
from fabwatch.report.changes import changes_lines
from fabwatch.report.text import MAX_SHOWN, seconds


def changes(
    name: Annotated[
        str, typer.Argument(metavar="[NAME]", help="Only this node, rack, link or cable.")
    ] = "",
    since: SinceAWeek = None,
    until: Until = None,
    types: Annotated[
        list[str] | None,
        typer.Option(
            "--type", metavar="TYPE", help=f"Any of {', '.join(get_args(ChangeType))}. Repeat it."
        ),
    ] = None,
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
) -> None:
    """What changed? List new cabling, speeds, modules, firmware, masters, maintenance and actions.

    Example: fabwatch changes --since tuesday

    Example: fabwatch changes leaf07 --since 90d --type module_replaced
    """
    period = *time_query("since", "--since", since), *time_query("until", "--until", until)
    wanted = ("name", name), *(("type", each) for each in types or ())
    size = [] if as_json else [("limit", MAX_SHOWN), ("fold", not types)]
    client = Client(url, token_file=token_file)
    with working("Asking the daemon"):
        answer: ChangePageJson = client.get("changes", "changes", [*period, *wanted, *size])
        # The period is fixed from here on, or a new change would shift the later pages.
        # An end would leave out what was dated by a clock that was ahead.
        is_ahead = any(seconds(x["time"]) > seconds(answer["end"]) for x in answer["changes"][:1])
        period = ("since", answer["start"]), ("until", "" if is_ahead else answer["end"])
        while as_json and (offset := answer["next_offset"]):
            page = client.get("changes", "changes", [*period, *wanted, ("offset", offset)])
            answer["changes"] += page["changes"]
            answer["next_offset"] = page["next_offset"]
    if as_json:
        print_json(answer)
    else:
        show(changes_lines(answer))
