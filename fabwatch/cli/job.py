"""`fabwatch job`"""

from collections.abc import Sequence
from typing import Annotated
from urllib.parse import quote

import typer

from fabwatch.cli.client import Client
from fabwatch.cli.options import Json, TokenFile, Url
from fabwatch.cli.terminal import print_json, say
from fabwatch.model.api import JobDetailJson
from fabwatch.model.run import BounceJson, RunJson
from fabwatch.model.wording import job_text, observed_text, range_text, total_text
from fabwatch.report.words import minute
from fabwatch.util.units import list_some, plural

_MAX_BOUNCES = 30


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
        _show(run, f"Run {number}" if len(runs) > 1 else "Run")
        if len(runs) > 1:
            say(f"  {run['summary']}")


def _show(run: RunJson, label: str) -> None:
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
