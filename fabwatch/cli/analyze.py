"""`fabwatch analyze`"""

import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fabwatch.cli.options import (
    PAST_HELP,
    ConfigFile,
    HtmlFile,
    JobsFile,
    Json,
    Until,
    parsing,
    past_time,
)
from fabwatch.cli.terminal import (
    STDOUT,
    check_page_path,
    print_json,
    save,
    say,
    show,
    show_incidents,
    warn,
    with_progress,
    working,
)
from fabwatch.model.wording import bad_readings_text, job_text, range_text, total_text
from fabwatch.offline.verdict import ONLY_LOGS, UNPROVEN, cannot_show_lines, verdict_text
from fabwatch.report.text import MAX_SHOWN, Line, left_out, span_text
from fabwatch.util.errors import InputError
from fabwatch.util.units import list_some, parse_duration, plural

if TYPE_CHECKING:
    from fabwatch.config.fabric import FabricConfig
    from fabwatch.offline.analysis import Analysis, AnalysisJson
    from fabwatch.report.period import TraceLog


def analyze(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Traces, a folder that emulate wrote, logs, a job's output, or saved snapshots of"
            " anything that inspect reads.",
            show_default=False,
        ),
    ] = None,
    topology: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A cabling table, or ibnetdiscover output.")
    ] = None,
    jobs: JobsFile = None,
    pace: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Jobs' step times or tensor activity.")
    ] = None,
    routes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Forwarding tables, from dump_fts.")
    ] = None,
    config: ConfigFile = None,
    as_json: Json = False,
    html: HtmlFile = None,
    prometheus: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Read exporters' series from this server, not files."),
    ] = None,
    start: Annotated[
        str | None,
        typer.Option(metavar="TIME", help=PAST_HELP),
    ] = None,
    end: Until = None,
    step: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Default: as scraped, up to 10,000 steps."),
    ] = None,
    select: Annotated[
        str | None,
        typer.Option(metavar="LABELS", help="""Only series that match, as in 'cluster="a"'."""),
    ] = None,
    token_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A file with the server's bearer token.")
    ] = None,
    ca_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The server's CA, in PEM.")
    ] = None,
) -> None:
    """Find the incidents that the daemon would have raised in recorded data.

    Example: fabwatch analyze trace.csv --topology cabling.csv --jobs jobs.csv

    Example: fabwatch analyze run1 --html report.html

    Example: fabwatch analyze slurm-123.out

    Example: fabwatch analyze --prometheus http://prometheus:9090 --start 7d
    """
    from fabwatch.offline.recording import load_recording, with_inputs
    from fabwatch.offline.report import analyze_recording

    if bool(paths) == bool(prometheus):
        raise InputError("give either files to analyse, or --prometheus URL --start TIME")
    if not prometheus and any((start, end, step, select, token_file, ca_file)):
        raise InputError(
            "--start, --end, --step, --select, --token-file and --ca-file need --prometheus"
        )
    if html:
        from fabwatch.report.period import TraceLog  # It loads pandas.

        check_page_path(html, as_json)
    settings, log = fabric_config(config), TraceLog() if html else None
    with ExitStack() as stack:
        if prometheus:
            from fabwatch.config.schema import load_config
            from fabwatch.offline.look_back import LookBack, PrometheusServer

            times = _times(start, end, step)
            server = stack.enter_context(
                closing(PrometheusServer(prometheus, select or "", token_file, ca_file))
            )
            with working("Asking Prometheus"):
                past = LookBack(server, load_config(config), *times)
                recording = with_inputs(settings, past, past.warnings, topology, jobs, pace, routes)
        else:
            with working("Reading"):
                recording = load_recording(settings, paths or [], topology, jobs, pace, routes)
        replay = recording.replay
        count = (replay.end - replay.start) / replay.interval
        steps = with_progress(replay.steps(), "Analysing", count)
        report, analysis = analyze_recording(settings, recording, steps, *[log.add] if log else ())
    if html:
        has_counters = not (recording.logs and recording.logs.are_alone)
        save(html, _page(settings.fabric, report, analysis, log if has_counters else None))
    if as_json:
        print_json(report)
    elif html != STDOUT:
        _show(report)


def fabric_config(path: Path | None) -> "FabricConfig":
    """Load the config. With no file, skip the slow import of sources and receivers."""
    if path is None:
        from fabwatch.config.fabric import FabricConfig

        return FabricConfig()
    from fabwatch.config.schema import load_config

    return load_config(path)


