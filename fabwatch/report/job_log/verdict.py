"""Says from a job's own output whether the network failed it, where, and how sure that is."""

from collections.abc import Iterable, Sequence
from enum import StrEnum, auto

from typing_extensions import TypedDict

from fabwatch.model.json_types import Time
from fabwatch.model.log_line import LineType
from fabwatch.report.job_log.causes import (
    CAUSE_WITHIN,
    CRASHES,
    PORT_FAULTS,
    REQUEST_FAULTS,
    failed_host,
    follows_a_hang,
    is_exit,
    is_node_failure,
    lead_time,
    of_type,
    other_fault,
    outweighs,
    port_fault,
    reason_of,
    was_killed,
    without_teardown,
)
from fabwatch.report.job_log.digest import End, Event, JobLog, Names, clean
from fabwatch.report.job_log.retries import Blamed, Confidence, Scope, blame, rails_of
from fabwatch.report.text import Line, minute
from fabwatch.util.hostnames import short_host
from fabwatch.util.units import iso_time, list_some, optional_time, plural

_MAX_LISTED = 50
_MAX_QUOTED = 3
_MAX_QUOTE = 400

_VAGUE_STATUSES = (7, 11, 19, 20, 21)  # A bad response, or a remote, fatal or general error.
_ACTIONS = {
    Scope.ADAPTER: "Check the cable, modules and switch port of {}, and its host's kernel log."
    " Run the job without that host until then.",
    Scope.HOST: "Check that {} stayed up, then its kernel log, its adapters and their switch."
    " Run the job without it until then.",
    Scope.PAIR: "Read the kernel logs and link-down counters of {}, or test each against a third"
    " host.",
    Scope.FABRIC: "Check the switches between these hosts, the routes, and the job's settings"
    " (GID index, traffic class, MTU). Replace no cable on this evidence.",
}


class Cause(StrEnum):
    NETWORK = auto()
    SOFTWARE = auto()  # A memory or request error, or a process that died of something else.
    NODE_FAILURE = auto()
    UNKNOWN = auto()


class SuspectJson(TypedDict):
    node: str | None
    port: str | None
    address: str | None  # Of whichever of the two has no name.


class LogVerdictJson(TypedDict):
    verdict: Cause
    confidence: Confidence | None
    scope: Scope | None
    suspects: list[SuspectJson]
    summary: str
    reasons: list[str]
    action: str
    time: Time | None  # Of the first line that shows it.
    lines: list[str]
    counts: dict[str, int]  # By type of line.
    jobs: list[str]
    rails: list[str]  # The adapters that reported those lines.
    unnamed: list[str]  # The addresses in those lines that nothing names.


def judge(log: JobLog, names: Names | None = None) -> LogVerdictJson:
    # The controller's log tells of other jobs' nodes too.
    whole = [x for x in log.events(names) if not log.jobs or x.line.job in (None, *log.jobs)]
    events = without_teardown(whole)
    errors = of_type(events, [LineType.RETRY_EXCEEDED])
    retries = blame(errors) if errors else None
    if retries and log.is_cut:
        reasons = [*retries.reasons, "There were so many that only the earliest were compared."]
        is_unsure = retries.confidence is Confidence.HIGH and errors[0].line.time is None
        confidence = Confidence.MEDIUM if is_unsure else retries.confidence
        retries = retries._replace(confidence=confidence, reasons=reasons)
    port, fault = port_fault(events, retries), other_fault(events, errors, retries)
    if fault and follows_a_hang(fault, events):
        fault = retries = None
    found: Blamed | None
    if fault and not (port and outweighs(port, fault, retries)):
        cause, found, summary, action = _not_the_network(fault, retries)
    elif found := port or retries:
        cause, summary = Cause.NETWORK, _network_summary(found)
        action = _ACTIONS[found.scope].format(_names(found, " and "))
        if later := of_type(events, REQUEST_FAULTS + CRASHES):
            also = f"{_what(later[0])}, which does not seem to have come first."
            found = found._replace(reasons=[*found.reasons, also])
    else:
        cause, (summary, action) = Cause.UNKNOWN, _cannot_tell(events)
    shown = found.events if found else events
    ends = [end for x in shown for end in (x.at, x.peer)]
    unnamed = list(dict.fromkeys(x.host for x in ends if x.host and not x.has_name and found))
    if unnamed and cause is Cause.NETWORK:
        how = "run with NCCL_DEBUG=INFO, or give a hosts table that has the address"
        if unnamed[0].startswith("LID"):
            how = "give `ibnetdiscover`'s output too"
        action += f" To name {list_some(unnamed, 3)}, {how}."
    time = next((x.line.time for x in shown if x.line.time is not None), None)
    return {
        "verdict": cause,
        "confidence": found.confidence if found else None,
        "scope": found.scope if found and (found.suspects or cause is Cause.NETWORK) else None,
        "suspects": [_suspect(x) for x in found.suspects[:_MAX_LISTED]] if found else [],
        "summary": summary,
        "reasons": [*(found.reasons if found else ()), *_set_aside(log, whole, found)],
        "action": action,
        "time": optional_time(time),
        "lines": [clean(x.line.text, _MAX_QUOTE) for x in shown[:_MAX_QUOTED]],
        "counts": {str(type): count for type, count in log.counts.items()},
        "jobs": list(log.jobs),
        "rails": rails_of(shown)[:_MAX_LISTED] if found else [],
        "unnamed": unnamed[:_MAX_LISTED],
    }


