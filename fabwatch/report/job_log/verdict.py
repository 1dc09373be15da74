"""Says from a job's own output whether the network failed it, where, and how sure that is."""

from collections.abc import Collection, Sequence
from enum import StrEnum, auto

from typing_extensions import TypedDict

from fabwatch.model.json_types import Time
from fabwatch.model.log_line import LineType
from fabwatch.report.job_log.digest import End, Event, JobLog, Names, clean
from fabwatch.report.job_log.retries import FIRST_WAVE, Blamed, Confidence, Scope, blame
from fabwatch.report.text import Line, minute
from fabwatch.util.units import MINUTE, iso_time, list_some, plural

# A port's failure or a crash explains errors this much later: a hung rank waits for its watchdog.
CAUSE_WITHIN = 15 * MINUTE
_OUTAGE_WITHIN = 2 * MINUTE  # Retries that began in an outage have run out this long after it.
_MAX_LISTED = 50
_MAX_QUOTED = 3
_MAX_QUOTE = 400

_PORT_FAULTS = (LineType.LINK_DOWN, LineType.FIRMWARE_ERROR)
_REQUEST_FAULTS = (LineType.MEMORY_ERROR, LineType.RECEIVER_NOT_READY)
_VAGUE_STATUSES = (7, 11, 19, 20, 21)  # A bad response, or a remote, fatal or general error.
_CRASHES = (LineType.PROCESS_DIED, LineType.NODE_FAILED)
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
    unnamed: list[str]  # The addresses in those lines that nothing names.


def judge(log: JobLog, names: Names | None = None) -> LogVerdictJson:
    # The controller's log tells of other jobs' nodes too.
    events = [x for x in log.events(names) if not log.jobs or x.line.job in (None, *log.jobs)]
    errors = _of(events, [LineType.RETRY_EXCEEDED])
    retries = blame(errors) if errors else None
    if retries and log.is_cut:
        reasons = [*retries.reasons, "There were so many that only the earliest were compared."]
        is_unsure = retries.confidence is Confidence.HIGH and errors[0].line.time is None
        confidence = Confidence.MEDIUM if is_unsure else retries.confidence
        retries = retries._replace(confidence=confidence, reasons=reasons)
    port, fault = _port_fault(events, retries), _other_fault(events, errors, retries)
    found: Blamed | None
    if fault and not (port and _outweighs(port, fault, retries)):
        cause, found, summary, action = _not_the_network(fault, retries)
    elif found := port or retries:
        cause, summary = Cause.NETWORK, _network_summary(found)
        action = _ACTIONS[found.scope].format(_names(found, " and "))
        if later := _of(events, _REQUEST_FAULTS + _CRASHES):
            also = f"{_what(later[0])}, which does not seem to have come first."
            found = found._replace(reasons=[*found.reasons, also])
    else:
        cause, (summary, action) = Cause.UNKNOWN, _cannot_tell(events)
    shown = found.events if found else events
    ends = [end for x in shown for end in (x.at, x.peer)]
    unnamed = list(dict.fromkeys(x.host for x in ends if x.host and not x.has_name and found))
    if unnamed and cause is Cause.NETWORK:
        how = "run with NCCL_DEBUG=INFO, or put the address in the hosts table"
        if unnamed[0].startswith("LID"):
            how = "give `ibnetdiscover`'s output too"
        action += f" To name {list_some(unnamed, 3)}, {how}, or ask a daemon with `job ID --log`."
    time = next((x.line.time for x in shown if x.line.time is not None), None)
    return {
        "verdict": cause,
        "confidence": found.confidence if found else None,
        "scope": found.scope if found and (found.suspects or cause is Cause.NETWORK) else None,
        "suspects": [_suspect(x) for x in found.suspects[:_MAX_LISTED]] if found else [],
        "summary": summary,
        "reasons": [*(found.reasons if found else ()), *_set_aside(log, events, found)],
        "action": action,
        "time": None if time is None else iso_time(time),
        "lines": [clean(x.line.text, _MAX_QUOTE) for x in shown[:_MAX_QUOTED]],
        "counts": {str(type): count for type, count in log.counts.items()},
        "jobs": list(log.jobs),
        "unnamed": unnamed[:_MAX_LISTED],
    }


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


def _of(events: Sequence[Event], types: Collection[LineType]) -> list[Event]:
    return [x for x in events if x.line.type in types]


def _lead(first: Event, then: Event) -> float | None:
    """Return by how many seconds one line came before another, if both have a time."""
    if first.line.time is None or then.line.time is None:
        return None
    return then.line.time - first.line.time


def _precedes(first: Event, then: Event) -> bool:
    lead = _lead(first, then)
    return lead > 0 if lead else first.file == then.file and first.place < then.place


