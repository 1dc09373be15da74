"""Gets the evidence for an audit, from a file or from the live fabric."""

import asyncio
import time
from dataclasses import replace
from pathlib import Path

from fabwatch.collectors.detect import detect
from fabwatch.config.schema import Config, named
from fabwatch.model.batch import Batch, Row, SourceInfo
from fabwatch.model.plan_names import as_reported
from fabwatch.model.snapshot import Inputs
from fabwatch.model.source_health import SourceHealth
from fabwatch.model.topology import Topology
from fabwatch.offline.audit.data import AuditData, data_from_reading, data_from_trace
from fabwatch.offline.captures.identity import read_plan, unify_port_names
from fabwatch.offline.captures.series import unlisted_adapters
from fabwatch.offline.inspection import inspect
from fabwatch.offline.recording import load_recording
from fabwatch.offline.spool import is_trace
from fabwatch.offline.verdict import MAY_BE_MISSING
from fabwatch.runtime import files
from fabwatch.util.errors import InputError, SourceError
from fabwatch.util.units import iso_time


def gather(
    config: Config,
    path: Path | None,
    topology: Path | None,
    since: float | None,
    warn: files.Warn,
    routes: Path | None = None,
) -> AuditData:
    now = time.time()
    tables = files.load_routes(routes) if routes else None
    namer, contents = config.namer(warn), None
    if path and not is_trace(path) and not any(path.glob("trace.*")):
        contents = inspect(path, now, namer, cable_list=config.cable_list)
        if contents.log and contents.log.lines:
            warn(f"{path}: audit skips its log lines; give the file to analyze")
    if path and (contents is None or contents.format == "trace"):
        replay, inputs, warnings, *_ = load_recording(config, [path], topology, None)
        for warning in warnings:
            warn(warning)
        if since and since > replay.end:
            span = f"{iso_time(replay.start)} to {iso_time(replay.end)}"
            raise InputError(f"--since is after the trace; give a time from {span}")
        if replay.end > replay.start:
            return data_from_trace(config.rules, replay, replace(inputs, routes=tables), since)
        (now, batches), plan = next(replay.steps()), inputs.plan
    else:
        topology = topology or config.topology
        plan = files.load_topology(topology, warn, namer, config.cable_list) if topology else None
        if contents is None and plan and tables and not config.collector:
            batches = []
        elif contents is None:
            batches = asyncio.run(_sweep(config, warn))
        elif path and contents.format == "topology" and plan is None:
            batches, plan = [], config.load_plan(path, lambda _: None)
        elif contents.ports and contents.format != "slurm-topology":
            for warning in contents.warnings:
                warn(f"{path}: {warning}")
            (contents,) = unify_port_names([contents], read_plan(topology, namer))
            seen = Topology(tuple(contents.nodes), tuple(contents.links))
            seen = seen.with_addresses(contents.lids, contents.port_guids)
            plan = plan and as_reported(plan.at(now), contents.ports)
            if plan and not {node.name for node in plan.nodes} & {node.name for node in seen.nodes}:
                warn(f"{topology} and {path} have no node in common")
            batches = [replace(contents.values or Batch(SourceInfo("file"), (), 0), topology=seen)]
            if absent := unlisted_adapters(contents, plan.links if plan else ()):
                rows = [Row(port, {}, {"up": 0}) for port in sorted(absent, key=str)]
                batches.append(Batch.from_rows(SourceInfo("plan"), 0, rows))
        else:
            raise InputError(f"{path}: it holds no links or ports to audit")
    if since and since >= now:
        raise InputError("--since must be in the past")
    ends = (port for x in batches if x.topology for link in x.topology.links for port in link[:2])
    plan = plan and as_reported(plan.at(now), [*ends, *(port for x in batches for port in x.ports)])
    seconds, partial = now - since if since else None, bool(contents and contents.partial)
    return data_from_reading(config.rules, batches, Inputs(plan, routes=tables), seconds, partial)


async def _sweep(config: Config, warn: files.Warn) -> list[Batch]:
    """Read every source once. One that fails leaves the others to be audited."""
    context = config.context(time.time, warn)
    batches, failures = [], []
    # A log has no ports, and its empty batch would hide another source's failure.
    collectors = [x for x in named(config.collector or detect()[0]) if x[1].type != "log"]
    if config.collector and not collectors:
        raise InputError("the config has only log collectors, and audit needs one that reads ports")
    for name, settings in collectors:
        collector = settings.build(name, context)
        collector.expect_one_sweep()
        try:
            async with asyncio.timeout(settings.timeout):
                batches += await collector.batches()
            if failing := collector.describe(SourceHealth(name, time.time())).failing:
                failures.append(f"{name}: {failing:,} of its targets did not answer")
        except (SourceError, TimeoutError) as error:
            failures.append(f"{name}: {str(error) or 'no answer'}")
        finally:
            await collector.close()
    if not batches:
        raise SourceError("; ".join(failures))
    for failure in failures:
        warn(f"{failure}; ports {MAY_BE_MISSING}")
    return batches
