"""Joins log lines to the findings and timelines of the links that they are about."""

from collections.abc import Iterable, Iterator, Sequence

from fabwatch.engine.common.rate_limit import RateLimit
from fabwatch.engine.detectors.device_faults import OF_GPUS
from fabwatch.engine.incidents.shared_parts import is_switch
from fabwatch.engine.ingest.logs.recent import FABRIC, Located
from fabwatch.engine.step import Step
from fabwatch.model.event_log import EntryType, LogEntry
from fabwatch.model.finding import Finding, Severity, Subject
from fabwatch.model.incident import Incident
from fabwatch.model.kinds import Kind
from fabwatch.model.log_line import LineType, Origin
from fabwatch.model.remedy import Remedy, Verb, port_target
from fabwatch.model.rules import Rules
from fabwatch.model.rules.incidents import LogsRule
from fabwatch.util.records import replace
from fabwatch.util.units import MINUTE, iso_time

_MAX_SHOWN = 5
_MAX_PORTS = 256  # Of one finding. A fabric's outage is explained by its first links as well.
_ENTRY_INTERVAL = 10 * MINUTE  # After a burst.
# The lines whose reason says why a link went down.
_REASONS = frozenset(
    {LineType.LINK_DOWN, LineType.LINK_ERROR, LineType.MODULE_ERROR, LineType.MODULE_HOT}
    | {LineType.MODULE_UNPLUGGED, LineType.FLAP_PROTECTION}
)
_OF_MANAGERS = {
    Kind.SUBNET_MANAGER: (LineType.MANAGER_STATE, LineType.SWEEP_FAILED, LineType.DUPLICATE_GUID),
    Kind.ROUTING: (LineType.NO_ROUTE, LineType.ROUTING_FALLBACK, LineType.SWEEP_FAILED),
}


def under_device_faults(rule: LogsRule, step: Step, findings: list[Finding]) -> list[Finding]:
    """Give a failed device's links no incident of their own, nor a failed switch tray's GPUs."""
    faults = [x for x in findings if x.kind is Kind.DEVICE_FAULT]
    if not faults:
        return findings
    wiring, moved = step.wiring, dict[int, Subject]()
    trays = [x for x in findings if is_switch(x.subject) and x.severity is not Severity.INFO]
    restarts = {x.subject: x for x in findings if x.kind is Kind.NODE_DOWN}
    owners: dict[int, Finding] = {}  # By port.
    for fault in faults:
        ports = set(fault.ports)
        if fault.evidence["fault"] in OF_GPUS:
            hosts = {wiring.node_of.item(x) for x in ports if wiring.on_host[x]}
            ports |= {y for x in hosts for y in wiring.ports_of(x).tolist() if _is_gpus(step, y)}
            if tray := next((x for x in trays if not ports.isdisjoint(x.ports)), None):
                moved[id(fault)] = tray.subject
                continue
        elif wiring.inside_host[list(ports)].all():  # Only timing shows which adapter it is.
            ports |= set(_lost_with(rule, step, fault, findings))
        owners |= dict.fromkeys(ports, fault)
        # A host may crash with its device, or be restarted for it.
        host = Subject("node", wiring.ports[fault.ports[0]].node)
        if (lost := restarts.get(host)) and lost.began_at >= fault.began_at - rule.max_skew:
            moved[id(lost)] = fault.subject
    for finding in (x for x in findings if x.kind is not Kind.DEVICE_FAULT and x.ports):
        owner = owners.get(finding.ports[0])
        is_effect = finding.kind.traits.hardware or finding.kind.traits.symptom
        if owner and is_effect and all(owners.get(wiring.ends(x)[0]) for x in finding.ports):
            moved[id(finding)] = owner.subject
    return [_moved(x, moved.get(id(x), x.subject)) for x in findings]


def _lost_with(
    rule: LogsRule, step: Step, fault: Finding, findings: list[Finding]
) -> Iterator[int]:
    hosts = set(step.wiring.node_of[list(fault.ports)].tolist())
    for each in (x for x in findings if x.kind.traits.drops_link and x.subject.type == "link"):
        is_near = (
            abs(each.began_at - ((fault.harm and fault.harm.since) or fault.began_at))
            <= rule.lead_time
        )
        if is_near and step.wiring.node_of.item(each.ports[0]) in hosts:
            yield each.ports[0]


def _is_gpus(step: Step, port: int) -> bool:
    return step.wiring.ports[port].port.startswith("gpu")


def _moved(finding: Finding, subject: Subject) -> Finding:
    if subject == finding.subject:
        return finding
    severity = Severity.INFO if finding.kind is Kind.DEVICE_FAULT else finding.severity
    return replace(
        finding, subject=subject, severity=severity, members=finding.members or (finding,)
    )


