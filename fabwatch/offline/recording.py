"""Traces with their cabling and jobs, read and checked against each other."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fabwatch import files
from fabwatch.config import Config
from fabwatch.model.errors import InputError
from fabwatch.model.snapshot import Inputs
from fabwatch.model.topology import Port
from fabwatch.offline.replay import Replay


class Recording(NamedTuple):
    replay: Replay
    inputs: Inputs
    warnings: list[str]


def load_recording(
    config: Config, paths: Sequence[Path], topology: Path | None, jobs: Path | None
) -> Recording:
    """A folder stands for the trace, topology and jobs files in it."""
    warnings: list[str] = []
    traces = []
    for path in paths:
        if path.is_dir():
            topology, jobs = topology or _inside(path, "topology"), jobs or _inside(path, "jobs")
            path = _inside(path, "trace") or path / "trace.parquet"
        trace = files.load_trace(path, warnings.append)
        if not any(trace.known(name).any() for name in (*trace.counters, *trace.gauges)):
            raise InputError(f"{path}: it has a header, but no values")
        traces.append(trace)
    topology = topology or config.topology
    tables = [jobs] if jobs else [scheduler.path for scheduler in config.scheduler]
    listed = tuple(job for table in tables for job in files.load_jobs(table, warnings.append))
    plan = files.load_topology(topology, warnings.append) if topology else None
    replay, inputs = Replay(traces), Inputs(plan, listed if tables else None)
    warnings += _mismatches(replay.ports, inputs, replay.start, replay.end)
    return Recording(replay, inputs, warnings)


def _inside(folder: Path, stem: str) -> Path | None:
    return min(folder.glob(f"{stem}.*"), default=None)


def _mismatches(ports: Sequence[Port], inputs: Inputs, start: float, end: float) -> Iterator[str]:
    """Files that do not fit together would otherwise look like a fabric with nothing to lose."""
    traced = {port[:2] for port in ports}
    planned = [port for link in inputs.plan.links for port in link[:2]] if inputs.plan else []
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
    if lost := [
        x.name
        for x in during
        if not any(n in nodes or n.partition(".")[0] in nodes for n in x.nodes)
    ]:
        yield f"no host of these jobs is in the trace or the topology: {', '.join(lost[:10])}"