def rail_caveat(verdict: LogVerdictJson, ports: Iterable[tuple[str, str]]) -> str:
    """Say so if the ports that failed are a suspect host's, but not on the rail of its errors."""
    hosts = {short_host(x["node"]) for x in verdict["suspects"] if x["node"] and not x["port"]}
    failed = sorted({port for node, port in ports if short_host(node) in hosts})
    if not (failed and verdict["rails"]) or set(failed) & set(verdict["rails"]):
        return ""
    rails = f"{list_some(verdict['rails'], 3)}, not {list_some(failed, 3)}"
    return f" But the errors are on {rails}, so this may be another fault of that host."


def verdict_lines(verdict: LogVerdictJson) -> list[Line]:
    rows = {
        "Why:": verdict["reasons"],
        "Action:": [verdict["action"]],
        "Log:": verdict["lines"][:1],
    }
    lines = [Line(verdict["summary"], "bold")]
    for label, texts in rows.items():
        lines += [Line(x, lead=f"  {'' if n else label:8}") for n, x in enumerate(texts)]
    return lines


def _what(fault: Event) -> str:
    line, where = fault.line, f" on {failed_host(fault)}" if failed_host(fault) else ""
    status = f" (status {line.code})" if line.code else ""
    if is_node_failure(fault):
        return f"Slurm reported a node failure{where}"
    if line.type is LineType.PROCESS_DIED:
        return f"A process{where} died ({clean(line.reason or 'no reason given')})"
    if line.type is LineType.MEMORY_ERROR:
        return f"A rank{where} had a memory or request error{status}"
    return f"A rank{where} found its peer not ready to receive{status}"


def _not_the_network(fault: Event, retries: Blamed | None) -> tuple[Cause, Blamed, str, str]:
    host, reasons = failed_host(fault), []
    suspects = [End(host, has_name=fault.at.has_name)] if host else []
    is_sure = not was_killed(fault) and bool(host or fault.line.type in REQUEST_FAULTS)
    is_sure &= fault.line.code not in _VAGUE_STATUSES and not is_exit(fault)
    if retries:
        is_accused = any(x.peer.host == host for x in retries.events)
        is_sure &= is_accused or (lead_time(fault, retries.events[0]) or 0) > 0
        reasons.append(
            "The retry errors follow from it: a dead peer looks the same as a dead link."
        )
        if not is_sure:
            reasons.append(f"If it is unrelated, {_network_suspect(retries)}.")
    confidence = Confidence.HIGH if is_sure else Confidence.MEDIUM
    if is_node_failure(fault):
        if not host:
            reasons.append(
                f"Slurm's line names the batch host, {fault.at}, not the one that failed."
            )
        if not host and retries and retries.scope in (Scope.ADAPTER, Scope.HOST):
            suspects = [retries.suspects[0]._replace(adapter=None)]
        cause, where = Cause.NODE_FAILURE, suspects[0] if suspects else "the log does not say which"
        summary = f"A node failed ({confidence} confidence): {where}."
        action = "Find the node and the reason with `sinfo -R`, or in slurmctld's log."
        reasons.append("Slurm also gives up on a host that it cannot reach, so a link may be why.")
    elif "nvlink" in reason_of(fault):
        cause, where = Cause.NETWORK, host or "one of its hosts"
        summary = f"An NVLink error ({confidence} confidence), on {where}."
        action = f"Look for Xid and SXid lines in the kernel log of {where}."
    else:
        cause, what = Cause.SOFTWARE, _what(fault)
        summary = f"Not a network fault ({confidence} confidence): {what[0].lower()}{what[1:]}."
        action = "Start from that process's own error. Replace no cable on this evidence."
        if fault.line.type is LineType.MEMORY_ERROR and fault.line.code not in _VAGUE_STATUSES:
            reasons.insert(
                0, "The adapter refused an address, key or request. No link causes that."
            )
            action = (
                "Check GPUDirect RDMA (nvidia-peermem, PCIe ACS, the IOMMU), the locked-memory"
                " limit, and that all hosts run the same NCCL and driver."
            )
        elif fault.line.type is LineType.RECEIVER_NOT_READY:
            reasons.insert(0, f"{fault.peer} answered, so the link worked, but it had no buffer.")
            action = f"Find why the rank on {fault.peer} stopped receiving."
    shown = [fault, *(retries.events if retries else ())]
    return cause, Blamed(Scope.HOST, confidence, suspects, shown, reasons), summary, action