class LogEvidence:
    def __init__(self, rules: Rules) -> None:
        self._rule = rules.logs
        self._limits: dict[int, dict[LineType | None, RateLimit]] = {}  # By incident and type.
        self._skipped: dict[int, int] = {}

    def add_to(self, step: Step, findings: list[Finding]) -> list[Finding]:
        return [self._with_lines(step, x) for x in findings] if step.lines else findings

    def entries(self, step: Step, incidents: Sequence[Incident]) -> Iterator[LogEntry]:
        """Yield an entry for each line that is new to an incident. A storm's are only counted."""
        for incident in incidents if step.lines else ():
            lines = {x: None for each in incident.findings for x in self._lines(step, each)}
            for each in sorted(lines, key=lambda x: x.time):
                if incident.id not in each.incidents:
                    each.incidents.add(incident.id)
                    yield from self._entry(step.now, incident, each)

    def forget(self, incidents: Iterable[int]) -> None:
        for incident in incidents:
            self._limits.pop(incident, None)
            self._skipped.pop(incident, None)

    def _entry(self, now: float, incident: Incident, each: Located) -> Iterator[LogEntry]:
        line, skipped = each.line, self._skipped.pop(incident.id, 0)
        limit = self._limits.setdefault(incident.id, {})
        kind = None if line.origin is Origin.JOB else line.type
        if not limit.setdefault(kind, RateLimit(_ENTRY_INTERVAL)).allow(now):
            self._skipped[incident.id] = skipped + line.count
            return
        after = {"event": line.type, "origin": line.origin, "node": each.node}
        counts = {"lines": line.count * (line.count > 1), "skipped": skipped}
        known = {name: x for name, x in {**after, **counts}.items() if x}
        yield LogEntry(each.time, EntryType.LOG_LINE, incident.id, text=line.text, after=known)

    def _lines(self, step: Step, finding: Finding) -> list[Located]:
        if finding.kind.traits.blind_spot:
            return []
        ports, since = finding.scope[:_MAX_PORTS], finding.began_at - self._rule.lead_time
        found = [x for x in step.lines.at(ports) if x.last_time >= since]
        # A line that names only a host may be about any of its links, so it must fit in time.
        hosts = {step.wiring.ports[x].node for x in ports if step.wiring.on_host[x]}
        is_whole = finding.subject.type in ("node", "nodes")
        until = step.now if is_whole else finding.began_at + self._rule.lead_time
        near = step.lines.at(sorted(hosts))
        found += (x for x in near if not x.ports and x.last_time >= since and x.time <= until)
        if types := _OF_MANAGERS.get(finding.kind):
            managers = (x for x in step.lines.at([FABRIC]) if x.line.type in types)
            found += (x for x in managers if x.last_time >= since)
        return sorted(found, key=lambda each: each.time)

    def _with_lines(self, step: Step, finding: Finding) -> Finding:
        if not (lines := self._lines(step, finding)):
            return finding
        # A job's owner can print anything, so those lines come last and decide nothing.
        trusted = [x for x in lines if x.line.origin is not Origin.JOB]
        firsts = {x.line.type: x for x in reversed(trusted)}.values()
        fault = finding.evidence.get("fault", LineType.LINK_DOWN)
        best = sorted(firsts, key=lambda x: (x.line.type is not fault, x.time))
        shown = list(dict.fromkeys((*best, *reversed(trusted))) or lines)[:_MAX_SHOWN]
        log = [
            {"time": iso_time(x.time), "origin": x.line.origin, "text": x.line.text} for x in shown
        ]
        finding = replace(finding, evidence={**finding.evidence, "log": log})
        if finding.kind.traits.drops_link and finding.subject.type == "link":
            return _with_reason(step, finding, [x for x in trusted if x.ports])
        return finding


def _with_reason(step: Step, finding: Finding, lines: list[Located]) -> Finding:
    """Add the device's own words for the latest down, and the step that ends flap protection."""
    last_up = max((x.last_time for x in lines if x.line.type is LineType.LINK_UP), default=0)
    held = [x for x in lines if x.line.type is LineType.FLAP_PROTECTION and x.last_time >= last_up]
    up_at = step.down_log.state.up_at[list(finding.ports)].max()
    if held and up_at <= held[-1].last_time and finding.severity is not Severity.INFO:
        clear = Remedy(Verb.CLEAR_FLAP_PROTECTION, port_target(step.wiring, held[-1].ports[0]))
        finding = replace(finding, remedies=(clear, *finding.remedies))
    reasons = [x for x in lines if x.line.type in _REASONS and x.line.reason]
    if not reasons or "down_reason" in finding.evidence:
        return finding
    port, reason = step.wiring.ports[reasons[-1].ports[0]], reasons[-1].line.reason
    return replace(
        finding,
        cause=f"{finding.cause} The last reason that {port} logged: {reason}.",
        evidence={**finding.evidence, "down_reason": reason},
    )
