"""`fabwatch analyze`"""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from fabwatch.cli.options import ConfigFile, Json
from fabwatch.cli.terminal import print_json, say, show_incidents, warn, with_progress
from fabwatch.model.errors import InputError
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
    from fabwatch import files
    from fabwatch.config import load_config
    from fabwatch.engine.engine import Engine
    from fabwatch.model.snapshot import Inputs
    from fabwatch.offline.analysis import analyse, mismatches
    from fabwatch.offline.replay import Replay

    settings = load_config(config)
    warnings: list[str] = []
    for folder in filter(Path.is_dir, paths):
        topology = topology or _existing(folder / "topology.csv")
        jobs = jobs or _existing(folder / "jobs.csv")
    topology = topology or settings.topology
    tables = [jobs] if jobs else [scheduler.path for scheduler in settings.scheduler]
    inputs = Inputs(
        plan=files.load_topology(topology, warnings.append) if topology else None,
        jobs=tuple(x for table in tables for x in files.load_jobs(table, warnings.append))
        if tables
        else None,
    )
    traces = []
    for path in paths:
        trace = files.load_trace(path / "trace.parquet" if path.is_dir() else path, warnings.append)
        if not any(trace.known(name).any() for name in (*trace.counters, *trace.gauges)):
            raise InputError(f"{path}: it has a header, but no values")
        traces.append(trace)

    replay = Replay(traces)
    warnings += mismatches(replay.ports, inputs, replay.start, replay.end)
    engine = Engine(settings.rules, replay.interval, settings.fabric)
    steps = with_progress(
        replay.steps(), "Analysing", (replay.end - replay.start) / replay.interval
    )
    report = analyse(engine, steps, inputs).to_json() | {"warnings": warnings}
    if as_json:
        print_json(report)
    else:
        _show(report)


def _existing(path: Path) -> Path | None:
    return path if path.exists() else None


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