def _times(
    start: str | None, end: str | None, step: str | None
) -> tuple[float, float, float | None]:
    if not start:
        raise InputError("--prometheus needs --start, such as --start 7d")
    now = time.time()
    first = past_time("--start", start, now)
    last = min(past_time("--end", end, now), now) if end else now
    with parsing("--step"):
        seconds = parse_duration(step) if step else None
    if not 0 <= first < last:
        raise InputError("--start must be in the past, and before --end; 7d is seven days ago")
    return first, last, seconds


def _caveats(report: "AnalysisJson") -> list[str]:
    bad = [f"Source {x}: {bad_readings_text(y)}." for x, y in report["bad_readings"].items()]
    # With logs alone, the verdict says it all.
    unseen = cannot_show_lines(report, report["links"]) if not _is_of_logs(report) else ()
    return [*bad, *_events_text(report), *unseen]


def _is_of_logs(report: "AnalysisJson") -> bool:
    return ONLY_LOGS in report["reasons"]


def _events_text(report: "AnalysisJson") -> list[str]:
    counts = Counter[str]()
    for event in report.get("events", ()):
        counts[event["type"]] += event.get("count", 1)
    listed = list_some([f"{count:,} {type}" for type, count in counts.most_common()], 8)
    return [f"Events in the logs: {listed}. `fabwatch inspect` lists them."] * bool(counts)


def _job_verdicts(report: "AnalysisJson") -> list[list[Line]]:
    from fabwatch.report.job_log.verdict import verdict_lines

    jobs = [report["job_log"], *report["other_job_logs"]] if "job_log" in report else []
    return [[Line(list_some(x["files"]), "dim")] * (len(jobs) > 1) + verdict_lines(x) for x in jobs]


def _page(fabric: str, report: "AnalysisJson", main: "Analysis", log: "TraceLog | None") -> str:
    """Build the HTML report. It charts only what counters cover, so not a log's other clocks."""
    from fabwatch.report import markup
    from fabwatch.report.period_page import period_page

    notes = [verdict_text(report)] * (report["verdict"] == UNPROVEN or not log)
    notes = [*report["warnings"], *notes, *_caveats(report)]
    ids = {each.id for each in main.incidents} if log else set()
    apart = [markup.incident_card(x, {}) for x in report["incidents"] if x["id"] not in ids]
    jobs = [markup.tag("p", x.lead, x.text) for each in _job_verdicts(report) for x in each]
    first = [
        *[markup.section("The job's own output", jobs)] * bool(jobs),
        *[markup.section("Incidents in the logs alone", apart)] * bool(apart),
    ]
    if not log:
        return markup.document(f"Log report: {fabric}", _span(report), first, markup.notes(notes))
    charted = [x for x in report["incidents"] if x["id"] in ids]
    return period_page(log.report(fabric, main.start, charted, notes), first)


def _span(report: "AnalysisJson") -> str:
    return span_text(report["start"], report["end"]) if report["start"] else "No dates"


def _show(report: "AnalysisJson") -> None:
    for warning in report["warnings"]:
        warn(warning)
    incidents, jobs = report["incidents"], _job_verdicts(report)
    show(line for each in jobs[:MAX_SHOWN] for line in (*each, Line()))
    for text in left_out(len(jobs), MAX_SHOWN):
        say(text)
    is_of_jobs = all(event["origin"] == "job" for event in report.get("events", ()))
    if jobs and is_of_jobs and _is_of_logs(report) and not incidents:
        say("This is the job's own account. No counter was read, so no link is cleared.", "dim")
        return
    is_priced = report["gpu_hours_lost"]["high"] or all(x["impact"]["priced"] for x in incidents)
    is_priced = is_priced and (report["verdict"] != UNPROVEN or report["gpu_hours_lost"]["high"])
    title = f"{_span(report)}: {plural(len(incidents), 'incident')}"
    if report["gpu_hours_lost"]["high"] or not _is_of_logs(report):
        title += f" on {plural(report['links'], 'link')},"
        title += f" {total_text(report) if is_priced else 'cost unknown'}"
    say(title, "bold")
    harmed = [job for job in report["jobs"] if job["gpu_hours_lost"]["high"]]
    for job in harmed[:MAX_SHOWN]:
        lost = range_text(job["gpu_hours_lost"])
        name = job_text(job["job"], job["title"])
        killed = ", and was probably killed" if job["effect"] == "killed" else ""
        say(f"  {name}, {plural(job['gpus'], 'GPU')}: lost {lost} GPU-hours{killed}")
    for text in left_out(len(harmed), MAX_SHOWN):
        say(f"  {text}")
    show_incidents(incidents[:MAX_SHOWN], ongoing=False)
    for text in left_out(len(incidents), MAX_SHOWN):
        say()
        say(text)
    say()
    say(verdict_text(report), "bold")
    for text in _caveats(report):
        say(text, "dim")