def _port_fault(events: Sequence[Event], retries: Blamed | None) -> Blamed | None:
    """Find the ports whose own failure explains the errors. A job can survive a short bounce."""
    ups = {x.at: x for x in _of(events, [LineType.LINK_UP])}
    ends = {end for x in retries.events for end in (x.at, x.peer)} if retries else set()
    hosts = {x.host for x in ends} - {x.host for x in ends if x.adapter and x.has_port}
    has_unnamed = any(not x.has_name for x in ends)
    tied, possible = [], []
    for fault in _of(events, _PORT_FAULTS):
        up = ups.get(fault.at)
        up = up if up and fault.line.type is LineType.LINK_DOWN and _precedes(fault, up) else None
        lead = _lead(fault, retries.events[0]) if retries else None
        since_up = _lead(up, retries.events[0]) if up and retries else None
        if (
            (lead or 0) < -FIRST_WAVE
            or (lead or 0) > CAUSE_WITHIN
            or (since_up or 0) > _OUTAGE_WITHIN
        ):
            continue
        is_end = fault.at in ends or fault.at.host in hosts
        if up and lead is None:  # It may have been hours earlier.
            suspects = retries.suspects if retries else []
            possible += [fault] * (is_end and any(x.host == fault.at.host for x in suspects))
        elif is_end:
            tied.append(fault)
        elif not retries or has_unnamed or retries.confidence is Confidence.LOW:
            possible.append(fault)
    if not (faults := [x for x in tied or possible if x.at.host]):
        return None
    suspects = list(dict.fromkeys(x.at for x in faults))
    is_one_host = len({x.host for x in suspects}) == 1
    is_agreed = retries and {x.host for x in retries.suspects} == {suspects[0].host}
    is_sure = retries and retries.confidence is Confidence.HIGH and retries.suspects[0].has_name
    if is_sure and not (
        tied and retries and retries.suspects[0].host in {x.host for x in suspects}
    ):
        return None
    scope = Scope.HOST if is_one_host else Scope.FABRIC
    scope = Scope.ADAPTER if len(suspects) == 1 and suspects[0].adapter else scope
    what = "a port error" if faults[0].line.type is LineType.LINK_DOWN else "a fatal adapter error"
    reasons = [f"{list_some([str(x) for x in suspects], 3)} reported {what} of its own."]
    if not retries:
        reasons.append("No transfer failed in the log, so the job may not have used that port.")
    elif tied or is_agreed:
        reasons.append("It is at one end of the earliest retry errors.")
    else:
        reasons.append("Retry errors came too, but the log does not show that they are about it.")
    if len(suspects) > 1:
        reasons.append(f"{len(suspects)} ports failed together, so no one cable explains it.")
    confidence = Confidence.HIGH if tied and is_one_host else Confidence.MEDIUM
    return Blamed(
        scope, confidence, suspects, [*faults, *(retries.events if retries else ())], reasons
    )


def _is_node_failure(event: Event) -> bool:
    line = event.line
    is_cancelled = (
        line.type is LineType.JOB_CANCELLED and "NODE FAIL" in (line.reason or "").upper()
    )
    return is_cancelled or line.type is LineType.NODE_FAILED


def _other_fault(
    events: Sequence[Event], errors: Sequence[Event], retries: Blamed | None
) -> Event | None:
    """Find a fault that is not the network's, and that the retry errors only follow."""
    faults = _of(events, _REQUEST_FAULTS + _CRASHES)
    # A launcher kills the other ranks after any failure, so that says the least.
    faults.sort(key=_was_killed)
    faults += [x for x in _of(events, [LineType.JOB_CANCELLED]) if _is_node_failure(x)]
    if not retries:
        ends = _of(events, [LineType.JOB_TIMEOUT, LineType.JOB_CANCELLED, LineType.FLUSH_ERROR])
        return next((x for x in faults if not (ends and _is_incidental(x, ends[0]))), None)
    reporters, accused = {x.at.host for x in errors}, {x.peer.host: x.peer for x in retries.events}
    silent = accused.keys() - reporters
    has_unnamed = any(not x.has_name for x in accused.values())
    for fault in faults:
        host, lead = _host(fault), _lead(fault, errors[0]) or 0
        may_be_peer = (has_unnamed and host not in reporters) if host else bool(silent)
        if _precedes(fault, errors[0]):
            is_near = lead <= CAUSE_WITHIN and (may_be_peer or host in accused)
            is_cause = is_near or fault.line.type in _REQUEST_FAULTS
        elif _is_told_late(fault) or not _precedes(errors[0], fault):
            is_cause = (host in silent or may_be_peer) and not _was_killed(fault)
        else:  # Ranks interleave, so a peer that never complained may still have died first.
            is_cause = host in silent and lead >= -FIRST_WAVE and not _was_killed(fault)
        if is_cause:
            return fault
    return None


def _is_incidental(fault: Event, end: Event) -> bool:
    """Whether a process died only as the job was torn down, or long before the job hung."""
    if fault.line.type is not LineType.PROCESS_DIED:
        return False
    is_later = _precedes(end, fault) and not _is_told_late(fault)
    return _was_killed(fault) or is_later or (_lead(fault, end) or 0) > CAUSE_WITHIN


def _is_told_late(fault: Event) -> bool:
    """Slurm tells of these only when it has noticed, or when the step ends."""
    return _is_node_failure(fault) or _reason(fault).startswith(("oom", "out of memory"))


def _reason(event: Event) -> str:
    return clean(event.line.reason or "").lower()


