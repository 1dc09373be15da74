"""The commands that report on one link, one job or a period: `link`, `job` and `report`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from fabwatch.cli.client import Client
from fabwatch.cli.options import HtmlFile, Json, TokenFile, Url, parsing
from fabwatch.cli.terminal import STDOUT, check_page_path, print_json, save, say, show, working
from fabwatch.model.api import JobDetailJson, LinkDetailJson, ReportJson
from fabwatch.model.run import BounceJson, RunJson
from fabwatch.model.wording import job_text, observed_text, range_text, total_text
from fabwatch.report.hardware import work_csv
from fabwatch.report.link import link_lines
from fabwatch.report.link_page import link_page
from fabwatch.report.period_page import period_page
from fabwatch.report.period_text import report_lines
from fabwatch.report.text import minute
from fabwatch.util.errors import InputError
from fabwatch.util.units import list_some, parse_moment, plural

_MAX_BOUNCES = 30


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


def job(
    name: Annotated[str, typer.Argument(metavar="ID", help="The job's id, or its name.")],
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Did the network kill or slow this job? List every event on its links, and conclude.

    Example: fabwatch job 8401413
    """
    client = Client(url, token_file=token_file)
    answer: JobDetailJson = client.get(f"jobs/{quote(name, safe='', errors='replace')}", "verdict")
    if as_json:
        print_json(answer)
        return
    runs = answer["runs"]
    say(f"{job_text(answer['job'], runs[-1]['title'])}: {answer['summary']}", "bold")
    for number, run in enumerate(runs, 1):
        say()
        _show_run(run, f"Run {number}" if len(runs) > 1 else "Run")
        if len(runs) > 1:
            say(f"  {run['summary']}")


def _show_run(run: RunJson, label: str) -> None:
    since = f" from {minute(run['start'])}" if run["start"] else ""
    until = "still running" + (" when the scheduler last answered" if run["stale"] else "")
    if run["end"]:
        until = f"{run['outcome'] or 'ended'} at {minute(run['end'])}"
    hosts = f" on {list_some(run['nodes'], 4)}" if run["nodes"] else ""
    say(f"{label}{since}, {until}: {plural(run['gpus'], 'GPU')}{hosts}")
    blind = run["verdict"] == "blind"
    if run["gpu_hours_lost"]["high"]:
        causes = ", ".join(run["gpu_hours_lost_to"])
        now = range_text(run["utilization_loss"], 100, "%")
        say(
            f"  Cost{' of what was seen' * (not run.get('priced', not blind))}:"
            f" {total_text(run)} to {causes}"
            + (
                f"; losing {now} now."
                if run["utilization_loss"]["high"] and run["running"]
                else "."
            )
        )
    if run["observed"]:
        say(f"  {observed_text(run['observed'])}")
    events = run["events"]
    bounces = [event for event in events if "times" in event]
    _show_bounces([each for each in bounces if not each["explained"]], "bounce")
    culprit = {(port["node"], port["port"]) for port in run["ports"]}
    for event in (each for each in events if "incident" in each):
        say(f"  {minute(event['time'])}  {event['kind']} #{event['incident']}: {event['summary']}")
        is_own = any((port["node"], port["port"]) in culprit for port in event["ports"])
        if is_own and event["incident"] == run["incident"]:
            say(f"    Action: {event['action']}")
    _show_bounces([each for each in bounces if each["explained"]], "restart")
    if not events:
        say("  No event was seen on its links." if blind else "  No event on its links.")


def _show_bounces(bounces: Sequence[BounceJson], name: str) -> None:
    if (hidden := len(bounces) - _MAX_BOUNCES) > 0:
        say(f"  {plural(hidden, f'earlier {name}')} left out: use --json to see them all.")
    for event in bounces[-_MAX_BOUNCES:]:
        say(f"  {minute(event['time'])}  bounce: {event['summary']}")
