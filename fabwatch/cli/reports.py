"""The commands that ask the daemon for a report: `link`, `job`, `report` and `what-if`."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from fabwatch.cli.client import Client
from fabwatch.cli.options import (
    PAST_HELP,
    ConfigFile,
    HtmlFile,
    JobsFile,
    Json,
    TokenFile,
    Url,
    time_query,
)
from fabwatch.cli.terminal import (
    STDOUT,
    check_page_path,
    print_json,
    save,
    say,
    show,
    warn,
    working,
)
from fabwatch.model.api import JobDetailJson, LinkDetailJson, ReportJson, WhatIfJson
from fabwatch.model.run import BounceJson, RunJson
from fabwatch.model.wording import job_text, observed_text, range_text, total_text
from fabwatch.report.hardware import work_csv
from fabwatch.report.link import link_lines
from fabwatch.report.link_page import link_page
from fabwatch.report.period_page import period_page
from fabwatch.report.period_text import report_lines
from fabwatch.report.text import heading, minute
from fabwatch.util.errors import InputError
from fabwatch.util.units import list_some, plural

_MAX_BOUNCES = 30
_MAX_JOBS = 20
_VERDICTS = {
    "safe": ("SAFE", "bold green"),
    "probably": ("PROBABLY safe", "bold yellow"),
    "unknown": ("CANNOT TELL if it is safe", "bold yellow"),
    "unsafe": ("NOT SAFE", "bold red"),
}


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
        typer.Option(metavar="TIME", help=f"{PAST_HELP} Default: 7 days before the end."),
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
    query = time_query("start", "--since", since) + time_query("end", "--until", until)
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


def what_if(
    targets: Annotated[
        list[str], typer.Argument(help="Switches, hosts, racks, NODE:PORT, or cables' labels.")
    ],
    url: Url = None,
    token_file: TokenFile = None,
    topology: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use this cabling table, not a daemon.")
    ] = None,
    jobs: JobsFile = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Is it safe to take these links or switches down now, all together?

    Example: fabwatch what-if spine03 leaf07:40
    """
    if topology and url:
        raise InputError("give --url or --topology, not both")
    if topology:
        answer = _what_if_from_files(targets, topology, jobs, config)
    elif jobs or config:
        raise InputError("--jobs and --config go with --topology; a daemon has its own")
    else:
        client = Client(url, token_file=token_file)
        answer = client.get("what-if", "safe", [("target", each) for each in targets])
    if as_json:
        print_json(answer)
    else:
        _show_what_if(answer)


def _what_if_from_files(
    targets: list[str], topology: Path, jobs: Path | None, config: Path | None
) -> WhatIfJson:
    from fabwatch.config.schema import load_config
    from fabwatch.engine.engine import Engine
    from fabwatch.engine.impact import what_if as analysis
    from fabwatch.formats.hostlist import expand_bracketed
    from fabwatch.model.names import find
    from fabwatch.model.snapshot import Inputs
    from fabwatch.runtime import files

    settings = load_config(config)
    plan = settings.load_plan(topology, warn)
    inputs = Inputs(plan, files.load_jobs(jobs, warn) if jobs else None)
    snapshot, _ = Engine(settings.rules, settings.interval).step(time.time(), (), inputs)
    names = expand_bracketed(targets, lambda x: find(snapshot, x))
    return analysis.what_if(settings.rules, snapshot, names, is_plan=True)


def _show_what_if(answer: WhatIfJson) -> None:
    what = f"{list_some(answer['targets'])} ({plural(answer['links'], 'link')})"
    words, style = _VERDICTS[answer["verdict"]]
    why = f": {'; '.join(answer['reasons'])}" if answer["reasons"] else ""
    say(f"{words} to take down {what}{why}.", style)
    jobs = answer["jobs"]
    money = answer["money"]
    price = f", {range_text(money['per_hour'])} {money['currency']} an hour" if money else ""
    lost = f", losing the work of {range_text(answer['gpus_lost'])} GPUs{price}" if jobs else ""
    say(f"  Jobs touched:      {len(jobs):,}{lost}")
    for each in jobs[:_MAX_JOBS]:
        loss = range_text(each["utilization_loss"], 100, "%")
        fate = "aborted" if each["aborted"] else f"loses {loss}"
        say(f"    {job_text(each['job'], each['title'])}, {plural(each['gpus'], 'GPU')}: {fate}")
    if len(jobs) > _MAX_JOBS:
        say(f"    and {len(jobs) - _MAX_JOBS:,} more: use --json to see them all")
    say(f"  Hosts cut off:     {list_some(answer['hosts_cut_off']) or 'none'}")
    if adapters := [f"{port['node']}:{port['port']}" for port in answer["adapters_cut_off"]]:
        say(f"  Adapters cut off:  {list_some(adapters, 3)}")
    if ratio := answer["oversubscription"]:
        before, after = (_ratio(ratio[when]) for when in ("before", "after"))
        say(f"  Oversubscription:  {before} -> {after}, at {ratio['switch']}")
    gbps = answer["bisection_gbps"]
    if gbps["before"]:  # It is zero if no cabling is known.
        say(f"  Bisection:         {gbps['before']:,.0f} -> {gbps['after']:,.0f} Gb/s")
    for note in answer["notes"]:
        say(f"  {note}")


def _ratio(value: float | None) -> str:
    return "no uplink" if value is None else f"{value:g}:1"
