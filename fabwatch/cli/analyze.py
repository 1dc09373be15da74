"""`fabwatch analyze`"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fabwatch.cli.options import ConfigFile, Json
from fabwatch.cli.terminal import print_json, say, show_incidents, warn, with_progress
from fabwatch.model.units import plural
from fabwatch.model.wording import range_text

_MOST_SHOWN = 50


def analyze(
    paths: Annotated[list[Path], typer.Argument(help="Traces, or a folder that emulate wrote.")],
    topology: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A cabling table, or ibnetdiscover output.")
    ] = None,
    jobs: Annotated[Path | None, typer.Option(metavar="FILE", help="A jobs table.")] = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Run the daemon's engine over saved traces, and report what it would have raised.

    Example: fabwatch analyze trace.csv --topology cabling.csv --jobs jobs.csv
    """
    from fabwatch.config import load_config
    from fabwatch.engine.engine import Engine
    from fabwatch.offline.analysis import analyse
    from fabwatch.offline.recording import load_recording

    settings = load_config(config)
    replay, inputs, warnings = load_recording(settings, paths, topology, jobs)
    engine = Engine(settings.rules, replay.interval, settings.fabric)
    steps = with_progress(
        replay.steps(), "Analysing", (replay.end - replay.start) / replay.interval
    )
    report = analyse(settings.rules, engine, steps, inputs).to_json() | {"warnings": warnings}
    if as_json:
        print_json(report)
    else:
        _show(report)


def _show(report: Mapping[str, Any]) -> None:
    for warning in report["warnings"]:
        warn(warning)
    incidents = report["incidents"]
    say(
        f"{report['start']} to {report['end']}: {plural(len(incidents), 'incident')} on"
        f" {plural(report['links'], 'link')},"
        f" {range_text(report['gpu_hours_lost'])} GPU-hours lost",
        "bold",
    )
    for job in report["jobs"][:_MOST_SHOWN]:
        if job["gpu_hours_lost"]["high"]:
            lost = range_text(job["gpu_hours_lost"])
            say(f"  {job['job']}, {plural(job['gpus'], 'GPU')}: {lost} GPU-hours")
    show_incidents(incidents[:_MOST_SHOWN], ongoing=False)
    if len(incidents) > _MOST_SHOWN:
        say()
        say(f"And {len(incidents) - _MOST_SHOWN:,} more: use --json to see them all.")