def _names(found: Blamed, separator: str) -> str:
    """Name each suspect host, with its adapter if it has only one."""
    hosts: dict[str, str] = {}
    for end in found.suspects:
        hosts[end.host] = end.host if end.host in hosts else str(end)
    return list_some(list(hosts.values()), 3, separator)


def _network_suspect(found: Blamed) -> str:
    if found.scope is Scope.FABRIC:
        return "the errors share no end, which suggests a switch, the routes or the configuration"
    if found.scope is Scope.PAIR:
        far = "" if len({x.host for x in found.suspects}) > 1 else " or the other end"
        return f"it is {_names(found, ' or ')}{far}, or the path between; the log cannot tell which"
    return f"the earliest errors point at {_names(found, '')}"


def _network_summary(found: Blamed) -> str:
    return f"Network errors ({found.confidence} confidence): {_network_suspect(found)}."


def _cannot_tell(events: Sequence[Event]) -> tuple[str, str]:
    action = "Give the output and errors of every rank, from a run with NCCL_DEBUG=WARN or INFO."
    types = {x.line.type for x in events}
    if LineType.FLUSH_ERROR in types and LineType.RETRY_EXCEEDED not in types:
        why = "it has only flush errors (status 5), which follow an error that it does not show"
    elif LineType.JOB_TIMEOUT in types:
        why = "a watchdog timed out, as it does for a hung rank and for a dead link alike"
    elif cancelled := of_type(events, [LineType.JOB_CANCELLED]):
        reason = reason_of(cancelled[0]) or "cancelled"
        why = f"it shows no transport error before Slurm ended the job ({reason})"
    else:
        why = "it shows no transfer that failed"
    died = "".join(f" {_what(x)}." for x in of_type(events, [LineType.PROCESS_DIED])[:1])
    return f"Cannot tell from the log: {why}.{died}", action


def _set_aside(log: JobLog, events: Sequence[Event], found: Blamed | None) -> list[str]:
    """Account for the errors that the verdict does not rest on."""
    notes, used = [], {x.place for x in found.events} if found else set()
    rest = [x for x in of_type(events, [LineType.RETRY_EXCEEDED]) if x.place not in used]
    total = plural(log.counts[LineType.RETRY_EXCEEDED], "retry error")
    if rest and not (found and of_type(found.events, [LineType.RETRY_EXCEEDED])):
        notes.append(f"{total} came only as the job was torn down, and blamed no one.")
    elif found and rest:
        notes.append(f"The rest of the {total} are taken to be the cascade, as ranks exited.")
        if again := [x for x in rest if (lead_time(found.events[0], x) or 0) > CAUSE_WITHIN]:
            when = minute(iso_time(again[0].line.time or 0))
            notes[-1] += f" But those from {when} may be a new failure: judge them apart."
    if found and (count := log.counts[LineType.FLUSH_ERROR]):
        notes.append(f"{plural(count, 'flush error')} (status 5) only followed, and blamed no one.")
    blamed = {x.at for x in of_type(found.events, PORT_FAULTS)} if found else set()
    if ports := dict.fromkeys(
        str(x.at) for x in of_type(events, PORT_FAULTS) if x.at not in blamed
    ):
        notes.append(f"{list_some(list(ports), 3)} had a port error, not shown to be the cause.")
    if len(log.jobs) > 1:
        notes.append(f"The lines are of several jobs ({list_some(log.jobs)}): give one at a time.")
    return notes


def _suspect(end: End) -> SuspectJson:
    address = (None if end.has_port else end.adapter) if end.has_name else end.host
    port = end.adapter if end.has_port else None
    return {"node": end.host if end.has_name else None, "port": port, "address": address}
