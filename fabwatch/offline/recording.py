"""Traces and snapshots with their cabling and jobs, read and checked against each other."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from fabwatch.config.fabric import FabricConfig
from fabwatch.engine.detectors.link_down import Missing, VanishedDetector
from fabwatch.engine.engine import Engine
from fabwatch.model.plan_names import as_reported
from fabwatch.model.snapshot import Inputs
from fabwatch.model.topology import Port
from fabwatch.offline.coverage import Coverage
from fabwatch.offline.replay import Replay, Steps, open_replay
from fabwatch.offline.spool import is_trace
from fabwatch.runtime import files
from fabwatch.util.hostnames import short_host
from fabwatch.util.units import list_some

if TYPE_CHECKING:
    from fabwatch.offline.logs.saved import SavedLogs


class Recording(NamedTuple):
    replay: Steps
    inputs: Inputs
    warnings: list[str]
    engine: Engine
    coverage: Coverage  # The engine fills it in as it runs.
    logs: "SavedLogs | None" = None


def load_recording(
    config: FabricConfig,
    paths: Sequence[Path],
    topology: Path | None,
    jobs: Path | None,
    pace: Path | None = None,
    routes: Path | None = None,
) -> Recording:
    """Load traces, captures and logs. A folder that is not a known format stands for its files."""
    warnings: list[str] = []
    if all(map(is_trace, paths)):
        replay = open_replay(list(dict.fromkeys(paths)), warnings.append)
        return with_inputs(config, replay, warnings, topology, jobs, pace, routes)
    # The readers of every other format are slow to import.
    from fabwatch.offline.captures.identity import read_plan
    from fabwatch.offline.captures.input_files import read_input_files
    from fabwatch.offline.captures.series import CaptureSeries, arrange
    from fabwatch.offline.logs.clocks import dated
    from fabwatch.offline.logs.saved import arrange_logs
    from fabwatch.offline.logs.steps import LogSteps

    namer = config.namer(lambda _: None)  # Its warnings come with the topology's.
    own = config.log_shape, config.cable_list
    given = read_input_files(paths, namer, warnings.append, *own)
    if given.hosts and given.hosts != config.hosts:
        config = config.model_copy(update={"hosts": given.hosts})
        # Snapshots are named as they are read. A pipe cannot be read again.
        if given.snapshots and all(x.is_file() or x.is_dir() for x in paths):
            warnings, namer = [], config.namer(lambda _: None)
            given = read_input_files(paths, namer, warnings.append, *own)
    topology, jobs = topology or given.topology, jobs or given.jobs
    rest = warnings, topology, jobs, pace, routes or given.routes
    traced, cabling = None, []
    if given.trace_files or given.traces:
        traced = open_replay(given.trace_files, warnings.append, given.traces)
    if given.snapshots:
        plan = read_plan(topology or config.topology, namer)
        moments = arrange(given.snapshots, plan, warnings.append)
        series = CaptureSeries(moments, traced, warnings.append)
        recording, cabling = with_inputs(config, series, *rest, series.missing_at), [series.first]
        series.plan = recording.inputs.plan and as_reported(recording.inputs.plan, series.ports)
    elif traced:
        recording = with_inputs(config, traced, *rest)
    else:
        recording = with_inputs(config, LogSteps(dated(given.logs)), *rest, has_ports=False)
    if not given.logs:
        return recording
    counted = recording.replay if traced or given.snapshots else None
    logs = arrange_logs(given, recording.inputs, counted, traced, cabling, warnings.append)
    return recording._replace(replay=logs.joined, logs=logs)


def with_inputs(
    config: FabricConfig,
    replay: Steps,
    warnings: list[str],
    topology: Path | None,
    jobs: Path | None,
    pace: Path | None = None,
    routes: Path | None = None,
    missing_at: Callable[[float], Sequence[Missing]] | None = None,
    has_ports: bool = True,
) -> Recording:
    """Load the other inputs, and build the engine. Only saved output has `missing_at`."""
    topology = topology or config.topology
    tables = [jobs] if jobs else config.jobs_tables()
    listed = tuple(job for table in tables for job in files.load_jobs(table, warnings.append))
    plan = config.load_plan(topology, warnings.append) if topology else None
    pace_tables = [pace] if pace else config.pace_tables()
    paces = [each for table in pace_tables for each in files.load_pace(table, warnings.append)]
    routes = routes or config.routes
    inputs = Inputs(
        plan,
        listed if tables else None,
        paces=tuple(sorted(paces, key=lambda each: each.time)),
        routes=files.load_routes(routes) if routes else None,
        hosts=files.load_hosts(config.hosts, lambda _: None) if config.hosts else None,
    )
    if has_ports:
        warnings += _mismatches(replay.ports, inputs, replay.start, replay.end)
    is_final = bool(missing_at) or (isinstance(replay, Replay) and replay.is_one_sweep)
    rules, coverage = config.rules, Coverage(config.rules, is_final)
    vanished = VanishedDetector(rules, missing_at)
    engine = Engine(rules, replay.interval, config.fabric, vanished=vanished, coverage=coverage)
    return Recording(replay, inputs, warnings, engine, coverage)


def _mismatches(ports: Sequence[Port], inputs: Inputs, start: float, end: float) -> Iterator[str]:
    """Warn about files that do not fit together, which would look like a fabric with no losses."""
    traced = {port[:2] for port in ports}
    plan = inputs.plan and as_reported(inputs.plan, ports)
    planned = [port for link in plan.links for port in link[:2]] if plan else []
    absent = [port for port in planned if port[:2] not in traced]
    if 2 * (len(planned) - len(absent)) < min(len(planned), len(traced)):
        uncabled = min(traced - {port[:2] for port in planned})
        yield (
            f"most ports of the topology (such as {absent[0]}) are not in the trace, which has"
            f" others (such as {':'.join(uncabled)})"
        )
    nodes = {port.node for port in (*ports, *planned)}
    jobs = inputs.jobs or ()
    during = [job for job in jobs if (job.start or start) <= end and (job.end or end) >= start]
    if jobs and not during:
        yield "no job ran during the trace"
    known = {short_host(node).lower() for node in nodes}
    missing = {x.name: [y for y in x.nodes if short_host(y).lower() not in known] for x in during}
    if lost := [x.name for x in during if len(missing[x.name]) == len(x.nodes)]:
        yield f"no host of these jobs is in the trace or the topology: {list_some(lost, 10)}"
    if hosts := sorted({x for job, each in missing.items() if job not in lost for x in each}):
        yield f"these hosts of jobs are not in the trace or the topology: {list_some(hosts, 10)}"
