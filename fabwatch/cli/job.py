"""`fabwatch job`"""

from collections.abc import Mapping
from typing import Annotated, Any
from urllib.parse import quote

import typer

from fabwatch.cli.client import Client
from fabwatch.cli.options import Json, TokenFile, Url
from fabwatch.cli.terminal import print_json, say
from fabwatch.model.units import plural, some
from fabwatch.model.wording import job_text, observed_text, range_text, total_text
from fabwatch.report.words import minute

_MOST_SHOWN = 30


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
    answer = client.get(f"jobs/{quote(name, safe='', errors='replace')}", "verdict")
    if as_json:
        print_json(answer)
        return
    runs = answer["runs"]
    say(f"{job_text(answer['job'], runs[-1]['title'])}: {answer['summary']}", "bold")
    for number, run in enumerate(runs, 1):
        say()
        _show(run, f"Run {number}" if len(runs) > 1 else "Run")
        if len(runs) > 1:
            say(f"  {run['summary']}")


def _show(run: Mapping[str, Any], label: str) -> None:
    since = f" from {minute(run['start'])}" if run["start"] else ""
    until = "still running" + (" when the scheduler last answered" if run["stale"] else "")
    if not run["running"]:
        until = f"{run['outcome'] or 'ended'} at {minute(run['end'])}"
    hosts = f" on {some(run['nodes'], 4)}" if run["nodes"] else ""
    say(f"{label}{since}, {until}: {plural(run['gpus'], 'GPU')}{hosts}")
    if run["gpu_hours_lost"]["high"]:
        causes = ", ".join(run["gpu_hours_lost_to"])
        now = range_text(run["utilization_loss"], 100, "%")
        say(
            f"  Cost: {total_text(run)} to {causes}"
            + (f"; losing {now} now." if run["running"] else ".")
        )
    if run["observed"]:
        say(f"  {observed_text(run['observed'])}")
    events = run["events"]
    bounces = [event for event in events if event["kind"] == "bounce"]
    hidden = {id(event) for event in bounces[:-_MOST_SHOWN]}
    if hidden:
        say(f"  {plural(len(hidden), 'earlier bounce')} left out: use --json to see them all.")
    for event in (each for each in events if id(each) not in hidden):
        kind = f"{event['kind']} #{event['incident']}" if "incident" in event else event["kind"]
        say(f"  {minute(event['time'])}  {kind}: {event['summary']}")
        if event.get("incident", 0) == run["incident"]:
            say(f"    Action: {event['action']}")
    if not events:
        say("  No event on its links.")