def _was_killed(event: Event) -> bool:
    return _reason(event) == "killed"


def _host(fault: Event) -> str:
    """Return the host that failed. A cancellation names the batch host instead."""
    return "" if fault.line.type is LineType.JOB_CANCELLED else fault.at.host


def _outweighs(port: Blamed, fault: Event, retries: Blamed | None) -> bool:
    if fault.line.type in _REQUEST_FAULTS and _precedes(fault, port.events[0]):
        return False
    if _is_node_failure(fault) or _was_killed(fault):
        return True  # Slurm also gives up on a host that is cut off.
    return bool(retries) and (
        port.confidence is Confidence.HIGH or _precedes(port.events[0], fault)
    )


def _what(fault: Event) -> str:
    line, where = fault.line, f" on {_host(fault)}" if _host(fault) else ""
    status = f" (status {line.code})" if line.code else ""
    if _is_node_failure(fault):
        return f"Slurm reported a node failure{where}"
    if line.type is LineType.PROCESS_DIED:
        return f"A process{where} died ({clean(line.reason or 'no reason given')})"
    if line.type is LineType.MEMORY_ERROR:
        return f"A rank{where} had a memory or request error{status}"
    return f"A rank{where} found its peer not ready to receive{status}"


def _not_the_network(fault: Event, retries: Blamed | None) -> tuple[Cause, Blamed, str, str]:
    host, reasons = _host(fault), []
    suspects = [End(host, has_name=fault.at.has_name)] if host else []
    is_sure = not _was_killed(fault) and bool(host or fault.line.type in _REQUEST_FAULTS)
    is_sure &= fault.line.code not in _VAGUE_STATUSES
    if retries:
        is_accused = any(x.peer.host == host for x in retries.events)
        is_sure &= is_accused or (_lead(fault, retries.events[0]) or 0) > 0
        reasons.append(
            "The retry errors follow from it: a dead peer looks the same as a dead link."
        )
        if not is_sure:
            reasons.append(f"If it is unrelated, {_network_suspect(retries)}.")
    confidence = Confidence.HIGH if is_sure else Confidence.MEDIUM
    if _is_node_failure(fault):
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
    elif "nvlink" in _reason(fault):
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
        return "the errors point at a switch, the routes or the configuration, not at one host"
    if found.scope is Scope.PAIR:
        far = "" if len({x.host for x in found.suspects}) > 1 else " or the other end"
        return f"it is {_names(found, ' or ')}{far}, or the path between; the log cannot tell which"
    return f"the earliest errors point at {_names(found, '')}"


def _network_summary(found: Blamed) -> str:
    return f"Network errors ({found.confidence} confidence): {_network_suspect(found)}."


def _cannot_tell(events: Sequence[Event]) -> tuple[str, str]:
    action = (
        "Run the job with NCCL_DEBUG=WARN or INFO, and give the output and errors of every rank."
    )
    cancelled = [x for x in _of(events, [LineType.JOB_CANCELLED]) if x.line.reason]
    if _of(events, [LineType.FLUSH_ERROR]):
        why = "it has only flush errors (status 5), which follow an error that it does not show"
    elif _of(events, [LineType.JOB_TIMEOUT]):
        why = "a watchdog timed out, as it does for a hung rank and for a dead link alike"
    elif cancelled:
        why = f"it shows no transport error, and Slurm ended the job ({_reason(cancelled[0])})"
    else:
        why = "it shows no transport error, and NCCL prints none unless NCCL_DEBUG is set"
    return f"Cannot tell from the log: {why}.", action


def _set_aside(log: JobLog, events: Sequence[Event], found: Blamed | None) -> list[str]:
    """Account for the errors that the verdict does not rest on."""
    notes, used = [], {x.place for x in found.events} if found else set()
    rest = [x for x in _of(events, [LineType.RETRY_EXCEEDED]) if x.place not in used]
    if found and rest:
        total = plural(log.counts[LineType.RETRY_EXCEEDED], "retry error")
        notes.append(f"The rest of the {total} are taken to be the cascade, as ranks exited.")
        if again := [x for x in rest if (_lead(found.events[0], x) or 0) > CAUSE_WITHIN]:
            when = minute(iso_time(again[0].line.time or 0))
            notes[-1] += f" But those from {when} may be a new failure: judge them apart."
    if found and (count := log.counts[LineType.FLUSH_ERROR]):
        notes.append(f"{plural(count, 'flush error')} (status 5) only followed, and blamed no one.")
    blamed = {x.at for x in _of(found.events, _PORT_FAULTS)} if found else set()
    if ports := dict.fromkeys(str(x.at) for x in _of(events, _PORT_FAULTS) if x.at not in blamed):
        notes.append(f"{list_some(list(ports), 3)} had a port error, not shown to be the cause.")
    if len(log.jobs) > 1:
        notes.append(f"The lines are of several jobs ({list_some(log.jobs)}): give one at a time.")
    return notes


def _suspect(end: End) -> SuspectJson:
    address = (None if end.has_port else end.adapter) if end.has_name else end.host
    port = end.adapter if end.has_port else None
    return {"node": end.host if end.has_name else None, "port": port, "address": address}
