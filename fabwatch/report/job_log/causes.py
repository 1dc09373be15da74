"""Finds what came before a job's retry errors: a port's own failure, a memory error or a crash."""

from collections.abc import Collection, Sequence

from fabwatch.model.log_line import LineType
from fabwatch.report.job_log.digest import Event, clean
from fabwatch.report.job_log.retries import FIRST_WAVE, Blamed, Confidence, Scope
from fabwatch.util.units import MINUTE, list_some

# A port's failure or a crash explains errors this much later: a hung rank waits for its watchdog.
CAUSE_WITHIN = 15 * MINUTE
_OUTAGE_WITHIN = 2 * MINUTE  # Retries that began in an outage have run out this long after it.
_TEARDOWN = 5 * MINUTE  # For Slurm to kill every rank, and for retries towards them to run out.
_MAX_CANCELLATIONS = 50
PORT_FAULTS = (LineType.LINK_DOWN, LineType.FIRMWARE_ERROR)
REQUEST_FAULTS = (LineType.MEMORY_ERROR, LineType.RECEIVER_NOT_READY)
CRASHES = (LineType.PROCESS_DIED, LineType.NODE_FAILED)


def of_type(events: Sequence[Event], types: Collection[LineType]) -> list[Event]:
    return [x for x in events if x.line.type in types]


def lead_time(first: Event, then: Event) -> float | None:
    """Return by how many seconds one line came before another, if both have a time."""
    if first.line.time is None or then.line.time is None:
        return None
    return then.line.time - first.line.time


def _precedes(first: Event, then: Event) -> bool:
    lead = lead_time(first, then)
    return lead > 0 if lead else first.file == then.file and first.place < then.place


def _leads_to(end: Event, then: Event) -> bool:
    """Whether a line follows an exit or a cancellation, and is not of a later run or step."""
    is_same_run = end.file != then.file or end.run == then.run
    return is_same_run and _precedes(end, then) and (lead_time(end, then) or 0) <= _TEARDOWN


def without_teardown(events: Sequence[Event]) -> Sequence[Event]:
    """Leave out the errors after a cancellation, unless the retry errors had begun before it."""
    cancelled = [x for x in of_type(events, [LineType.JOB_CANCELLED]) if not is_node_failure(x)]
    types = LineType.RETRY_EXCEEDED, LineType.FLUSH_ERROR, *REQUEST_FAULTS, *PORT_FAULTS
    errors, ends = of_type(events, types), cancelled[:_MAX_CANCELLATIONS]
    late = {x.place for x in errors if any(_leads_to(end, x) for end in ends)}
    if any(x.place not in late for x in of_type(events, [LineType.RETRY_EXCEEDED])[:1]):
        return events
    return [x for x in events if x.place not in late]


def port_fault(events: Sequence[Event], retries: Blamed | None) -> Blamed | None:
    """Find the ports whose own failure explains the errors. A job can survive a short bounce."""
    ups = {x.at: x for x in of_type(events, [LineType.LINK_UP])}
    ends = {end for x in retries.events for end in (x.at, x.peer)} if retries else set()
    hosts = {x.host for x in ends} - {x.host for x in ends if x.adapter and x.has_port}
    has_unnamed = any(not x.has_name for x in ends)
    tied, possible = [], []
    for fault in of_type(events, PORT_FAULTS):
        up = ups.get(fault.at)
        up = up if up and fault.line.type is LineType.LINK_DOWN and _precedes(fault, up) else None
        lead = lead_time(fault, retries.events[0]) if retries else None
        since_up = lead_time(up, retries.events[0]) if up and retries else None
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


def is_node_failure(event: Event) -> bool:
    line = event.line
    is_cancelled = (
        line.type is LineType.JOB_CANCELLED and "NODE FAIL" in (line.reason or "").upper()
    )
    return is_cancelled or line.type is LineType.NODE_FAILED


def other_fault(
    events: Sequence[Event], errors: Sequence[Event], retries: Blamed | None
) -> Event | None:
    """Find a fault that is not the network's, and that the retry errors only follow."""
    faults = of_type(events, REQUEST_FAULTS + CRASHES)
    # A launcher kills the other ranks after any failure, so that says the least.
    faults.sort(key=lambda x: (was_killed(x), is_exit(x)))
    faults += [x for x in of_type(events, [LineType.JOB_CANCELLED]) if is_node_failure(x)]
    if not retries:
        ends = of_type(events, [LineType.JOB_TIMEOUT, LineType.JOB_CANCELLED, LineType.FLUSH_ERROR])
        faults = [x for x in faults if not is_exit(x)]
        return next((x for x in faults if not (ends and _is_incidental(x, ends[0]))), None)
    reporters, accused = {x.at.host for x in errors}, {x.peer.host: x.peer for x in retries.events}
    silent = accused.keys() - reporters
    has_unnamed = any(not x.has_name for x in accused.values())
    for fault in faults:
        host, lead = failed_host(fault), lead_time(fault, errors[0]) or 0
        may_be_peer = (has_unnamed and host not in reporters) if host else bool(silent)
        if is_exit(fault):
            is_cause = _leads_to(fault, errors[0]) and (host in silent or may_be_peer)
        elif _precedes(fault, errors[0]):
            is_near = lead <= CAUSE_WITHIN and (may_be_peer or host in accused)
            is_cause = is_near or fault.line.type in REQUEST_FAULTS
        elif _is_told_late(fault) or not _precedes(errors[0], fault):
            is_cause = (host in silent or may_be_peer) and not was_killed(fault)
        else:  # Ranks interleave, so a peer that never complained may still have died first.
            is_cause = host in silent and lead >= -FIRST_WAVE and not was_killed(fault)
        if is_cause:
            return fault
    return None


def _is_incidental(fault: Event, end: Event) -> bool:
    """Whether a process died only as the job was torn down, or long before the job hung."""
    if fault.line.type is not LineType.PROCESS_DIED:
        return False
    is_later = _precedes(end, fault) and not _is_told_late(fault)
    return was_killed(fault) or is_later or (lead_time(fault, end) or 0) > CAUSE_WITHIN


def follows_a_hang(fault: Event, events: Sequence[Event]) -> bool:
    """Whether a watchdog may have ended the process, which then says nothing of the cause."""
    return any(
        not _precedes(fault, x)
        if is_exit(fault)
        else _precedes(x, fault) and _is_incidental(fault, x)
        for x in of_type(events, [LineType.JOB_TIMEOUT])
    )


def is_exit(event: Event) -> bool:
    """Whether a process ended as it does after any error, the network's included."""
    return reason_of(event).startswith(("exited", "aborted", "terminated"))


def _is_told_late(fault: Event) -> bool:
    """Whether Slurm reports this fault only once it has noticed, or when the step ends."""
    return is_node_failure(fault) or reason_of(fault).startswith(("oom", "out of memory"))


def reason_of(event: Event) -> str:
    return clean(event.line.reason or "").lower()


def was_killed(event: Event) -> bool:
    return reason_of(event) == "killed"


def failed_host(fault: Event) -> str:
    """Return the host that failed. A cancellation names the batch host instead."""
    return "" if fault.line.type is LineType.JOB_CANCELLED else fault.at.host


def outweighs(port: Blamed, fault: Event, retries: Blamed | None) -> bool:
    if fault.line.type in REQUEST_FAULTS and _precedes(fault, port.events[0]):
        return False
    if is_node_failure(fault) or was_killed(fault):
        return True  # Slurm also gives up on a host that is cut off.
    return bool(retries) and (
        port.confidence is Confidence.HIGH or _precedes(port.events[0], fault)
    )
