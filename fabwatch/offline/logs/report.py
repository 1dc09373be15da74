"""Adds to an analysis what logs show: incidents on other clocks, and jobs' own verdicts."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

from fabwatch.model.finding import Severity
from fabwatch.model.incident import IncidentJson
from fabwatch.model.kinds import Kind
from fabwatch.model.log_line import LineType, Origin
from fabwatch.model.run import Bounce
from fabwatch.offline.analysis import Analysis, AnalysisJson, JobLogJson
from fabwatch.offline.logs.clocks import BOOT, NO_CLOCK
from fabwatch.offline.logs.saved import SavedLogs
from fabwatch.offline.replay import Steps
from fabwatch.offline.verdict import FAIL, ONLY_LOGS, verdict_json
from fabwatch.report.job_log.causes import CAUSE_WITHIN
from fabwatch.report.job_log.verdict import Cause, LogVerdictJson, judge, rail_caveat
from fabwatch.report.text import link_name, seconds
from fabwatch.util.hostnames import short_host
from fabwatch.util.units import MINUTE, iso_time, list_some, plural

_MADE_UP = re.compile(r"197\d-\d\d-\d\dT[\d:.]+Z")
# These raise no incident, but a fabric that logs them is not known to be well.
_TROUBLE = {
    *(LineType.NO_ANSWER, LineType.SWEEP_FAILED, LineType.DUPLICATE_GUID, LineType.NO_ROUTE),
    *(LineType.ROUTING_FALLBACK, LineType.PFC_STORM, LineType.MODULE_ERROR, LineType.PCIE_FATAL),
}


def with_logs(
    report: AnalysisJson, logs: SavedLogs, main: Analysis, run: Callable[[Steps], Analysis]
) -> AnalysisJson:
    """Add the logs' findings to a report. `run` analyses steps with an engine of their own."""
    incidents, down = list(report["incidents"]), main.down_links() * logs.are_alone
    links = report["links"]
    for steps, base in logs.apart:
        analysis = run(steps)
        down += analysis.down_links()
        links = max(links, len(analysis.last.wiring.links))
        for each in (x.to_json() for x in analysis.incidents):
            # The same fault may be in a log that has dates, or go on after a trace.
            if not any(_covers(known, each) for known in incidents):
                each["id"] = max((x["id"] for x in incidents), default=0) + 1
                incidents.append(_undated(each, base) if base else each)
    incidents.sort(key=lambda x: x["severity"] == "info")
    jobs = sorted(_job_verdicts(logs, main), key=lambda x: x["verdict"] is not Cause.NETWORK)
    reasons = [ONLY_LOGS] if logs.are_alone else list(report["reasons"])
    reasons += [x for x in report["reasons"] if x in report["warnings"] and x not in reasons]
    reasons += [f"a log ends with {list_some(down)} down"] * bool(down)
    if troubles := Counter(
        x.type for x in logs.lines if x.type in _TROUBLE and x.origin != Origin.JOB
    ):
        listed = list_some([plural(count, f"{type} event") for type, count in troubles.items()])
        reasons.insert(0, f"the logs have {listed}")
    if any(x["verdict"] is Cause.NETWORK for x in jobs):
        reasons.insert(0, "a job's log has network errors, which alone raise no incident")
    faults = (x for x in incidents if not Kind(x["kind"]).traits.blind_spot)
    has_faults = report["verdict"] == FAIL or any(x["severity"] != "info" for x in faults)
    result: Any = report | verdict_json(has_faults, reasons)
    result |= {"incidents": incidents, "links": links}
    result |= {"events": list(logs.events(main.last.addresses))}
    result |= {"job_log": jobs[0], "other_job_logs": jobs[1:]} if jobs else {}
    if logs.are_alone:
        times = [x.time for x in logs.lines if x.time]
        result["start"] = iso_time(min(times)) if times else None
        result["end"] = iso_time(max(*times, logs.joined.end)) if times else None
        kinds = Kind.DEGRADED, Kind.LINK_ERRORS, Kind.OPTICS, Kind.CONGESTION
        result["cannot_show"] = [{"kind": x, "links": links, "reason": ONLY_LOGS} for x in kinds]
    return cast(AnalysisJson, result)


def _covers(known: IncidentJson, other: IncidentJson) -> bool:
    is_as_bad = Severity(known["severity"]).level >= Severity(other["severity"]).level
    kinds = {x["kind"] for x in known["findings"]}
    return known["key"] == other["key"] and other["kind"] in kinds and is_as_bad


def _undated(incident: IncidentJson, base: float) -> Any:
    """Replace the dates that were made up for the engine: by null, or in text by the uptime."""

    def words(time: re.Match[str]) -> str:
        return "an unknown time" if base == NO_CLOCK else f"uptime {seconds(time[0]) - BOOT:.0f} s"

    def blanked(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: blanked(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(blanked, value))
        if isinstance(value, str):
            return None if _MADE_UP.fullmatch(value) else _MADE_UP.sub(words, value)
        return value

    uptime = round(max(seconds(incident["began_at"]) - BOOT, 0), 3) if base == BOOT else None
    return blanked(incident) | {"uptime": uptime}


def _job_verdicts(logs: SavedLogs, main: Analysis) -> Iterator[JobLogJson]:
    for files, digest in logs.jobs:
        verdict = judge(digest, main.last.addresses.named)
        agreement = _agreement(verdict, main.bounces) if verdict["verdict"] is Cause.NETWORK else []
        verdict["reasons"] += agreement
        yield {**verdict, "files": files, "agrees": bool(agreement)}


def _agreement(verdict: LogVerdictJson, bounces: Sequence[Bounce]) -> list[str]:
    """Say so if a suspect's link went down when the job failed, or at all if it gives no time."""
    at = seconds(verdict["time"]) if verdict["time"] else None
    suspects = {(x["node"], x["port"]) for x in verdict["suspects"]}
    downs, ports = Counter[str](), set[tuple[str, str]]()
    for each in bounces:
        ends = {(short_host(x.node), port) for x in each.ports for port in (x.port, None)}
        first = min(each.after, each.at)
        if ends & suspects and (at is None or first - MINUTE <= at <= each.at + CAUSE_WITHIN):
            downs[link_name(port.to_json() for port in each.ports)] += each.times
            ports.update(x[:2] for x in each.ports)
    if not downs:
        return []
    which = list_some([f"{name} went down {plural(x, 'time')}" for name, x in downs.items()], 3)
    when = " then" if at else ", though the job's log has no time to compare"
    return [f"The other files agree: {which}{when}.{rail_caveat(verdict, ports)}"]
