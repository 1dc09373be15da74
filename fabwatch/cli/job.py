"""`fabwatch job`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from fabwatch.cli.client import Client
from fabwatch.cli.options import (
    Json,
    TokenFile,
    Url,
)
from fabwatch.cli.terminal import (
    print_json,
    say,
    show,
)
from fabwatch.model.api import JobDetailJson
from fabwatch.model.run import BounceJson, RunJson
from fabwatch.model.wording import job_text, observed_text, range_text, total_text
from fabwatch.report.text import heading, minute
from fabwatch.util.units import list_some, plural

_MAX_BOUNCES = 30


def job(
    name: Annotated[str, typer.Argument(metavar="ID", help="The job's id, or its name.")],
    logs: Annotated[
        list[Path] | None,
        typer.Option(
            "--log", metavar="FILE", help="The job's own output. Repeat it for each file."
        ),
    ] = None,
    url: Url = None,
    token_file: TokenFile = None,
    as_json: Json = False,
) -> None:
    """Did the network kill or slow this job? List every event on its links, and conclude.

    Example: fabwatch job 8401413 --log slurm-8401413.out
    """
    client = Client(url, token_file=token_file)
    route, log_lines = f"jobs/{quote(name, safe='', errors='replace')}", []
    answer: JobDetailJson
    if logs:
        from fabwatch.cli.job_log import job_with_log
        from fabwatch.report.job_log.verdict import verdict_lines

        answer = joined = job_with_log(client, route, name, logs)
        log_lines = [*heading("From the log alone"), *verdict_lines(joined["job_log"])]
    else:
        answer = client.get(route, "verdict")
    if as_json:
        print_json(answer)
        return
    runs = answer["runs"]
    title = runs[-1]["title"] if runs else None
    say(f"{job_text(answer['job'], title)}: {answer['summary']}", "bold")
    show(log_lines)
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
    owner = f" by {user}" if (user := run.get("user")) else ""
    say(f"{label}{owner}{since}, {until}: {plural(run['gpus'], 'GPU')}{hosts}")
    blind = run["verdict"] == "blind"
    if run["gpu_hours_lost"]["high"]:
        causes = ", ".join(run["gpu_hours_lost_to"])
        scope = "" if run.get("priced", not blind) else " of what was seen"
        loss, running = run["utilization_loss"], run["running"]
        now = f"; losing {range_text(loss, 100, '%')} now" if loss["high"] and running else ""
        say(f"  Cost{scope}: {total_text(run)} to {causes}{now}.")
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
